// The GRU cell:
//
//   r, z = sigmoid(z_r, z_z)    n = tanh(n_x + r n_h)    h = (1 - z) n + z h'
//
// w_hh has no block for n_x, but no lane idles and no zero is multiplied: each of the four takes
// a quarter of h' into three sums. The lanes of r and n_x then both work out r, and the other two
// z, so the lane of n_x needs nothing more for n. It alone keeps h.
//
// The lanes save r, z, n and n_h.
#pragma once

#include "../cell.cuh"

namespace iq {

struct Gru : Lane {
  enum Slot { kReset, kUpdate, kCandidate, kRecurrent };
  static constexpr int kGates = 3, kCommon = 2;
  static constexpr bool kHasMemory = false;
  static_assert(kCandidate == kLeadSlot);

  // The gate that the lane works out, the other gate, and n_h.
  static constexpr int block_of(int slot, int a) { return a == 2 ? 2 : (slot ^ a) % 2; }

  IQ_DEVICE float4 start(float input) const {
    return make_float4(slot < kCommon ? input : 0.0f, 0.0f, slot == kRecurrent ? input : 0.0f, 0);
  }

  // The lanes of r and z get their own gate's sum, and the other two n_h.
  IQ_DEVICE float total(const float4& sums) const {
    const float gate = sums.x + IQ_FROM_SLOT_XOR(sums.y, 1);
    const float n_h = sums.z + IQ_FROM_SLOT_XOR(sums.z, 1);
    const bool is_gate = slot < kCommon;
    return (is_gate ? gate : n_h) + IQ_FROM_SLOT_XOR(is_gate ? n_h : gate, 2);
  }

  IQ_DEVICE float forward(const float4& sums, float input, float& memory, float& h) const {
    const float a = IQ_FROM_SLOT_XOR(sums.y, 1);
    const float b = IQ_FROM_SLOT_XOR(sums.x, 2);
    const float c = IQ_FROM_SLOT_XOR(sums.y, 3);
    const float n_h = sum_over_slots(sums.z);
    const float gate = fast_sigmoid((sums.x + a) + (b + c));
    const float z = IQ_FROM_SLOT_XOR(gate, 1);
    const float n = fast_tanh(fmaf(gate, n_h, input));
    h = memory = fmaf(1.0f - z, n, z * memory);
    return slot < kCommon ? gate : slot == kCandidate ? n : n_h;
  }

  static IQ_DEVICE float exposed(float h) { return h; }

  IQ_DEVICE Slopes slopes(float own, float h, float previous_h) const {
    const float r = from_slot(own, kReset);
    const float z = from_slot(own, kUpdate);
    const float n = from_slot(own, kCandidate);
    const float n_h = from_slot(own, kRecurrent);
    const float n_by_n_x = fmaf(-n, n, 1.0f);
    const float n_x_by_own = slot == kReset ? n_h * r * (1.0f - r) : slot == kRecurrent ? r : 1.0f;
    const float factor = slot == kUpdate ? (previous_h - n) * z : n_by_n_x * n_x_by_own;
    return {h, 1.0f, z, (1.0f - z) * factor, false};
  }
};

}  // namespace iq
