"""The dropout layer."""

import torch
from torch import Tensor, nn

from ..ops._dispatch import compat
from ..ops.dropout import drop
from .stand_in import StandIn


class Dropout(StandIn, nn.Dropout, stands_for=nn.Dropout):
    """`torch.nn.Dropout` on `iq.ops.dropout`. On a CPU, a seed gives it masks of its own."""

    @compat.not_compiled_alone  # as torch's is not: a compiler draws other masks
    def forward(self, input: Tensor) -> Tensor:
        if not torch.jit.is_scripting():  # noqa: SIM102 - TorchScript must see this test alone
            if self.training and self.p:
                return drop(input, self.p, self.inplace)
        return nn.functional.dropout(input, self.p, self.training, self.inplace)
