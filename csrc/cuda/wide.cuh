// The wide recurrence: one launch for each step of both directions, for any cell.
//
//   forward    z = (w_ih x + b_ih) and (w_hh h' + b_hh)     h, memory = cell(z, memory')
//   backward   dh = dy + w_hhᵀ dz''                         dz, d_memory' = cell'(dh, d_memory)
//
// The equations, the saved buffers and the products round the loop are those of recurrence.cuh.
// But w_hh fits no multiprocessor here, so it stays in L2 and every step reads it again.
//
// A block owns eight units of one direction of a tile of sixteen sequences. All its warps multiply
// for the whole tile (streamed.cuh). Then each takes two of the sequences through the cell, with a
// lane for each slot of each unit (cell.cuh). Between steps the memory, and h or dz, wait in global
// memory as float32. The latter is double-buffered, so no block reads what another writes in the
// same launch, and none waits for another.
//
// Each pass starts by sorting the sequences, longest first, so those that a step still visits are
// the first of their tile. A block multiplies only 4 or 8 if that covers them, and returns at once
// if there are none. The host never reads a length: it launches `layout.steps` steps.
//
// At batch 32, two directions of 256 units make 128 blocks, about one for each multiprocessor of an
// H100. Those of 512 units make 256, and with 128 registers a thread they still all run at once.
//
// Limits: kWideUnits hidden units, so that a tile of h fits the shared memory of any GPU.
#pragma once

#include "recurrence.cuh"
#include "streamed.cuh"

namespace iq {

constexpr int kWideUnits = 512;
constexpr int kOwned = kTile / kTileWarps;  // the sequences that a warp takes through the cell
constexpr int kSortedTogether = 256;        // since the sort's work grows with the square of this

// `workspace` is float32, and wide.cu divides it up.
struct WideArguments : RecurrenceArguments {
  IqTensor workspace;
};

// The vector is h going forward, and dz in the order G unit + block going backward.
template <class Cell, Pass kPass>
using WideMatrix = std::conditional_t<kPass == kForward, Streamed<kGateWays, Cell::kGates, true>,
                                      Streamed<kUnitWays, 4, false>>;

// A sequence in the sorted order. Those that only fill up the last tile have a length of -1.
struct alignas(16) Sorted {
  Row first;
  int b, length;
};

// What both passes give a step. It is far smaller than the call, since every launch copies it.
struct WideStep {
  int step;  // counted from each sequence's first visit in this pass
  int batch, hidden, directions;
  int groups;       // of a vector; see streamed.cuh
  Row step_stride;  // from one token's row to the next, unless there are `step_offsets`
  const int64_t* step_offsets;
  const float4* weights;
  Sorted* sorted;                 // [tiles * kTile]
  float *vectors, *next_vectors;  // [tiles][K] tiles, with zeros after a vector's last element
  float* memory;                  // [tiles][K][kTile][H in whole warps]; d_memory going backward
  float* biases;                  // [K][threads_for(H)], going forward
  IqTensor gates, cells;

  IQ_INLINE int blocks_per_tile() const { return ceil_div(hidden, kUnitsPerWarp); }

  // The row of a sequence's i-th step in a direction.
  IQ_DEVICE Row row_at(const Sorted& sequence, int i, int direction) const {
    const uint32_t t = direction ? sequence.length - 1 - i : i;
    const Row& first = sequence.first;
    if (step_offsets) {
      const uint32_t offset = step_offsets[t];
      return {first.outer + offset, first.inner + offset};
    }
    return {first.outer + t * step_stride.outer, first.inner + t * step_stride.inner};
  }
};

struct WideStart : WideStep {
  RecurrenceArguments arguments;
};

struct WideForward : WideStep {
  IqRecurrenceOutputs outputs;
};

struct WideBackward : WideStep {
  int closes;  // 1 if a visit after a sequence's last takes the initial state's gradients, or 0
  IqTensor d_y, d_gates, previous_h;
  IqTensor d_hn, h0, initial_memory, d_h0, d_c0;
};

// Where a thread works: it is number `thread` of the layer, for one direction of tile b.
template <class Cell, Pass kPass>
struct WidePlace : Place<Cell> {
  using Matrix = WideMatrix<Cell, kPass>;
  const WideStep& at;
  const int thread;

  IQ_DEVICE WidePlace(const WideStep& at, int direction, int tile, int thread)
      : Place<Cell>(at.hidden, at.directions, direction, tile, thread), at(at), thread(thread) {}

  // The place in a step, where all warps of a block have the same units.
  static IQ_DEVICE WidePlace in_step(const WideStep& at) {
    const uint32_t blocks = at.blocks_per_tile(), tile = blockIdx.x / blocks;
    return WidePlace(at, tile & (at.directions - 1), tile >> (at.directions - 1),
                     blockIdx.x % blocks * kWarp + lane_index());
  }

  IQ_DEVICE Sorted sequence(int v) const { return at.sorted[this->b * kTile + v]; }
  IQ_DEVICE int state_row(const Sorted& sequence) const {
    return this->direction * at.batch + sequence.b;
  }

  // How many of the tile's vectors to multiply, to cover the sequences that are longer than this.
  // A whole warp must ask together, which also brings all sixteen into L1 for later.
  IQ_DEVICE int count_longer_than(int length) const {
    const unsigned longer =
        __ballot_sync(kAllLanes, sequence(lane_index() % kTile).length > length);
    return (longer & 0x100) ? kTile : (longer & 0x10) ? 8 : longer ? 4 : 0;
  }

  IQ_DEVICE Matrix w_hh() const {
    return Matrix(at.weights, this->direction * at.blocks_per_tile() + thread / kWarp, at.groups);
  }

  IQ_DEVICE float& summed_bias() const {
    return at.biases[this->direction * threads_for(at.hidden) + thread];
  }

  IQ_DEVICE float& memory(int v) const {
    return at.memory[(first_vector() + v) * round_up(at.hidden, kUnitsPerWarp) + this->unit];
  }

  IQ_DEVICE float* tile_in(float* vectors) const {
    return vectors + first_vector() * (at.groups * Matrix::kGroup);
  }

 private:
  IQ_DEVICE int64_t first_vector() const {
    return int64_t(this->b * at.directions + this->direction) * kTile;
  }
};

// Sequence b's place in the sorted order, which is stable. A whole warp must ask together.
IQ_DEVICE int sorted_place(const IqLayout& layout, int b) {
  const int first = b / kSortedTogether * kSortedTogether;
  const int count = min(kSortedTogether, int(layout.batch) - first);
  const int64_t own = Sequence(layout, b).length;
  int before = 0;
#pragma unroll 1
  for (int i = lane_index(); i < count; i += kWarp) {
    const int64_t other = Sequence(layout, first + i).length;
    before += other > own || (other == own && first + i < b);
  }
  return first + lane_sum(before);
}

// Fills the workspace before the first step, and hands an empty sequence's initial state on as its
// final one. A block owns one direction of one sequence, or of one spare place in the last tile.
template <class Cell, Pass kPass>
__global__ void __launch_bounds__(kTileThreads) wide_start(const __grid_constant__ WideStart at) {
  using Matrix = WideMatrix<Cell, kPass>;
  const IqRecurrence& call = at.arguments.call;
  const IqLayout& layout = call.spec.layout;
  const int direction = blockIdx.x & (at.directions - 1), b = blockIdx.x >> (at.directions - 1);
  const bool exists = b < at.batch;
  int place = b;
  Sorted sequence{{}, b, -1};
  if (exists) {
    const Sequence outer(layout, b), inner = inner_sequence(layout, at.arguments.scratch.ends, b);
    sequence = {{uint32_t(outer.first), uint32_t(inner.first)}, b, int(outer.length)};
    place = sorted_place(layout, b);
  }
  if (direction == 0 && threadIdx.x == 0) at.sorted[place] = sequence;

  const int tile = place / kTile, v = place % kTile, row = direction * at.batch + b;
  const auto state = [&](const IqTensor& tensor, int unit) {
    return exists && unit < at.hidden ? read(tensor, row, unit) : 0.0f;
  };
  const WidePlace<Cell, kPass> block(at, direction, tile, 0);
#pragma unroll 1
  for (int i = threadIdx.x; i < at.groups * Matrix::kGroup; i += kTileThreads) {
    const int index = Matrix::index_of(v, i);
    block.tile_in(at.vectors)[index] = kPass == kForward ? state(call.inputs.h0, i) : 0.0f;
    block.tile_in(at.next_vectors)[index] = 0.0f;
  }

  const IqTensor& initial = Cell::kHasMemory ? call.inputs.c0 : call.inputs.h0;
#pragma unroll 1
  for (int thread = threadIdx.x; thread < threads_for(at.hidden); thread += kTileThreads) {
    const WidePlace<Cell, kPass> me(at, direction, tile, thread);
    if (kPass == kForward && b == 0) me.summed_bias() = me.bias(call.inputs.weights[direction]);
    if (me.slot != kLeadSlot) continue;
    const float memory = state(kPass == kForward ? initial : call.d_outputs.cn, me.unit);
    me.memory(v) = memory;
    if (kPass == kForward && me.is_real && sequence.length == 0) {
      write(call.outputs.hn, row, me.unit, state(call.inputs.h0, me.unit));
      write(call.outputs.cn, row, me.unit, memory);
    }
  }
}

// Going forward, eight lanes read each element of h, so the block first copies its tile here.
struct WideForwardShared {
  static constexpr int kQuadsPerThread = kTile * kWideUnits / 4 / kTileThreads;
  float4 tile[kQuadsPerThread * kTileThreads];
  TileTotals totals;

  // All loads are in flight before the first store. A barrier must follow.
  IQ_DEVICE void copy(const float* source, int groups, int count) {
    static_assert(kTileThreads % (kTile * kGateWays) == 0, "a thread's quads are of one vector");
    if (threadIdx.x / kGateWays % kTile >= count) return;
    const int quads = groups * kTile * kGateWays;
    float4 loaded[kQuadsPerThread];
#pragma unroll
    for (int k = 0; k < kQuadsPerThread; ++k) {
      const int i = k * kTileThreads + threadIdx.x;
      loaded[k] = reinterpret_cast<const float4*>(source)[min(i, quads - 1)];
    }
#pragma unroll
    for (int k = 0; k < kQuadsPerThread; ++k) {
      const int i = k * kTileThreads + threadIdx.x;
      if (i < quads) tile[i] = loaded[k];
    }
  }
};
static_assert(sizeof(WideForwardShared) <= 48 * 1024, "more would need an opt-in at every launch");

template <class T, class Cell>
__global__ void __launch_bounds__(kTileThreads, 2)
    wide_forward(const __grid_constant__ WideForward at) {
  using Matrix = WideMatrix<Cell, kForward>;
  auto& shared = *static_cast<WideForwardShared*>(shared_memory());
  const auto me = WidePlace<Cell, kForward>::in_step(at);
  const int count = me.count_longer_than(at.step);
  if (count == 0) return;
  Matrix w_hh = me.w_hh();
  shared.copy(me.tile_in(at.vectors), at.groups, count);
  __syncthreads();
  float4 sums[kTile] = {};
  w_hh.multiply(shared.tile, count, sums);

  // The cell's inputs arrive while the warps add up their sums.
  const Column<T> gates(at.gates, me.slot_column());
  const float bias = me.summed_bias();
  struct Inputs {
    Sorted sequence;
    Row row;
    T product;
    float memory;
  } owned[kOwned] = {};
#pragma unroll
  for (int k = 0; k < kOwned; ++k) {
    const int v = k * kTileWarps + warp_index();
    Inputs& inputs = owned[k];
    inputs.sequence = me.sequence(v);
    if (at.step >= inputs.sequence.length) continue;
    inputs.row = at.row_at(inputs.sequence, at.step, me.direction);
    inputs.product = gates.load_if(me.has_input(), inputs.row.inner);
    inputs.memory = me.memory(v);
  }
  shared.totals.share(sums, count, [&](const float4& own) { return me.total(own); });
  __syncthreads();

  const Column<T> y(at.outputs.y, me.unit_column());
  const Column<float> cells(at.cells, me.unit_column());
  const bool saves = me.is_real && at.cells.data;
#pragma unroll
  for (int k = 0; k < kOwned; ++k) {
    const int v = k * kTileWarps + warp_index();
    auto [sequence, row, product, memory] = owned[k];
    if (at.step >= sequence.length) break;
    const float recurrent = recurrent_block<Cell>(me.slot) >= 0 ? shared.totals.total(v) : 0.0f;
    const float z = to_float(product) + bias + recurrent;
    float h;
    const float own = me.forward(me.start(z), z, memory, h);
    if (me.leads) {
      me.tile_in(at.next_vectors)[Matrix::index_of(v, me.unit)] = h;
      me.memory(v) = memory;
    }
    gates.store_if(saves, row.inner, own);
    cells.store_if(saves && me.leads, row.inner, memory);
    y.store_if(me.leads, row.outer, h);
    if (at.step + 1 == sequence.length) {
      me.template set_state<T>(at.outputs.hn, me.state_row(sequence), h);
      me.template set_state<T>(at.outputs.cn, me.state_row(sequence), memory);
    }
  }
}

// A tile of dz would not fit shared memory. Only two lanes want each element, and read it from L2.
template <class T, class Cell>
__global__ void __launch_bounds__(kTileThreads, 2)
    wide_backward(const __grid_constant__ WideBackward at) {
  using Matrix = WideMatrix<Cell, kBackward>;
  auto& totals = *static_cast<TileTotals*>(shared_memory());
  const auto me = WidePlace<Cell, kBackward>::in_step(at);
  const int count = me.count_longer_than(at.step - at.closes);
  if (count == 0) return;
  float4 sums[kTile] = {};
  me.w_hh().multiply(reinterpret_cast<const float4*>(me.tile_in(at.vectors)), count, sums);

  // The cell's inputs arrive while the warps add up their sums.
  const Column<T> gates(at.gates, me.slot_column());
  const Column<float> cells(at.cells, me.unit_column());
  const Column<T, uint64_t> d_y(at.d_y, me.unit_column());
  struct Inputs {
    Sorted sequence;
    uint32_t row;
    T own, d_y;
    float memory, previous_memory, d_memory;
  } owned[kOwned] = {};
#pragma unroll
  for (int k = 0; k < kOwned; ++k) {
    const int v = k * kTileWarps + warp_index();
    Inputs& inputs = owned[k];
    inputs.sequence = me.sequence(v);
    inputs.d_memory = me.memory(v);
    const int i = inputs.sequence.length - 1 - at.step;  // the forward pass's step
    if (i < 0) continue;
    const Row row = at.row_at(inputs.sequence, i, me.direction);
    const Row earlier_row = at.row_at(inputs.sequence, max(i - 1, 0), me.direction);
    inputs.row = row.inner;
    inputs.own = gates.load_if(me.is_real, row.inner);
    inputs.d_y = d_y.load_if(me.leads && at.d_y.data, row.outer);
    inputs.memory = cells.load_if(me.is_real, row.inner);
    inputs.previous_memory = cells.load_if(me.is_real, earlier_row.inner);
  }
  totals.share(sums, count, [](const float4& own) { return unit_quarter(own); });
  __syncthreads();

  const Column<T> d_gates(at.d_gates, me.slot_column());
  const Column<T> previous_h(at.previous_h, me.unit_column());
  const bool writes_h = me.leads && at.previous_h.data;
  const int block = recurrent_block<Cell>(me.slot);
#pragma unroll
  for (int k = 0; k < kOwned; ++k) {
    const int v = k * kTileWarps + warp_index();
    const Inputs& inputs = owned[k];
    const int i = inputs.sequence.length - 1 - at.step, state_row = me.state_row(inputs.sequence);
    if (i < -at.closes) break;
    const auto state = [&](const IqTensor& tensor) {
      return me.template state<T>(tensor, state_row);
    };
    // The unit's four lanes are added up, so one of them brings in the outputs' gradients.
    const float d_hn = at.step == 0 && me.leads ? state(at.d_hn) : 0.0f;
    const float d_h = sum_over_slots(totals.total(v) + d_hn + to_float(inputs.d_y));
    float d_memory = inputs.d_memory;
    if (i < 0) {
      me.template set_state<T>(at.d_h0, state_row, d_h + (Cell::kHasMemory ? 0.0f : d_memory));
      me.template set_state<T>(at.d_c0, state_row, d_memory);
      continue;
    }
    const float previous = i == 0 ? state(at.initial_memory) : inputs.previous_memory;
    const Slopes slopes = me.slopes(to_float(inputs.own), me.exposed(inputs.memory), previous);
    const float d_own = slopes.backward(d_h, d_memory);
    if (me.is_real && block >= 0) {
      me.tile_in(at.next_vectors)[Matrix::index_of(v, Cell::kGates * me.unit + block)] = d_own;
    }
    if (me.leads) me.memory(v) = d_memory;
    d_gates.store_if(me.is_real, inputs.row, d_own);
    if (writes_h && i == 0) store(previous_h.at(inputs.row), state(at.h0));
    if (writes_h && at.step > 0) {
      store(previous_h.at(at.row_at(inputs.sequence, i + 1, me.direction).inner), slopes.h);
    }
  }
}

}  // namespace iq
