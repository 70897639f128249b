// The forward pass: how segments become rows, and how each operation is shared among the threads.
#include <algorithm>
#include <cmath>

#include "model.h"
#include "packing.h"

namespace foredraft {

void Model::append_rows(const Segment& segment) {
  const int64_t count = segment.token_ids.size(), end = segment.start + count;
  const std::vector<int>& parents = segment.parents;
  require(segment.start >= 0 && end <= 1 << 30, "a segment's start is out of range");
  require(segment.num_logits >= 0 && segment.num_logits <= count,
          "a segment asks for more logits than it has rows");
  require(int64_t(parents.size()) <= end, "a tree has more nodes than its sequence has slots");
  cache_.check_table(segment.block_table, end);
  if (segment.adapter && (adapters_.empty() || adapters_.back() != segment.adapter)) admit(*segment.adapter);
  adapters_.insert(adapters_.end(), count, segment.adapter);

  const int trunk = int(end - parents.size());
  std::vector<int> depths(parents.size());
  for (int node = 0; node < int(parents.size()); node++) {
    require(parents[node] >= -1 && parents[node] < node, "a node's parent must come before it");
    depths[node] = parents[node] < 0 ? 0 : depths[parents[node]] + 1;
  }
  for (int i = 0; i < count; i++) {
    int token = segment.token_ids[i], slot = segment.start + i, node = slot - trunk;
    require(token >= 0 && token < shape_.vocab_size, "a token id lies outside the vocabulary");
    const int* table = segment.block_table.data();
    if (node < 0) rows_.push_back({token, slot, slot, slot + 1, -1, nullptr, table});
    else rows_.push_back({token, slot, trunk + depths[node], trunk, node, parents.data(), table});
    is_wanted_.push_back(i >= count - segment.num_logits);
  }
}

void Model::forward(const std::vector<Segment>& segments, float* logits, size_t num_logits, size_t width) {
  auto turn = pool_->acquire();
  require(has_logits_, "the model has no output head");
  rows_.clear(), is_wanted_.clear(), adapters_.clear();
  for (const Segment& segment : segments) append_rows(segment);
  require(num_logits == size_t(std::count(is_wanted_.begin(), is_wanted_.end(), 1)) &&
              width == size_t(shape_.vocab_size),
          "the array for the logits has the wrong shape");

  // No row depends on a later one, so slices can run one after another.
  const size_t total = rows_.size(), num_slices = count_of<size_t>(total, kMaxRows);
  for (size_t i = 0; i < num_slices; i++) {
    size_t first = total * i / num_slices, end = total * (i + 1) / num_slices;
    Slice slice = {&rows_[first], &is_wanted_[first], int(end - first), logits, &adapters_[first]};
    plan_attention(slice);
    for (const auto& op : ops_)
      if (slice.num_rows) std::visit([&](const auto& known) { run(known, slice); }, op);
    logits += slice.num_rows * width;
  }
}

static size_t score_bytes(size_t num_slots) { return kMaxQueries * (num_slots + 16) * sizeof(float); }
static size_t page_list_bytes(size_t num_slots) {
  return (2 * num_slots / kBlockSize + 16) * sizeof(uint8_t*);
}

void Model::plan_attention(const Slice& slice) {
  const int half = shape_.head_size / 2, group = shape_.num_heads / shape_.num_kv_heads;
  rotary_.resize(size_t(slice.num_rows) * shape_.head_size);
  num_slots_ = 0;
  for (int row = 0; row < slice.num_rows; row++) {
    for (int i = 0; i < half; i++) {
      float angle = float(slice.rows[row].position) * shape_.frequencies[i];
      rotary_[row * 2 * half + i] = std::cos(angle);
      rotary_[row * 2 * half + half + i] = std::sin(angle);
    }
    num_slots_ = std::max<size_t>(num_slots_, round_up(slice.rows[row].slot + 1, kSpan));
  }
  for (Region& scratch : scratch_)
    scratch.reserve(score_bytes(num_slots_) + page_list_bytes(num_slots_) + num_slots_ * sizeof(int));

  queries_.clear();
  for (int first = 0, end; first < slice.num_rows; first = end) {
    for (end = first; end < slice.num_rows && slice.rows[end].block_table == slice.rows[first].block_table;)
      end++;
    // Queries that share a head share its loads, unless that would leave threads without work.
    int count = (end - first) * group, num_parts = count_of(count, kMaxQueries);
    if (end - first == slice.num_rows) {
      num_parts = std::max(num_parts, std::min(count, pool_->size() / shape_.num_kv_heads));
      int num_items = num_parts * shape_.num_kv_heads;
      if (num_items < 2 * pool_->size() && num_items % pool_->size() && count >= 8 * num_parts)
        num_parts *= 2;
    }
    for (int head = 0; head < shape_.num_kv_heads; head++)
      for (int part = 0; part < num_parts; part++) {
        int begin = count * part / num_parts;
        queries_.push_back({head, first * group + begin, count * (part + 1) / num_parts - begin});
      }
  }
}

void Model::run(const EmbedOp& op, Slice& slice) {
  pool_->run(slice.num_rows, [&](int row, int thread) {
    float *weights = scratch_[thread].data<float>(), *target = buffers_[op.target].row(row);
    unpack_output(kernels_, op.matrix, slice.rows[row].token, weights);
    for (int i = 0; i < op.matrix.inputs; i++) target[i] = weights[i] * op.scale[i];
  });
}

static Extent panels(const Matrix& m, int begin, int end) {
  return {m.data + begin * m.panel_bytes, (end - begin) * m.panel_bytes};
}

static Route route_of(const Pool& pool, const ProductOp& op, int panel, int thread) {
  auto share = [&](const Matrix& m) {
    int count = count_of(m.outputs, kPanelOutputs);
    return std::pair(pool.share_begin(count, thread), pool.share_begin(count, thread + 1));
  };
  auto [begin, end] = share(op.matrix);
  // Another thread's panels are taken from the last one backwards.
  if (panel < begin || panel >= end)
    return {panels(op.matrix, panel, panel + 1), panels(op.matrix, std::max(panel - 1, 0), panel)};
  auto [next_begin, next_end] = share(op.next);
  return {panels(op.matrix, begin, end), panels(op.next, next_begin, next_end)};
}

void Model::run(const ProductOp& op, Slice& slice) {
  const Matrix& m = op.matrix;
  const bool is_head = op.target == kLogits;
  Product product = {m,
                     op.input_scale.data(),
                     op.norm_epsilon,
                     op.bias.empty() ? nullptr : op.bias.data(),
                     op.output,
                     slice.num_rows,
                     is_head ? m.outputs : buffers_[op.target].width,
                     buffers_[op.source].row(0),
                     is_head ? slice.logits : buffers_[op.target].row(0),
                     buffers_[op.source].stride,
                     is_head ? size_t(m.outputs) : buffers_[op.target].stride,
                     values_.data(),
                     scales_.data<float>(),
                     sums_.data<int32_t>(),
                     exact_.data<float>(),
                     remainders_.data(),
                     nullptr};
  product.addends = run_adapters(op.index, product, slice);
  pool_->run(slice.num_rows,
             [&](int row, int thread) { kernels_.prepare(product, row, scratch_[thread].data<float>()); });

  // A band's inputs stay in the second-level cache while the weights stream past them.
  constexpr int kBandBytes = 512 << 10, kMinBandRows = 48;
  const int row_bytes = m.padded_inputs * (m.format == Format::bf16 ? 4 : 1);
  const int num_bands = count_of(slice.num_rows, std::max(kMinBandRows, kBandBytes / row_bytes));
  const int num_panels = count_of(m.outputs, kPanelOutputs);
  pool_->run(num_bands * num_panels, [&](int item, int thread) {
    int band = item / num_panels, first = slice.num_rows * band / num_bands;
    int panel = item % num_panels;
    Extent whole = panels(m, 0, num_panels);
    Route route = num_bands > 1 ? Route{whole, whole} : route_of(*pool_, op, panel, thread);
    kernels_.multiply(product, route, panel, first, slice.num_rows * (band + 1) / num_bands - first);
  });
}

void Model::run(const AttentionOp& op, Slice& slice) {
  Attention a = {};
  a.num_heads = shape_.num_heads, a.num_kv_heads = shape_.num_kv_heads, a.head_size = shape_.head_size;
  a.window = op.window, a.norm_epsilon = op.norm_epsilon;
  a.query_norm = op.query_norm.empty() ? nullptr : op.query_norm.data();
  a.key_norm = op.key_norm.empty() ? nullptr : op.key_norm.data();
  a.rows = slice.rows, a.rotary = rotary_.data();
  a.source = buffers_[op.source].row(0), a.source_stride = buffers_[op.source].stride;
  a.target = buffers_[op.target].row(0), a.target_stride = buffers_[op.target].stride;
  cache_.describe(op.layer, a);

  pool_->run(a.num_kv_heads, [&](int head, int) {
    for (int row = 0; row < slice.num_rows; row++) kernels_.store_kv(a, row, head);
  });
  pool_->run(int(queries_.size()), [&](int item, int thread) {
    uint8_t *scores = scratch_[thread].data(), *pages = scores + score_bytes(num_slots_);
    kernels_.attend(a, queries_[item],
                    {reinterpret_cast<float*>(scores), reinterpret_cast<const uint8_t**>(pages),
                     reinterpret_cast<int*>(pages + page_list_bytes(num_slots_))});
  });
}

void Model::run(const SelectOp& op, Slice& slice) {
  int num_kept = 0;
  for (int row = 0; row < slice.num_rows; row++) {
    if (!slice.is_wanted[row]) continue;
    if (row != num_kept)
      for (int index : op.buffers)
        std::copy_n(buffers_[index].row(row), buffers_[index].width, buffers_[index].row(num_kept));
    slice.adapters[num_kept++] = slice.adapters[row];
  }
  slice.num_rows = num_kept;
}

}  // namespace foredraft
