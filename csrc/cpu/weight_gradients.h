// [dw_ih, db, dw_hh] = dzᵀ [x, 1, h], which is a sum of one term for each token.
#pragma once

#include "matrix.h"
#include "slots.h"

namespace iq::IQ_ISA {

// One direction's, with a row for each token. Only x comes with an index.
struct Factors {
  Rows x, previous_h, dz;
};

// One thread's scratch, for a batch of so many tokens and at most so many columns of [x, 1, h].
struct WeightGradients {
  const int64_t tokens;
  Scratch order;  // two numbers for each token
  Strips inputs;  // a chunk of [x, 1, h]
  Matrix dz_t;    // a block of its gates
  Matrix seam;    // two tokens' inputs, from the strip in which x ends

  WeightGradients(int64_t tokens, int64_t columns, Precision precision);

  // Fills the gradients that d asks for, in a share of the slots. `sums` is scratch for that share.
  void fill(const IqRecurrenceWeights& d, const Factors& factors, const Slots& slots,
            const Share& share, const Rows& sums) const;
};

}  // namespace iq::IQ_ISA
