"""Where torch's own LSTM beats the fused one, so that `iq.nn.LSTM` leaves the call to it."""

import torch

_FEW_ROWS = 16
_WEIGHTS_PER_ROW = 20_000


def stock_is_faster(
    device: torch.device,
    input_size: int,
    hidden_size: int,
    batch: int,
    steps: int,
    dense: bool,
    trains: bool,
) -> bool:
    """Asked under "auto" alone, of float32 calls. `dense` means neither packed nor with lengths.

    The CPU kernels repack the weights on every call, which a handful of rows cannot repay.
    """
    if device.type != "cpu" or not dense:
        return False
    weights = 4 * hidden_size * (input_size + hidden_size)
    return batch * steps <= min(_FEW_ROWS, weights // _WEIGHTS_PER_ROW)
