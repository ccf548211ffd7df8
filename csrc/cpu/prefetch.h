// Cache lines that a kernel will need soon.
//
// A burst of prefetches stalls the core once its miss buffers are full. Queued here and handed to a
// product, they go out one at a time between its multiply-adds, and cost next to nothing.
#pragma once

#include <algorithm>

#include "rows.h"

namespace iq::IQ_ISA {

class Upcoming {
  static constexpr int kCapacity = 4096;  // 256 KB: more would push the product's own data from L2

  using Addresses = uint64_t __attribute__((vector_size(32)));  // written four at a time

  const float* lines_[kCapacity + 3];
  int first_ = 0, last_ = 0;

 public:
  struct Lines {
    const float *const *next = nullptr, *const *end = nullptr;
  };

  // The row may be null. What does not fit is dropped.
  IQ_INLINE void add(const float* row, int64_t size) {
    if (!row || last_ >= kCapacity) return;
    const uintptr_t address = reinterpret_cast<uintptr_t>(row);
    const int count = std::min<uint64_t>((address % 64 + 4 * size + 63) / 64, kCapacity - last_);
    Addresses addresses = address + Addresses{0, 64, 128, 192};
    for (int i = 0; i < count; i += 4, addresses += 256) {
      std::memcpy(lines_ + last_ + i, &addresses, sizeof addresses);
    }
    last_ += count;
  }

  // The first `size` floats of each of a row's slots.
  IQ_INLINE void add(const float* row, int64_t slots, int64_t stride, int64_t size) {
    if (size == stride) return add(row, slots * size);
    for (int64_t slot = 0; slot < slots; ++slot) add(row + slot * stride, size);
  }

  void add(const Rows& rows, int64_t count, int64_t size) {
    for (int64_t r = 0, run; r < count; r += run) {  // rows that touch go as one
      run = 1;
      while (rows.stride == size && r + run < count && rows.place(r + run) == rows.place(r) + run)
        ++run;
      add(rows[r], run * size);
    }
  }

  int size() const { return last_ - first_; }

  // How many lines each of so many takers should take.
  int share(int takers) const { return size() && takers ? (size() + takers - 1) / takers : 0; }

  // The oldest lines, at most `count`. They stay valid until the next `add`.
  Lines take(int count) {
    const Lines taken{lines_ + first_, lines_ + first_ + std::min(count, size())};
    first_ = taken.end - lines_;
    if (first_ == last_) first_ = last_ = 0;
    return taken;
  }
};

}  // namespace iq::IQ_ISA
