// Describing a model, and its cache. forward.cpp runs it.
#include "model.h"

#include <algorithm>

namespace foredraft {

static ModelShape checked(ModelShape shape) {
  for (int count : {shape.num_layers, shape.num_heads, shape.num_kv_heads})
    require(count >= 1 && count <= 4096, "the number of layers or heads is out of range");
  require(shape.num_heads % shape.num_kv_heads == 0, "the KV heads do not divide the heads");
  require(shape.head_size >= 2 && shape.head_size <= kMaxHeadSize, "the head size is out of range");
  require(2 * shape.frequencies.size() == size_t(shape.head_size),
          "each pair of dimensions needs a frequency");
  return shape;
}

Model::Model(const Kernels& kernels, int num_threads, ModelShape shape)
    : kernels_(kernels),
      pool_(Pool::shared(num_threads)),
      shape_(checked(std::move(shape))),
      cache_(shape_.num_layers, shape_.num_kv_heads, shape_.head_size, shape_.is_8bit),
      scales_(kMaxRows * sizeof(float)),
      exact_(kMaxRows * kMaxExact * sizeof(float)),
      scratch_(num_threads) {}

int Model::add_buffer(int width) {
  require(width >= 1 && width <= 1 << 20, "a buffer's width is out of range");
  // Products read the padding, which stays zero. The odd line spreads rows over the cache.
  size_t stride = round_up(width, 128) + 16;
  buffers_.push_back({width, stride, Region(kMaxRows * stride * sizeof(float))});
  return int(buffers_.size()) - 1;
}

int Model::width_of(int buffer) const {
  require(buffer >= 0 && size_t(buffer) < buffers_.size(), "no such buffer");
  return buffers_[buffer].width;
}

void Model::add(EmbedOp op) {
  const Matrix& m = op.matrix;
  require(!has_selected_, "tokens must be embedded before rows are selected");
  require(m.format == Format::bf16 || (m.format == Format::int8 && m.group == m.padded_inputs),
          "an embedding must be bf16, or int8 without groups");
  require(m.outputs == shape_.vocab_size && m.inputs == width_of(op.target) &&
              op.scale.size() == size_t(m.inputs),
          "the embedding has the wrong shape");
  for (Region& scratch : scratch_) scratch.reserve(m.padded_inputs * sizeof(float));
  ops_.push_back(std::move(op));
}

int Model::add(ProductOp op) {
  const Matrix& m = op.matrix;
  require(m.inputs == width_of(op.source) && op.input_scale.size() == size_t(m.inputs),
          "a matrix does not fit its input");
  require(op.bias.empty() || op.bias.size() == size_t(m.outputs), "a bias does not fit its matrix");
  if (op.target == kLogits) {
    require(has_selected_ && op.output == Output::store && m.outputs == shape_.vocab_size,
            "the output head must follow the selection and span the vocabulary");
    has_logits_ = true;
  } else if (op.output == Output::swiglu) {
    require(m.outputs == round_up(2 * width_of(op.target), kPanelOutputs), "gates must fill whole panels");
  } else {
    require(m.outputs == width_of(op.target), "a matrix does not fit its output");
  }
  op.input_scale.resize(m.padded_inputs);
  if (!op.bias.empty()) op.bias.resize(round_up(m.outputs, kPanelOutputs));
  values_.reserve(kMaxRows * round_up(m.padded_inputs, 4 * kChunkLines) * sizeof(float));
  for (auto earlier = ops_.rbegin(); earlier != ops_.rend(); ++earlier)
    if (auto* product = std::get_if<ProductOp>(&*earlier)) {
      product->next = m;
      break;
    }
  sums_.reserve(kMaxRows * (m.padded_inputs / m.group) * sizeof(int32_t));
  for (Region& scratch : scratch_) scratch.reserve(m.padded_inputs * sizeof(float));
  const int index = op.index = int(ops_.size());
  ops_.push_back(std::move(op));
  return index;
}

void Model::add(AttentionOp op) {
  require(!has_selected_, "attention needs every row");
  require(op.layer >= 0 && op.layer < shape_.num_layers && op.window >= 0, "no such layer or window");
  require(width_of(op.source) == (shape_.num_heads + 2 * shape_.num_kv_heads) * shape_.head_size &&
              width_of(op.target) == shape_.num_heads * shape_.head_size,
          "attention does not fit its buffers");
  for (const auto* norm : {&op.query_norm, &op.key_norm})
    require(norm->empty() || norm->size() == size_t(shape_.head_size), "a norm does not fit the heads");
  ops_.push_back(std::move(op));
}

void Model::add(SelectOp op) {
  require(!has_selected_, "rows are selected already");
  for (int buffer : op.buffers) width_of(buffer);
  has_selected_ = true;
  ops_.push_back(std::move(op));
}

void Model::allocate_cache(int num_blocks) {
  auto turn = pool_->acquire();
  cache_.allocate(num_blocks);
}

void Model::read_block(int block, uint8_t* to, size_t size) {
  auto turn = pool_->acquire();
  require(size == block_bytes(), "the data is not the size of a block");
  std::memcpy(to, cache_.block(block), size);
}

void Model::write_block(int block, const uint8_t* from, size_t size) {
  auto turn = pool_->acquire();
  require(size == block_bytes(), "the data is not the size of a block");
  std::memcpy(cache_.block(block), from, size);
}

void Model::move_slots(const std::vector<int>& block_table, const std::vector<int>& sources, int start) {
  auto turn = pool_->acquire();
  int64_t end = int64_t(start) + int64_t(sources.size());
  bool is_in_place = true;
  require(start >= 0, "a slot is negative");
  for (size_t i = 0; i < sources.size(); i++) {
    require(sources[i] >= 0, "a slot is negative");
    end = std::max(end, int64_t(sources[i]) + 1);
    is_in_place &= size_t(sources[i]) == start + i;
  }
  cache_.check_table(block_table, end);
  if (is_in_place) return;
  pool_->run(cache_.num_heads(),
             [&](int head, int) { cache_.move_slots(head, block_table, sources, start); });
}

void Model::top_candidates(const float* logits, int num_rows, int width, int k, int32_t* ids,
                           float* probabilities) {
  require(k >= 1 && k <= width, "k must be from 1 to the width of the logits");
  auto turn = pool_->acquire();
  pool_->run(num_rows, [&](size_t row, int) {
    kernels_.top_candidates(logits + row * width, width, k, ids + row * k, probabilities + row * k);
  });
}

}  // namespace foredraft
