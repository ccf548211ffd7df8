"""Where torch's own layer beats the fused one, so that a drop-in layer leaves the call to it.

On a CPU, a very wide layer is bound by its matrix products, where oneDNN is as fast as our kernels.
They also pack its weights on every call, which a few steps of training do not repay. The limits
are from two threads of an AMD EPYC with AVX2.

On a GPU, cuDNN rounds float32 to TF32 by default, and the products round our kernels do not. On a
large batch without padding, those products are most of the work. Such input also reaches
cuDNN's persistent kernels, which should win in 16 bits or on wide layers. None of it is measured.
"""

import torch

from iterqa_kernels.contract import Layout
from iterqa_kernels.cuda.recurrence import is_wide

from ._dispatch import compat, precision
from .cells import LSTM, Cell

_WIDEST = 512  # up to here, the kernels take every call
_FEW_TOKENS = 32  # in inference, oneDNN spends longer on its weights than on these
_FEW_STEPS = 3
_SMALLEST_TF32_BATCH, _SMALLEST_16_BIT_BATCH = 128, 256
_is_wide = compat.constant_when_compiled(is_wide)


def stock_is_faster(
    cell: Cell,
    device: torch.device,
    dtype: torch.dtype,
    hidden_size: int,
    layout: Layout,
    dense: bool,
    trains: bool,
) -> bool:
    """Asked under "auto" alone. `dense` input has no padding to skip."""
    if device.type == "cuda" and dense and dtype != torch.float64:
        if _is_wide(device, hidden_size, cell.code):
            return True
        if dtype != torch.float32:
            return layout.batch >= _SMALLEST_16_BIT_BATCH
        large = layout.batch >= _SMALLEST_TF32_BATCH
        return large and precision.cudnn_uses_tf32() and not precision.matmul_uses_tf32()
    if device.type != "cpu" or dtype != torch.float32 or hidden_size <= _WIDEST:
        return False
    if dense and cell is LSTM:  # oneDNN has no GRU, and takes no packed input
        return trains or layout.batch * layout.steps > _FEW_TOKENS
    return trains and layout.steps <= _FEW_STEPS
