// y = x / (1 - rate) where a hash of (seed, row, column) says so, and x * 0 elsewhere, so that
// a NaN stays one, as it does in torch.
//
// The mask is never stored, and depends on neither the threads nor the instruction set. A task
// owns a block of rows.

#include <algorithm>

#include "matrix.h"
#include "pages.h"
#include "threads.h"

namespace iq::IQ_ISA {
namespace {

using Bits = uint32_t __attribute__((vector_size(4 * kLanes)));

constexpr int64_t kRows = 256;

// The output function of SplitMix64.
uint64_t row_key(uint64_t seed, uint64_t row) {
  uint64_t z = seed + row * 0x9e3779b97f4a7c15;
  z = (z ^ z >> 30) * 0xbf58476d1ce4e5b9;
  z = (z ^ z >> 27) * 0x94d049bb133111eb;
  return z ^ z >> 31;
}

// MurmurHash3's finaliser, with half of the key let in before each multiplication.
IQ_INLINE Bits hash(Bits columns, uint64_t key) {
  Bits z = columns + static_cast<uint32_t>(key);
  z = (z ^ z >> 16) * 0x85ebca6b + static_cast<uint32_t>(key >> 32);
  z = (z ^ z >> 13) * 0xc2b2ae35;
  return z ^ z >> 16;
}

}  // namespace

void dropout_forward(const IqDropout& call) {
  const int64_t seed = *row_of<const int64_t>(call.spec.seed, 0);
  const int64_t* owners = row_of<const int64_t>(call.spec.owners, 0);
  const uint32_t threshold = call.spec.rate * 0x1p32;
  const float scale = 1 / (1 - call.spec.rate);
  prefer_huge_pages({call.outputs.y});
  parallel_for(call.context.threads, ceil_div(call.inputs.x.rows, kRows), [&](int64_t task, int) {
    for (int64_t r = task * kRows; r < std::min(call.inputs.x.rows, (task + 1) * kRows); ++r) {
      const uint64_t key = row_key(seed, owners ? owners[r] : r);
      const float* x = row_of(call.inputs.x, r);
      float* y = row_of(call.outputs.y, r);
      for_vectors(
          call.inputs.x.cols, IQ_VECTOR_BODY(j, n) {
            const Bits columns = Bits(lane_numbers()) + static_cast<uint32_t>(j);
            store(y + j, load(x + j, n) * (hash(columns, key) >= threshold ? splat(scale) : Vec{}),
                  n);
          });
    }
  });
}

}  // namespace iq::IQ_ISA
