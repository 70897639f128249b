// The pool of KV blocks. kernels.h describes a block's pages.
#pragma once

#include <cstring>
#include <vector>

#include "kernels.h"
#include "support.h"

namespace foredraft {

class Cache {
 public:
  Cache(int num_layers, int num_kv_heads, int head_size, bool is_8bit)
      : head_size_(round_up(head_size, 16)),
        is_8bit_(is_8bit),
        num_kv_heads_(num_kv_heads),
        num_heads_(size_t(num_layers) * num_kv_heads),
        page_bytes_(kBlockSize * (is_8bit ? head_size_ + 4 : 2 * head_size_)),
        // With an even count, one head's pages in successive blocks would compete for the same cache sets.
        block_stride_((num_heads_ >= 32 ? num_heads_ | 1 : num_heads_) * 2 * page_bytes_) {}

  size_t block_bytes() const { return num_heads_ * 2 * page_bytes_; }

  void allocate(int num_blocks) {
    require(num_blocks >= 0, "the number of blocks is negative");
    if (size_t(num_blocks) > SIZE_MAX / 2 / block_stride_) throw std::bad_alloc();
    memory_ = Region(num_blocks * block_stride_);
    num_blocks_ = num_blocks;
  }

  uint8_t* block(int index) const {
    require(index >= 0 && index < num_blocks_, "a block lies outside the KV pool");
    return memory_.data() + index * block_stride_;
  }

  void check_table(const std::vector<int>& block_table, int64_t num_slots) const {
    require(num_slots <= int64_t(block_table.size()) * kBlockSize, "the block table is too short");
    for (int64_t i = 0; i * kBlockSize < num_slots; i++) block(block_table[i]);
  }

  void describe(int layer, Attention& attention) const {
    attention.padded_head_size = head_size_;
    attention.is_8bit = is_8bit_;
    attention.pages = memory_.data() + size_t(layer) * num_kv_heads_ * 2 * page_bytes_;
    attention.page_bytes = page_bytes_;
    attention.block_stride = block_stride_;
  }

  // Heads of all layers.
  int num_heads() const { return int(num_heads_); }

  // The slots are checked already.
  void move_slots(int head, const std::vector<int>& block_table, const std::vector<int>& sources,
                  int start) const {
    auto keys_of = [&](int slot) {
      return memory_.data() + block_table[slot / kBlockSize] * block_stride_ + head * 2 * page_bytes_;
    };
    for (int source : sources) {
      int target = start++;
      if (source == target) continue;
      auto move = is_8bit_ ? &Cache::move_entry<1> : &Cache::move_entry<2>;
      (this->*move)(keys_of(source), source % kBlockSize, keys_of(target), target % kBlockSize);
    }
  }

 private:
  template <int kBytes>
  void move_entry(const uint8_t* from, int source, uint8_t* to, int target) const {
    const int size = head_size_;
    for (int i = 0; i < size; i++)
      std::memmove(to + (i * kBlockSize + target) * kBytes, from + (i * kBlockSize + source) * kBytes,
                   kBytes);
    std::memmove(to + page_bytes_ + target * size * kBytes, from + page_bytes_ + source * size * kBytes,
                 size * kBytes);
    if (kBytes == 1)
      for (size_t steps : {size_t(kBlockSize * size), page_bytes_ + kBlockSize * size})
        std::memmove(to + steps + 4 * target, from + steps + 4 * source, 4);
  }

  int head_size_;
  bool is_8bit_;
  int num_kv_heads_;
  size_t num_heads_, page_bytes_, block_stride_;
  Region memory_;
  int num_blocks_ = 0;
};

}  // namespace foredraft
