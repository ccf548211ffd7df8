"""A model as an ONNX graph with free batch size and lengths, checked against the model itself."""

import io
import textwrap
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from iterqa_fast.answering.export.layers import traceable
from iterqa_fast.data import spell
from iterqa_fast.errors import InputError
from iterqa_fast.models.adapter import own_names
from iterqa_fast.nn import Recurrent
from iterqa_fast.ops._dispatch.context import use_backend

OPSET = 17
INPUTS = {
    "passage_ids": ("batch", "passage"),
    "passage_lengths": ("batch",),
    "question_ids": ("batch", "question"),
    "question_lengths": ("batch",),
}
SPELLINGS = {"passage_spellings": ("batch", "passage"), "question_spellings": ("batch", "question")}
VECTORS = {"passage_vectors": ("batch", "passage"), "question_vectors": ("batch", "question")}
OUTPUTS = {"start_logits": ("batch", "passage"), "end_logits": ("batch", "passage")}

_MOST_BYTES = 2 * 10**9

# The passages' and the questions' lengths: of the batch that is traced, and of those that check it.
_TRACED = ([5, 3, 2], [4, 1, 2])
_CHECKED = [([1], [1]), ([23, 1, 0, 9, 16], [2, 7, 3, 0, 6])]


class _TensorsOnly(nn.Module):
    """The exporter would pass a model's keyword arguments by position."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, *inputs: Tensor) -> tuple[Tensor, Tensor]:
        return self.model(*inputs)


def to_onnx(model: nn.Module, words: int, vector_width: int = 0) -> bytes:
    """The serialised graph of `model`, which is on the CPU and knows that many words.

    With `vector_width`, the graph takes each token's vector as an input.
    """
    try:
        import onnx  # noqa: F401 (torch's exporter needs it)
        import onnxruntime
    except ImportError as error:
        raise InputError(
            f"Exporting needs the package {error.name}: pip install onnx onnxruntime."
        ) from error
    size = sum(tensor.nbytes for tensor in (*model.parameters(), *model.buffers()))
    if size > _MOST_BYTES:
        raise InputError(
            f"The weights and word vectors take {size / 1e9:.1f} GB, and an ONNX file holds "
            f"{_MOST_BYTES / 1e9:.0f} GB. Train with fewer --vectors, such as the most frequent."
        )
    if any(isinstance(layer, Recurrent) for layer in model.modules()):
        raise InputError(
            "A model with iq.nn.Recurrent cannot be exported, because a trace would freeze its "
            "loop at one length. Nothing was written. Answer with iq.load or iterqa predict."
        )
    batches = [_example(model, *lengths, words, vector_width) for lengths in _CHECKED]
    with torch.no_grad():
        logits = [torch.stack(model(*inputs.values())).numpy() for inputs in batches]
    try:
        content = _trace(model, words, vector_width)
        session = onnxruntime.InferenceSession(content, providers=["CPUExecutionProvider"])
        for inputs, expected in zip(batches, logits):
            _check(session, inputs, expected)
    except Exception as error:  # The exporter's and the runtime's errors share no other class.
        if not (names := own_names(model)):
            error.add_note("Nothing was written. This is a fault of iterqa_fast.")
            raise
        raise InputError(
            f"Torch cannot export {' or '.join(names)} for texts of any length, so nothing was "
            "written. A trace freezes every loop over tokens, and every branch on a value. "
            f"The cause: {textwrap.shorten(str(error), 300)}"
        ) from error
    return content


def _trace(model: nn.Module, words: int, vector_width: int) -> bytes:
    file = io.BytesIO()
    inputs = _example(model, *_TRACED, words, vector_width)
    sizes = INPUTS | SPELLINGS | VECTORS | OUTPUTS
    axes = {name: dict(enumerate(sizes[name])) for name in (*inputs, *OUTPUTS)}
    # The tracer warns of each check on a shape. `_check` shows whether it has fixed any.
    with warnings.catch_warnings(action="ignore"), use_backend("reference"), _transposes():
        torch.onnx.export(
            _TensorsOnly(traceable(model)).eval(),
            tuple(inputs.values()),
            file,  # type: ignore[arg-type]
            input_names=list(inputs),
            output_names=list(OUTPUTS),
            dynamic_axes=axes,
            opset_version=OPSET,
            dynamo=False,
        )
    return file.getvalue()


@contextmanager
def _transposes() -> Iterator[None]:
    """Teaches the exporter `x.mT`, which a user's model may have."""

    def swap_last_axes(graph: Any, x: Any) -> Any:
        *others, rows, columns = range(x.type().dim())
        return graph.op("Transpose", x, perm_i=[*others, columns, rows])

    torch.onnx.register_custom_op_symbolic("aten::mT", swap_last_axes, OPSET)
    try:
        yield
    finally:
        torch.onnx.unregister_custom_op_symbolic("aten::mT", OPSET)


def _check(session: Any, inputs: dict[str, Tensor], expected: np.ndarray) -> None:
    # The graph lacks an input that the model does not use.
    feed = {given.name: inputs[given.name].numpy() for given in session.get_inputs()}
    found = session.run(None, feed)
    if not np.allclose(found, expected, rtol=1e-3, atol=1e-3):
        difference = np.abs(found - expected).max()
        raise RuntimeError(f"The ONNX graph differs from the model by {difference:.3g}.")


def _example(
    model: nn.Module, passages: list[int], questions: list[int], words: int, vector_width: int
) -> dict[str, Tensor]:
    """The inputs for texts with these lengths. They have shared words and unknown ones."""
    generator = torch.Generator().manual_seed(0)
    inputs, spellings, vectors = [], [], []
    for lengths in (passages, questions):
        shape = (len(lengths), max(lengths))
        ids = torch.randint(max(words - 8, 0), words + 2, shape, generator=generator)
        inputs += [ids, torch.tensor(lengths)]
        starts, sizes = ids.flatten().numpy() % 3, ids.flatten().numpy() % 7 + 1
        spellings.append(
            torch.from_numpy(spell("aAaAaaAaa", starts, starts + sizes)).view(*shape, -1)
        )
        vectors.append(torch.randn(*shape, vector_width, generator=generator))
    if vector_width:
        return dict(zip(INPUTS | SPELLINGS | VECTORS, inputs + spellings + vectors))
    return dict(zip([*INPUTS, *(SPELLINGS if model.reads_spellings else ())], inputs + spellings))
