// The product of activations and weights that have both been rounded to bytes.
#pragma once

#include "matrix.h"

namespace iq::IQ_ISA {

// The head of a strip of 16 outputs, as iterqa_kernels/int8_strips.py lays it out. A cache line for
// each four inputs follows it, with those four weights of each output side by side.
struct StripHead {
  int32_t start[kLine];  // of the sum: it cancels the 128 that is added to every activation
  float scale[kLine], bias[kLine];
};

// The instructions that multiply. All give the same sums.
enum class Int8Form { kPairs, kVnni, kAmx };

// The best that the processor has, up to the call's limit.
inline Int8Form form_of(const IqInt8Recurrence& call) {
  const Int8Form best = Int8Form(call.spec.best_form);
  if (best >= Int8Form::kAmx && has_amx(call.context.isa)) return Int8Form::kAmx;
  return best >= Int8Form::kVnni && has_vnni(call.context.isa) ? Int8Form::kVnni : Int8Form::kPairs;
}

// One direction's strips.
struct Int8Weights {
  const int8_t* data;
  int64_t strips, stride;
  int64_t quads;  // lines of weights in a strip
  Int8Form form;

  Int8Weights(const IqTensor& packed, int direction, int directions, Int8Form form)
      : data(row_of<const int8_t>(packed, packed.rows / directions * direction)),
        strips(packed.rows / directions),
        stride(packed.stride),
        quads((packed.cols - sizeof(StripHead)) / 64),
        form(form) {}
};

// Rows of rounded activations live in scratch rows of floats: the scale, and from the next cache
// line on the bytes.
inline int64_t rounded_width(int64_t cols) { return kLine + ceil_div(cols, kLine) * kLine / 4; }

// Rounds each row of from [rows, cols] to whole numbers from -127 to 127, and stores them plus 128.
// A row that is not finite gets the scale NaN.
void round_rows(const Rows& to, const Rows& from, int rows, int64_t cols);

// c = a wᵀ + bias, or c += that, for at most kBlockRows rounded rows. All columns of every strip
// are written. The integer sums are exact, so neither the rows beside one nor the instruction set
// changes them. Everything in `upcoming` is fetched along the way.
void int8_gemm(int rows, const Rows& a, const Int8Weights& w, const Rows& c, bool add, Order order,
               Upcoming& upcoming);

}  // namespace iq::IQ_ISA
