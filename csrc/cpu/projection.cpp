// Backward is two products over real tokens:
//
//   dx = dz w_ih                              a task owns a block of tokens
//   [dw_ih, dw_hh, db] = dzᵀ [x, h, 1]        a task owns some gates of one direction
//
// No sum is split between tasks, so the bits do not depend on the number of threads.

#include "projection.h"

#include "threads.h"

namespace iq::IQ_ISA {
namespace {

// Tokens per pass of the weights' gradient: a panel of [x, h, 1] this deep stays in L1.
constexpr int64_t kChunk = 96;

// A task's share of `size` rows, in whole multiples of `unit`.
struct Share {
  int64_t first, count;

  Share(int64_t size, int64_t part, int64_t parts, int64_t unit) {
    const int64_t units = ceil_div(size, unit);
    first = std::min(units * part / parts * unit, size);
    count = std::min(units * (part + 1) / parts * unit, size) - first;
  }
};

// The columns of [x, h, 1] that some gradient needs.
struct Columns {
  int64_t x = 0, h = 0, total = 0;

  explicit Columns(const IqLstmWeights& d) : x(d.w_ih.cols), h(d.w_hh.cols) {
    total = x + h + (d.b_ih.data || d.b_hh.data);
  }
};

void weight_gradients(int64_t tokens, const Rows& x, const Rows& previous_h, const Rows& dz,
                      const Share& gates, const IqLstmWeights& d, const Rows& chunk,
                      const Rows& sums) {
  const Columns columns(d);
  if (!columns.total || !gates.count) return;
  int64_t first = 0;
  do {  // once even without tokens, to write zeros
    const int64_t count = std::min(kChunk, tokens - first);
    for (int64_t n = 0; n < count; ++n) {
      prefetch(dz[first + n] + gates.first, gates.count);  // the product reads it by columns
      copy(chunk[n], x[first + n], columns.x);
      copy(chunk[n] + columns.x, previous_h[first + n], columns.h);
      chunk[n][columns.x + columns.h] = 1;
    }
    const Left left = transposed(dz.from_row(first).from_column(gates.first));
    gemm(gates.count, columns.total, count, left, chunk, sums, first ? sums : Rows());
    first += count;
  } while (first < tokens);

  for (int64_t g = 0; g < gates.count; ++g) {
    const int64_t gate = gates.first + g;
    copy(Rows(d.w_ih)[gate], sums[g], columns.x);
    copy(Rows(d.w_hh)[gate], sums[g] + columns.x, columns.h);
    for (const IqTensor* bias : {&d.b_ih, &d.b_hh}) {
      if (bias->data) *row_of(*bias, gate) = sums[g][columns.x + columns.h];
    }
  }
}

}  // namespace

std::vector<ForwardWeights> pack_forward(const IqLstmInputs& inputs, int threads) {
  const int directions = direction_count(inputs);
  const int64_t gates = inputs.weights[0].w_ih.rows, width = inputs.x.cols;
  const int64_t hidden = inputs.weights[0].w_hh.cols;
  std::vector<ForwardWeights> packed;
  for (int k = 0; k < directions; ++k)
    packed.push_back({{width, gates}, {hidden, gates}, {1, gates}});

  const int64_t parts = ceil_div(threads, directions);
  parallel_for(threads, directions * parts, [&](int64_t task, int) {
    const IqLstmWeights& w = inputs.weights[task % directions];
    const ForwardWeights& to = packed[task % directions];
    const auto [first, count] = Share(gates, task / directions, parts, 16);
    pack_transposed(to.from_x.from_column(first), Rows(w.w_ih).from_row(first), count, width);
    pack_transposed(to.from_h.from_column(first), Rows(w.w_hh).from_row(first), count, hidden);
    for (int64_t g = first; g < first + count; ++g) {
      to.bias.data[g] =
          (w.b_ih.data ? *row_of(w.b_ih, g) : 0) + (w.b_hh.data ? *row_of(w.b_hh, g) : 0);
    }
  });
  return packed;
}

void projection_backward(const Tokens& tokens, const IqLstmInputs& inputs, const Rows& dz,
                         const Rows& previous_h, const IqLstmInputs& d_inputs, int threads) {
  const int directions = direction_count(inputs);
  const int64_t gates = inputs.weights[0].w_ih.rows, width = inputs.x.cols;
  const int64_t hidden = inputs.weights[0].w_hh.cols;
  const Rows x(inputs.x, tokens.rows()), dx(d_inputs.x, tokens.rows());

  const Matrix w_ih(dx ? directions * gates : 0, width);
  parallel_for(threads, dx ? directions : 0, [&](int64_t k, int) {
    pack(w_ih.from_row(k * gates), inputs.weights[k].w_ih, gates, width);
  });

  const Matrix chunks(threads * kChunk, width + hidden + 1);
  const Matrix sums(directions * gates, width + hidden + 1);
  const int64_t parts = ceil_div(threads, directions), weight_tasks = directions * parts;
  const int64_t blocks = dx ? ceil_div(tokens.count(), kBlockRows) : 0;
  const int64_t sequences = dx ? tokens.batch() : 0;

  parallel_for(threads, weight_tasks + blocks + sequences, [&](int64_t task, int thread) {
    if (task < weight_tasks) {
      const int k = task % directions;
      const Share share(gates, task / directions, parts, kTileRows);
      weight_gradients(tokens.count(), x, previous_h.from_column(k * hidden),
                       dz.from_column(k * gates), share, d_inputs.weights[k],
                       chunks.from_row(thread * kChunk), sums.from_row(k * gates + share.first));
    } else if (task < weight_tasks + blocks) {
      const int64_t first = (task - weight_tasks) * kBlockRows;
      const int64_t count = std::min<int64_t>(kBlockRows, tokens.count() - first);
      gemm(count, width, directions * gates, dz.from_row(first), w_ih, dx.from_row(first));
    } else {
      tokens.zero_padding(d_inputs.x, task - weight_tasks - blocks);
    }
  });
}

}  // namespace iq::IQ_ISA
