// Which gate each column of a recurrence's products belongs to.
#pragma once

#include <numeric>
#include <vector>

#include "rows.h"
#include "threads.h"

namespace iq::IQ_ISA {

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

}  // namespace iq::IQ_ISA
