// A weight matrix that stays on chip for a whole sequence, and multiplies a vector in shared
// memory.
//
// Several lanes split the vector among them. Each multiplies its part into four outputs, so one
// read of shared memory feeds four multiply-adds, and shuffles add up the parts:
//
//   outputs      ways   a lane's part    its output a    then
//   gates        4      lane / 8         gate ^ a        gate_total
//   units        16     lane / 2         unit ^ 2a       unit_total
//
// Because the order of the outputs depends on the lane, every shuffle sends a fixed register.
// A thread holds one float4 for each element of its part: the last ones in registers and any
// others in shared memory. `Pack` in chores.cuh lays the weights out in that order beforehand.
#pragma once

#include "cell.cuh"

namespace iq {

constexpr int kGateWays = 4;
constexpr int kUnitWays = 16;

IQ_DEVICE int part_of(int thread, int ways) { return thread % kWarp / (kWarp / ways); }

// Where element i of a part lies in the vector. Parts take turns, four elements at a time while
// that many are left, so that a warp's reads are wide and free of bank conflicts.
IQ_DEVICE int position_of(int ways, int slice, int part, int i) {
  return i < slice / 4 * 4 ? (i / 4 * ways + part) * 4 + i % 4 : i * ways + part;
}

IQ_DEVICE float gate_total(const float4& sums) {
  const float y = IQ_FROM_LANE_XOR(sums.y, kUnitsPerWarp);
  const float z = IQ_FROM_LANE_XOR(sums.z, 2 * kUnitsPerWarp);
  const float w = IQ_FROM_LANE_XOR(sums.w, 3 * kUnitsPerWarp);
  return (sums.x + y) + (z + w);
}

IQ_DEVICE float unit_total(const float4& sums) {
  const float y = IQ_FROM_LANE_XOR(sums.y, 2);
  const float z = IQ_FROM_LANE_XOR(sums.z, 4);
  const float w = IQ_FROM_LANE_XOR(sums.w, 6);
  return sum_over_gates((sums.x + y) + (z + w));
}

template <int kWaysOf, int kInputs, int kThreads, int kInRegisters>
struct Resident {
  static constexpr int kWays = kWaysOf;
  static constexpr int kSlice = ceil_div(kInputs, kWays);
  static constexpr int kPacked = kSlice * kThreads;  // float4s, as [warp][element][lane]
  static constexpr int kInShared = kSlice - kInRegisters;
  static_assert(kInRegisters >= 0 && kInShared >= 0);

  struct Overflow {
    float4 weights[kInShared ? kInShared * kThreads : 1];
  };

  float4 held[kInRegisters ? kInRegisters : 1];
  float4* const overflow;  // only this thread touches its share, so it needs no barrier

  IQ_DEVICE Resident(const float4* packed, Overflow& shared)
      : overflow(shared.weights + (kInShared ? threadIdx.x : 0)) {
    packed += warp_index() * kSlice * kWarp + lane_index();
#pragma unroll 8
    for (int i = 0; i < kInShared; ++i) overflow[i * kThreads] = packed[i * kWarp];
#pragma unroll
    for (int i = 0; i < kInRegisters; ++i) held[i] = packed[(kInShared + i) * kWarp];
  }

  // `vector` is aligned to 16 bytes, and finite up to kWays * kSlice elements.
  IQ_DEVICE void multiply(const float* vector, float4& sums) const {
    const int part = part_of(threadIdx.x, kWays);
    constexpr int kRolled = kInShared / 4 * 4;
    // Unrolled, this loop's reads would all be issued early, and push weights out of registers.
#pragma unroll 1
    for (int i = 0; i < kRolled; i += 4) {
      multiply_four(vector, part, i, sums, [&](int k) { return overflow[k * kThreads]; });
    }
    const auto weights = [&](int k) {
      return k < kInShared ? overflow[k * kThreads] : held[k - kInShared];
    };
#pragma unroll
    for (int i = kRolled; i + 4 <= kSlice; i += 4) multiply_four(vector, part, i, sums, weights);
#pragma unroll
    for (int i = kSlice / 4 * 4; i < kSlice; ++i) {
      add_scaled(sums, vector[position_of(kWays, kSlice, part, i)], weights(i));
    }
  }

 private:
  template <class Weights>
  static IQ_DEVICE void multiply_four(const float* vector, int part, int i, float4& sums,
                                      Weights weights) {
    const float4 x = *reinterpret_cast<const float4*>(vector + i * kWays + 4 * part);
    add_scaled(sums, x.x, weights(i));
    add_scaled(sums, x.y, weights(i + 1));
    add_scaled(sums, x.z, weights(i + 2));
    add_scaled(sums, x.w, weights(i + 3));
  }
};

}  // namespace iq
