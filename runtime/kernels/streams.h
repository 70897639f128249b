// The int8 matmul for AVX2, which walks several panels side by side.
//
// Each panel is a long stream of its own, and the hardware fetches such streams faster than it fetches the
// blocks of fetch.h. A quad's weights stay in registers while every row passes by, so they are read once and
// at an even pace, and the sums stay in the first-level cache.
#pragma once

#include "short_sums.h"

namespace foredraft {
namespace {

// The most rows whose sums and inputs fit that cache.
constexpr int kStreamRows = 32;
constexpr int kQuadBytes = 4 * kLineBytes;
// With fewer rows, loads run far enough ahead by themselves, and asking as well slows them by a fifth.
constexpr int kFetchingRows = 3, kFetchDistance = 3 * kQuadBytes;

// The same place in `count` panels. Their sums are laid out as [stream][row][output].
struct Streams {
  const uint8_t* first;
  size_t stride;
  int count;
};

// Takes the lines that results will go to from the core that read them last.
INLINE void claim(const Targets& targets) {
  for (int r = 0; r < targets.num_rows; r++)
    for (int column = 0; column < targets.width; column += 16)
      asm volatile("prefetchw %0" : : "m"(targets.first[r * targets.stride + column]));
}

INLINE void add_widened_to(uint32_t* sums, Words shorts, Words ones) {
  asm volatile("vpmaddwd %2, %1, %1; vpaddd %0, %1, %1; vmovdqa %1, %0"
               : "+m"(*reinterpret_cast<Words*>(sums)), "+v"(shorts)
               : "v"(ones));
}

// A quad's weights for half of a panel's outputs.
struct HalfQuad {
  Words lines[4][2];

  INLINE explicit HalfQuad(const uint8_t* weights) {
    UNROLLED (line, 4)
      UNROLLED (v, 2) {
        lines[line][v] = load<Words>(weights + line * kLineBytes + v * VECTOR_BYTES);
        asm volatile("" : "+v"(lines[line][v]));
      }
  }

  INLINE void multiply(const QuadInputs::Quad& inputs, uint32_t* sums, Words ones) const {
    Words shorts[2];
    UNROLLED (line, 4) {
      const Words x = splat_word(inputs.lines[line]);
      UNROLLED (v, 2)
        if (line == 0) shorts[v] = pair_products(lines[line][v], x);
        else add_shorts(shorts[v], pair_products(lines[line][v], x));
    }
    const Words terms = splat_word(inputs.terms);
    UNROLLED (v, 2) add_shorts(shorts[v], terms), add_widened_to(sums + v * kLanes, shorts[v], ones);
  }
};

// For `kOdd + 4 * num_fours` rows. Few rows need no loop over them.
template <int kOdd, bool kHasFours>
__attribute__((noinline)) void multiply_stream_quads(Streams streams, const uint8_t* inputs, int num_quads,
                                                     int num_fours, uint32_t* all_sums) {
  const int num_rows = kOdd + (kHasFours ? 4 * num_fours : 0);
  Words ones = Words{} + 0x10001;
  asm("" : "+v"(ones));
  for (; num_quads; num_quads--, streams.first += kQuadBytes, inputs += sizeof(QuadInputs::Quad)) {
    const uint8_t* weights = streams.first;
    uint32_t* stream_sums = all_sums;
    for (int left = streams.count; left; left--) {
      UNROLLED (half, 2) {
        if (kHasFours || kOdd >= kFetchingRows)
          UNROLLED (i, 4) prefetch_near(weights + kFetchDistance + (4 * half + i) * 64);
        const HalfQuad quad(weights + half * kLineBytes / 2);
        const uint8_t *row = inputs, *end = inputs + num_rows * sizeof(QuadInputs);
        asm volatile("" : "+r"(row));  // Load the inputs again, rather than hold them in registers.
        uint32_t* sums = stream_sums + half * kPanelOutputs / 2;
        auto multiply_row = [&]() __attribute__((always_inline)) {
          quad.multiply(*reinterpret_cast<const QuadInputs::Quad*>(row), sums, ones);
          row += sizeof(QuadInputs), sums += kPanelOutputs;
        };
        UNROLLED (r, kOdd) multiply_row();
        if (kHasFours) do {
            UNROLLED (r, 4) multiply_row();
          } while (row != end);
      }
      weights += streams.stride, stream_sums += num_rows * kPanelOutputs;
    }
  }
}

// As `add_spills`, for a whole chunk of each stream.
INLINE void add_stream_spills(const Streams& streams, const uint8_t* inputs, int num_lines, int num_rows,
                              uint32_t* sums) {
  for (int r = 0; r < num_rows; r++) {
    const QuadInputs& row = reinterpret_cast<const QuadInputs*>(inputs)[r];
    for (int first = 0; first < num_lines; first += 64)
      for (uint64_t lines = row.spilled[first / 64]; lines; lines &= lines - 1) {
        const int line = first + __builtin_ctzll(lines);
        const Words x = splat_word(row.spills[line]);
        for (int stream = 0; stream < streams.count; stream++)
          UNROLLED (v, kPanelOutputs / kLanes) {
            const uint8_t* weights = streams.first + stream * streams.stride + line * kLineBytes;
            add_widened_to(sums + (stream * num_rows + r) * kPanelOutputs + v * kLanes,
                           pair_products(load<Words>(weights + v * VECTOR_BYTES), x), Words{} + 0x10001);
          }
      }
  }
}

// Adds a chunk's products to `sums`.
INLINE void multiply_stream_chunk(const Streams& streams, const uint8_t* inputs, int num_lines, int num_rows,
                                  uint32_t* sums) {
  with_constant<4>(num_rows % 4 + 1, [&](auto successor) {
    constexpr int kOdd = successor.value - 1;
    const auto kernel = num_rows < 4 ? multiply_stream_quads<kOdd, false> : multiply_stream_quads<kOdd, true>;
    kernel(streams, inputs, num_lines / 4, num_rows / 4, sums);
  });
  add_stream_spills(streams, inputs, num_lines, num_rows, sums);
}

}  // namespace
}  // namespace foredraft
