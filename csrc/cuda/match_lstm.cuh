// The persistent Match-LSTM: attention over the question and the LSTM step, in one launch.
//
//   z, query = w_p p + bias + w_h h'           (4H gate rows, then H attention rows)
//   value_j, key_j = w_q q_j
//   alpha = softmax_j(w_score · tanh(query + key_j))
//   h, c = cell(z + sum_j alpha_j value_j, c')
//
// cuBLAS does the products with w_p and w_q beforehand. Backward recomputes the tanh, and leaves
// the scores' gradients behind; `match_lstm_question` sums over the passage afterwards.
//
// A block owns one direction of one example, and a thread one gate of one unit (cell.cuh); while
// the question is scored, a warp owns a token. w_h stays in registers and shared memory
// (resident.cuh). The block copies its question to float32 scratch in the threads' order, and
// reads it back each step through L1, which has whatever shared memory the weights leave.
// A step has three barriers.
//
// Limits: 128 units, and 512 question tokens.
#pragma once

#include "resident.cuh"
#include "walk.cuh"

namespace iq {

constexpr int kMaxQuestion = 512;
constexpr int kRowsPerUnit = kGates + 1;

// A call and its scratch, as iterqa_kernels/cuda/match_lstm.py passes them.
struct MatchArguments {
  IqMatchLstm call;
  IqTensor packed;      // float32: w_h in the threads' order
  IqTensor question;    // [B * 2 * N, 5 * round_up(H, 32)] float32
  IqTensor z;           // [Rp, 2 * 5H]: w_p p going forward, its gradient going backward
  IqTensor v;           // [Rq, 2 * 5H]: w_q q
  IqTensor d_v;         // [Rq, 2 * 5H]; this and the rest are for backward alone
  IqTensor d_scores;    // [Rp, 2N] float32
  IqTensor d_w_scores;  // [B * 2, H] float32: each block's share of w_score's gradient
  IqTensor p_operands;  // [Rp, W], for the weights' gradients: see projections.py
  IqTensor q_operands;  // [Rq, I]: q with clean padding
};

// Room for kUnitsOf units. A thread keeps this many float4s of the gate rows, and of the
// attention rows, in registers.
template <int kUnitsOf, int kGatesHeld = kUnitsOf / 4,
          int kQueryHeld = ceil_div(kUnitsOf, kUnitWays)>
struct MatchShape {
  static constexpr int kUnits = kUnitsOf;
  static constexpr int kThreads = threads_for(kUnits);
  static constexpr int kWidth = round_up(kUnits, kWarp);
  using Gates = Resident<kGateWays, kUnits, kThreads, kGatesHeld>;
  using GatesBack = Resident<kUnitWays, kGates * kUnits, kThreads, kGatesHeld>;
  using Query = Resident<kUnitWays, kUnits, kThreads, kQueryHeld>;
  static constexpr int kPacked = Gates::kPacked + Query::kPacked;
  static_assert(kUnits % kUnitsPerWarp == 0 && Gates::kPacked == GatesBack::kPacked);

  // One token in the `question` scratch, with zeros past the last unit.
  struct Token {
    alignas(16) float values[kGates * kWidth];  // at 4 unit + gate
    float keys[kWidth];
  };

  struct ForwardShared {
    typename Gates::Overflow gates;
    typename Query::Overflow query_weights;
    alignas(16) float h[kWidth];
    float query[kWidth], w_score[kWidth], scores[kMaxQuestion];
    Itinerary itinerary;
  };

  struct BackwardShared {
    typename GatesBack::Overflow gates;
    typename Query::Overflow query_weights;
    alignas(16) float d_z[2][kGates * kWidth];
    float d_query[kWidth], alpha[kMaxQuestion], d_alpha[kMaxQuestion];
    float w_score[kWidth], d_w_score[kThreads];  // here, because the weights need the registers
    Itinerary itinerary;
  };
};

// Where a thread works. Threads past the last unit compute zeros, and touch no tensor.
struct MatchPlace : Cell {
  int hidden, direction, b, tokens;
  bool is_real;

  IQ_DEVICE explicit MatchPlace(const IqMatchLstm& call) {
    hidden = call.inputs.w_h.cols;
    direction = blockIdx.x % 2;
    b = blockIdx.x / 2;
    tokens = Sequence(call.spec.q_layout, b).length;
    is_real = unit < hidden;
  }

  IQ_DEVICE int unit_column() const { return direction * hidden + unit; }
  IQ_DEVICE int gate_column() const { return (direction * kRowsPerUnit + gate) * hidden + unit; }
  IQ_DEVICE int query_column() const { return (direction * kRowsPerUnit + kGates) * hidden + unit; }
};

// Copies the block's question to its scratch. A barrier must follow.
template <class T, class Shape>
IQ_DEVICE const typename Shape::Token* stage_question(const MatchArguments& arguments,
                                                      const MatchPlace& me) {
  const IqLayout& layout = arguments.call.spec.q_layout;
  const Sequence sequence(layout, me.b);
  auto* const question =
      row_of<typename Shape::Token>(arguments.question, 0) + blockIdx.x * layout.steps;
#pragma unroll 1
  for (int i = threadIdx.x; i < kGates * Shape::kWidth; i += Shape::kThreads) {
    const int unit = i / kGates, gate = i % kGates;
    const bool is_real = unit < me.hidden;
#pragma unroll 2
    for (int j = 0; j < me.tokens; ++j) {
      const T* const v =
          row_of<T>(arguments.v, sequence.row(j)) + me.direction * kRowsPerUnit * me.hidden;
      const float value = is_real ? to_float(v[gate * me.hidden + unit]) : 0.0f;
      const float key = is_real ? to_float(v[kGates * me.hidden + unit]) : 0.0f;
      question[j].values[i] = value;
      if (gate == 0) question[j].keys[unit] = key;
    }
  }
  return question;
}

template <int kWidth>
IQ_DEVICE void stage_w_score(const IqMatchLstm& call, const MatchPlace& me, float (&row)[kWidth]) {
  const int unit = threadIdx.x;
  if (unit >= kWidth) return;
  row[unit] = unit < me.hidden ? read(call.inputs.w_score, me.direction, unit) : 0.0f;
}

template <int kCount>
IQ_DEVICE void clear(float (&vector)[kCount]) {
#pragma unroll 1
  for (int i = threadIdx.x; i < kCount; i += blockDim.x) vector[i] = 0.0f;
}

// The softmax over the scores, and this thread's element of the values that it mixes.
struct Mixture {
  float largest = -INFINITY, scale, value = 0.0f;

  template <class Token>
  IQ_DEVICE Mixture(const float* scores, const Token* question, int tokens, int element) {
#pragma unroll 1
    for (int j = lane_index(); j < tokens; j += kWarp) largest = fmaxf(largest, scores[j]);
    largest = warp_max(largest);
    float sum = 0.0f;
#pragma unroll 1
    for (int first = 0; first < tokens; first += kWarp) {
      const int count = min(tokens - first, kWarp);
      const float own = fast_exp(scores[first + min(lane_index(), count - 1)] - largest);
#pragma unroll 4
      for (int j = 0; j < count; ++j) {
        const float weight = __shfl_sync(kAllLanes, own, j);
        sum += weight;
        value = fmaf(weight, question[first + j].values[element], value);
      }
    }
    scale = tokens ? fast_reciprocal(sum) : 0.0f;
    value *= scale;
  }

  IQ_DEVICE float alpha(float score) const { return fast_exp(score - largest) * scale; }
};

template <class T, class Shape>
__global__ void __launch_bounds__(Shape::kThreads, 1)
    match_lstm_forward(const __grid_constant__ MatchArguments arguments) {
  auto& shared = *static_cast<typename Shape::ForwardShared*>(shared_memory());
  const IqMatchLstm& call = arguments.call;
  const MatchPlace me(call);
  shared.itinerary.plan(call.spec.p_layout, me.b, me.direction);
  const auto* const question = stage_question<T, Shape>(arguments, me);
  clear(shared.h);
  clear(shared.query);
  stage_w_score(call, me, shared.w_score);
  const float gate_bias = me.is_real ? read(call.inputs.bias, me.gate_column()) : 0.0f;
  const float query_bias = me.is_real ? read(call.inputs.bias, me.query_column()) : 0.0f;
  __syncthreads();

  const float4* const packed = row_of<float4>(arguments.packed, 0) + me.direction * Shape::kPacked;
  const typename Shape::Gates w_gates(packed, shared.gates);
  const typename Shape::Query w_query(packed + Shape::Gates::kPacked, shared.query_weights);

  const Column<T> gates(arguments.z, me.gate_column());
  const Column<T> queries(arguments.z, me.query_column());
  const Column<T> y(call.outputs.y, me.unit_column());
  const Column<float> cells(call.saved.cells, me.unit_column());
  const Column<float> alpha(call.saved.alpha, me.direction * call.spec.q_layout.steps);
  const bool saves = call.saved.cells.data;
  const bool leads = me.is_real && me.gate == 0;  // the lane that acts for its unit
  float c = 0.0f;

  struct Inputs {
    T gate, query;
  };
  const auto fetch = [&](uint32_t row, uint32_t) {
    return Inputs{gates.load_if(me.is_real, row), queries.load_if(leads, row)};
  };
  const auto step = [&](const Visit& visit, const Inputs& inputs) {
    float4 sums = zero4();
    w_query.multiply(shared.h, sums);
    const float query = unit_total(sums) + (to_float(inputs.query) + query_bias);
    if (leads) shared.query[me.unit] = query;
    queries.store_if(leads && saves, visit.row, query);
    __syncthreads();

#pragma unroll 1
    for (int j = warp_index(); j < me.tokens; j += Shape::kThreads / kWarp) {
      float score = 0.0f;
#pragma unroll
      for (int k = 0; k < Shape::kWidth; k += kWarp) {
        const int unit = k + lane_index();
        score += shared.w_score[unit] * fast_tanh(shared.query[unit] + question[j].keys[unit]);
      }
      score = lane_sum(score);
      if (lane_index() == 0) shared.scores[j] = score;
    }
    sums = make_float4(to_float(inputs.gate) + gate_bias, 0.0f, 0.0f, 0.0f);
    w_gates.multiply(shared.h, sums);
    const float z = gate_total(sums);
    __syncthreads();

    const Mixture mixture(shared.scores, question, me.tokens, kGates * me.unit + me.gate);
    const float gate = me.activate(z + mixture.value);
    const float h = me.forward(gate, c);
    if (leads) shared.h[me.unit] = h;
    y.store_if(leads, visit.row, h);
    gates.store_if(me.is_real && saves, visit.row, gate);
    cells.store_if(leads && saves, visit.row, c);
#pragma unroll 1
    for (int j = threadIdx.x; saves && j < me.tokens; j += Shape::kThreads) {
      alpha.at(visit.row)[j] = mixture.alpha(shared.scores[j]);
    }
    __syncthreads();
  };
  walk<1>(shared.itinerary, fetch, step);
}

template <class T, class Shape>
__global__ void __launch_bounds__(Shape::kThreads, 1)
    match_lstm_backward(const __grid_constant__ MatchArguments arguments) {
  auto& shared = *static_cast<typename Shape::BackwardShared*>(shared_memory());
  const IqMatchLstm& call = arguments.call;
  const MatchPlace me(call);
  const Itinerary& itinerary = shared.itinerary;
  shared.itinerary.plan(call.spec.p_layout, me.b, !me.direction);
  const auto* const question = stage_question<T, Shape>(arguments, me);
  clear(shared.d_z[0]);
  clear(shared.d_z[1]);
  clear(shared.d_query);
  clear(shared.d_w_score);
  stage_w_score(call, me, shared.w_score);
  __syncthreads();

  const float4* const packed = row_of<float4>(arguments.packed, 0) + me.direction * Shape::kPacked;
  const typename Shape::GatesBack w_gates(packed, shared.gates);
  const typename Shape::Query w_query(packed + Shape::Gates::kPacked, shared.query_weights);

  const int first_token = me.direction * call.spec.q_layout.steps;
  const Column<T> gates(call.saved.gates, me.gate_column());
  const Column<T> queries(call.saved.gates, me.query_column());
  const Column<float> cells(call.saved.cells, me.unit_column());
  const Column<float> alpha(call.saved.alpha, first_token);
  const Column<T, uint64_t> d_y(call.d_outputs.y, me.unit_column());
  const Column<T> d_gates(arguments.z, me.gate_column());
  const Column<T> d_queries(arguments.z, me.query_column());
  const Column<float> d_scores(arguments.d_scores, first_token);
  const Column<T> previous_h(arguments.p_operands, call.inputs.p.cols + me.unit_column());
  const bool leads = me.is_real && me.gate == 0;  // the lane that acts for its unit
  const bool writes_h = leads && arguments.p_operands.data;

  const int64_t& length = itinerary.sequence.length;
  float tanh_c = length ? fast_tanh(cells.load_if(me.is_real, itinerary.row_of_visit(0))) : 0.0f;
  float d_c = 0.0f;

  // A step's loads start with it, and its long product with w_h hides them.
  const auto fetch = [](uint32_t, uint32_t earlier_row) { return earlier_row; };
  const auto step = [&](const Visit& visit, uint32_t earlier_row) {
    const T gate = gates.load_if(me.is_real, visit.row);
    const T from_y = d_y.load_if(leads && call.d_outputs.y.data, visit.row);
    const float previous_c = cells.load_if(me.is_real && !visit.is_last, earlier_row);
    const float own_alpha = threadIdx.x < me.tokens ? alpha.at(visit.row)[threadIdx.x] : 0.0f;
    float4 sums = zero4();
    w_gates.multiply(shared.d_z[visit.parity], sums);
    w_query.multiply(shared.d_query, sums);
    sums.x += to_float(from_y);
    const CellSlopes slopes = me.slopes(to_float(gate), tanh_c, previous_c);
    const float d_gate = me.backward(slopes, unit_total(sums), d_c);
    tanh_c = fast_tanh(previous_c);
    float* const d_z = shared.d_z[visit.parity ^ 1];
    d_z[kGates * me.unit + me.gate] = d_gate;
    shared.alpha[threadIdx.x] = own_alpha;
#pragma unroll 1
    for (int j = threadIdx.x + Shape::kThreads; j < me.tokens; j += Shape::kThreads) {
      shared.alpha[j] = alpha.at(visit.row)[j];
    }
    d_gates.store_if(me.is_real, visit.row, d_gate);
    // At the first visit this lands in the step's own row, where the next store replaces it.
    previous_h.store_if(writes_h, visit.row_before, slopes.h);
    const T query = queries.load_if(me.is_real, visit.row);
    __syncthreads();

#pragma unroll 1
    for (int j = warp_index(); j < me.tokens; j += Shape::kThreads / kWarp) {
      float d_alpha = 0.0f;
#pragma unroll 2
      for (int k = 0; k < Shape::kWidth; k += kWarp) {
        const int i = kGates * (k + lane_index());
        d_alpha = add_dot(d_alpha, *reinterpret_cast<const float4*>(d_z + i),
                          *reinterpret_cast<const float4*>(question[j].values + i));
      }
      d_alpha = lane_sum(d_alpha);
      if (lane_index() == 0) shared.d_alpha[j] = d_alpha;
    }
    __syncthreads();

    // A unit's four lanes take the tokens in turn.
    float mean = 0.0f, d_query = 0.0f, d_w_score = 0.0f;
#pragma unroll 1
    for (int j = me.gate; j < me.tokens; j += kGates) mean += shared.alpha[j] * shared.d_alpha[j];
    mean = sum_over_gates(mean);
#pragma unroll 2
    for (int j = me.gate; j < me.tokens; j += kGates) {
      const float d_score = shared.alpha[j] * (shared.d_alpha[j] - mean);
      const float feature = fast_tanh(to_float(query) + question[j].keys[me.unit]);
      d_query = fmaf(d_score, fmaf(-feature, feature, 1.0f), d_query);
      d_w_score = fmaf(d_score, feature, d_w_score);
    }
    shared.d_w_score[threadIdx.x] += d_w_score;
    d_query = shared.w_score[me.unit] * sum_over_gates(d_query);
    if (leads) shared.d_query[me.unit] = d_query;
    d_queries.store_if(leads, visit.row, d_query);
#pragma unroll 1
    for (int j = threadIdx.x; j < me.tokens; j += Shape::kThreads) {
      d_scores.at(visit.row)[j] = shared.alpha[j] * (shared.d_alpha[j] - mean);
    }
    __syncthreads();
  };
  walk<1>(shared.itinerary, fetch, step);

  if (length) previous_h.store_if(writes_h, itinerary.row_of_visit(length - 1), 0.0f);
  const float d_w_score = sum_over_gates(shared.d_w_score[threadIdx.x]);
  if (leads) row_of<float>(arguments.d_w_scores, blockIdx.x)[me.unit] = d_w_score;
}

}  // namespace iq
