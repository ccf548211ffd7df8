// A large tensor usually arrives as untouched memory, and a fault for each 4 KB of it costs a
// quarter of an LSTM layer's time. Huge pages take one fault for each 2 MB.
#pragma once

#include <initializer_list>

#ifdef __linux__
#include <sys/mman.h>
#endif

#include "sequence.h"

namespace iq {

// For float buffers that a kernel is about to fill. It is advice: the system may ignore it.
IQ_INLINE void prefer_huge_pages(std::initializer_list<IqTensor> tensors) {
#ifdef MADV_HUGEPAGE
  constexpr uintptr_t kHugePage = 2 << 20;
  for (const IqTensor& tensor : tensors) {
    const uintptr_t first = reinterpret_cast<uintptr_t>(tensor.data);
    const uintptr_t begin = (first + kHugePage - 1) / kHugePage * kHugePage;
    const uintptr_t end = (first + 4 * tensor.rows * tensor.stride) / kHugePage * kHugePage;
    if (begin < end) madvise(reinterpret_cast<void*>(begin), end - begin, MADV_HUGEPAGE);
  }
#endif
}

}  // namespace iq
