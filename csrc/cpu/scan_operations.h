// The operations of iterqa_kernels/scan/operations.py, each on the values of one sequence.
#pragma once

#include <cmath>
#include <limits>
#include <string_view>

#include "errors.h"
#include "scan.h"
#include "simd.h"

namespace iq::IQ_ISA {

// `rows` has each buffer's row for this token.
using Operation = void (*)(const IqScanInstruction&, float* const* rows);

IQ_INLINE float* row_at(const IqScanPlace& place, float* const* rows, int64_t i) {
  return rows[place.buffer] + place.offset + i * place.row_step;
}

// Row i of an operand, which may be one number for all columns.
class OperandRow {
  const float* const data_;
  const bool is_number_;

 public:
  IQ_INLINE OperandRow(const IqScanInstruction& in, int operand, float* const* rows, int64_t i)
      : data_(row_at(in.operands[operand], rows, i)),
        is_number_(!in.operands[operand].column_step) {}

  IQ_INLINE Vec operator()(int64_t j, int n) const {
    return is_number_ ? splat(*data_) : load(data_ + j, n);
  }
};

template <class Function>
IQ_INLINE void pointwise(const IqScanInstruction& in, float* const* rows, Function function) {
  for (int64_t i = 0; i < in.rows; ++i) {
    const OperandRow a(in, 0, rows, i), b(in, 1, rows, i), c(in, 2, rows, i);
    float* const to = row_at(in.target, rows, i);
    for_vectors(
        in.cols, IQ_VECTOR_BODY(j, n) { store(to + j, function(a(j, n), b(j, n), c(j, n)), n); });
  }
}

struct Dot {
  static constexpr float kStart = 0;
  static IQ_INLINE Vec fold(Vec total, Vec a, Vec b) { return total + a * b; }
  static IQ_INLINE float of_lanes(Vec total) { return reduce_sum(total)[0]; }
};

// Unlike `max`, it is NaN if either is.
IQ_INLINE Vec maximum(Vec a, Vec b) { return a != a ? a : max(a, b); }

struct Greatest {
  static constexpr float kStart = -std::numeric_limits<float>::infinity();
  static IQ_INLINE Vec fold(Vec total, Vec a, Vec) { return maximum(total, a); }
  static IQ_INLINE float of_lanes(Vec total) {
    return reduce_max(total)[0] + reduce_sum(total != total ? total : Vec{})[0];
  }
};

template <class Reduction>
void reduce_each_row(const IqScanInstruction& in, float* const* rows) {
  for (int64_t i = 0; i < in.rows; ++i) {
    const OperandRow a(in, 0, rows, i), b(in, 1, rows, i);
    Vec total = splat(Reduction::kStart);
    for_vectors(
        in.cols, IQ_VECTOR_BODY(j, n) {
          total = lane_numbers() < n ? Reduction::fold(total, a(j, n), b(j, n)) : total;
        });
    *row_at(in.target, rows, i) = Reduction::of_lanes(total);
  }
}

template <class Reduction>
void reduce_each_column(const IqScanInstruction& in, float* const* rows) {
  for_vectors(
      in.cols, IQ_VECTOR_BODY(j, n) {
        Vec total = splat(Reduction::kStart);
        for (int64_t i = 0; i < in.rows; ++i) {
          const OperandRow a(in, 0, rows, i), b(in, 1, rows, i);
          total = Reduction::fold(total, a(j, n), b(j, n));
        }
        store(row_at(in.target, rows, 0) + j, total, n);
      });
}

template <class Reduction>
Operation reduction(const IqScanInstruction& in) {
  return in.target.column_step ? reduce_each_column<Reduction> : reduce_each_row<Reduction>;
}

inline void copy_transposed(const IqScanInstruction& in, float* const* rows) {
  for (int64_t i = 0; i < in.rows; ++i) {
    const float* from = row_at(in.operands[0], rows, i);
    float* to = row_at(in.target, rows, i);
    for (int64_t j = 0; j < in.cols; ++j) to[j] = from[j * in.operands[0].column_step];
  }
}

IQ_INLINE Vec truth(IntVec condition) { return condition ? splat(1) : Vec{}; }

// `exp` stops short of the largest floats, and of infinity.
IQ_INLINE Vec full_exp(Vec x) {
  return exp(x > 80 ? x - 8 : x) * (x > 80 ? splat(2980.95799f) : splat(1));
}

IQ_INLINE Vec each_lane(float (*function)(float), Vec x) {
  for (int lane = 0; lane < kLanes; ++lane) x[lane] = function(x[lane]);
  return x;
}

#define IQ_POINTWISE(operation, result)                                                     \
  if (name == operation) {                                                                  \
    return [](const IqScanInstruction& in, float* const* rows) {                            \
      pointwise(in, rows,                                                                   \
                [](Vec a, Vec b, Vec c) __attribute__((always_inline)) { return result; }); \
    };                                                                                      \
  }

// Null for "linear", which takes several sequences at once.
inline Operation operation_of(const IqScanInstruction& instruction) {
  const std::string_view name = instruction.name;
  IQ_POINTWISE("copy", a)
  IQ_POINTWISE("detach", a)
  IQ_POINTWISE("add", a + b)
  IQ_POINTWISE("sub", a - b)
  IQ_POINTWISE("mul", a * b)
  IQ_POINTWISE("div", a / b)
  IQ_POINTWISE("maximum", maximum(a, b))
  IQ_POINTWISE("lt", truth(a < b))
  IQ_POINTWISE("le", truth(a <= b))
  IQ_POINTWISE("eq", truth(a == b))
  IQ_POINTWISE("where", a != 0 ? b : c)
  IQ_POINTWISE("sigmoid", sigmoid(a))
  IQ_POINTWISE("tanh", tanh(a))
  IQ_POINTWISE("exp", full_exp(a))
  IQ_POINTWISE("log", each_lane(logf, a))
  IQ_POINTWISE("log1p", each_lane(log1pf, a))
  IQ_POINTWISE("sqrt", each_lane(sqrtf, a))
  IQ_POINTWISE("erf", each_lane(erff, a))
  IQ_POINTWISE("d_sigmoid", a * b * (1 - b))
  IQ_POINTWISE("d_tanh", a * (1 - b * b))
  if (name == "dot") return reduction<Dot>(instruction);
  if (name == "greatest") return reduction<Greatest>(instruction);
  if (name == "transpose") return copy_transposed;
  if (name == "linear") return nullptr;
  throw BadLengths{"the library lacks one of the program's operations; reinstall iterqa_fast"};
}

#undef IQ_POINTWISE

}  // namespace iq::IQ_ISA
