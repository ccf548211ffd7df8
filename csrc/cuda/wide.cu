// The wide recurrence's entry points: they divide up the workspace, and launch step after step.
//
//   forward    prepare, cuBLAS, forward
//   backward   backward, cuBLAS, and the spread of recurrence.cu
#include <utility>

#include "cells/gru.cuh"
#include "cells/lstm.cuh"
#include "wide.cuh"

namespace iq {
namespace {

template <class Body>
Failure with_cell(int64_t cell, Body body) {
  return cell == IQ_GRU ? body(Gru{}) : body(Lstm{});
}

Failure check_hidden(int64_t hidden) {
  if (hidden <= kWideUnits) return nullptr;
  return fail("it takes hidden sizes up to %d; got %ld", kWideUnits, long(hidden));
}

int64_t tiles_of(const IqRecurrence& call) { return ceil_div(call.spec.layout.batch, kTile); }

// One pass's w_hh in `saved.packed`, where those of the forward pass come first.
template <class Cell, Pass kPass>
struct Packed {
  using Matrix = WideMatrix<Cell, kPass>;
  int groups, quads;  // of a vector, and of one direction's weights
  int first = 0, end;

  explicit Packed(const IqRecurrence& call) {
    const int hidden = hidden_of(call);
    groups = ceil_div(kPass == kForward ? hidden : Cell::kGates * hidden, Matrix::kGroup);
    quads = threads_for(hidden) * groups * Matrix::kSums;
    if constexpr (kPass == kBackward) first = Packed<Cell, kForward>(call).end;
    end = first + directions_of(call) * quads;
  }

  float4* of(const IqRecurrence& call, int direction) const {
    return row_of<float4>(call.saved.packed, 0) + first + direction * quads;
  }

  void add_jobs(Jobs& jobs, const IqRecurrence& call) const {
    const Pack::Form form = kPass == kForward ? Pack::kUnitsToGates : Pack::kGatesToUnits;
    for (int k = 0; k < directions_of(call); ++k) {
      jobs.add(Pack::of<Cell, Matrix>(call.inputs.weights[k].w_hh, form,
                                      threads_for(hidden_of(call)), of(call, k), 4 * groups));
    }
  }
};

// Fills in a pass's first step, and launches the kernel that prepares the workspace for it.
template <class Cell, Pass kPass>
Failure start(const WideArguments& arguments, WideStep& at) {
  const IqRecurrence& call = arguments.call;
  const IqLayout& layout = call.spec.layout;
  const Packed<Cell, kPass> packed(call);
  at.step = 0;
  at.batch = layout.batch;
  at.hidden = hidden_of(call);
  at.directions = directions_of(call);
  at.groups = packed.groups;
  at.step_stride = {uint32_t(layout.step_stride),
                    uint32_t(is_compact(layout) ? 1 : layout.step_stride)};
  at.step_offsets = row_of<const int64_t>(layout.step_offsets, 0);
  at.weights = packed.of(call, 0);
  at.gates = call.saved.gates;
  at.cells = call.saved.cells;

  // Every part starts at a multiple of 128 bytes.
  int64_t used = 0;
  const auto take = [&](int64_t floats) {
    return row_of(arguments.workspace, 0) + std::exchange(used, used + floats);
  };
  const int64_t places = tiles_of(call) * kTile, vectors = places * at.directions;
  const int width = at.groups * WideMatrix<Cell, kPass>::kGroup;
  at.sorted = reinterpret_cast<Sorted*>(take(places * sizeof(Sorted) / sizeof(float)));
  at.vectors = take(vectors * width);
  at.next_vectors = take(vectors * width);
  at.memory = take(vectors * round_up(at.hidden, kUnitsPerWarp));
  at.biases = take(at.directions * threads_for(at.hidden));
  IQ_TRY(check_scratch(arguments.workspace, used));
  return launch(call.context, wide_start<Cell, kPass>, vectors, kTileThreads, 0,
                WideStart{at, arguments});
}

// The stream's order is all that makes a step wait for the one before.
template <class Step>
Failure launch_steps(const IqRecurrence& call, void (*kernel)(Step), size_t shared_bytes, Step at,
                     int64_t steps) {
  const int64_t blocks = tiles_of(call) * at.directions * at.blocks_per_tile();
  for (; at.step < steps; ++at.step) {
    IQ_TRY(launch(call.context, kernel, blocks, kTileThreads, shared_bytes, at));
    std::swap(at.vectors, at.next_vectors);
  }
  return nullptr;
}

}  // namespace

// The sizes are H and the cell.
IQ_EXPORT Failure iq_wide_refusal(const Sizes* sizes) {
  IQ_TRY(check_hidden(sizes->size[0]));
  return refusal(*sizes, "hidden size", wide_forward<float, Lstm>, sizeof(WideForwardShared));
}

// Fills `stacked`, `compact` and `packed`, for backward too if that can follow, and zeroes the
// padding of y.
IQ_EXPORT Failure iq_wide_prepare(const WideArguments* arguments) {
  const IqRecurrence& call = arguments->call;
  IQ_TRY(check_hidden(hidden_of(call)));
  IQ_TRY(check_rows(call.inputs.x));
  return with_cell(call.spec.cell, [&](auto cell) {
    const Packed<decltype(cell), kForward> forward(call);
    const Packed<decltype(cell), kBackward> backward(call);
    IQ_TRY(check_scratch(call.saved.packed, 4 * backward.end));
    Jobs jobs = input_jobs(*arguments);
    forward.add_jobs(jobs, call);
    if (call.saved.cells.cols) backward.add_jobs(jobs, call);
    return jobs.run(call.context);
  });
}

// Takes the input product in `gates`, and overwrites it with the activations if they are saved.
IQ_EXPORT Failure iq_wide_forward(const WideArguments* arguments) {
  const IqRecurrence& call = arguments->call;
  WideForward at{{}, call.outputs};
  return with_cell(call.spec.cell, [&](auto cell) {
    using Cell = decltype(cell);
    IQ_TRY((start<Cell, kForward>(*arguments, at)));
    return with_dtype(call.inputs.x, [&](auto element) {
      return launch_steps(call, wide_forward<decltype(element), Cell>, sizeof(WideForwardShared),
                          at, call.spec.layout.steps);
    });
  });
}

// Fills `d_gates`, `operands` and the gradients of the initial state.
IQ_EXPORT Failure iq_wide_backward(const WideArguments* arguments) {
  const IqRecurrence& call = arguments->call;
  Jobs jobs;
  jobs.add(operand_rows(*arguments));
  IQ_TRY(jobs.run(call.context));

  WideBackward at{};
  at.closes = call.d_inputs.h0.data || call.d_inputs.c0.data;
  at.d_y = call.d_outputs.y;
  at.d_gates = arguments->scratch.d_gates;
  at.previous_h = previous_h_of(*arguments);
  at.d_hn = call.d_outputs.hn;
  at.h0 = call.inputs.h0;
  at.d_h0 = call.d_inputs.h0;
  at.d_c0 = call.d_inputs.c0;
  return with_cell(call.spec.cell, [&](auto cell) {
    using Cell = decltype(cell);
    at.initial_memory = Cell::kHasMemory ? call.inputs.c0 : call.inputs.h0;
    IQ_TRY((start<Cell, kBackward>(*arguments, at)));
    return with_dtype(call.inputs.x, [&](auto element) {
      return launch_steps(call, wide_backward<decltype(element), Cell>, sizeof(TileTotals), at,
                          call.spec.layout.steps + at.closes);
    });
  });
}

}  // namespace iq
