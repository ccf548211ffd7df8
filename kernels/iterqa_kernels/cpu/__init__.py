"""The SIMD C++ back end. Its kernels read float32 and run their own matrix products.

The recurrence also multiplies in bfloat16, where `library.has_fast_bfloat16()` says that it pays.
"""

import torch

DTYPES = (torch.float32,)
