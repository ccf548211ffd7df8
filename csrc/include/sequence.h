// The one addressing rule for grids, ragged rows and packed sequences, on both devices.
#pragma once

#include "iterqa.h"

#ifdef __CUDACC__
#define IQ_INLINE __host__ __device__ __forceinline__
#else
#define IQ_INLINE inline __attribute__((always_inline))
#endif

namespace iq {

// Row r of a tensor whose elements are T.
template <class T = float>
IQ_INLINE T* row_of(const IqTensor& tensor, int64_t r) {
  return static_cast<T*>(tensor.data) + r * tensor.stride;
}

// The rows of sequence b: tokens [0, length), then padding up to extent.
struct Sequence {
  int64_t first, step_stride;
  const int64_t* step_offsets;
  const uint8_t* mask;
  int64_t length, extent;

  IQ_INLINE Sequence(const IqLayout& layout, int64_t b) {
    const int64_t* starts = row_of<const int64_t>(layout.starts, 0);
    const int64_t* lengths = row_of<const int64_t>(layout.lengths, 0);
    first = starts ? starts[b] : b * layout.batch_stride;
    step_stride = layout.step_stride;
    step_offsets = row_of<const int64_t>(layout.step_offsets, 0);
    mask = row_of<const uint8_t>(layout.mask, 0);
    extent = starts ? starts[b + 1] - first : layout.steps;
    const int64_t limit = extent < layout.steps ? extent : layout.steps;
    length = lengths ? lengths[b] : limit;
    length = length < 0 ? 0 : length > limit ? limit : length;
    if (step_offsets) extent = length;
  }

  IQ_INLINE int64_t row(int64_t t) const {
    return first + (step_offsets ? step_offsets[t] : t * step_stride);
  }

  // The row that a recurrence visits at the given step. Direction 1 starts at the last token.
  IQ_INLINE int64_t row_at(int64_t step, int direction) const {
    return row(direction ? length - 1 - step : step);
  }

  IQ_INLINE bool is_real(int64_t t) const { return t < length && (!mask || mask[row(t)]); }
};

}  // namespace iq
