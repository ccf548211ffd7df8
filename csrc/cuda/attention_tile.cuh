// What one warp does with a tile of attention: four of its own tokens against eight others.
//
// Lanes lie along the width, four columns each, in panels of 128 columns. A product over a panel
// leaves 32 partial sums in every lane, and a butterfly turns them into one whole sum a lane:
//
//   lane = 8 * own token + other token
//
// The butterfly adds in the same order whichever side owns the tile, so both sides see the same
// bits of a score, and each can use the softmax statistics that the other has saved.
#pragma once

#include <type_traits>

#include "primitives.cuh"

namespace iq {

constexpr int kOwn = 4;
constexpr int kOthers = kWarp / kOwn;
constexpr int kPanel = 4 * kWarp;

IQ_DEVICE int own_slot() { return lane_index() / kOthers; }
IQ_DEVICE int other_slot() { return lane_index() % kOthers; }

// Four adjacent elements. kWide promises that the width, and every row's address, is a multiple
// of four of them. Elements from `count` on are not touched, and read as zero.
template <class T, bool kWide>
struct Quad {
  using Element = T;
  static constexpr bool kIsWide = kWide;
  struct alignas(4 * sizeof(T)) Vector {
    T x, y, z, w;
  };

  static IQ_DEVICE Vector fetch(const T* source, int count) {
    if constexpr (kWide) {
      Bits bits = {};
      if (count > 0) bits = *reinterpret_cast<const Bits*>(source);
      return reinterpret_cast<const Vector&>(bits);
    } else {
      return {count > 0 ? source[0] : T{}, count > 1 ? source[1] : T{}, count > 2 ? source[2] : T{},
              count > 3 ? source[3] : T{}};
    }
  }

  static IQ_DEVICE float4 load(const T* source, int count) {
    const Vector v = fetch(source, count);
    return make_float4(to_float(v.x), to_float(v.y), to_float(v.z), to_float(v.w));
  }

  static IQ_DEVICE void save(T* target, int count, const float4& values) {
    Vector v;
    store(&v.x, values.x);
    store(&v.y, values.y);
    store(&v.z, values.z);
    store(&v.w, values.w);
    if constexpr (kWide) {
      if (count > 0) *reinterpret_cast<Bits*>(target) = reinterpret_cast<const Bits&>(v);
    } else {
      if (count > 0) target[0] = v.x;
      if (count > 1) target[1] = v.y;
      if (count > 2) target[2] = v.z;
      if (count > 3) target[3] = v.w;
    }
  }

 private:
  using Bits = std::conditional_t<sizeof(T) == 4, float4, uint2>;
};

// A `Sequence` in three registers. Rows are counted in 32 bits, and elements in 64.
struct Text {
  const IqLayout& layout;
  uint32_t first_row;
  int length, extent;

  IQ_DEVICE Text(const IqLayout& layout, int b) : layout(layout) {
    const Sequence sequence(layout, b);
    first_row = sequence.first;
    length = sequence.length;
    extent = sequence.extent;
  }
};

// kCount consecutive tokens of a text.
template <int kCount>
struct Tokens {
  uint32_t step_stride, first_row;
  unsigned real;  // bit k: whether token k is real

  IQ_DEVICE Tokens(const Text& text, int first)
      : step_stride(text.layout.step_stride), first_row(text.first_row + first * step_stride) {
    const int k = lane_index() % kCount;
    const uint8_t* const mask = row_of<const uint8_t>(text.layout.mask, 0);
    const bool is_real = first + k < text.length && (!mask || mask[row(k)]);
    real = __ballot_sync(kAllLanes, is_real) & ((1u << kCount) - 1);
  }

  IQ_DEVICE uint32_t row(int k) const { return first_row + k * step_stride; }
  IQ_DEVICE bool is_real(int k) const { return real >> k & 1; }

  // Token k's element of a float32 or int32 tensor; `absent` for padding or without a tensor.
  template <class Value>
  IQ_DEVICE Value get(const IqTensor& tensor, int k, Value absent, int column = 0) const {
    return tensor.data && is_real(k) ? row_of<Value>(tensor, row(k))[column] : absent;
  }

  // This lane's columns of the panel, for token k ^ flip in rows[k]. Padding reads as zero.
  template <class Io>
  IQ_DEVICE void load(const IqTensor& tensor, int panel, float4 (&rows)[kCount],
                      int flip = 0) const {
    const int column = panel + 4 * lane_index();
    const int count = tensor.cols - column;
#pragma unroll
    for (int k = 0; k < kCount; ++k) {
      const auto* const source = row_of<typename Io::Element>(tensor, row(k ^ flip)) + column;
      rows[k] = Io::load(source, is_real(k ^ flip) ? count : 0);
    }
  }
};

// From a partial sum for each of the other tokens, to the sum over eight lanes for this lane's.
IQ_DEVICE float fold_others(float (&sums)[kOthers]) {
#pragma unroll
  for (int half = kOthers / 2; half; half /= 2) {
    const bool keeps_upper = lane_index() & half;
#pragma unroll
    for (int k = 0; k < half; ++k) {
      const float kept = keeps_upper ? sums[k + half] : sums[k];
      const float sent = keeps_upper ? sums[k] : sums[k + half];
      sums[k] = kept + IQ_FROM_LANE_XOR(sent, half);
    }
  }
  return sums[0];
}

// This lane's own token's row of `mine`, dotted with its other token's row of `theirs`.
template <class Io>
IQ_DEVICE float tile_dot(const Tokens<kOwn>& own, const IqTensor& mine,
                         const Tokens<kOthers>& others, const IqTensor& theirs) {
  float sums[kOthers] = {};
#pragma unroll 1
  for (int panel = 0; panel < int(mine.cols); panel += kPanel) {
    float4 a[kOwn], b[kOthers];
    own.load<Io>(mine, panel, a, own_slot());  // so that every lane keeps the sums of a[0]
    others.load<Io>(theirs, panel, b);
#pragma unroll
    for (int j = 0; j < kOthers; ++j) {
      const float kept = dot(a[0], b[j]) + IQ_FROM_LANE_XOR(dot(a[2], b[j]), 2 * kOthers);
      const float sent = dot(a[1], b[j]) + IQ_FROM_LANE_XOR(dot(a[3], b[j]), 2 * kOthers);
      sums[j] += kept + IQ_FROM_LANE_XOR(sent, kOthers);
    }
  }
  return fold_others(sums);
}

// Token `slot`'s row of `left` dotted with its row of `right`. It adds in tile_dot's order, so a
// softmax that has one winner gets a gradient of exactly zero.
template <class Io, int kCount>
IQ_DEVICE float row_dot(const Tokens<kCount>& tokens, const IqTensor& left, const IqTensor& right,
                        int slot) {
  float sums[kOthers] = {};
#pragma unroll 1
  for (int panel = 0; panel < int(left.cols); panel += kPanel) {
    float4 a[kCount], b[kCount];
    tokens.template load<Io>(left, panel, a);
    tokens.template load<Io>(right, panel, b);
#pragma unroll
    for (int k = 0; k < kCount; ++k) {
      float part = dot(a[k], b[k]);
      part += IQ_FROM_LANE_XOR(part, 2 * kOthers);
      sums[k] += part + IQ_FROM_LANE_XOR(part, kOthers);
    }
  }
  return __shfl_sync(kAllLanes, fold_others(sums), slot);
}

// A warp's running sums in shared memory, [kOwn][width], and the weights that feed them.
struct Accumulator {
  struct Weights {
    float4 of_other[kOthers];  // one component for each own token
    float4 of_sums;
  };
  static_assert(kOwn == 4);

  float4* sums;
  int quads;  // in a row

  IQ_DEVICE float4& at(int own, int column) const { return sums[own * quads + column / 4]; }

  IQ_DEVICE void clear() const {
#pragma unroll 1
    for (int column = 4 * lane_index(); column < 4 * quads; column += kPanel) {
#pragma unroll
      for (int i = 0; i < kOwn; ++i) at(i, column) = zero4();
    }
  }

  // sums = rescale * sums + weight * the others' rows. A lane gives its pair's weight, and its own
  // token's rescale. It touches only its own columns of the sums.
  template <class Io>
  IQ_DEVICE void add(Weights& shared, float weight, float rescale, const Tokens<kOthers>& others,
                     const IqTensor& theirs) const {
    __syncwarp();
    reinterpret_cast<float*>(shared.of_other + other_slot())[own_slot()] = weight;
    if (other_slot() == 0) reinterpret_cast<float*>(&shared.of_sums)[own_slot()] = rescale;
    __syncwarp();
#pragma unroll 1
    for (int panel = 0; panel + 4 * lane_index() < int(theirs.cols); panel += kPanel) {
      const int column = panel + 4 * lane_index();
      float4 rows[kOthers], total[kOwn] = {};
      others.load<Io>(theirs, panel, rows);
      const float4 kept = shared.of_sums;
      add_scaled(total[0], kept.x, at(0, column));
      add_scaled(total[1], kept.y, at(1, column));
      add_scaled(total[2], kept.z, at(2, column));
      add_scaled(total[3], kept.w, at(3, column));
#pragma unroll
      for (int j = 0; j < kOthers; ++j) {
        const float4 weights = shared.of_other[j];
        add_scaled(total[0], weights.x, rows[j]);
        add_scaled(total[1], weights.y, rows[j]);
        add_scaled(total[2], weights.z, rows[j]);
        add_scaled(total[3], weights.w, rows[j]);
      }
#pragma unroll
      for (int i = 0; i < kOwn; ++i) at(i, column) = total[i];
    }
  }
};

}  // namespace iq
