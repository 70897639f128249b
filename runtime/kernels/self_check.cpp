// Checks the kernels without Python, for emulators and sanitizers. In every format, each instruction set must
// agree with the portable one, and give a tree's path the same bits as plain decoding.
#include <cmath>
#include <cstdio>
#include <deque>
#include <random>

#include "dispatch.h"
#include "model.h"
#include "packing.h"

using namespace foredraft;

namespace {

constexpr int kVocab = 75, kHidden = 90, kInner = 603, kHeads = 6, kKvHeads = 2, kHeadSize = 40;
constexpr int kPromptLength = 77, kPathLength = 5;

class RandomModel {
 public:
  RandomModel(const Kernels& kernels, int num_threads, Format format, bool is_8bit)
      : kernels_(kernels),
        model_(kernels, num_threads, {kVocab, 2, kHeads, kKvHeads, kHeadSize, frequencies(), is_8bit}) {
    const int attended_width = kHeads * kHeadSize, qkv_width = (kHeads + 2 * kKvHeads) * kHeadSize;
    int hidden = model_.add_buffer(kHidden), qkv = model_.add_buffer(qkv_width);
    int attended = model_.add_buffer(attended_width), gated = model_.add_buffer(kInner);
    auto product = [&](int source, int target, Matrix m, Output output) {
      float epsilon = source == hidden ? 1e-5f : -1;
      model_.add(ProductOp{source, target, m, std::vector<float>(m.inputs, 1), {}, epsilon, output});
    };
    Format table = format == Format::bf16 ? format : Format::int8;
    model_.add(EmbedOp{hidden, matrix(table, kVocab, kHidden), std::vector<float>(kHidden, 10)});
    for (int layer = 0; layer < 2; layer++) {
      product(hidden, qkv, matrix(format, qkv_width, kHidden), Output::store);
      model_.add(AttentionOp{qkv, attended, layer, 9 * layer, {}, {}, 0});
      product(attended, hidden, matrix(format, kHidden, attended_width), Output::add);
      product(hidden, gated, matrix(format, round_up(2 * kInner, kPanelOutputs), kHidden), Output::swiglu);
      product(gated, hidden, matrix(format, kHidden, kInner), Output::add);
    }
    model_.add(SelectOp{{hidden}});
    product(hidden, kLogits, matrix(format, kVocab, kHidden), Output::store);
    model_.allocate_cache(8);
  }

  // The logits of the last row.
  std::vector<float> forward(std::vector<int> token_ids, int start, std::vector<int> parents = {}) {
    Segment segment = {};
    segment.token_ids = token_ids, segment.parents = parents, segment.block_table = {5, 1, 7, 0, 3, 2};
    segment.start = start, segment.num_logits = 1;
    std::vector<float> logits(kVocab);
    model_.forward({segment}, logits.data(), 1, kVocab);
    return logits;
  }

  bool finds_best(const std::vector<float>& logits) {
    int32_t id;
    float probability, total = 0;
    model_.top_candidates(logits.data(), 1, kVocab, 1, &id, &probability);
    for (float logit : logits) total += logit > logits[id] ? INFINITY : std::exp(logit - logits[id]);
    return std::abs(probability * total - 1) < 1e-4f;
  }

 private:
  static std::vector<float> frequencies() {
    std::vector<float> values;
    for (int i = 0; i < kHeadSize / 2; i++) values.push_back(std::pow(0.7f, float(i)));
    return values;
  }

  Matrix matrix(Format format, int outputs, int inputs) {
    bool is_grouped = format == Format::uniform_int4, is_float = format == Format::bf16;
    std::vector<int> exact = {3, 80, 17, 0, 64, 9, 41, 89};
    if (is_grouped || is_float) exact.clear();
    Matrix m = describe_matrix(format, outputs, inputs, is_grouped ? 32 : 0, is_float ? 0 : 64, exact);
    uint8_t* data = storage_.emplace_back(matrix_bytes(m)).data();
    std::normal_distribution<float> normal(0, 1 / std::sqrt(float(inputs)));
    for (int output = 0; output < outputs; output++) {
      std::vector<float> weights(m.padded_inputs);
      for (int i = 0; i < inputs; i++) weights[i] = normal(random_);
      uint8_t* panel = data + output / kPanelOutputs * m.panel_bytes;
      pack_output(kernels_, m, weights.data(), panel, output % kPanelOutputs);
    }
    m.data = data;
    return m;
  }

  const Kernels& kernels_;
  std::mt19937 random_;
  std::deque<std::vector<uint8_t>> storage_;
  Model model_;
};

int token_at(int position) { return position * position % kVocab; }

std::vector<float> decode_plainly(RandomModel model) {
  std::vector<float> logits;
  for (int i = 0; i < kPromptLength + kPathLength; i++) logits = model.forward({token_at(i)}, i);
  return logits;
}

// The same tokens in one pass, with a wrong sibling before each node of the path.
std::vector<float> decode_tree(RandomModel& model) {
  std::vector<int> token_ids, parents;
  for (int i = 0; i < kPromptLength; i++) token_ids.push_back(token_at(i));
  for (int depth = 0; depth < kPathLength; depth++)
    for (int token : {depth, token_at(kPromptLength + depth)})
      token_ids.push_back(token), parents.push_back(2 * depth - 1);
  return model.forward(token_ids, 0, parents);
}

float relative_error(const std::vector<float>& found, const std::vector<float>& expected) {
  float error = 0, energy = 0;
  for (int i = 0; i < kVocab; i++)
    error += (found[i] - expected[i]) * (found[i] - expected[i]), energy += expected[i] * expected[i];
  return std::sqrt(error / energy);
}

}  // namespace

int main() {
  const char* names[] = {"bf16", "int8", "int4", "uniform_int4"};
  const Kernels& portable = kernels_named("portable");
  const std::vector<float> unquantized = decode_plainly({portable, 1, Format::bf16, false});
  int num_failed = 0;
  for (Format format : {Format::bf16, Format::int8, Format::int4, Format::uniform_int4})
    for (bool is_8bit : {false, true}) {
      const std::vector<float> reference = decode_plainly({portable, 1, format, is_8bit});
      const float loss = relative_error(reference, unquantized);
      for (const Kernels* kernels : supported_kernels()) {
        RandomModel model(*kernels, 3, format, is_8bit);
        const std::vector<float> logits = decode_tree(model);
        const bool is_exact = logits == decode_plainly({*kernels, 1, format, is_8bit});
        const float error = relative_error(logits, reference);
        const bool is_good = is_exact && error < 0.03f && model.finds_best(logits) &&
                             loss < (format <= Format::int8 ? 0.04f : 0.3f);
        std::printf("%s %s %s, %s KV: %s, %.5f from portable, which is %.5f from bf16\n",
                    is_good ? "ok" : "FAILED", kernels->name, names[int(format)], is_8bit ? "8-bit" : "fp16",
                    is_exact ? "exact" : "inexact", error, loss);
        num_failed += !is_good;
      }
    }
  return num_failed != 0;
}
