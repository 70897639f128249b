// Compiled once for each instruction set, with ISA_<name> defined and ISA set to the name.
#include "attention.h"
#include "delta_rule.h"
#include "matmul.h"

#define TABLE(name) TABLE_OF(name)
#define TABLE_OF(name)                                                                            \
  extern const Kernels name##_kernels = {#name,    rotate, prepare, multiply,   multiply_streams, \
                                         store_kv, attend, silu,    delta_rule, top_candidates, read}

namespace foredraft {

// From several places at once, as a matmul does: one stream is a floor that it would beat. On Zen 3, which
// stands for the 256-bit sets, asking ahead would slow it.
static uint32_t read(const uint8_t* data, size_t size) {
  const size_t part = size / kStreams / 64 * 64;
  Words all = {};
  for (size_t at = 0; at < part; at += 64)
    UNROLLED (stream, int(kStreams)) {
      const uint8_t* line = data + stream * part + at;
      if (VECTOR_BYTES != 32) prefetch_near(line + 1024);
      UNROLLED (v, 64 / VECTOR_BYTES) all ^= load<Words>(line + v * VECTOR_BYTES);
    }
  for (int lane = 1; lane < kLanes; lane++) all[0] ^= all[lane];
  return all[0];
}

TABLE(ISA);

}  // namespace foredraft
