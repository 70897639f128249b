// A model as a list of operations on buffers of rows, and the forward pass that runs the list.
#pragma once

#include <map>
#include <memory>
#include <variant>
#include <vector>

#include "cache.h"
#include "kernels.h"
#include "pool.h"

namespace foredraft {

// What a LoRA adapter adds to one product: up * down * input.
struct LowRank {
  Matrix down, up;
  std::vector<float> input_scale;
};

struct Adapter {
  void add(int product, LowRank factors);
  std::map<int, LowRank> by_product;  // By the product's place among the model's operations.
};

// As `Segment` in foredraft_runtime.engine.runner.
struct Segment {
  std::vector<int> token_ids, block_table, parents;
  int start, num_logits;
  const Adapter* adapter;
};

// The target that stands for the array that a pass returns.
constexpr int kLogits = -1;

// Looks tokens up among a matrix's outputs.
struct EmbedOp {
  int target;
  Matrix matrix;
  std::vector<float> scale;
};

struct ProductOp {
  int source, target;
  Matrix matrix;
  std::vector<float> input_scale, bias;
  float norm_epsilon;
  Output output;
  int index = 0;     // Its place among the operations.
  Matrix next = {};  // The next product's, which the threads start to fetch as they finish this one.
};

// Stores the rows' keys and values in a layer of the cache, then attends.
struct AttentionOp {
  int source, target, layer, window;
  std::vector<float> query_norm, key_norm;
  float norm_epsilon;
};

// Drops the rows whose logits nobody wants, from these buffers and from the rest of the pass.
struct SelectOp {
  std::vector<int> buffers;
};

struct ModelShape {
  int vocab_size, num_layers, num_heads, num_kv_heads, head_size;
  std::vector<float> frequencies;  // Of the rotary embedding.
  bool is_8bit;
};

// Every method checks its arguments, and throws std::invalid_argument before it changes anything.
class Model {
 public:
  Model(const Kernels& kernels, int num_threads, ModelShape shape);

  int add_buffer(int width);
  void add(EmbedOp op);
  int add(ProductOp op);  // Returns its place among the operations.
  void add(AttentionOp op);
  void add(SelectOp op);

  size_t block_bytes() const { return cache_.block_bytes(); }
  void allocate_cache(int num_blocks);
  void read_block(int block, uint8_t* to, size_t size);
  void write_block(int block, const uint8_t* from, size_t size);
  void move_slots(const std::vector<int>& block_table, const std::vector<int>& sources, int start);

  void forward(const std::vector<Segment>& segments, float* logits, size_t num_logits, size_t width);
  void top_candidates(const float* logits, int num_rows, int width, int k, int32_t* ids,
                      float* probabilities);

 private:
  struct Buffer {
    int width;
    size_t stride;
    Region memory;
    float* row(int index) const { return memory.data<float>() + index * stride; }
  };

  // Up to kMaxRows rows that go through the operations together. This bounds the working memory.
  struct Slice {
    const Row* rows;
    const uint8_t* is_wanted;
    int num_rows;
    float* logits;
    const Adapter** adapters;  // For each row.
  };

  int width_of(int buffer) const;
  void append_rows(const Segment& segment);
  void admit(const Adapter& adapter);
  const float* const* run_adapters(int index, const Product& own, const Slice& slice);
  void plan_attention(const Slice& slice);
  void run(const EmbedOp& op, Slice& slice);
  void run(const ProductOp& op, Slice& slice);
  void run(const AttentionOp& op, Slice& slice);
  void run(const SelectOp& op, Slice& slice);

  const Kernels& kernels_;
  std::shared_ptr<Pool> pool_;
  ModelShape shape_;
  Cache cache_;
  std::vector<Buffer> buffers_;
  std::vector<std::variant<EmbedOp, ProductOp, AttentionOp, SelectOp>> ops_;
  bool has_selected_ = false, has_logits_ = false;

  // Working memory of a pass.
  std::vector<Row> rows_;
  std::vector<uint8_t> is_wanted_;
  std::vector<const Adapter*> adapters_;
  std::vector<const float*> addend_rows_;
  std::vector<float> ones_;
  Region reduced_, addends_;
  std::vector<float> rotary_;
  std::vector<Queries> queries_;
  std::vector<Remainders> remainders_ = std::vector<Remainders>(kMaxRows);
  size_t num_slots_ = 0;
  Region values_, scales_, sums_, exact_;
  std::vector<Region> scratch_;  // One for each thread.
};

}  // namespace foredraft
