// The LSTM cell, spread over four lanes:
//
//   i, f, o = sigmoid(z_i, z_f, z_o)    g = tanh(z_g)    c = f c' + i g    h = o tanh(c)
//
// A warp owns eight hidden units, and each lane one gate of one unit: lane = 8 gate + unit.
// A unit's four lanes trade gates by shuffle, and all four keep its state.
#pragma once

#include "primitives.cuh"

namespace iq {

enum Gate { kInput, kForget, kCandidate, kOutput, kGates };
constexpr int kUnitsPerWarp = kWarp / kGates;

IQ_INLINE constexpr int threads_for(int units) { return round_up(kGates * units, kWarp); }
IQ_DEVICE int gate_of(int thread) { return thread % kWarp / kUnitsPerWarp; }
IQ_DEVICE int unit_of(int thread) {
  return thread / kWarp * kUnitsPerWarp + thread % kUnitsPerWarp;
}

// The sum over a unit's four lanes, with the same bits in each. The shuffles overlap.
IQ_DEVICE float sum_over_gates(float x) {
  const float a = IQ_FROM_LANE_XOR(x, kUnitsPerWarp);
  const float b = IQ_FROM_LANE_XOR(x, 2 * kUnitsPerWarp);
  const float c = IQ_FROM_LANE_XOR(x, 3 * kUnitsPerWarp);
  return (x + a) + (b + c);
}

// What a step's backward pass can work out before its gradient arrives.
struct CellSlopes {
  float h;
  float forget;
  float h_by_c;  // dh / dc
  float by_z;    // dh / dz in the output gate's lane, dc / dz in the others
};

struct Cell {
  const int gate = gate_of(threadIdx.x);
  const int unit = unit_of(threadIdx.x);
  const float gain = gate == kCandidate ? 2.0f : 1.0f;

  IQ_DEVICE float activate(float z) const { return squash(z, gain); }

  // Takes this lane's activated gate, advances c, and returns h.
  IQ_DEVICE float forward(float own, float& c) const {
    const float i = from_gate(own, kInput);
    const float g = from_gate(own, kCandidate);
    const float f = from_gate(own, kForget);
    const float o = from_gate(own, kOutput);
    c = fmaf(f, c, i * g);
    return o * fast_tanh(c);
  }

  IQ_DEVICE CellSlopes slopes(float own, float tanh_c, float previous_c) const {
    const float partner = IQ_FROM_LANE_XOR(own, kCandidate * kUnitsPerWarp);  // i <-> g
    const float f = from_gate(own, kForget);
    const float o = from_gate(own, kOutput);
    const float factor = gate == kForget ? previous_c : gate == kOutput ? tanh_c : partner;
    const float own_by_z = (1.0f - own) * (own + (gain - 1.0f));  // s (1 - s), or 1 - g²
    return {o * tanh_c, f, o * fmaf(-tanh_c, tanh_c, 1.0f), factor * own_by_z};
  }

  // Takes d_c back one step, and returns the gradient of this lane's z.
  IQ_DEVICE float backward(const CellSlopes& slopes, float d_h, float& d_c) const {
    d_c = fmaf(d_h, slopes.h_by_c, d_c);
    const float d_z = (gate == kOutput ? d_h : d_c) * slopes.by_z;
    d_c *= slopes.forget;
    return d_z;
  }

 private:
  IQ_DEVICE float from_gate(float own, Gate source) const {
    return __shfl_sync(kAllLanes, own, source * kUnitsPerWarp + threadIdx.x % kUnitsPerWarp);
  }
};

}  // namespace iq
