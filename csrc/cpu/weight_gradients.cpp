// The tokens are added a chunk at a time. Those whose dz is zero are left out, and those whose x is
// zero come last, since they need no product with it. That order depends on the data alone, and
// not on the share of the slots.

#include "weight_gradients.h"

#include "magnitudes.h"

namespace iq::IQ_ISA {
namespace {

// Tokens per pass: a strip of [x, 1, h] this deep stays in L1.
constexpr int64_t kChunk = 240;

// The columns of [x, 1, h] that some gradient needs.
struct Columns {
  int64_t x, h, total;

  explicit Columns(const IqRecurrenceWeights& d) : x(d.w_ih.cols), h(d.w_hh.cols) {
    total = x || h || d.b_ih.data || d.b_hh.data ? x + 1 + h : 0;
  }

  // The start of the strip in which x ends.
  int64_t seam() const { return x - x % kLine; }

  // Where the columns that some slots need start, which is at a strip, and where they end.
  std::pair<int64_t, int64_t> needed_by(const Slots& slots, int64_t first, int64_t count) const {
    return {first >= slots.gates ? seam() : 0, first + count <= slots.shift ? x + 1 : total};
  }
};

// The factors of some tokens. From token `with_x` on, x is zero.
struct Terms : Factors {
  int64_t count, with_x;

  // At most `most` of them, from token n on.
  Terms part(int64_t n, int64_t most) const {
    const int64_t size = std::min(most, count - n);
    return {{x.from_row(n), previous_h.from_row(n), dz.from_row(n)},
            size,
            std::clamp<int64_t>(with_x - n, 0, size)};
  }
};

struct Task {
  const WeightGradients& scratch;
  const Slots& slots;
  const Share& share;
  const Columns columns;
  const Rows& sums = scratch.sums;

  Terms sorted(const Factors& from) const {
    constexpr int64_t kAhead = 16;
    const int64_t tokens = scratch.tokens;
    int64_t *const order = scratch.order.as<int64_t>(), *const spare = order + tokens;
    int64_t with_x = 0, without_x = 0;
    for (int64_t n = 0; n < tokens; ++n) {
      if (n + kAhead < tokens) prefetch(from.dz[n + kAhead]), prefetch(from.x[n + kAhead]);
      if (is_zero(from.dz[n], slots.total)) continue;
      (columns.x && is_zero(from.x[n], columns.x) ? spare[without_x++] : order[with_x++]) = n;
    }
    const int64_t count = with_x + without_x;
    std::copy_n(spare, without_x, order + with_x);
    for (int64_t n = 0; n < count; ++n) spare[n] = from.x.place(order[n]);
    const Factors all{from.x.picked(spare), from.previous_h.picked(order), from.dz.picked(order)};
    return {all, count, with_x};
  }

  void pack_inputs(const Terms& chunk) const {
    const Matrix& seam = scratch.seam;
    const int64_t whole = columns.seam(), rest = columns.x - whole;
    pack(scratch.inputs, chunk.x, chunk.with_x, whole);
    seam[0][rest] = seam[1][rest] = 1;
    for (int64_t n = 0; n < chunk.count; n += 2) {
      const int64_t rows = std::min<int64_t>(2, chunk.count - n);
      for (int64_t r = 0; r < rows; ++r) {
        copy(seam[r], chunk.x[n + r] + whole, rest);
        copy(seam[r] + rest + 1, chunk.previous_h[n + r], columns.h);
      }
      pack(scratch.inputs.from_row(n).from_column(whole), seam, rows, columns.total - whole);
    }
  }

  // Each block of gates fetches the next block's dz, and its share of the next chunk's inputs.
  void add_chunk(const Terms& now, const Terms& later, const Rows& so_far,
                 Upcoming& upcoming) const {
    const int64_t blocks = ceil_div(share.count, kBlockRows);
    pack_inputs(now);
    for (int64_t block = 0; block < blocks; ++block) {
      const Share own(share.count, block, blocks, kTileRows);
      const Share next(share.count, (block + 1) % blocks, blocks, kTileRows);
      const Terms& of_next = next.first ? now : later;
      upcoming.add(of_next.dz.from_column(share.first + next.first), of_next.count, next.count);
      const Share of_later(later.count, block, blocks, 1);
      const Terms ahead = later.part(of_later.first, of_later.count);
      upcoming.add(ahead.x, ahead.with_x, columns.x);
      upcoming.add(ahead.previous_h, ahead.count, columns.h);

      const auto [left, right] = columns.needed_by(slots, share.first + own.first, own.count);
      pack_transposed(scratch.dz_t, now.dz.from_column(share.first + own.first), now.count,
                      own.count);
      const auto add = [&](int64_t begin, int64_t end, int64_t depth, Upcoming* fetched) {
        gemm(own.count, end - begin, depth, scratch.dz_t, scratch.inputs.from_column(begin),
             sums.from_row(own.first).from_column(begin),
             so_far.from_row(own.first).from_column(begin), fetched);
      };
      const int64_t past_x = now.with_x < now.count ? columns.seam() : left;
      if (past_x > left && (now.with_x || !so_far)) add(left, past_x, now.with_x, nullptr);
      add(past_x, right, now.count, &upcoming);
    }
  }

  void sum(const Terms& terms) const {
    Rows so_far{};  // absent until the first chunk has written the sums
    Upcoming upcoming;
    int64_t first = 0;
    do {  // once even without tokens, to write zeros
      const Terms now = terms.part(first, kChunk);
      first += now.count;
      add_chunk(now, terms.part(first, kChunk), std::exchange(so_far, sums), upcoming);
    } while (first < terms.count);
  }

  void hand_over(const IqRecurrenceWeights& d) const {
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
};

}  // namespace

WeightGradients::WeightGradients(int64_t tokens, int64_t slots, int64_t columns,
                                 Precision precision)
    : tokens(tokens),
      order(2 * tokens * sizeof(int64_t)),
      inputs(kChunk, columns, precision),
      dz_t(kBlockRows, kChunk),
      seam(2, columns),
      sums(slots, columns) {}

void WeightGradients::fill(const IqRecurrenceWeights& d, const Factors& factors, const Slots& slots,
                           const Share& share) const {
  const Task task{*this, slots, share, Columns(d)};
  if (!task.columns.total || !share.count) return;
  task.sum(task.sorted(factors));
  task.hand_over(d);
}

}  // namespace iq::IQ_ISA
