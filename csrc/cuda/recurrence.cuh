// The persistent recurrence: every step of both directions in one launch, for any cell.
//
//   forward    z = (w_ih x + b_ih) and (w_hh h' + b_hh)     h, memory = cell(z, memory')
//   backward   dh = dy + w_hhᵀ dz''                         dz, d_memory' = cell'(dh, d_memory)
//
// A prime marks the step before and two the step after. cuBLAS does the products with w_ih, and
// the weights' gradients, outside the loop.
//
// A block owns one direction of one sequence, and a thread one slot of one unit (cell.cuh).
// w_hh stays in registers and, for larger layers, partly in shared memory (resident.cuh). The
// memory stays in a register. h or dz is double-buffered in shared memory, so a step has one
// barrier. Going backward, spare blocks after those lay out the rows for cuBLAS meanwhile.
//
// A row of gates holds the slots that w_ih fills, for each direction, and then any others for each
// direction. So the input's products work on its first K * G * H columns, with no gaps.
//
// Limits: the weights must fit one multiprocessor; see recurrence.cu. wide.cuh takes over from
// there.
#pragma once

#include "prepare.cuh"
#include "resident.cuh"
#include "walk.cuh"

namespace iq {

// As iterqa_kernels/cuda/recurrence.py declares it. Its matrices have inner rows (rows.cuh).
struct RecurrenceScratch {
  IqTensor ends;       // [B] int64: see `inner_sequence`
  IqTensor compact;    // [tokens, I], for a compact layout: x going forward, dx going backward
  IqTensor d_gates;    // [R, K * 4H]; this and the rest are for backward alone
  IqTensor operands;   // [R, W], for the weights' gradients: see projections.py
  IqTensor gradients;  // [K * 4H, W]: the product of those two
};

// `call.saved` is whole, but that inference has no `cells`, and needs only the input's `gates`.
// Backward gets no weights in `call.inputs` but w_hh.
struct RecurrenceArguments {
  IqRecurrence call;
  RecurrenceScratch scratch;
};

struct BackwardArguments : RecurrenceArguments {
  IqTensor previous_h;  // [R, K * H]: those columns of `operands`
  Rows for_spare_blocks;
};

IQ_INLINE int directions_of(const IqRecurrence& call) {
  return call.inputs.weights[1].w_hh.data ? 2 : 1;
}

IQ_INLINE int hidden_of(const IqRecurrence& call) { return call.inputs.weights[0].w_hh.cols; }

// The jobs that fill `stacked` and `compact` for the input's product, and zero the padding of y.
inline Jobs input_jobs(const RecurrenceArguments& arguments) {
  const IqRecurrence& call = arguments.call;
  Jobs jobs;
  for (int k = 0; k < directions_of(call); ++k) {
    const IqTensor& w_ih = call.inputs.weights[k].w_ih;
    jobs.add(Copy{w_ih, window(call.saved.stacked, k * w_ih.rows, w_ih.rows, 0, w_ih.cols)});
  }
  jobs.add(Rows::gather(call.spec.layout, arguments.scratch.ends, call.inputs.x,
                        arguments.scratch.compact, call.outputs.y));
  return jobs;
}

// The columns of `operands` that the time loop fills.
inline IqTensor previous_h_of(const RecurrenceArguments& arguments) {
  const IqRecurrence& call = arguments.call;
  const IqTensor& operands = arguments.scratch.operands;
  return window(operands, 0, operands.rows, call.inputs.x.cols,
                directions_of(call) * hidden_of(call));
}

// The job that fills its other columns, and zeroes its padding and that of `d_gates`.
inline Rows operand_rows(const RecurrenceArguments& arguments) {
  const IqRecurrence& call = arguments.call;
  const RecurrenceScratch& scratch = arguments.scratch;
  const int ones = call.inputs.x.cols + directions_of(call) * hidden_of(call);
  return Rows::gather(call.spec.layout, scratch.ends, call.inputs.x, scratch.operands,
                      Rows::inner_padding(call.spec.layout, scratch.d_gates), ones);
}

// A slot's place in a row of gates, in blocks of H columns.
template <class Cell>
IQ_INLINE int place_of_slot(int slot, int direction, int directions) {
  if (slot < Cell::kGates) return direction * Cell::kGates + slot;
  return directions * Cell::kGates + direction * (kSlots - Cell::kGates) + slot - Cell::kGates;
}

enum Pass { kForward, kBackward };

// One direction's packed w_hh for a pass, in `saved.packed`.
template <class Matrix>
IQ_INLINE float4* packed_weights(const IqRecurrence& call, Pass pass, int direction) {
  const int index = pass * directions_of(call) + direction;
  return row_of<float4>(call.saved.packed, 0) +
         index * threads_for(hidden_of(call)) * Matrix::kQuads;
}

// Where a thread works. Threads past the last unit compute zeros, and touch no tensor.
template <class Cell>
struct Place : Cell {
  using Cell::slot;
  using Cell::unit;
  int hidden, directions, direction, b;
  bool is_real, leads;

  IQ_DEVICE explicit Place(const IqRecurrence& call) {
    hidden = hidden_of(call);
    directions = directions_of(call);
    direction = blockIdx.x & (directions - 1);
    b = blockIdx.x >> (directions - 1);
    is_real = unit < hidden;
    leads = is_real && slot == kLeadSlot;
  }

  // For a block that has only some of a layer's threads (wide.cuh). Its b is a tile of sequences.
  IQ_DEVICE Place(int hidden, int directions, int direction, int b, int thread)
      : Cell{{slot_of(thread), unit_of(thread)}},
        hidden(hidden),
        directions(directions),
        direction(direction),
        b(b),
        is_real(unit < hidden),
        leads(is_real && slot == kLeadSlot) {}

  IQ_DEVICE int unit_column() const { return direction * hidden + unit; }
  IQ_DEVICE int slot_column() const {
    return place_of_slot<Cell>(slot, direction, directions) * hidden + unit;
  }
  IQ_DEVICE bool has_input() const { return is_real && slot < Cell::kGates; }

  IQ_DEVICE float bias(const IqRecurrenceWeights& weights) const {
    const int block = recurrent_block<Cell>(slot);
    const float b_ih = has_input() ? read(weights.b_ih, slot * hidden + unit) : 0.0f;
    return b_ih + (is_real && block >= 0 ? read(weights.b_hh, block * hidden + unit) : 0.0f);
  }

  // This unit's element of a state [K * B, H]; zero if the state is absent.
  template <class T>
  IQ_DEVICE float state(const IqTensor& tensor, int row) const {
    return is_real && tensor.data ? to_float(row_of<T>(tensor, row)[unit]) : 0.0f;
  }

  template <class T>
  IQ_DEVICE float initial_memory(const IqRecurrence& call, int row) const {
    return state<T>(Cell::kHasMemory ? call.inputs.c0 : call.inputs.h0, row);
  }

  template <class T>
  IQ_DEVICE void set_state(const IqTensor& tensor, int row, float value) const {
    if (leads && tensor.data) store(row_of<T>(tensor, row) + unit, value);
  }
};

// Room for kUnitsOf units of a cell, with up to kHeld quads of each thread's weights in registers.
template <class CellOf, int kUnitsOf, int kHeld = kAllQuads>
struct Bucket {
  using Cell = CellOf;
  static constexpr int kUnits = kUnitsOf;
  static constexpr int kThreads = threads_for(kUnits);
  static constexpr int kAhead = kUnits <= 80 ? 2 : 1;  // a longer step hides a load by itself
  // The largest have no registers for a second set of inputs, and their product hides the first.
  static constexpr int kAheadBackward = kUnits <= 128 ? kAhead : 0;
  using Forward = Resident<kGateWays, kUnits, Cell::kGates, kThreads, kHeld>;
  using Backward = Resident<kUnitWays, Cell::kGates * kUnits, 4, kThreads, kHeld>;
  static_assert(kUnits % 4 == 0 && Forward::kQuads == Backward::kQuads);

  template <class Matrix, int kWidth>
  struct Shared {
    typename Matrix::Overflow overflow;
    alignas(16) float vector[2][kWidth];
    Itinerary itinerary;
    int state_row;

    // Only the warps that own real units are launched, so some of `vector` has no other writer.
    IQ_DEVICE void start(const RecurrenceArguments& arguments, const Place<Cell>& me, Pass pass) {
      const IqLayout& layout = arguments.call.spec.layout;
      itinerary.plan(layout, arguments.scratch.ends, me.b, me.direction != pass);
      if (threadIdx.x == 0) state_row = me.direction * layout.batch + me.b;
#pragma unroll 1
      for (int i = threadIdx.x; i < kWidth; i += blockDim.x) vector[0][i] = vector[1][i] = 0.0f;
      __syncthreads();
    }
  };
  using ForwardShared = Shared<Forward, kThreads / kSlots>;
  struct BackwardShared : Shared<Backward, kThreads> {
    float initial_memory[kThreads / kSlots];
  };
  static_assert(sizeof(BackwardShared) >= sizeof(ForwardShared));
};

template <class T, class Shape>
__global__ void __launch_bounds__(Shape::kThreads, 1)
    recurrence_forward(const __grid_constant__ RecurrenceArguments arguments) {
  if (!can_hold<typename Shape::BackwardShared>()) return __trap();
  using Matrix = typename Shape::Forward;
  auto& shared = *static_cast<typename Shape::ForwardShared*>(shared_memory());
  const IqRecurrence& call = arguments.call;
  const Place<typename Shape::Cell> me(call);
  shared.start(arguments, me, kForward);

  const float bias = me.bias(call.inputs.weights[me.direction]);
  float h = me.template state<T>(call.inputs.h0, shared.state_row);
  float memory = me.template initial_memory<T>(call, shared.state_row);
  if (me.leads) shared.vector[0][me.unit] = h;
  const Matrix w_hh(packed_weights<Matrix>(call, kForward, me.direction), shared.overflow);

  const Column<T> gates(call.saved.gates, me.slot_column());
  const Column<T> y(call.outputs.y, me.unit_column());
  const Column<float> cells(call.saved.cells, me.unit_column());
  const bool saves_slot = me.is_real && call.saved.cells.data;
  const bool saves_memory = me.leads && saves_slot;

  const auto fetch = [&](Row row, Row) { return gates.load_if(me.has_input(), row.inner); };
  const auto step = [&](const Visit& visit, T product) {
    const float input = to_float(product) + bias;
    float4 sums = me.start(input);
    w_hh.multiply(shared.vector[visit.parity], sums);
    const float own = me.forward(sums, input, memory, h);
    if (me.leads) shared.vector[visit.parity ^ 1][me.unit] = h;
    gates.store_if(saves_slot, visit.row.inner, own);
    cells.store_if(saves_memory, visit.row.inner, memory);
    y.store_if(me.leads, visit.row.outer, h);
    __syncthreads();
  };
  walk<Shape::kAhead>(shared.itinerary, fetch, step);

  me.template set_state<T>(call.outputs.hn, shared.state_row, h);
  me.template set_state<T>(call.outputs.cn, shared.state_row, memory);
}

template <class T, class Shape>
__global__ void __launch_bounds__(Shape::kThreads, 1)
    recurrence_backward(const __grid_constant__ BackwardArguments arguments) {
  if (!can_hold<typename Shape::BackwardShared>()) return __trap();
  using Cell = typename Shape::Cell;
  using Matrix = typename Shape::Backward;
  const IqRecurrence& call = arguments.call;
  const RecurrenceScratch& scratch = arguments.scratch;
  const uint32_t recurrences = call.spec.layout.batch * directions_of(call);
  if (blockIdx.x >= recurrences) {
    const uint32_t warp = (blockIdx.x - recurrences) * warp_count() + warp_index();
    return arguments.for_spare_blocks.perform<BitsOf<T>>(warp);
  }

  auto& shared = *static_cast<typename Shape::BackwardShared*>(shared_memory());
  const Place<Cell> me(call);
  shared.start(arguments, me, kBackward);
  const Itinerary& itinerary = shared.itinerary;
  const int64_t& length = itinerary.outer.length;
  const auto state = [&](const IqTensor& tensor) {
    return me.template state<T>(tensor, shared.state_row);
  };

  const Column<T> gates(call.saved.gates, me.slot_column());
  const Column<float> cells(call.saved.cells, me.unit_column());
  const Column<T, uint64_t> d_y(call.d_outputs.y, me.unit_column());
  const Column<T> d_gates(scratch.d_gates, me.slot_column());
  const Column<T> previous_h(arguments.previous_h, me.unit_column());
  // unit_total adds up a unit's four lanes, so one of them brings in the outputs' gradients.
  const bool has_d_y = me.leads && call.d_outputs.y.data;
  const bool writes_h = me.leads && arguments.previous_h.data;
  const int block = recurrent_block<Cell>(me.slot);
  const bool feeds_w_hh = Cell::kGates == kSlots || block >= 0;

  if (me.slot == kLeadSlot) {
    shared.initial_memory[me.unit] = me.template initial_memory<T>(call, shared.state_row);
  }
  float exposed = 0.0f;
  if (length) exposed = me.exposed(cells.load_if(me.is_real, itinerary.row_of_visit(0).inner));
  float d_memory = state(call.d_outputs.cn);
  float d_hn = me.leads ? state(call.d_outputs.hn) : 0.0f;
  const Matrix w_hh(packed_weights<Matrix>(call, kBackward, me.direction), shared.overflow);

  struct Inputs {
    T own, d_y;
    float previous_memory;
  };
  const auto fetch = [&](Row row, Row earlier_row) {
    return Inputs{gates.load_if(me.is_real, row.inner), d_y.load_if(has_d_y, row.outer),
                  cells.load_if(me.is_real, earlier_row.inner)};
  };
  const auto step = [&](const Visit& visit, const Inputs& inputs) {
    float4 sums = make_float4(d_hn, 0.0f, 0.0f, 0.0f);
    d_hn = 0.0f;
    w_hh.multiply(shared.vector[visit.parity], sums);
    sums.x += to_float(inputs.d_y);
    const float previous = visit.is_last ? shared.initial_memory[me.unit] : inputs.previous_memory;
    const Slopes slopes = me.slopes(to_float(inputs.own), exposed, previous);
    exposed = me.exposed(previous);
    // At the first visit this lands in the step's own row, where the next store replaces it.
    previous_h.store_if(writes_h, visit.row_before.inner, slopes.h);
    const float d_own = slopes.backward(unit_total(sums), d_memory);
    if (feeds_w_hh) shared.vector[visit.parity ^ 1][Cell::kGates * me.unit + block] = d_own;
    d_gates.store_if(me.is_real, visit.row.inner, d_own);
    __syncthreads();
  };
  walk<Shape::kAheadBackward>(shared.itinerary, fetch, step);

  // This product comes first, so that the rest can have the weights' registers.
  float d_h0 = 0.0f;
  if (call.d_inputs.h0.data) {
    float4 sums = make_float4(d_hn, 0.0f, 0.0f, 0.0f);
    w_hh.multiply(shared.vector[length % 2], sums);
    d_h0 = unit_total(sums) + (Cell::kHasMemory ? 0.0f : d_memory);
  }
  me.template set_state<T>(call.d_inputs.h0, shared.state_row, d_h0);
  me.template set_state<T>(call.d_inputs.c0, shared.state_row, d_memory);
  if (writes_h && length) {
    store(previous_h.at(itinerary.row_of_visit(length - 1).inner), state(call.inputs.h0));
  }
}

}  // namespace iq
