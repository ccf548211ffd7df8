// What every cell shares. A hidden unit has four slots of pre-activations, and a lane for each.
//
// A warp owns eight units: lane = 8 slot + unit. A unit's four lanes trade values by shuffle.
//
// A cell (see cells/) derives from `Lane`, and states:
//
//   kGates               the blocks of H rows in its weights. w_ih fills the first kGates slots
//   kCommon              w_hh adds to the first kCommon of those, and fills the slots after them
//   kHasMemory           whether it has a state c besides h. If not, its "memory" is h itself
//   block_of(slot, a)    the block of w_hh that a lane multiplies into its sum a (resident.cuh)
//   start(input)         a lane's sums before that product
//   total(sums)          the sum over the four lanes for this lane's slot, if w_hh adds to that
//   forward(...)         from the sums after w_hh to what the lane saves, the new memory and h
//   exposed(memory)      what `slopes` needs of a step's own memory
//   slopes(...)          a step's derivatives, from what was saved
#pragma once

#include "primitives.cuh"

namespace iq {

constexpr int kSlots = 4;
constexpr int kUnitsPerWarp = kWarp / kSlots;
constexpr int kLeadSlot = 2;  // its lane holds the unit's state, and reads and writes for it

IQ_INLINE constexpr int threads_for(int units) { return round_up(kSlots * units, kWarp); }
IQ_DEVICE int slot_of(int thread) { return thread % kWarp / kUnitsPerWarp; }
IQ_DEVICE int unit_of(int thread) {
  return thread / kWarp * kUnitsPerWarp + thread % kUnitsPerWarp;
}

// The block of w_hh and b_hh that adds to a slot, or -1.
template <class Cell>
IQ_INLINE constexpr int recurrent_block(int slot) {
  static_assert(2 * Cell::kGates - Cell::kCommon == kSlots);
  if (slot < Cell::kCommon) return slot;
  return slot < Cell::kGates ? -1 : slot - Cell::kGates + Cell::kCommon;
}

// The value of the lane whose slot is this one's ^ `bits`.
#define IQ_FROM_SLOT_XOR(value, bits) IQ_FROM_LANE_XOR(value, (bits) * ::iq::kUnitsPerWarp)

// The sum over a unit's four lanes, with the same bits in each. The shuffles overlap.
IQ_DEVICE float sum_over_slots(float x) {
  const float a = IQ_FROM_SLOT_XOR(x, 1);
  const float b = IQ_FROM_SLOT_XOR(x, 2);
  const float c = IQ_FROM_SLOT_XOR(x, 3);
  return (x + a) + (b + c);
}

// What a step's backward pass can work out before its gradient arrives.
struct Slopes {
  float h;
  float h_by_memory;
  float memory_by_previous;  // by the memory of the step before
  float by_own;              // the memory's slope by this lane's slot, or h's if it bypasses
  bool bypasses_memory;

  // Takes d_memory back one step, and returns the gradient of this lane's slot.
  IQ_DEVICE float backward(float d_h, float& d_memory) const {
    d_memory = fmaf(d_h, h_by_memory, d_memory);
    const float d_own = (bypasses_memory ? d_h : d_memory) * by_own;
    d_memory *= memory_by_previous;
    return d_own;
  }
};

struct Lane {
  const int slot = slot_of(threadIdx.x);
  const int unit = unit_of(threadIdx.x);

  IQ_DEVICE float from_slot(float own, int source) const {
    return __shfl_sync(kAllLanes, own, source * kUnitsPerWarp + threadIdx.x % kUnitsPerWarp);
  }
};

}  // namespace iq
