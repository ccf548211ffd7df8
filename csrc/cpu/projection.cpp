// Backward is two products over real tokens:
//
//   dx = dz w_ih                              a task owns a run of tokens
//   [dw_ih, db, dw_hh] = dzᵀ [x, 1, h]        a task owns some gates of one direction
//
// No sum is split between tasks, so the bits do not depend on the number of threads.

#include "projection.h"

namespace iq::IQ_ISA {
namespace {

// Tokens per pass of the weights' gradient: a strip of [x, 1, h] this deep stays in L1.
constexpr int64_t kChunk = 240;

// Tasks of dx for each thread: enough to even out, and each long enough to fetch ahead.
constexpr int64_t kInputTasks = 8;

// The columns of [x, 1, h] that some gradient needs.
struct Columns {
  int64_t x, h, total;

  explicit Columns(const IqRecurrenceWeights& d) : x(d.w_ih.cols), h(d.w_hh.cols) {
    total = x || h || d.b_ih.data || d.b_hh.data ? x + 1 + h : 0;
  }

  // Where the columns that some slots need start, which is at a strip, and where they end.
  std::pair<int64_t, int64_t> needed_by(const Slots& slots, int64_t first, int64_t count) const {
    return {first >= slots.gates ? x - x % kLine : 0, first + count <= slots.shift ? x + 1 : total};
  }
};

// One direction's factors of the weights' gradient, from some token on.
struct Factors {
  Rows x, previous_h, dz;

  Factors from_token(int64_t n) const {
    return {x.from_row(n), previous_h.from_row(n), dz.from_row(n)};
  }
};

// A chunk's factors without the tokens whose dz is zero, and with those whose x is zero at the end.
class Sorted {
  int64_t order_[kChunk], x_rows_[kChunk];

 public:
  const Factors factors;
  int64_t count = 0, with_x = 0;

  Sorted(const Factors& from, int64_t tokens, int64_t width, int64_t slots)
      : factors{from.x.picked(x_rows_), from.previous_h.picked(order_), from.dz.picked(order_)} {
    int64_t without_x[kChunk];
    for (int64_t n = 0; n < tokens; ++n) {
      if (is_zero(from.dz[n], slots)) continue;
      (width && is_zero(from.x[n], width) ? without_x[count - with_x] : order_[with_x++]) = n;
      ++count;
    }
    std::copy_n(without_x, count - with_x, order_ + with_x);
    for (int64_t n = 0; n < count; ++n) x_rows_[n] = from.x.place(order_[n]);
  }
};

// One thread's scratch for the weights' gradient.
struct Chunk {
  Strips inputs;  // [x, 1, h]
  Matrix dz_t;    // a block of gates
  Matrix seam;    // two tokens' inputs, from the strip in which x ends

  Chunk(int64_t columns, Precision precision)
      : inputs(kChunk, columns, precision), dz_t(kBlockRows, kChunk), seam(2, columns) {}

  void pack_inputs(const Factors& from, int64_t count, const Columns& columns) const {
    const int64_t rest = columns.x % kLine, whole = columns.x - rest;
    pack(inputs, from.x, count, whole);
    seam[0][rest] = seam[1][rest] = 1;
    for (int64_t n = 0; n < count; n += 2) {
      const int64_t rows = std::min<int64_t>(2, count - n);
      for (int64_t r = 0; r < rows; ++r) {
        copy(seam[r], from.x[n + r] + whole, rest);
        copy(seam[r] + rest + 1, from.previous_h[n + r], columns.h);
      }
      pack(inputs.from_row(n).from_column(whole), seam, rows, columns.total - whole);
    }
  }
};

// sums [gates, columns] = dzᵀ [x, 1, h]. Each block of gates fetches the next block's dz, and its
// share of the next chunk's inputs.
void sum_over_tokens(int64_t tokens, const Factors& factors, const Slots& slots, const Share& share,
                     const Columns& columns, const Chunk& chunk, const Rows& sums) {
  const int64_t gates = share.count;
  const int64_t blocks = ceil_div(gates, kBlockRows);
  Upcoming upcoming;
  int64_t first = 0;
  do {  // once even without tokens, to write zeros
    const int64_t count = std::min(kChunk, tokens - first);
    const int64_t later_count = std::min(kChunk, tokens - first - count);
    const Factors now = factors.from_token(first), later = now.from_token(count);
    const Sorted sorted(now, count, columns.x, slots.total);
    chunk.pack_inputs(sorted.factors, sorted.count, columns);
    for (int64_t block = 0; block < blocks; ++block) {
      const Share own(gates, block, blocks, kTileRows), ahead(later_count, block, blocks, 1);
      const Share next(gates, (block + 1) % blocks, blocks, kTileRows);
      if (next.first) {
        upcoming.add(sorted.factors.dz.from_column(share.first + next.first), sorted.count,
                     next.count);
      } else {
        upcoming.add(later.dz.from_column(share.first), later_count, next.count);
      }
      upcoming.add(later.x.from_row(ahead.first), ahead.count, columns.x);
      upcoming.add(later.previous_h.from_row(ahead.first), ahead.count, columns.h);

      const auto [left, right] = columns.needed_by(slots, share.first + own.first, own.count);
      pack_transposed(chunk.dz_t, sorted.factors.dz.from_column(share.first + own.first),
                      sorted.count, own.count);
      const auto add = [&](int64_t begin, int64_t end, int64_t depth, Upcoming* fetched) {
        const Rows out = sums.from_row(own.first).from_column(begin);
        gemm(own.count, end - begin, depth, chunk.dz_t, chunk.inputs.from_column(begin), out,
             first ? out : Rows(), fetched);
      };
      const int64_t past_x = sorted.with_x < sorted.count ? columns.x - columns.x % kLine : left;
      if (past_x > left) add(left, past_x, sorted.with_x, nullptr);
      add(past_x, right, sorted.count, &upcoming);
    }
    first += count;
  } while (first < tokens);
}

void weight_gradients(int64_t tokens, const Factors& factors, const Slots& slots,
                      const Share& share, const IqRecurrenceWeights& d, const Chunk& chunk,
                      const Rows& sums) {
  const Columns columns(d);
  if (!columns.total || !share.count) return;
  sum_over_tokens(tokens, factors, slots, share, columns, chunk, sums);
  for (int64_t g = 0; g < share.count; ++g) {
    const int64_t slot = share.first + g;
    if (slot < slots.gates) {
      copy(slots.of_input(d.w_ih)[slot], sums[g], columns.x);
      if (d.b_ih.data) *slots.of_input(d.b_ih)[slot] = sums[g][columns.x];
    }
    if (slot >= slots.shift) {
      copy(Rows(d.w_hh)[slot - slots.shift], sums[g] + columns.x + 1, columns.h);
      if (d.b_hh.data) *row_of(d.b_hh, slot - slots.shift) = sums[g][columns.x];
    }
  }
}

// dx [tokens, width] = dz w_ih, summed over directions. Each block of tokens fetches the next's dz.
void input_gradients(const Share& tokens, int64_t width, const Slots& slots, const Rows& dz,
                     const std::vector<Strips>& w_ih, const Rows& dx) {
  Upcoming upcoming;
  for (int64_t n = tokens.first, end = n + tokens.count; n < end; n += kBlockRows) {
    const int64_t count = std::min<int64_t>(kBlockRows, end - n);
    for (size_t k = 0; k < w_ih.size(); ++k) {
      const Rows own = dz.from_row(n).from_column(k * slots.total);
      upcoming.add(own.from_row(count), std::min(count, end - n - count), slots.gates);
      multiply_gradients(count, width, slots.gates, own, w_ih[k], dx.from_row(n), k, &upcoming);
    }
  }
}

}  // namespace

void ForwardWeights::prepare(int part, int parts) const {
  const auto [first, count] = Share(slots.gates, part, parts, kLine);
  from_x.prepare(first, count);
  from_h.prepare(first, count);
  const Rows b_ih = slots.of_input(source.b_ih), b_hh = slots.of_state(source.b_hh);
  for (int64_t slot = 0; part == 0 && slot < slots.total; ++slot) {
    const float* of_x = slot < slots.gates ? b_ih[slot] : nullptr;
    const float* of_h = slot >= slots.shift ? b_hh[slot - slots.shift] : nullptr;
    bias.data[slot] = (of_x ? *of_x : 0) + (of_h ? *of_h : 0);
  }
}

void ForwardWeights::project(int count, const IqTensor& x, const int64_t* rows, const Rows& z,
                             Upcoming* upcoming) const {
  int64_t from[kBlockRows], to[kBlockRows], kept = 0;
  for (int r = 0; r < count; ++r) {
    if (is_zero(row_of(x, rows[r]), x.cols)) {
      copy(z[r], bias.data, slots.gates);
    } else {
      from[kept] = rows[r];
      to[kept++] = r;
    }
  }
  from_x(kept, {x, from}, z.picked(to), {bias.data, 0}, upcoming);
}

std::vector<ForwardWeights> pack_forward(const IqRecurrenceInputs& inputs,
                                         const std::vector<Slots>& slots, int64_t tokens,
                                         int threads, Precision precision) {
  std::vector<ForwardWeights> packed;
  for (int k = 0; k < direction_count(inputs); ++k) {
    for (const Slots& own : slots) packed.emplace_back(inputs.weights[k], own, tokens, precision);
  }
  const int count = packed.size(), parts = ceil_div(threads, count);
  parallel_for(Linear::packs(tokens) ? threads : 1, count * parts,
               [&](int64_t task, int) { packed[task % count].prepare(task / count, parts); });
  return packed;
}

void multiply_gradients(int rows, int64_t cols, int64_t gates, const Rows& dz, const Right& w,
                        const Rows& to, bool add, Upcoming* upcoming, Order order) {
  int64_t from[kBlockRows], into[kBlockRows], kept = 0;
  for (int r = 0; r < rows; ++r) {
    if (!is_zero(dz[r], gates)) {
      from[kept] = dz.place(r);
      into[kept++] = to.place(r);
    } else if (!add) {
      copy(to[r], nullptr, cols);
    }
  }
  const Rows out = to.picked(into);
  gemm(kept, cols, gates, dz.picked(from), w, out, add ? out : Rows(), upcoming, order);
}

void projection_backward(const Tokens& tokens, const IqRecurrenceInputs& inputs, const Slots& slots,
                         const Rows& dz, const Rows& previous_h, const IqRecurrenceInputs& d_inputs,
                         int threads, Precision precision) {
  const int directions = direction_count(inputs);
  const int64_t gates = slots.gates, width = inputs.x.cols;
  const int64_t hidden = inputs.weights[0].w_hh.cols;
  const Rows x(inputs.x, tokens.rows()), dx(d_inputs.x, tokens.rows());

  const auto w_ih = pack_backward(dx ? directions : 0, gates, width, threads, precision,
                                  [&](int k) { return slots.of_input(inputs.weights[k].w_ih); });

  std::vector<Chunk> chunks;
  for (int thread = 0; thread < threads; ++thread)
    chunks.emplace_back(width + hidden + 1, precision);
  const Matrix sums(directions * slots.total, width + hidden + 1);
  const int64_t parts = ceil_div(threads, directions), weight_tasks = directions * parts;
  const int64_t blocks = dx ? ceil_div(tokens.count(), kBlockRows) : 0;
  const int64_t input_tasks = std::min(blocks, kInputTasks * threads);
  const int64_t sequences = dx ? tokens.batch() : 0;

  parallel_for(threads, weight_tasks + input_tasks + sequences, [&](int64_t task, int thread) {
    if (task < weight_tasks) {
      const int k = task % directions;
      const Share share(slots.total, task / directions, parts, kTileRows);
      const Factors factors{x, previous_h.from_column(k * hidden), dz.from_column(k * slots.total)};
      weight_gradients(tokens.count(), factors, slots, share, d_inputs.weights[k], chunks[thread],
                       sums.from_row(k * slots.total + share.first));
    } else if (task < weight_tasks + input_tasks) {
      const Share share(tokens.count(), task - weight_tasks, input_tasks, kBlockRows);
      input_gradients(share, width, slots, dz, w_ih, dx);
    } else {
      tokens.zero_padding(d_inputs.x, task - weight_tasks - input_tasks);
    }
  });
}

}  // namespace iq::IQ_ISA
