// Checks and memory, for the code that is compiled once.
#pragma once

#include <sys/mman.h>

#include <cstdint>
#include <new>
#include <stdexcept>
#include <utility>

namespace foredraft {

inline void require(bool condition, const char* message) {
  if (!condition) throw std::invalid_argument(message);
}

template <class T>
constexpr T count_of(T total, T size) {
  return (total + size - 1) / size;
}

template <class T>
constexpr T round_up(T value, T multiple) {
  return count_of(value, multiple) * multiple;
}

// Zeroed memory that costs nothing until it is touched. A large region gets huge pages where they exist.
class Region {
 public:
  Region() = default;
  explicit Region(size_t size) : size_(size) {
    size_t alignment = size >= kHugePage ? kHugePage : 64;
    mapped_ = size + alignment;
    base_ =
        mmap(nullptr, mapped_, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    if (base_ == MAP_FAILED) throw std::bad_alloc();
    data_ = reinterpret_cast<void*>(round_up<uintptr_t>(reinterpret_cast<uintptr_t>(base_), alignment));
#ifdef MADV_HUGEPAGE
    if (alignment == kHugePage) madvise(base_, mapped_, MADV_HUGEPAGE);
#endif
  }
  Region(Region&& other) noexcept { *this = std::move(other); }
  Region& operator=(Region&& other) noexcept {
    std::swap(base_, other.base_), std::swap(data_, other.data_);
    std::swap(size_, other.size_), std::swap(mapped_, other.mapped_);
    return *this;
  }
  ~Region() {
    if (base_) munmap(base_, mapped_);
  }

  // Growing drops the contents.
  void reserve(size_t size) {
    if (size > size_) *this = Region(size + size / 2);
  }

  template <class T = uint8_t>
  T* data() const {
    return static_cast<T*>(data_);
  }

 private:
  static constexpr size_t kHugePage = 2 << 20;
  void *base_ = nullptr, *data_ = nullptr;
  size_t size_ = 0, mapped_ = 0;
};

}  // namespace foredraft
