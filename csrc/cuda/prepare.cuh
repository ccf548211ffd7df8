// The small jobs that prepare a recurrence's operands for cuBLAS and for the time loop, and that
// hand out the gradients afterwards. Any number of them share one launch.
#pragma once

#include "cell.cuh"
#include "rows.cuh"

namespace iq {

// target = source, in the target's dtype; or the sum of `terms` such matrices, one below another.
struct Copy {
  IqTensor source, target;
  int64_t terms = 1;
};

// Lays one direction's weights out for a `Resident` or a `Streamed`, as float32, with zeros past
// the last unit.
struct Pack {
  enum Form {
    kUnitsToGates,           // source [G * H, H]
    kGatesToUnits,           // its transpose, for a vector in the order G unit + gate
    kUnitsToUnits,           // source [H, H]
    kUnitsToUnitsTransposed  // its transpose
  };
  IqTensor source;
  float4* target;
  Form form;
  int ways, slice, sums, quads, threads, gates;
  int8_t block_of[kSlots][4];  // the cell's

  template <class Cell, class Matrix>
  static Pack of(const IqTensor& source, Form form, int threads, float4* target,
                 int slice = Matrix::kSlice) {
    const int quads = ceil_div(slice * Matrix::kSums, 4);
    Pack pack{source,        target, form,    Matrix::kWays, slice,
              Matrix::kSums, quads,  threads, Cell::kGates};
    for (int slot = 0; slot < kSlots; ++slot) {
      for (int a = 0; a < Cell::kGates; ++a) pack.block_of[slot][a] = Cell::block_of(slot, a);
    }
    return pack;
  }
};

template <class Job, int kCapacity>
struct JobList {
  int count = 0;
  int blocks[kCapacity];
  Job jobs[kCapacity];
};

// A job without a target is left out.
struct Jobs {
  JobList<Copy, 12> copies;
  JobList<Pack, 4> packs;
  JobList<Rows, 2> rows;
  int64_t blocks = 0;

  void add(const Copy& copy);
  void add(const Pack& pack);
  void add(const Rows& rows);
  Failure run(const IqContext& context) const;
};

inline Failure check_scratch(const IqTensor& scratch, int64_t floats) {
  if (scratch.rows * scratch.cols >= floats) return nullptr;
  return fail("scratch must hold %ld floats; got %ld", long(floats),
              long(scratch.rows * scratch.cols));
}

}  // namespace iq
