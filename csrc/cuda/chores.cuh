// The small jobs round a recurrence. Any number of them share one launch.
#pragma once

#include "launch.cuh"

namespace iq {

// target = source, in the target's dtype; or the sum of `terms` such matrices, one below another.
struct Copy {
  IqTensor source, target;
  int64_t terms = 1;
};

// Lays one direction's weights out for a `Resident`, as float32, with zeros past the last unit.
struct Pack {
  enum Form {
    kUnitsToGates,           // source [4H, H]
    kGatesToUnits,           // its transpose, for a vector in the order 4 unit + gate
    kUnitsToUnits,           // source [H, H]
    kUnitsToUnitsTransposed  // its transpose
  };
  IqTensor source;
  float4* target;
  Form form;
  int ways, slice, threads;
};

// Zeroes the padding rows of `cleared` and `operands`. A real row of `operands` gets the row of
// `x`, and a 1 in column `ones` unless that is negative. All share a dtype; the last two may be
// absent.
struct Rows {
  IqLayout layout;
  IqTensor cleared, operands, x;
  int64_t ones;
};

template <class Job, int kCapacity>
struct Jobs {
  int count = 0;
  int blocks[kCapacity];
  Job jobs[kCapacity];
};

struct Chores {
  Jobs<Copy, 8> copies;
  Jobs<Pack, 4> packs;
  Jobs<Rows, 2> rows;
  int blocks = 0;

  void add(const Copy& copy);
  void add(const Pack& pack);
  void add(const Rows& rows);
  Failure run(const IqContext& context) const;

  template <class Matrix>
  void pack(const IqTensor& source, Pack::Form form, int threads, float4* target) {
    add(Pack{source, target, form, Matrix::kWays, Matrix::kSlice, threads});
  }
};

inline Failure check_scratch(const IqTensor& scratch, int64_t floats) {
  if (scratch.rows * scratch.cols >= floats) return nullptr;
  return fail("scratch must hold %ld floats; got %ld", long(floats),
              long(scratch.rows * scratch.cols));
}

}  // namespace iq
