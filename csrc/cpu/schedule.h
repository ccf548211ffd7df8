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

 public:
  int group_size = 0;

  Schedule(const Tokens& tokens, const IqTensor& w_hh, int directions, int threads)
      : order_(tokens.longest_first()), directions_(directions) {
    const int64_t most = w_hh.rows * w_hh.cols > kCachedWeights ? kBlockRows / 2 : kTileRows;
    // No task may outlast a thread's fair share of the work, and the first is the longest.
    const int64_t share = tokens.count() * directions / threads;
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
