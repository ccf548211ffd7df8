// The call of `iq_scan`: one or two jobs, each a list of instructions to run for every token.
// iterqa_kernels/cpu/scan.py writes these tables, and iterqa_kernels/scan/ explains programs.
#pragma once

#include "iterqa.h"

// Element (i, j) of an instruction lies at offset + i * row_step + j * column_step in a buffer's
// row. Buffer 0 is a sequence's own scratch, and buffer 1 scratch that does not outlast a product.
// The job's buffers follow.
struct IqScanPlace {
  int64_t buffer, offset, row_step, column_step;
};

struct IqScanInstruction {
  char name[16];
  int64_t rows, cols;
  IqScanPlace target, operands[3];
};

struct IqScanBuffer {
  enum Kind : int64_t { kByToken, kBySequence, kState, kWeight, kTransposedWeight };

  IqTensor tensor;
  Kind kind;
};

struct IqScanJob {
  IqTensor instructions, buffers;  // a row is one of the structures above
  int64_t own_scratch, shared_scratch, reverse;
};

struct IqScan {
  IqContext context;
  IqLayout layout;
  int64_t rows, job_count;
  IqScanJob jobs[2];
};
