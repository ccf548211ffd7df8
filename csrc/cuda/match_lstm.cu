// Match-LSTM's entry points: they choose a bucket of hidden sizes and launch the kernels.
#include "match_lstm.cuh"

#include "chores.cuh"
#include "match_lstm_question.cuh"

namespace iq {
namespace {

// The numbers after the size are what fits a thread's registers without a spill.
template <class Body>
Failure with_shape(int64_t hidden, int64_t question, Body body) {
  if (question > kMaxQuestion) {
    return fail("it takes questions of up to %d tokens; got %ld", kMaxQuestion, long(question));
  }
  return with_first_fit<MatchShape<32>, MatchShape<64>, MatchShape<96, 20, 2>,
                        MatchShape<120, 18, 0>, MatchShape<128, 17, 0>>(hidden, body);
}

template <class Body>
Failure with_shape(const IqMatchLstm& call, Body body) {
  return with_shape(call.inputs.w_h.cols, call.spec.q_layout.steps, body);
}

// Packs w_h for a pass, in one launch with the other chores.
template <class Shape, class Gates>
Failure prepare(const MatchArguments& arguments, Pack::Form gate_form, Pack::Form query_form,
                Chores& chores) {
  const IqMatchLstm& call = arguments.call;
  const int64_t hidden = call.inputs.w_h.cols;
  const int64_t tokens = 2 * call.spec.q_layout.batch * call.spec.q_layout.steps;
  IQ_TRY(check_rows(call.inputs.p));
  IQ_TRY(check_scratch(arguments.packed, 2 * 4 * Shape::kPacked));
  IQ_TRY(check_scratch(arguments.question, tokens * kRowsPerUnit * Shape::kWidth));
  for (int k = 0; k < 2; ++k) {
    const auto rows = [&](int first, int count) {
      return window(call.inputs.w_h, (k * kRowsPerUnit + first) * hidden, count * hidden, 0,
                    hidden);
    };
    float4* const packed = row_of<float4>(arguments.packed, 0) + k * Shape::kPacked;
    chores.pack<Gates>(rows(0, kGates), gate_form, Shape::kThreads, packed);
    chores.pack<typename Shape::Query>(rows(kGates, 1), query_form, Shape::kThreads,
                                       packed + Gates::kPacked);
  }
  return chores.run(call.context);
}

}  // namespace

IQ_EXPORT Failure iq_match_lstm_refusal(const Sizes* sizes) {
  return with_shape(sizes->size[0], sizes->size[1], [&](auto shape) {
    using Shape = decltype(shape);
    static_assert(sizeof(typename Shape::BackwardShared) >= sizeof(typename Shape::ForwardShared));
    static_assert(Shape::kThreads <= kMaxQuestion, "every thread writes an element of alpha");
    return refusal(*sizes, "hidden size", match_lstm_backward<float, Shape>,
                   sizeof(typename Shape::BackwardShared));
  });
}

// `z` and `v` hold the projections. They must be the saved gates and v if there are any.
IQ_EXPORT Failure iq_match_lstm_forward(const MatchArguments* arguments) {
  const IqMatchLstm& call = arguments->call;
  Chores chores;
  chores.add(Rows{call.spec.p_layout, call.outputs.y, {}, {}, -1});
  return with_shape(call, [&](auto shape) {
    using Shape = decltype(shape);
    using Gates = typename Shape::Gates;
    IQ_TRY((prepare<Shape, Gates>(*arguments, Pack::kUnitsToGates, Pack::kUnitsToUnits, chores)));
    return with_dtype(arguments->z, [&](auto element) {
      return launch(call.context, match_lstm_forward<decltype(element), Shape>,
                    2 * call.spec.p_layout.batch, Shape::kThreads,
                    sizeof(typename Shape::ForwardShared), *arguments);
    });
  });
}

// Fills all the scratch but `v`, which is the saved one. `d_v` may be absent.
IQ_EXPORT Failure iq_match_lstm_backward(const MatchArguments* arguments) {
  const IqMatchLstm& call = arguments->call;
  const int64_t ones = call.inputs.p.cols + 2 * call.inputs.w_h.cols;
  const int64_t recurrences = 2 * call.spec.p_layout.batch;
  Chores chores;
  chores.add(Rows{call.spec.p_layout, arguments->z, arguments->p_operands, call.inputs.p, ones});
  chores.add(Rows{call.spec.q_layout, arguments->d_v, arguments->q_operands, call.inputs.q, -1});
  return with_shape(call, [&](auto shape) {
    using Shape = decltype(shape);
    IQ_TRY((prepare<Shape, typename Shape::GatesBack>(*arguments, Pack::kGatesToUnits,
                                                      Pack::kUnitsToUnitsTransposed, chores)));
    return with_dtype(arguments->z, [&](auto element) {
      using T = decltype(element);
      IQ_TRY(launch(call.context, match_lstm_backward<T, Shape>, recurrences, Shape::kThreads,
                    sizeof(typename Shape::BackwardShared), *arguments));
      const QuestionGrid grid(call);
      const int64_t blocks =
          arguments->d_v.data ? recurrences * grid.token_tiles * grid.column_tiles : 0;
      return launch(call.context, match_lstm_question<T>, blocks, kQuestionThreads, 0, *arguments);
    });
  });
}

struct MatchSpread {
  IqContext context;
  IqTensor p_product;   // [2 * 5H, W]: see projections.py
  IqTensor q_product;   // [2 * 5H, I]
  IqTensor d_w_scores;  // [B * 2, H]
  int64_t inputs;
  IqMatchLstmInputs d_inputs;
};

// Copies each weight's gradient that is wanted out of the products, and sums w_score's.
IQ_EXPORT Failure iq_match_lstm_spread(const MatchSpread* spread) {
  const IqMatchLstmInputs& d = spread->d_inputs;
  const int64_t hidden = spread->d_w_scores.cols, rows = kRowsPerUnit * hidden;
  Chores chores;
  const auto take = [&](int64_t row, int64_t column, const IqTensor& target) {
    chores.add(Copy{window(spread->p_product, row, target.rows, column, target.cols), target});
  };
  take(0, 0, d.w_p);
  take(0, spread->inputs, window(d.w_h, 0, rows, 0, hidden));
  take(rows, spread->inputs + hidden, window(d.w_h, rows, rows, 0, hidden));
  take(0, spread->inputs + 2 * hidden, d.bias);
  chores.add(Copy{spread->q_product, d.w_q});
  chores.add(Copy{spread->d_w_scores, d.w_score, spread->d_w_scores.rows / 2});
  return chores.run(spread->context);
}

}  // namespace iq
