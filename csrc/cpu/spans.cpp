// The span loss and the search for the best spans. Both are light enough for one thread.

#include <algorithm>
#include <cmath>
#include <cstring>
#include <limits>
#include <tuple>
#include <vector>

#include "matrix.h"

namespace iq::IQ_ISA {
namespace {

constexpr float kImpossible = -std::numeric_limits<float>::infinity();

int64_t without_trailing_zeros(const uint8_t* bytes, int64_t size) {
  constexpr uint8_t kZeros[8] = {};
  while (size >= 8 && std::memcmp(bytes + size - 8, kZeros, 8) == 0) size -= 8;
  while (size && !bytes[size - 1]) --size;
  return size;
}

// An example's start and end logits as far as its last real token, with -inf at padding. That goes
// on for the rest of the last vector, and for one more.
struct MaskedLogits : Matrix {
  const IqSpanLogits& logits;
  const IqTensor& mask;
  const int64_t steps = logits.start.cols;
  int64_t extent = 0, padded = 0;  // `padded` rounds up to whole vectors
  bool has_holes = false;

  MaskedLogits(const IqSpanLogits& logits, const IqTensor& mask)
      : Matrix(2, logits.start.cols + 2 * kLanes), logits(logits), mask(mask) {}

  bool is_real(int64_t b, int64_t t) const {
    return t >= 0 && t < steps && (!mask.data || row_of<uint8_t>(mask, b)[t]);
  }

  void read(int64_t b) {
    const uint8_t* const real = row_of<uint8_t>(mask, b);
    extent = real ? without_trailing_zeros(real, steps) : steps;
    padded = ceil_div(extent, kLanes) * kLanes;
    has_holes = real && std::memchr(real, 0, extent);
    for (int side = 0; side < 2; ++side) {
      float* const row = (*this)[side];
      copy(row, row_of(side ? logits.end : logits.start, b), extent);
      std::fill(row + extent, row + padded + kLanes, kImpossible);
      fill_holes(row, b, kImpossible);
    }
  }

  void fill_holes(float* row, int64_t b, float value) const {
    for (int64_t t = 0; has_holes && t < extent; ++t) {
      if (!is_real(b, t)) row[t] = value;
    }
  }
};

struct Loss {
  const IqSpanLoss& call;
  MaskedLogits logits{call.inputs, call.spec.mask};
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

// Spans come in the order that breaks ties, so an equal score is no better.
void offer(std::vector<Span>& heap, const Span& span) {
  if (!(span.score > heap.front().score)) return;
  std::pop_heap(heap.begin(), heap.end());
  heap.back() = span;
  std::push_heap(heap.begin(), heap.end());
}

// Lane i is the largest of the `window` values from i on. It passes over NaN.
Vec sliding_max(const float* values, int64_t window) {
  Vec top = splat(kImpossible);
  for (int64_t k = 0; k < window; ++k) top = max(load(values + k), top);
  return top;
}

}  // namespace

void span_loss_forward(const IqSpanLoss& call) {
  Loss loss{call};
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
  Loss loss{call};
  const Rows d_loss(call.d_outputs.loss);
  const float factor = d_loss ? *d_loss[0] / loss.divisor() : 0;
  for (int64_t b = 0; b < loss.batch; ++b) {
    loss.logits.read(b);
    const int64_t extent = loss.counts(b) ? loss.logits.extent : 0;
    for (int side = 0; side < 2; ++side) {
      float* gradient = Rows(side ? call.d_inputs.end : call.d_inputs.start)[b];
      float* weights = loss.logits[side];
      if (!gradient) continue;
      std::fill(gradient + extent, gradient + loss.logits.steps, 0.0f);
      if (!extent) continue;
      softmax(weights, weights, loss.logits.padded);
      weights[loss.gold(b, side)] -= 1;
      for (int64_t t = 0; t < extent; ++t) gradient[t] = factor * weights[t];
      loss.logits.fill_holes(gradient, b, 0);  // even in a row of NaN
    }
  }
}

void best_spans_forward(const IqBestSpans& call) {
  MaskedLogits logits(call.inputs, call.spec.mask);
  const float *starts = logits[0], *ends = logits[1];
  const auto reach = [&](int64_t i) { return std::min(call.spec.max_len, logits.extent - i); };
  std::vector<Span> best;  // a heap with the worst on top
  for (int64_t b = 0; b < call.inputs.start.rows; ++b) {
    logits.read(b);
    best.assign(call.spec.top_k, {kImpossible, -1, -1});
    for (int64_t first = 0; first < logits.extent; first += kLanes) {
      // Few starts can beat the spans so far, even with the best end in their reach.
      const Vec bounds = load(starts + first) + sliding_max(ends + first, reach(first));
      if (!(reduce_max(max(bounds, splat(kImpossible)))[0] > best.front().score)) continue;
      for (int64_t i = first; i < first + kLanes; ++i) {
        for (int64_t j = i; j < i + reach(i) && bounds[i - first] > best.front().score; ++j) {
          offer(best, {starts[i] + ends[j], i, j});
        }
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
