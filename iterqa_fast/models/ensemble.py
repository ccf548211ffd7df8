"""Hong and Wan's ensemble: trained readers, joined by one weight each for start and for end."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

_PADDING_LOGIT = -1e30


class Ensemble(nn.Module):
    """A weighted sum of the members' log-probabilities. The members share one vocabulary.

    A weight of 1 on one member and 0 on the rest reproduces that member, so fitted weights can
    always match the best of them. Only `weights` [2, members] (start, end) is trainable.
    """

    def __init__(self, members: Sequence[nn.Module]) -> None:
        super().__init__()
        self.members = nn.ModuleList(members)
        for parameter in self.members.parameters():
            parameter.requires_grad = False  # which, unlike the method, a lazy layer allows
        self.weights = nn.Parameter(torch.full((2, len(members)), 1 / len(members)))

    @property
    def reads_spellings(self) -> bool:
        return any(member.reads_spellings for member in self.members)

    def forward(
        self,
        passage_ids: Tensor,
        passage_lengths: Tensor,
        question_ids: Tensor,
        question_lengths: Tensor,
        *spellings: Tensor,
        capacity: tuple[int, int] | None = None,
    ) -> tuple[Tensor, Tensor]:
        """Returns start and end logits, each [B, M]."""
        inputs = (passage_ids, passage_lengths, question_ids, question_lengths, *spellings)
        return self.combine(*self.votes(*inputs, capacity=capacity))

    def votes(
        self, *inputs: Tensor, capacity: tuple[int, int] | None = None
    ) -> tuple[Tensor, Tensor]:
        """The members' log-probabilities [2, members, B, M], zero at the padding [B, M]."""
        passage_ids, passage_lengths = inputs[:2]
        positions = torch.arange(passage_ids.shape[1], device=passage_ids.device)
        padding = positions >= passage_lengths.to(positions.device)[:, None]
        logits = [torch.stack(member(*inputs, capacity=capacity)) for member in self.members]
        return torch.stack(logits, dim=1).log_softmax(-1).masked_fill(padding, 0.0), padding

    def combine(self, votes: Tensor, padding: Tensor) -> tuple[Tensor, Tensor]:
        """Start and end logits [B, M] from the result of `votes`."""
        logits = (self.weights[:, :, None, None] * votes).sum(1)
        start_logits, end_logits = logits.masked_fill(padding, _PADDING_LOGIT)
        return start_logits, end_logits

    def attention_maps(self, *inputs: Tensor) -> dict[str, Tensor]:
        """An ensemble has no attention of its own."""
        return {}
