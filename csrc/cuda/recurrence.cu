// The recurrence's entry points: they choose the cell and a bucket of hidden sizes, and launch.
//
//   forward    prepare, cuBLAS, forward
//   backward   backward, cuBLAS, spread
#include "cells/gru.cuh"
#include "cells/lstm.cuh"
#include "prepare.cuh"
#include "recurrence.cuh"

namespace iq {
namespace {

// A bucket's last number is the most that fits a thread's registers without a spill. The largest
// buckets are what a multiprocessor can hold.
template <class Body>
Failure with_shape(int64_t hidden, int64_t cell, Body body) {
  if (cell == IQ_GRU) {
    return with_first_fit<Bucket<Gru, 52>, Bucket<Gru, 80>, Bucket<Gru, 100>, Bucket<Gru, 128, 20>,
                          Bucket<Gru, 152, 14>>(hidden, body);
  }
  return with_first_fit<Bucket<Lstm, 32>, Bucket<Lstm, 52>, Bucket<Lstm, 64>, Bucket<Lstm, 80>,
                        Bucket<Lstm, 100, 21>, Bucket<Lstm, 120, 21>, Bucket<Lstm, 128, 20>,
                        Bucket<Lstm, 152, 15>>(hidden, body);
}

template <class Body>
Failure with_shape(const IqRecurrence& call, Body body) {
  return with_shape(hidden_of(call), call.spec.cell, body);
}

// Copies one direction's gradients, those that are wanted, out of the product that holds them all.
template <class Cell>
void add_weight_gradients(Jobs& jobs, const RecurrenceArguments& arguments, int direction) {
  const IqRecurrence& call = arguments.call;
  const IqRecurrenceWeights& d = call.d_inputs.weights[direction];
  const int hidden = hidden_of(call), directions = directions_of(call);
  const auto take = [&](const IqTensor& target, int column, int block, int slot, int count) {
    const int first = place_of_slot<Cell>(slot, direction, directions) * hidden;
    const int rows = count * hidden;
    jobs.add(Copy{window(arguments.scratch.gradients, first, rows, column, target.cols),
                  window(target, block * hidden, rows, 0, target.cols)});
  };
  const auto take_recurrent = [&](const IqTensor& target, int column) {
    take(target, column, 0, 0, Cell::kCommon);
    take(target, column, Cell::kCommon, Cell::kGates, kSlots - Cell::kGates);
  };
  const int inputs = call.inputs.x.cols, ones = inputs + directions * hidden;
  take(d.w_ih, 0, 0, 0, Cell::kGates);
  take(d.b_ih, ones, 0, 0, Cell::kGates);
  take_recurrent(d.w_hh, inputs + direction * hidden);
  take_recurrent(d.b_hh, ones);
}

}  // namespace

// The sizes are H and the cell.
IQ_EXPORT Failure iq_recurrence_refusal(const Sizes* sizes) {
  return with_shape(sizes->size[0], sizes->size[1], [&](auto shape) {
    using Shape = decltype(shape);
    return refusal(*sizes, "hidden size", recurrence_backward<float, Shape>,
                   sizeof(typename Shape::BackwardShared));
  });
}

// Fills `stacked`, `compact` and `packed`, for backward too if that can follow, and zeroes the
// padding of y.
IQ_EXPORT Failure iq_recurrence_prepare(const RecurrenceArguments* arguments) {
  const IqRecurrence& call = arguments->call;
  const int threads = threads_for(hidden_of(call)), directions = directions_of(call);
  IQ_TRY(check_rows(call.inputs.x));
  return with_shape(call, [&](auto shape) {
    using Cell = typename decltype(shape)::Cell;
    using Forward = typename decltype(shape)::Forward;
    using Backward = typename decltype(shape)::Backward;
    IQ_TRY(check_scratch(call.saved.packed, 2 * directions * threads * Forward::kQuads * 4));
    Jobs jobs = input_jobs(*arguments);
    for (int k = 0; k < directions; ++k) {
      const IqTensor& w_hh = call.inputs.weights[k].w_hh;
      jobs.add(Pack::of<Cell, Forward>(w_hh, Pack::kUnitsToGates, threads,
                                       packed_weights<Forward>(call, kForward, k)));
      if (call.saved.cells.cols == 0) continue;
      jobs.add(Pack::of<Cell, Backward>(w_hh, Pack::kGatesToUnits, threads,
                                        packed_weights<Backward>(call, kBackward, k)));
    }
    return jobs.run(call.context);
  });
}

// Takes the input product in `gates`, and overwrites it with the activations if they are saved.
IQ_EXPORT Failure iq_recurrence_forward(const RecurrenceArguments* arguments) {
  const IqRecurrence& call = arguments->call;
  return with_shape(call, [&](auto shape) {
    using Shape = decltype(shape);
    return with_dtype(call.inputs.x, [&](auto element) {
      return launch(call.context, recurrence_forward<decltype(element), Shape>,
                    call.spec.layout.batch * directions_of(call), threads_for(hidden_of(call)),
                    sizeof(typename Shape::ForwardShared), *arguments);
    });
  });
}

// Fills `d_gates`, `operands` and the gradients of the initial state.
IQ_EXPORT Failure iq_recurrence_backward(const RecurrenceArguments* arguments) {
  const IqRecurrence& call = arguments->call;
  const int threads = threads_for(hidden_of(call));
  const Rows rows = operand_rows(*arguments);
  const int64_t blocks =
      call.spec.layout.batch * directions_of(call) + ceil_div(rows.warps(), threads / kWarp);
  return with_shape(call, [&](auto shape) {
    using Shape = decltype(shape);
    return with_dtype(call.inputs.x, [&](auto element) {
      return launch(call.context, recurrence_backward<decltype(element), Shape>, blocks, threads,
                    sizeof(typename Shape::BackwardShared),
                    BackwardArguments{*arguments, previous_h_of(*arguments), rows});
    });
  });
}

// Hands out what cuBLAS left in `gradients` and `compact`. With neither, it launches nothing.
// It serves wide layers too.
IQ_EXPORT Failure iq_recurrence_spread(const RecurrenceArguments* arguments) {
  const IqRecurrence& call = arguments->call;
  const RecurrenceScratch& scratch = arguments->scratch;
  const auto add =
      call.spec.cell == IQ_GRU ? add_weight_gradients<Gru> : add_weight_gradients<Lstm>;
  Jobs jobs;
  for (int k = 0; k < directions_of(call); ++k) add(jobs, *arguments, k);
  jobs.add(Rows::scatter(call.spec.layout, scratch.ends, scratch.compact, call.d_inputs.x));
  return jobs.run(call.context);
}

}  // namespace iq
