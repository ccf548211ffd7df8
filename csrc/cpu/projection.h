// z = w_ih x + w_hh h + b_ih + b_hh for each direction: its weights in the form that gemm takes,
// and its gradients. Only w_ih has to be present.
//
// Rows of x that are all zeros stay out of the products with it. Where a model reads its padding,
// they are half of what its first layer gets. So do rows of dz that are all zeros, as those of the
// padding are wherever it comes after every token that the loss reads.
#pragma once

#include <vector>

#include "threads.h"
#include "tokens.h"

namespace iq::IQ_ISA {

inline int direction_count(const IqRecurrenceInputs& inputs) {
  return inputs.weights[1].w_ih.rows ? 2 : 1;
}

// The columns of one direction's z. Each product fills `gates` of them, side by side: the input's
// from column 0, and the recurrent one's from column `shift`. So a cell can keep apart the two
// products' last `shift` rows, and nothing multiplies a block of zeros.
//
// They may be those of some of the hidden units alone, as if these were a narrower layer.
struct Slots {
  Share units;
  int64_t gates, shift, total;
  std::vector<int64_t> input_rows;  // the row of w_ih and of b_ih for each of the input's columns
  std::vector<int64_t> state_rows;  // the same for w_hh and b_hh

  // The weights have `blocks` of `hidden` rows, and the input alone fills the last `own_blocks`.
  Slots(int64_t hidden, int blocks, int own_blocks, int part = 0, int parts = 1)
      : units(hidden, part, parts, kLine),
        gates(blocks * units.count),
        shift(own_blocks * units.count),
        total(gates + shift),
        input_rows(gates),
        state_rows(gates) {
    for (int block = 0; block < blocks; ++block) {
      const auto first = state_rows.begin() + block * units.count;
      std::iota(first, first + units.count, block * hidden + units.first);
    }
    std::rotate_copy(state_rows.begin(), state_rows.end() - shift, state_rows.end(),
                     input_rows.begin());
  }

  // Rows of weights or biases, or of their gradients, by column.
  Rows of_input(const IqTensor& tensor) const { return {tensor, input_rows.data()}; }
  Rows of_state(const IqTensor& tensor) const { return {tensor, state_rows.data()}; }
};

// The map from a row to its product with some weights [outputs, inputs]. They are packed anew on
// every call, unless it has so few tokens that it is quicker to read them where they lie, which
// is always in float32.
class Linear {
  static constexpr int64_t kFewTokens = 12;

  Rows weights_;
  int64_t outputs_, inputs_;
  bool packs_;
  Strips packed_;

 public:
  static bool packs(int64_t tokens) { return tokens > kFewTokens; }

  Linear(const Rows& weights, int64_t outputs, int64_t inputs, int64_t tokens, Precision precision)
      : weights_(weights),
        outputs_(outputs),
        inputs_(inputs),
        packs_(packs(tokens)),
        packed_(inputs, packs_ ? outputs : 0, precision) {}

  // Every output must be prepared once, in ranges that start at a strip.
  void prepare(int64_t first, int64_t count) const {
    if (packs_)
      pack_transposed(packed_.from_column(first), weights_.from_row(first), count, inputs_);
  }

  void operator()(int64_t rows, const Rows& from, const Rows& to, const Rows& addend = {},
                  Upcoming* upcoming = nullptr, Order order = Order::kForwards) const {
    if (!packs_) return dot_products(rows, outputs_, inputs_, from, weights_, to, addend);
    gemm(rows, outputs_, inputs_, from, packed_, to, addend, upcoming, order);
  }
};

// One direction's weights, for some slots, which must outlive them.
struct ForwardWeights {
  const IqRecurrenceWeights& source;
  const Slots& slots;
  Linear from_x, from_h;
  Matrix bias;  // [1, the slots' total]

  ForwardWeights(const IqRecurrenceWeights& w, const Slots& slots, int64_t tokens,
                 Precision precision)
      : source(w),
        slots(slots),
        from_x(slots.of_input(w.w_ih), slots.gates, w.w_ih.cols, tokens, precision),
        from_h(slots.of_state(w.w_hh), slots.gates, w.w_hh.cols, tokens, precision),
        bias(1, slots.total) {}

  // Each of the parts must be prepared before any use.
  void prepare(int part = 0, int parts = 1) const;

  // z = w_ih x + the bias, for a block of x's rows.
  void project(int count, const IqTensor& x, const int64_t* rows, const Rows& z,
               Upcoming* upcoming) const;
};

// For each direction in turn, those of each of the slots, prepared.
std::vector<ForwardWeights> pack_forward(const IqRecurrenceInputs& inputs,
                                         const std::vector<Slots>& slots, int64_t tokens,
                                         int threads, Precision precision = Precision::kFloat32);

// Each direction's w_ih or w_hh [gates, cols], as the right operand of a product with dz.
template <class RowsOf>
std::vector<Strips> pack_backward(int directions, int64_t gates, int64_t cols, int threads,
                                  Precision precision, RowsOf rows_of) {
  std::vector<Strips> packed;
  for (int k = 0; k < directions; ++k) packed.emplace_back(gates, cols, precision);
  parallel_for(threads, directions,
               [&](int64_t k, int) { pack(packed[k], rows_of(k), gates, cols); });
  return packed;
}

// to = dz w, or to += dz w, for a block of rows dz [rows, gates]. It skips the rows of zeros.
void multiply_gradients(int rows, int64_t cols, int64_t gates, const Rows& dz, const Right& w,
                        const Rows& to, bool add, Upcoming* upcoming,
                        Order order = Order::kForwards);

// Fills the gradients of x and of the weights that d_inputs asks for, from dz [tokens, K * total]
// and each token's previous h [tokens, K * H].
void projection_backward(const Tokens& tokens, const IqRecurrenceInputs& inputs, const Slots& slots,
                         const Rows& dz, const Rows& previous_h, const IqRecurrenceInputs& d_inputs,
                         int threads, Precision precision = Precision::kFloat32);

}  // namespace iq::IQ_ISA
