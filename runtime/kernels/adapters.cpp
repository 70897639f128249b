// LoRA. An adapter's rows go through two more products, whose result joins the sums of the model's own.
// Those products share no accumulator between rows either, so a row's bits do not depend on its batch.
#include <algorithm>

#include "model.h"

namespace foredraft {

static size_t addend_stride(const Matrix& m) { return round_up(m.outputs, kPanelOutputs) + 16; }

void Adapter::add(int product, LowRank factors) {
  const Matrix &down = factors.down, &up = factors.up;
  require(down.format == Format::bf16 && up.format == Format::bf16, "an adapter's matrices must be bf16");
  require(down.outputs == up.inputs && factors.input_scale.size() == size_t(down.inputs),
          "an adapter's matrices do not fit each other");
  factors.input_scale.resize(down.padded_inputs);
  by_product[product] = std::move(factors);
}

void Model::admit(const Adapter& adapter) {
  for (const auto& [index, factors] : adapter.by_product) {
    const ProductOp* op = size_t(index) < ops_.size() ? std::get_if<ProductOp>(&ops_[index]) : nullptr;
    require(op && factors.down.inputs == op->matrix.inputs && factors.up.outputs == op->matrix.outputs,
            "an adapter does not fit the model");
    const size_t rank = factors.up.padded_inputs;
    if (ones_.size() < rank) ones_.resize(rank, 1);
    reduced_.reserve(kMaxRows * rank * sizeof(float));
    addends_.reserve(kMaxRows * addend_stride(op->matrix) * sizeof(float));
    values_.reserve(kMaxRows * round_up(rank, size_t(4 * kChunkLines)) * sizeof(float));
    for (Region& scratch : scratch_) scratch.reserve(rank * sizeof(float));
  }
}

const float* const* Model::run_adapters(int index, const Product& own, const Slice& slice) {
  auto multiply = [&](const Product& p) {
    const int num_panels = count_of(p.matrix.outputs, kPanelOutputs);
    const Extent whole = {p.matrix.data, num_panels * p.matrix.panel_bytes};
    pool_->run(p.num_rows,
               [&](int row, int thread) { kernels_.prepare(p, row, scratch_[thread].data<float>()); });
    pool_->run(num_panels, [&](int panel, int) {
      kernels_.multiply(p, {whole, whole}, panel, 0, p.num_rows);
    });
  };

  addend_rows_.clear();
  for (int first = 0, end; first < slice.num_rows; first = end) {
    const Adapter* adapter = slice.adapters[first];
    for (end = first; end < slice.num_rows && slice.adapters[end] == adapter;) end++;
    if (!adapter || !adapter->by_product.count(index)) continue;
    const LowRank& factors = adapter->by_product.at(index);

    // The input is normalized as for the model's own product, but never quantized.
    Product down = own;
    down.matrix = factors.down, down.input_scale = factors.input_scale.data();
    down.bias = nullptr, down.output = Output::store, down.num_rows = end - first;
    down.source += first * own.source_stride;
    down.target = reduced_.data<float>(), down.target_width = factors.down.outputs;
    down.target_stride = factors.up.padded_inputs;
    std::fill_n(down.target, down.num_rows * down.target_stride, 0.0f);
    multiply(down);

    Product up = down;
    up.matrix = factors.up, up.input_scale = ones_.data(), up.norm_epsilon = -1;
    up.source = down.target, up.source_stride = down.target_stride;
    up.target_width = round_up(up.matrix.outputs, kPanelOutputs), up.target_stride = addend_stride(up.matrix);
    up.target = addends_.data<float>() + first * up.target_stride;
    multiply(up);

    addend_rows_.resize(slice.num_rows);
    for (int row = first; row < end; row++)
      addend_rows_[row] = addends_.data<float>() + row * up.target_stride;
  }
  return addend_rows_.empty() ? nullptr : addend_rows_.data();
}

}  // namespace foredraft
