// The span loss and the search for the best spans. Both are light enough for one thread.

#include <algorithm>
#include <cmath>
#include <limits>
#include <tuple>
#include <vector>

#include "matrix.h"

namespace iq::IQ_ISA {
namespace {

constexpr float kImpossible = -std::numeric_limits<float>::infinity();

// An example's start and end logits, with -inf at padding and up to the end of the last vector.
struct MaskedLogits : Matrix {
  const IqSpanLogits& logits;
  const IqTensor& mask;
  const int64_t steps = logits.start.cols, padded = ceil_div(steps, kLanes) * kLanes;

  MaskedLogits(const IqSpanLogits& logits, const IqTensor& mask)
      : Matrix(2, logits.start.cols), logits(logits), mask(mask) {}

  bool is_real(int64_t b, int64_t t) const {
    return t >= 0 && t < steps && (!mask.data || row_of<uint8_t>(mask, b)[t]);
  }

  void read(int64_t b) const {
    const float *start = row_of(logits.start, b), *end = row_of(logits.end, b);
    for (int64_t t = 0; t < padded; ++t) {
      const bool real = is_real(b, t);
      data[t] = real ? start[t] : kImpossible;
      data[stride + t] = real ? end[t] : kImpossible;
    }
  }
};

struct Loss {
  const IqSpanLoss& call;
  const MaskedLogits logits{call.inputs, call.spec.mask};
  const int64_t batch = call.inputs.start.rows;

  int64_t gold(int64_t b, int side) const {
    return *row_of<int64_t>(side ? call.spec.ends : call.spec.starts, b);
  }
  bool counts(int64_t b) const {
    return logits.is_real(b, gold(b, 0)) && logits.is_real(b, gold(b, 1));
  }
  int64_t divisor() const {
    int64_t counted = 0;
    for (int64_t b = 0; b < batch; ++b) counted += counts(b);
    return std::max<int64_t>(counted, 1);
  }
};

struct Span {
  float score;
  int64_t start, end;

  // Better spans sort first.
  bool operator<(const Span& other) const {
    return std::tie(other.score, start, end) < std::tie(score, other.start, other.end);
  }
};

}  // namespace

void span_loss_forward(const IqSpanLoss& call) {
  const Loss loss{call};
  double total = 0;
  for (int64_t b = 0; b < loss.batch; ++b) {
    if (!loss.counts(b)) continue;
    loss.logits.read(b);
    for (int side = 0; side < 2; ++side) {
      float* logits = loss.logits[side];
      const float gold = logits[loss.gold(b, side)];
      const auto [top, sum] = softmax(logits, logits, loss.logits.padded);
      total += (top - gold) + std::log(sum);
    }
  }
  *row_of(call.outputs.loss, 0) = total / loss.divisor();
  std::fill_n(row_of(call.saved.stats, 0), loss.batch * call.saved.stats.cols, 0.0f);  // unused
}

void span_loss_backward(const IqSpanLoss& call) {
  const Loss loss{call};
  const Rows d_loss(call.d_outputs.loss);
  const float factor = d_loss ? *d_loss[0] / loss.divisor() : 0;
  const int64_t steps = loss.logits.steps;
  for (int64_t b = 0; b < loss.batch; ++b) {
    loss.logits.read(b);
    for (int side = 0; side < 2; ++side) {
      float* gradient = Rows(side ? call.d_inputs.end : call.d_inputs.start)[b];
      float* weights = loss.logits[side];
      if (!gradient) continue;
      if (!loss.counts(b)) {
        copy(gradient, nullptr, steps);
        continue;
      }
      softmax(weights, weights, loss.logits.padded);
      weights[loss.gold(b, side)] -= 1;
      for (int64_t t = 0; t < steps; ++t) gradient[t] = factor * weights[t];
    }
  }
}

void best_spans_forward(const IqBestSpans& call) {
  const MaskedLogits logits(call.inputs, call.spec.mask);
  const float *starts = logits[0], *ends = logits[1];
  std::vector<Span> best;  // a heap with the worst on top
  for (int64_t b = 0; b < call.inputs.start.rows; ++b) {
    logits.read(b);
    best.assign(call.spec.top_k, {kImpossible, -1, -1});
    for (int64_t i = 0; i < logits.steps; ++i) {
      if (starts[i] == kImpossible) continue;
      for (int64_t j = i; j < std::min(i + call.spec.max_len, logits.steps); ++j) {
        // Spans come in the order that breaks ties, so an equal score is no better.
        if (!(starts[i] + ends[j] > best.front().score)) continue;
        std::pop_heap(best.begin(), best.end());
        best.back() = {starts[i] + ends[j], i, j};
        std::push_heap(best.begin(), best.end());
      }
    }
    std::sort_heap(best.begin(), best.end());
    for (int64_t k = 0; k < call.spec.top_k; ++k) {
      row_of<int64_t>(call.outputs.starts, b)[k] = best[k].start;
      row_of<int64_t>(call.outputs.ends, b)[k] = best[k].end;
      row_of(call.outputs.scores, b)[k] = best[k].score;
    }
  }
}

}  // namespace iq::IQ_ISA
