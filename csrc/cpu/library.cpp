// The CPU library's entry points. Each hands its call to the kernel that was compiled for the
// instruction set in its context: 0 for the baseline, 1 for AVX2, 2 for AVX-512.

#include <exception>

#include "errors.h"
#include "extensions.h"
#include "iterqa.h"
#include "scan.h"

namespace {

template <class Call>
const char* guarded(void (*kernel)(const Call&), const Call& call) {
  try {
    kernel(call);
    return nullptr;
  } catch (const iq::BadLengths& error) {
    return error.reason;
  } catch (const std::exception&) {
    return "out of memory";
  }
}

}  // namespace

#ifdef __x86_64__
#define IQ_FOR_EACH_ISA(X, ...) X(baseline, __VA_ARGS__) X(avx2, __VA_ARGS__) X(avx512, __VA_ARGS__)
#else
#define IQ_FOR_EACH_ISA(X, ...) X(baseline, __VA_ARGS__)
#endif

#define IQ_DECLARE(isa, name, Call) \
  namespace iq::isa {               \
  void name(const Call&);           \
  }
#define IQ_LIST(isa, name, Call) iq::isa::name,
#define IQ_ENTRY(name, Call)                                                 \
  IQ_FOR_EACH_ISA(IQ_DECLARE, name, Call)                                    \
  IQ_EXPORT const char* iq_##name(const Call* call) {                        \
    void (*kernels[])(const Call&) = {IQ_FOR_EACH_ISA(IQ_LIST, name, Call)}; \
    return guarded(kernels[call->context.isa], *call);                       \
  }

IQ_ENTRY(recurrence_forward, IqRecurrence)
IQ_ENTRY(recurrence_backward, IqRecurrence)
IQ_ENTRY(int8_recurrence_forward, IqInt8Recurrence)
IQ_ENTRY(attention_forward, IqAttention)
IQ_ENTRY(attention_backward, IqAttention)
IQ_ENTRY(match_lstm_forward, IqMatchLstm)
IQ_ENTRY(match_lstm_backward, IqMatchLstm)
IQ_ENTRY(scan, IqScan)
IQ_ENTRY(span_loss_forward, IqSpanLoss)
IQ_ENTRY(span_loss_backward, IqSpanLoss)
IQ_ENTRY(best_spans_forward, IqBestSpans)
IQ_ENTRY(dropout_forward, IqDropout)

// The best instruction set that this processor has.
IQ_EXPORT int iq_best_isa() {
#ifdef __x86_64__
  if (!__builtin_cpu_supports("avx2") || !__builtin_cpu_supports("fma")) return 0;
  const bool avx512 = __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512dq") &&
                      __builtin_cpu_supports("avx512vl") && __builtin_cpu_supports("avx512bw");
  return avx512 ? 2 : 1;
#else
  return 0;
#endif
}

IQ_EXPORT int iq_has_fast_bfloat16(int isa) {
  return iq::has_amx(isa) || iq::has_fast_vector_bfloat16(isa);
}
