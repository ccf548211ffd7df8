// Attention in both directions, with S = scale * P Qᵀ + biases, A = softmax_N(S), B = softmax_M(S):
//
//   C_P = A V_Q      C_Q = Bᵀ V_P
//   dS = A ∘ (dC_P V_Qᵀ - rowsum(A ∘ dC_P V_Qᵀ)) + B ∘ (V_P dC_Qᵀ - rowsum(dC_Q ∘ C_Q)ᵀ)
//   dP = scale * dS Q      dQ = scale * dSᵀ P      dV_P = B dC_Q      dV_Q = Aᵀ dC_P
//
// A task owns one example. It packs the question's real tokens once, then walks the passage's in
// tiles, and S exists only as one tile in the cache. Rows finish inside a tile; columns carry a
// running maximum, sum and accumulator from tile to tile. Any lengths and widths work.

#include <limits>

#include "pages.h"
#include "threads.h"
#include "tokens.h"

namespace iq::IQ_ISA {
namespace {

constexpr int64_t kTile = kBlockRows;

// What both passes know, and one thread's scratch.
struct Pass {
  const IqAttention& call;
  const Tokens &passages, &questions;
  const IqAttentionInputs& in = call.inputs;
  const IqTensor& p_values = in.p_values.rows ? in.p_values : in.p;
  const IqTensor& q_values = in.q_values.rows ? in.q_values : in.q;
  const int64_t width = in.p.cols, p_width = p_values.cols, q_width = q_values.cols;
  const int64_t joined = call.spec.join ? width : 0;  // where the contexts start in c_p and c_q
  const int64_t longest = questions.longest();
  const float scale = call.spec.scale;

  const Matrix keys_t{width, longest};  // Qᵀ
  const Matrix scores{kTile, longest};
  const Matrix per_column{4, longest};
  float *const column_bias = per_column[0], *const column_max = per_column[1];

  // The example at hand: its sizes, with N also rounded up to whole vectors, and its rows.
  int64_t m = 0, n = 0, padded = 0;
  const int64_t *p_rows = nullptr, *q_rows = nullptr;

  Pass(const IqAttention& call, const Tokens& passages, const Tokens& questions)
      : call(call), passages(passages), questions(questions) {}

  // Takes up example b, and returns whether it has any scores.
  bool open(int64_t b) {
    m = passages.length(b);
    n = questions.length(b);
    padded = ceil_div(n, kLanes) * kLanes;
    p_rows = passages.rows(b);
    q_rows = questions.rows(b);
    if (!m || !n) return false;
    pack_transposed(keys_t, Rows(in.q, q_rows), n, width);
    const Rows bias(in.q_bias, q_rows);
    std::fill(column_bias + n, column_bias + padded, -std::numeric_limits<float>::infinity());
    for (int64_t j = 0; j < n; ++j) column_bias[j] = bias ? *bias[j] : 0;
    return true;
  }

  // The products are too thin to hide a cache miss, so each row's softmax fetches a row for them:
  // of the output that comes next, and of the inputs one tile on.
  void prefetch_row(const IqTensor& tensor, const int64_t* rows, int64_t i) const {
    if (rows - p_rows + i < m) prefetch(Rows(tensor)[rows[i]], tensor.cols);
  }

  // Not inlined, so that backward gets the very bits whose maxima forward saved.
  __attribute__((noinline)) void score_tile(const int64_t* rows, int64_t count) const {
    gemm(count, padded, width, Rows(in.p, rows), keys_t, scores);
    const Rows bias(in.p_bias, rows);
    for (int64_t i = 0; i < count; ++i) {
      const float row_bias = bias ? *bias[i] : 0;
      float* s = scores[i];
      for (int64_t j = 0; j < padded; j += kLanes) {
        store(s + j, scale * load(s + j) + row_bias + load(column_bias + j));
      }
    }
  }
};

void copy_rows(const Rows& to, const Rows& from, int64_t count, int64_t width) {
  for (int64_t r = 0; to && r < count; ++r) copy(to[r], from[r], width);
}

void scale_row(float* to, const float* from, float factor, int64_t width) {
  for_vectors(width, IQ_VECTOR_BODY(j, n) { store(to + j, load(from + j, n) * factor, n); });
}

struct Forward : Pass {
  const Matrix values{longest, q_width};     // V_Q
  const Matrix weights{kTile, longest};      // a tile of A
  const Matrix tile_values{kTile, p_width};  // a tile of V_P
  const Matrix contexts{longest, p_width};   // C_Q before its division
  float *const column_sum = per_column[2], *const column_decay = per_column[3];

  using Pass::Pass;

  void run(int64_t b) {
    const IqAttentionOutputs& out = call.outputs;
    const bool any = open(b);
    passages.zero_padding(out.c_p, b, !any);
    passages.zero_padding(out.row_max, b, !any);
    questions.zero_padding(out.c_q, b, !any);
    copy_rows(Rows(out.c_q, q_rows), Rows(in.q, q_rows), n, joined);
    if (!any) return copy_rows(Rows(out.c_p, p_rows), Rows(in.p, p_rows), m, joined);

    pack(values, Rows(q_values, q_rows), n, q_width);
    std::fill_n(column_max, padded, std::numeric_limits<float>::lowest());
    std::fill_n(column_sum, padded, 0.0f);
    for (int64_t first = 0; first < m; first += kTile) {
      const int64_t count = std::min(kTile, m - first), *rows = p_rows + first;
      copy_rows(Rows(out.c_p, rows), Rows(in.p, rows), count, joined);
      score_tile(rows, count);
      finish_rows(rows, count);
      if (call.spec.both) update_columns(rows, count, first == 0);
    }
    if (call.spec.both) finish_columns();
  }

  void finish_rows(const int64_t* rows, int64_t count) const {
    const Rows stats(call.saved.p_stats, rows), maxima(call.outputs.row_max, rows);
    for (int64_t i = 0; i < count; ++i) {
      prefetch_row(call.outputs.c_p, rows, i);
      prefetch_row(in.p, rows, i + kTile);
      const auto [top, sum] = softmax(scores[i], weights[i], padded);
      if (maxima) *maxima[i] = top;
      if (!stats) continue;
      stats[i][0] = top;
      stats[i][1] = sum;
      if (maxima) {  // as a place among the real tokens; the last one, if NaN hides the maximum
        const int64_t place = std::find(scores[i], scores[i] + n - 1, top) - scores[i];
        *row_of<int32_t>(call.saved.argmax, rows[i]) = place;
      }
    }
    gemm(count, q_width, n, weights, values, Rows(call.outputs.c_p, rows).from_column(joined));
  }

  void update_columns(const int64_t* rows, int64_t count, bool first) const {
    for (int64_t j = 0; j < padded; j += kLanes) {
      Vec top = load(column_max + j), sum = {};
      for (int64_t i = 0; i < count; ++i) top = max(top, load(scores[i] + j));
      for (int64_t i = 0; i < count; ++i) {
        const Vec e = exp(load(scores[i] + j) - top);
        store(scores[i] + j, e);
        sum += e;
      }
      const Vec decay = exp(load(column_max + j) - top);
      store(column_decay + j, decay);
      store(column_sum + j, load(column_sum + j) * decay + sum);
      store(column_max + j, top);
    }
    for (int64_t j = 0; !first && j < n; ++j) {
      scale_row(contexts[j], contexts[j], column_decay[j], p_width);
    }
    pack(tile_values, Rows(p_values, rows), count, p_width);
    gemm(n, p_width, count, transposed(scores), tile_values, contexts,
         first ? Rows() : Rows(contexts));
  }

  void finish_columns() const {
    const Rows c_q(call.outputs.c_q, q_rows), stats(call.saved.q_stats, q_rows);
    for (int64_t j = 0; j < n; ++j) {
      scale_row(c_q[j] + joined, contexts[j], 1 / column_sum[j], p_width);
      if (!stats) continue;
      stats[j][0] = column_max[j];
      stats[j][1] = column_sum[j];
    }
  }
};

struct Backward : Pass {
  const IqAttentionOutputs& d_out = call.d_outputs;
  const IqAttentionInputs& d_in = call.d_inputs;
  const bool by_rows = d_out.c_p.data, by_columns = d_out.c_q.data;  // which softmaxes have a part

  const Matrix keys{longest, width};                                          // Q
  const Matrix values_t{q_width, longest};                                    // V_Qᵀ
  const Matrix d_contexts{longest, p_width}, d_contexts_t{p_width, longest};  // dC_Q
  const Matrix a{kTile, longest}, b{kTile, longest}, d_a{kTile, longest}, d_b{kTile, longest};
  const Matrix tile{kTile, std::max(width, q_width)};  // of P, then of dC_P
  const Matrix d_bias{1, longest};
  float *const column_share = per_column[2], *const column_mean = per_column[3];

  using Pass::Pass;

  // Values that are the keys add their gradient to the keys'.
  const IqTensor& d_p_values() const { return in.p_values.rows ? d_in.p_values : d_in.p; }
  const IqTensor& d_q_values() const { return in.q_values.rows ? d_in.q_values : d_in.q; }

  void run(int64_t example) {
    const bool any = open(example);
    passages.zero_padding(d_in.p, example, !any);
    passages.zero_padding(d_in.p_values, example, !any || !by_columns);
    passages.zero_padding(d_in.p_bias, example, !any);
    for (const IqTensor* d : {&d_in.q, &d_in.q_values, &d_in.q_bias}) {
      questions.zero_padding(*d, example, true);
    }
    copy_rows(Rows(d_in.q, q_rows), Rows(d_out.c_q, q_rows), n, joined);
    if (!any) return copy_rows(Rows(d_in.p, p_rows), Rows(d_out.c_p, p_rows), m, joined);

    pack(keys, Rows(in.q, q_rows), n, width);
    if (by_rows) pack_transposed(values_t, Rows(q_values, q_rows), n, q_width);
    if (by_columns) prepare_columns();
    std::fill_n(d_bias.data, padded, 0.0f);
    for (int64_t first = 0; first < m; first += kTile) {
      const int64_t count = std::min(kTile, m - first), *rows = p_rows + first;
      score_tile(rows, count);
      differentiate_scores(rows, count);
      passage_gradients(rows, count);
      question_gradients(rows, count);
    }
    copy_rows(Rows(d_in.q_bias, q_rows), Rows(d_bias.data, 1), n, 1);
  }

  void prepare_columns() const {
    const Rows c_q = Rows(call.outputs.c_q, q_rows).from_column(joined);
    const Rows d_c_q = Rows(d_out.c_q, q_rows).from_column(joined);
    const Rows stats(call.saved.q_stats, q_rows);
    pack(d_contexts, d_c_q, n, p_width);
    pack_transposed(d_contexts_t, d_c_q, n, p_width);
    for (int64_t j = 0; j < padded; ++j) {
      column_max[j] = j < n ? stats[j][0] : 0;
      column_share[j] = j < n ? 1 / stats[j][1] : 0;
      column_mean[j] = j < n ? dot(d_c_q[j], c_q[j], p_width) : 0;
    }
  }

  // Leaves A in a, B in b, and scale * dS in scores.
  void differentiate_scores(const int64_t* rows, int64_t count) const {
    const Rows stats(call.saved.p_stats, rows), d_max(d_out.row_max, rows);
    const Rows d_c_p = Rows(d_out.c_p, rows).from_column(joined), d_row_bias(d_in.p_bias, rows);
    if (by_rows) gemm(count, padded, q_width, d_c_p, values_t, d_a);
    if (by_columns) gemm(count, padded, p_width, Rows(p_values, rows), d_contexts_t, d_b);

    for (int64_t i = 0; i < count; ++i) {
      prefetch_row(d_in.p, rows, i);
      prefetch_row(in.p, rows, i + kTile);
      prefetch_row(d_out.c_p, rows, i + kTile);
      float *s = scores[i], *a_i = a[i], *b_i = b[i];
      const float *d_a_i = d_a[i], *d_b_i = d_b[i], top = stats[i][0], share = 1 / stats[i][1];
      Vec row_mean = {}, row_total = {};
      for (int64_t j = 0; by_rows && j < padded; j += kLanes) {
        const Vec weight = exp(load(s + j) - top) * share;
        store(a_i + j, weight);
        row_mean += weight * load(d_a_i + j);
      }
      row_mean = reduce_sum(row_mean);
      for (int64_t j = 0; j < padded; j += kLanes) {
        Vec d_s = by_rows ? load(a_i + j) * (load(d_a_i + j) - row_mean) : Vec{};
        if (by_columns) {
          const Vec weight = exp(load(s + j) - load(column_max + j)) * load(column_share + j);
          store(b_i + j, weight);
          d_s += weight * (load(d_b_i + j) - load(column_mean + j));
        }
        row_total += d_s;
        store(d_bias.data + j, load(d_bias.data + j) + d_s);
        store(s + j, scale * d_s);
      }
      const float d_top = d_max ? *d_max[i] : 0;
      if (d_row_bias) *d_row_bias[i] = reduce_sum(row_total)[0] + d_top;
      if (d_max) {
        const int32_t j = *row_of<int32_t>(call.saved.argmax, rows[i]);
        d_bias.data[j] += d_top;
        s[j] += scale * d_top;
      }
    }
  }

  void passage_gradients(const int64_t* rows, int64_t count) const {
    const Rows d_p(d_in.p, rows), d_values(d_p_values(), rows);
    if (d_p) gemm(count, width, n, scores, keys, d_p, joined ? Rows(d_out.c_p, rows) : Rows());
    if (d_values && by_columns) {
      gemm(count, p_width, n, b, d_contexts, d_values, in.p_values.rows ? Rows() : d_values);
    }
  }

  void question_gradients(const int64_t* rows, int64_t count) const {
    const Rows d_q(d_in.q, q_rows), d_values(d_q_values(), q_rows);
    if (d_q) {
      pack(tile, Rows(in.p, rows), count, width);
      gemm(n, width, count, transposed(scores), tile, d_q, d_q);
    }
    if (d_values && by_rows) {
      pack(tile, Rows(d_out.c_p, rows).from_column(joined), count, q_width);
      gemm(n, q_width, count, transposed(a), tile, d_values, d_values);
    }
  }
};

template <class Worker>
void for_each_example(const IqAttention& call) {
  const Tokens passages(call.spec.p_layout), questions(call.spec.q_layout);
  const std::vector<int64_t> order = passages.longest_first();
  const int64_t threads = call.context.threads, examples = order.size();
  std::vector<std::unique_ptr<Worker>> workers(std::min(threads, examples));
  for (auto& worker : workers) worker = std::make_unique<Worker>(call, passages, questions);
  prefer_huge_pages({call.outputs.c_p, call.d_inputs.p});
  parallel_for(threads, examples,
               [&](int64_t task, int thread) { workers[thread]->run(order[task]); });
}

}  // namespace

void attention_forward(const IqAttention& call) { for_each_example<Forward>(call); }
void attention_backward(const IqAttention& call) { for_each_example<Backward>(call); }

}  // namespace iq::IQ_ISA
