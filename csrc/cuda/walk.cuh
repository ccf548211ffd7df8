// The time loop of a persistent kernel. It knows the layouts, and nothing of the cell.
//
// The rows of the next kSpan steps wait in shared memory, so a step pays one read for its
// address whatever the layout, and loads that run ahead need no bounds check.
#pragma once

#include "launch.cuh"

namespace iq {

// One column of a matrix. Only a caller's gradient can have rows 4 GB apart, and a wider Stride.
template <class T, class Stride = uint32_t>
struct Column {
  char* const data;
  const Stride stride;    // in bytes
  const uint32_t offset;  // in bytes; one register, where a pointer of its own would take two

  IQ_DEVICE Column(const IqTensor& tensor, uint32_t column)
      : data(row_of<char>(tensor, 0)),
        stride(tensor.stride * sizeof(T)),
        offset(column * sizeof(T)) {}

  IQ_DEVICE T* at(uint32_t row) const {
    return reinterpret_cast<T*>(data + (uint64_t(row) * stride + offset));
  }

  IQ_DEVICE T load_if(bool condition, uint32_t row) const {
    const T* const source = at(row);
    return condition ? *source : T{};
  }

  // The address and the value are worked out either way, so this is a predicate, not a branch.
  IQ_DEVICE void store_if(bool condition, uint32_t row, float x) const {
    T* const target = at(row);
    T rounded;
    store(&rounded, x);
    if (condition) *target = rounded;
  }
};

inline Failure check_rows(const IqTensor& tensor) {
  if (tensor.rows <= INT_MAX) return nullptr;
  return fail("a batch can have %d tokens; got %ld", INT_MAX, long(tensor.rows));
}

struct Itinerary {
  static constexpr int kSpan = 256;
  static constexpr int kBefore = 1;
  static constexpr int kAfter = 7;
  uint32_t rows[kBefore + kSpan + kAfter];
  // Kept here rather than in registers, which the weights need.
  Sequence sequence;
  bool reversed;

  // A barrier must follow.
  IQ_DEVICE void plan(const IqLayout& layout, int b, bool last_first) {
    if (threadIdx.x != 0) return;
    sequence = Sequence(layout, b);
    reversed = last_first;
  }

  // The row of a visit, counted from 0. Past either end, the row at that end repeats.
  IQ_DEVICE uint32_t row_of_visit(int visit) const {
    return sequence.row_at(max(min(visit, int(sequence.length) - 1), 0), reversed);
  }
};

// A step's place in the walk.
struct Visit {
  uint32_t row, row_before;
  int parity;  // 0 at the first visit
  bool is_last;
};

// Visits the real tokens of the planned sequence.
//
//   fetch(row, row_after)   loads a step's inputs
//   step(visit, inputs)     computes a step, and ends with a barrier; one precedes the first too
//
// Steps go in groups of kAhead, and each group starts by fetching all of the next one. A warp
// waits for its loads in bulk, so a ring that took one load a step would stall on the newest.
template <int kAhead, class Fetch, class Step>
IQ_DEVICE void walk(Itinerary& itinerary, Fetch fetch, Step step) {
  static_assert(2 * kAhead <= Itinerary::kAfter && Itinerary::kSpan % (2 * kAhead) == 0);
  const uint32_t* const rows = itinerary.rows + Itinerary::kBefore;
#pragma unroll 1
  for (int left = itinerary.sequence.length; left > 0; left -= Itinerary::kSpan) {
    const int count = min(left, Itinerary::kSpan);
#pragma unroll 1
    for (int i = threadIdx.x; i < Itinerary::kBefore + count + Itinerary::kAfter; i += blockDim.x) {
      const int done = itinerary.sequence.length - left;
      itinerary.rows[i] = itinerary.row_of_visit(done + i - Itinerary::kBefore);
    }
    __syncthreads();

    decltype(fetch(0, 0)) now[kAhead], next[kAhead];
#pragma unroll
    for (int k = 0; k < kAhead; ++k) next[k] = fetch(rows[k], rows[k + 1]);
#pragma unroll 1
    for (int first = 0; first < count; first += kAhead) {
#pragma unroll
      for (int k = 0; k < kAhead; ++k) {
        now[k] = next[k];
        next[k] = fetch(rows[first + kAhead + k], rows[first + kAhead + k + 1]);
      }
#pragma unroll
      for (int k = 0; k < kAhead; ++k) {
        const int i = first + k;
        if (k && i == count) break;
        step(Visit{rows[i], rows[i - 1], (kAhead == 1 ? i : k) % 2, i + 1 == left}, now[k]);
      }
    }
  }
}

}  // namespace iq
