// The gradient of Match-LSTM's projected question, summed over the passage after the time loop:
//
//   d_value_j = sum_i alpha_ij dz_i
//   d_key_j = w_score ∘ sum_i d_score_ij (1 - tanh²(query_i + key_j))
//
// A block owns kQuestionTile tokens and kQuestionThreads columns of one direction of one example.
// A thread owns a column, and keeps its sums in registers. There are no limits.
#pragma once

#include "match_lstm.cuh"

namespace iq {

constexpr int kQuestionTile = 4;
constexpr int kQuestionThreads = 128;

struct QuestionGrid {
  int token_tiles, column_tiles;

  IQ_INLINE explicit QuestionGrid(const IqMatchLstm& call)
      : token_tiles(ceil_div(call.spec.q_layout.steps, kQuestionTile)),
        column_tiles(ceil_div(kRowsPerUnit * call.inputs.w_h.cols, kQuestionThreads)) {}
};

// sums[k] += weights[row, k] * term(source[row], k), over the passage, for k below `count`.
template <class T, class Term>
IQ_DEVICE void sum_over_passage(const Sequence& passage, const Column<float>& weights, int count,
                                const Column<T>& source, Term term, float (&sums)[kQuestionTile]) {
  constexpr int kInFlight = 8;
  for (int first = 0; first < passage.length; first += kInFlight) {
    T x[kInFlight];
    float weight[kInFlight][kQuestionTile];
#pragma unroll
    for (int t = 0; t < kInFlight; ++t) {
      const uint32_t row = passage.first + (first + t) * passage.step_stride;
      const bool is_real = first + t < passage.length;
      const float* const row_weights = weights.at(row);
      x[t] = source.load_if(is_real, row);
#pragma unroll
      for (int k = 0; k < kQuestionTile; ++k) {
        weight[t][k] = is_real && k < count ? row_weights[k] : 0;
      }
    }
#pragma unroll
    for (int t = 0; t < kInFlight; ++t) {
#pragma unroll
      for (int k = 0; k < kQuestionTile; ++k) sums[k] += weight[t][k] * term(to_float(x[t]), k);
    }
  }
}

template <class T>
__global__ void __launch_bounds__(kQuestionThreads)
    match_lstm_question(const __grid_constant__ MatchArguments arguments) {
  const IqMatchLstm& call = arguments.call;
  const QuestionGrid grid(call);
  const int hidden = call.inputs.w_h.cols;
  const int element = blockIdx.x % grid.column_tiles * kQuestionThreads + threadIdx.x;
  const int tile = blockIdx.x / grid.column_tiles;
  const int first = tile % grid.token_tiles * kQuestionTile;
  const int direction = tile / grid.token_tiles % 2, b = tile / grid.token_tiles / 2;
  const Sequence passage(call.spec.p_layout, b), question(call.spec.q_layout, b);
  const int count = question.length - first;
  if (count <= 0 || element >= kRowsPerUnit * hidden) return;

  const int column = direction * kRowsPerUnit * hidden + element;
  const int token = direction * call.spec.q_layout.steps + first;
  float sums[kQuestionTile] = {}, scale = 1.0f;
  if (element < kGates * hidden) {
    sum_over_passage(
        passage, Column<float>(call.saved.alpha, token), count, Column<T>(arguments.z, column),
        [](float d_z, int) { return d_z; }, sums);
  } else {
    float keys[kQuestionTile];
#pragma unroll
    for (int k = 0; k < kQuestionTile; ++k) {
      keys[k] = k < count ? to_float(row_of<T>(arguments.v, question.row(first + k))[column]) : 0;
    }
    const auto slope = [&](float query, int k) {
      const float feature = fast_tanh(query + keys[k]);
      return fmaf(-feature, feature, 1.0f);
    };
    sum_over_passage(passage, Column<float>(arguments.d_scores, token), count,
                     Column<T>(call.saved.gates, column), slope, sums);
    scale = read(call.inputs.w_score, direction, element - kGates * hidden);
  }
#pragma unroll
  for (int k = 0; k < kQuestionTile; ++k) {
    if (k >= count) break;
    store(row_of<T>(arguments.d_v, question.row(first + k)) + column, scale * sums[k]);
  }
}

}  // namespace iq
