// The time loop that the LSTM and Match-LSTM share.
#pragma once

#include "tokens.h"

namespace iq::IQ_ISA {

// One task: a direction of a few sequences, longest first, which step together.
struct Group {
  const int64_t* sequences;
  int size, direction, thread;
};

// How a batch is cut into tasks.
class Schedule {
  std::vector<int64_t> order_;
  int directions_;

 public:
  int group_size;

  Schedule(const IqLstm& call, const Tokens& tokens);
  int64_t tasks() const { return ceil_div(order_.size(), group_size) * directions_; }
  Group group(int64_t task, int thread) const;
};

// Work that a layer adds to each step. It may use rows of z beyond the cell's 4H.
struct StepHook {
  virtual void begin(const Group&) {}
  // Forward calls it on z before the cell; backward calls it on dz after the cell.
  virtual void step(const Group&, int /*member*/, int64_t /*token*/, float* /*z*/) {}
  virtual void end(const Group&) {}
};

void recurrence_forward(const IqLstm& call, const Tokens& tokens, const Schedule& schedule,
                        StepHook& hook);

// Scratch: dz and each token's previous h. Like the saved gates and cells, whose shapes they have,
// they are indexed by token number.
void recurrence_backward(const IqLstm& call, const Tokens& tokens, const Schedule& schedule,
                         StepHook& hook);

}  // namespace iq::IQ_ISA
