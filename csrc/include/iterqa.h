// The C ABI of both native libraries: one argument struct per op.
//
// iterqa_kernels/contract.py declares the ops' structures again, field for field, and gives every
// buffer's shape. Each scalar is eight bytes wide, so there is no padding to agree on. The caller
// owns every buffer. The last lines of this file describe the entry points.
#pragma once

#include <stdint.h>

#define IQ_EXPORT extern "C" __attribute__((visibility("default")))

enum IqDtype { IQ_FLOAT32, IQ_BFLOAT16, IQ_FLOAT16, IQ_INT64, IQ_INT32, IQ_BOOL, IQ_INT8 };

// A matrix with dense rows. A vector has one column. In an absent tensor every field is zero.
struct IqTensor {
  void* data;
  int64_t rows, cols;
  int64_t stride;  // in elements, from one row to the next
  int64_t dtype;
};

// How to run a call. Only the CPU library reads `scratch`, whose use each of its ops describes.
struct IqContext {
  int64_t threads, isa;  // CPU
  int64_t device;        // CUDA
  void* stream;          // CUDA
  IqTensor scratch[4];
};

struct IqLayout {
  int64_t batch, steps, batch_stride, step_stride;
  IqTensor lengths, starts, step_offsets, mask;
  int64_t tokens;
};

template <class Spec, class Inputs, class Outputs, class Saved>
struct IqCall {
  IqContext context;
  Spec spec;
  Inputs inputs;
  Outputs outputs;
  Saved saved;
  Outputs d_outputs;
  Inputs d_inputs;
};

enum IqCell { IQ_LSTM, IQ_GRU };

struct IqRecurrenceSpec {
  IqLayout layout;
  int64_t cell, final_states, bfloat16;
};
struct IqRecurrenceWeights {
  IqTensor w_ih, w_hh, b_ih, b_hh;
};
struct IqRecurrenceInputs {
  IqTensor x, h0, c0;
  IqRecurrenceWeights weights[2];
};
struct IqRecurrenceOutputs {
  IqTensor y, hn, cn;
};
struct IqRecurrenceSaved {
  IqTensor gates, cells, stacked, packed;
};
using IqRecurrence =
    IqCall<IqRecurrenceSpec, IqRecurrenceInputs, IqRecurrenceOutputs, IqRecurrenceSaved>;

struct IqInt8RecurrenceSpec {
  IqLayout layout;
  int64_t cell, hidden, directions, final_states, best_form;
};
struct IqInt8RecurrenceInputs {
  IqTensor x, h0, c0, from_x, from_h;
};
struct IqInt8Recurrence {  // CPU only
  IqContext context;
  IqInt8RecurrenceSpec spec;
  IqInt8RecurrenceInputs inputs;
  IqRecurrenceOutputs outputs;
};

struct IqAttentionSpec {
  IqLayout p_layout, q_layout;
  double scale;
  int64_t both, row_max, join;
};
struct IqAttentionInputs {
  IqTensor p, q, p_values, q_values, p_bias, q_bias;
};
struct IqAttentionOutputs {
  IqTensor c_p, c_q, row_max;
};
struct IqAttentionSaved {
  IqTensor p_stats, q_stats, argmax;
};
using IqAttention =
    IqCall<IqAttentionSpec, IqAttentionInputs, IqAttentionOutputs, IqAttentionSaved>;

struct IqMatchLstmSpec {
  IqLayout p_layout, q_layout;
};
struct IqMatchLstmInputs {
  IqTensor p, q, w_p, w_q, w_h, bias, w_score;
};
struct IqMatchLstmOutputs {
  IqTensor y;
};
struct IqMatchLstmSaved {
  IqTensor gates, cells, alpha, v;
};
using IqMatchLstm =
    IqCall<IqMatchLstmSpec, IqMatchLstmInputs, IqMatchLstmOutputs, IqMatchLstmSaved>;

struct IqSpanLogits {
  IqTensor start, end;
};
struct IqSpanLossSpec {
  IqTensor starts, ends, mask;
};
struct IqSpanLossOutputs {
  IqTensor loss;
};
struct IqSpanLossSaved {
  IqTensor stats;
};
using IqSpanLoss = IqCall<IqSpanLossSpec, IqSpanLogits, IqSpanLossOutputs, IqSpanLossSaved>;

struct IqBestSpansSpec {
  IqTensor mask;
  int64_t max_len, top_k;
};
struct IqBestSpansOutputs {
  IqTensor starts, ends, scores;
};
struct IqBestSpans {
  IqContext context;
  IqBestSpansSpec spec;
  IqSpanLogits inputs;
  IqBestSpansOutputs outputs;
};

struct IqDropoutSpec {
  double rate;
  IqTensor seed, owners;
};

struct IqDropoutInputs {
  IqTensor x;
};

struct IqDropoutOutputs {
  IqTensor y;
};

struct IqDropout {  // CPU only
  IqContext context;
  IqDropoutSpec spec;
  IqDropoutInputs inputs;
  IqDropoutOutputs outputs;
};

// An entry point takes a pointer to one struct, and returns null or the reason for its failure.
// The caller must not free that text, which lasts until the thread's next call.
//
// The CPU library has `iq_<op>_forward` and `iq_<op>_backward`, which take an `Iq<Op>`, and so has
// CUDA's attention. CUDA's recurrent ops leave their matrix products to the caller, so they also
// have `_prepare` before and `_spread` after those, and all four take the `Iq<Op>` followed by the
// op's own scratch struct. Each CUDA op's `_refusal` says why a GPU cannot run it at some sizes.
// The op `wide` takes the recurrences that `recurrence` refuses, and shares its `_spread`.
