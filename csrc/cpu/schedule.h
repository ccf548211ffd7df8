// How a recurrence's batch is cut into tasks.
#pragma once

#include "tokens.h"

namespace iq::IQ_ISA {

// One task: a direction of a few sequences, longest first, which step together.
struct Group {
  const int64_t* sequences;
  int size, direction, thread;
};

class Schedule {
  // Past this many recurrent weights, a step reads them from beyond L2 and wants more rows.
  static constexpr int64_t kCachedWeights = 160 * 1024;

  std::vector<int64_t> order_;
  int directions_;

  // Crews pay when threads would be idle, or would each read wide weights for a row or two.
  static int best_crew(const IqTensor& w_hh, int64_t walks, int threads) {
    constexpr int64_t kWorthMeeting = 8 * 1024, kBeyondCaches = 2 << 20;  // a thread's weights
    const int64_t weights = w_hh.rows * w_hh.cols;
    int64_t size = std::min(threads / std::max<int64_t>(walks, 1), weights / kWorthMeeting);
    if (walks <= 2 * threads || weights > kBeyondCaches) {
      size = std::max(size, ceil_div(weights, kCachedWeights));
    }
    size = std::clamp<int64_t>(size, 1, std::min<int64_t>(threads, ceil_div(w_hh.cols, kLine)));
    while (threads % size > threads / 4) --size;  // leave few threads out
    return size;
  }

 public:
  int group_size = 0;
  int crew_size = 1;  // the threads that share out a task's hidden units

  Schedule(const Tokens& tokens, const IqTensor& w_hh, int directions, int threads,
           bool with_crews = false, bool on_amx = false)
      : order_(tokens.longest_first()), directions_(directions) {
    if (with_crews) crew_size = best_crew(w_hh, tokens.batch() * directions, threads);
    const int64_t weights = w_hh.rows * w_hh.cols / crew_size;
    // AMX multiplies so quickly that reading the weights is most of a step at any size.
    const int64_t most = on_amx || weights > kCachedWeights ? kBlockRows / 2 : kTileRows;
    // No task may outlast a crew's fair share of the work, and the first is the longest.
    const int64_t share = tokens.count() * directions / (threads / crew_size);
    for (int64_t work = 0; group_size < std::min(most, tokens.batch()); ++group_size) {
      work += tokens.length(order_[group_size]);
      if (work > share) break;
    }
    group_size = std::max(group_size, 1);
  }

  int64_t tasks() const { return ceil_div(order_.size(), group_size) * directions_; }

  Group group(int64_t task, int thread) const {
    const int64_t first = task / directions_ * group_size;
    const int size = std::min<int64_t>(group_size, order_.size() - first);
    return {order_.data() + first, size, static_cast<int>(task % directions_), thread};
  }
};

}  // namespace iq::IQ_ISA
