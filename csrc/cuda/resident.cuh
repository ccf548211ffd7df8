// A weight matrix that stays on chip for a whole sequence, and multiplies a vector in shared
// memory.
//
// Several lanes split the vector among them. Each multiplies its part into three or four sums, so
// one read of shared memory feeds as many multiply-adds, and shuffles add up the parts:
//
//   outputs   ways   a lane's part   its sum a                  added up by
//   gates     4      lane / 8        Cell::block_of(slot, a)    the cell
//   units     16     lane / 2        unit ^ 2a                  unit_total
//
// Because the order of the sums depends on the lane, every shuffle sends a fixed register.
// A thread's weights go by element and then by sum, in quads of four floats: the last quads in
// registers and any others in shared memory. `Pack` in prepare.cuh lays them out beforehand.
#pragma once

#include "cell.cuh"

namespace iq {

constexpr int kGateWays = 4;
constexpr int kUnitWays = 16;
constexpr int kAllQuads = INT_MAX;

IQ_DEVICE int part_of(int thread, int ways) { return thread % kWarp / (kWarp / ways); }

// Where element i of a part lies in the vector. Parts take turns, four elements at a time while
// that many are left, so that a warp's reads are wide and free of bank conflicts.
IQ_DEVICE int position_of(int ways, int slice, int part, int i) {
  return i < slice / 4 * 4 ? (i / 4 * ways + part) * 4 + i % 4 : i * ways + part;
}

// A quarter of this lane's unit's total. The unit's other three lanes get the rest.
IQ_DEVICE float unit_quarter(const float4& sums) {
  const float y = IQ_FROM_LANE_XOR(sums.y, 2);
  const float z = IQ_FROM_LANE_XOR(sums.z, 4);
  const float w = IQ_FROM_LANE_XOR(sums.w, 6);
  return (sums.x + y) + (z + w);
}

IQ_DEVICE float unit_total(const float4& sums) { return sum_over_slots(unit_quarter(sums)); }

// A thread keeps up to kHeld quads in registers.
template <int kWaysOf, int kInputs, int kSumsOf, int kThreads, int kHeld>
struct Resident {
  static constexpr int kWays = kWaysOf, kSums = kSumsOf;
  static constexpr int kSlice = ceil_div(kInputs, kWays);
  static constexpr int kQuads = ceil_div(kSlice * kSums, 4);  // packed as [warp][quad][lane]
  static constexpr int kInRegisters = kHeld < kQuads ? kHeld : kQuads;
  static constexpr int kInShared = kQuads - kInRegisters;
  static_assert(kSums == 3 || kSums == 4);

  struct Overflow {
    float4 weights[kInShared ? kInShared * kThreads : 1];
  };

  float4 held[kInRegisters ? kInRegisters : 1];
  float4* const overflow;  // only this thread touches its share, so it needs no barrier

  IQ_DEVICE Resident(const float4* packed, Overflow& shared)
      : overflow(shared.weights + (kInShared ? threadIdx.x : 0)) {
    packed += warp_index() * kQuads * kWarp + lane_index();
#pragma unroll 8
    for (int i = 0; i < kInShared; ++i) overflow[i * kThreads] = packed[i * kWarp];
#pragma unroll
    for (int i = 0; i < kInRegisters; ++i) held[i] = packed[(kInShared + i) * kWarp];
  }

  // `vector` is aligned to 16 bytes, and finite up to kWays * kSlice elements.
  IQ_DEVICE void multiply(const float* vector, float4& sums) const {
    const int part = part_of(threadIdx.x, kWays);
    const auto four = [&](int group) {
      return *reinterpret_cast<const float4*>(vector + 4 * (group * kWays + part));
    };
    constexpr int kRolled = kInShared / kSums, kGroups = kSlice / 4, kRest = kSlice % 4;
    // Unrolled, this loop's reads would all be issued early, and push weights out of registers.
#pragma unroll 1
    for (int group = 0; group < kRolled; ++group) {
      add<4>(sums, four(group), [&](int k) { return overflow[(group * kSums + k) * kThreads]; });
    }
#pragma unroll
    for (int group = kRolled; group < kGroups; ++group) {
      add<4>(sums, four(group), [&](int k) { return quad(group * kSums + k); });
    }
    const auto one = [&](int i) {
      return i < kRest ? vector[(4 * kGroups + i) * kWays + part] : 0;
    };
    add<kRest>(sums, make_float4(one(0), one(1), one(2), 0.0f),
               [&](int k) { return quad(kGroups * kSums + k); });
  }

 private:
  IQ_DEVICE float4 quad(int k) const {
    return k < kInShared ? overflow[k * kThreads] : held[k - kInShared];
  }

  // Multiplies the first kCount elements of x by their weights, which start at quads(0).
  template <int kCount, class Quads>
  static IQ_DEVICE void add(float4& sums, const float4& x, Quads quads) {
    const auto needed = [&](int k) { return 4 * k < kCount * kSums ? quads(k) : zero4(); };
    const float4 weights[] = {needed(0), needed(1), needed(2), needed(3)};
    if constexpr (kCount > 0) add_element<0>(sums, x.x, weights);
    if constexpr (kCount > 1) add_element<kSums>(sums, x.y, weights);
    if constexpr (kCount > 2) add_element<2 * kSums>(sums, x.z, weights);
    if constexpr (kCount > 3) add_element<3 * kSums>(sums, x.w, weights);
  }

  template <int kFirst>
  static IQ_DEVICE void add_element(float4& sums, float x, const float4* weights) {
    sums.x = fmaf(x, weight<kFirst>(weights), sums.x);
    sums.y = fmaf(x, weight<kFirst + 1>(weights), sums.y);
    sums.z = fmaf(x, weight<kFirst + 2>(weights), sums.z);
    if constexpr (kSums == 4) sums.w = fmaf(x, weight<kFirst + 3>(weights), sums.w);
  }

  template <int k>
  static IQ_DEVICE float weight(const float4* weights) {
    const float4& four = weights[k / 4];
    return k % 4 == 0 ? four.x : k % 4 == 1 ? four.y : k % 4 == 2 ? four.z : four.w;
  }
};

}  // namespace iq
