"""Gives a user's module the interface of the built-in models. docs/own-model.md is the contract."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from ..errors import InputError
from ..nn.accelerate.swap import accelerate
from .reader import PADDING_LOGIT

_INPUTS = ("passage_ids", "passage_lengths", "question_ids", "question_lengths")
_SPELLINGS = ("passage_spellings", "question_spellings")
TOKEN_VECTORS = ("passage_vectors", "question_vectors")


class Adapter(nn.Module):
    """Simplifies the ids on their way into `module`, and checks and masks what comes out.

    Attributes:
        module: the user's, with its stock recurrent layers and its dropout accelerated.
        name: what messages call it.
        unknown_id: the number of word vectors. It stands for every unknown word, and for padding.
    """

    def __init__(self, module: nn.Module, name: str, unknown_id: int) -> None:
        super().__init__()
        self.module, self.name, self.unknown_id = module, name, unknown_id
        self.reads_spellings = _takes_spellings(module.forward)
        wanted = _SPELLINGS * self.reads_spellings
        try:
            inspect.signature(module.forward).bind(*_INPUTS, **dict.fromkeys(wanted))
        except TypeError as error:
            raise InputError(
                f"The forward method of {name} must take ({', '.join(_INPUTS + wanted)}): {error}."
            ) from None
        accelerate(module, dropout=True)

    def forward(
        self, *inputs: Tensor, capacity: tuple[int, int] | None = None
    ) -> tuple[Tensor, Tensor]:
        """A batch's inputs -> start and end logits [B, M], -1e30 at padding.

        The module works on padded tensors, so it has no use for `capacity`.
        """
        ids, lengths = inputs[:2]
        logits = self._call(self.module, inputs, self.reads_spellings)
        is_pair = isinstance(logits, tuple | list) and len(logits) == 2
        if not (is_pair and all(_has_shape(x, ids.shape) for x in logits)):
            raise InputError(
                f"{self.name} must return start and end logits: two floating-point tensors with "
                f"the shape of passage_ids, here {list(ids.shape)}. It returned {_shown(logits)}."
            )
        padding = _padding(ids, lengths)
        start, end = (x.float().masked_fill(padding, PADDING_LOGIT) for x in logits)
        return start, end

    def attention_maps(self, *inputs: Tensor) -> dict[str, Tensor]:
        """The module's passage-to-question weights [B, M, N] by name, if it has that method."""
        method = getattr(self.module, "attention_maps", None)
        if method is None:
            return {}
        maps = self._call(method, inputs, _takes_spellings(method))
        shape = (*inputs[0].shape, inputs[2].shape[1])
        if not (isinstance(maps, Mapping) and all(_has_shape(x, shape) for x in maps.values())):
            raise InputError(
                f"The attention_maps of {self.name} must return a dict of tensors [batch, passage, "
                f"question], here {list(shape)}. It returned {_shown(maps)}."
            )
        return {str(name): weights for name, weights in maps.items()}

    @torch.no_grad()
    def try_out(self, inputs: Sequence[Tensor]) -> None:
        """Fails now for what would end a run later. It also gives lazy layers their weights."""
        ids = inputs[0].clone()
        ids[:, -1] = self.unknown_id
        try:
            self.eval()(ids, *inputs[1:])
        except IndexError as error:
            error.add_note(
                f"The id {self.unknown_id} is an unknown word, so a table of words needs one "
                "row more than word_vectors has."
            )
            raise
        self.train()
        if not any(parameter.requires_grad for parameter in self.parameters()):
            raise InputError(f"{self.name} has no parameter that requires a gradient.")
        for key, value in self.module.state_dict().items():
            if not (isinstance(value, Tensor) and value.isfinite().all()):
                raise InputError(
                    f"A run stores only finite tensors, and {key} in the state dict of {self.name} "
                    "is none. If it is a constant, register it as a buffer with persistent=False."
                )

    def _call(self, function: Callable[..., Any], inputs: Sequence[Tensor], spelt: bool) -> Any:
        """An empty text becomes one unknown word, since packing refuses a length of zero."""
        arguments = []
        for ids, lengths in (inputs[:2], inputs[2:4]):
            ids = ids.clamp(max=self.unknown_id).masked_fill(
                _padding(ids, lengths), self.unknown_id
            )
            arguments += [ids, lengths.clamp(min=1)]
        spellings = dict(zip(_SPELLINGS, inputs[4:] if spelt else ()))
        return function(*arguments, **spellings, **dict(zip(TOKEN_VECTORS, inputs[6:])))


def own_names(model: nn.Module) -> list[str]:
    """The users' classes in `model`, which may be an ensemble."""
    return list(dict.fromkeys(m.name for m in model.modules() if isinstance(m, Adapter)))


def _takes_spellings(function: Callable[..., Any]) -> bool:
    return not inspect.signature(function).parameters.keys().isdisjoint(_SPELLINGS)


def _padding(ids: Tensor, lengths: Tensor) -> Tensor:
    return torch.arange(ids.shape[1], device=ids.device) >= lengths[:, None]


def _has_shape(value: Any, shape: Sequence[int]) -> bool:
    return isinstance(value, Tensor) and value.is_floating_point() and value.shape == shape


def _shown(value: Any) -> str:
    if isinstance(value, Tensor):
        return f"{str(value.dtype).removeprefix('torch.')} {list(value.shape)}"
    if isinstance(value, Mapping):
        return "{" + ", ".join(f"{key!r}: {_shown(item)}" for key, item in value.items()) + "}"
    if isinstance(value, tuple | list):
        return f"({', '.join(map(_shown, value[:4]))}{', ...' * (len(value) > 4)})"
    return "None" if value is None else f"a {type(value).__name__}"
