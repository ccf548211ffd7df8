"""What torch is doing round a call, and every private name of torch that this takes.

A name is here only if correctness needs it and it has no public twin. Each has a substitute, so
that a torch which lacks it costs a feature, and never an import or an ordinary call.
"""

import contextlib
import functools
import sys
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import nn
from torch.autograd import forward_ad
from torch.nn.utils import parametrize

Function = TypeVar("Function", bound=Callable[..., Any])


def _private(path: str, substitute: Any) -> Any:
    try:
        return functools.reduce(getattr, path.split("."), torch)
    except AttributeError:
        return substitute


# Where modes cannot be counted, every call runs as an operator, which is right under all of them.
_count_modes = _private("_C._len_torch_dispatch_stack", lambda: 1)
_list_modes = _private("utils._python_dispatch._get_current_dispatch_mode_stack", list)
_in_torch_func = _private("_C._are_functorch_transforms_active", lambda: False)
_frames = _private("_C._dynamo.eval_frame", None)

subclasses_ignored = _private("_C.DisableTorchFunctionSubclass", contextlib.nullcontext)
scripted_overload = _private("_jit_internal._overload_method", lambda method: method)

_onednn_has_bfloat16 = _private("ops.mkldnn._is_mkldnn_bf16_supported", lambda: False)
ONEDNN_DTYPES = (torch.float32, torch.bfloat16) if _onednn_has_bfloat16() else (torch.float32,)
"""The dtypes of input for which torch hands its LSTM to oneDNN on this processor."""


def constant_when_compiled(function: Function) -> Function:
    """`torch.compiler.assume_constant_result`, which would import the whole compiler."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


class DispatchMode(_private("utils._python_dispatch.TorchDispatchMode", object)):  # type: ignore[misc]
    """A torch without this class has no count of modes either, so nothing then enters one."""

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # which would import the whole compiler; `not_compiled_alone` does the same


def parameters_of(operator: Any) -> tuple[dict[str, Any], list[str], list[str]]:
    """An operator's parameters with their defaults; those that are tensors; those it writes to."""
    try:
        parameters = operator._schema.arguments
    except AttributeError:
        return {}, [], ["any"]
    written = [x.name for x in parameters if x.alias_info and x.alias_info.is_write]
    tensors = [x.name for x in parameters if "Tensor" in str(x.type)]
    return {x.name: x.default_value for x in parameters}, tensors, written


def is_traced() -> bool:
    """Whether a compiler or a dispatch mode watches, so that a kernel has to run as an operator."""
    return torch.compiler.is_compiling() or _count_modes() > 0


def is_making_a_graph() -> bool:
    """Whether one of torch's tracers records the calls, so that no value may be read."""
    if torch.compiler.is_compiling() or torch.jit.is_tracing():
        return True
    return _count_modes() > 0 and any(mode.is_infra_mode() for mode in _list_modes())


def is_read_by_a_tool() -> bool:
    """Whether an exporter, or a mode such as a FLOP counter, looks for operators that it knows."""
    if torch.compiler.is_compiling():
        return torch.compiler.is_exporting()
    if _count_modes() > 0:  # a selective checkpoint has a mode too, but takes any operator
        return any(type(mode).__module__ != "torch.utils.checkpoint" for mode in _list_modes())
    return torch.jit.is_tracing() and in_onnx_export()


@constant_when_compiled  # torch 2.11's compiler would always answer True
def is_exported() -> bool:
    return torch.compiler.is_exporting() or torch.jit.is_tracing()


@constant_when_compiled  # the compiler would answer False
def in_onnx_export() -> bool:
    return "torch.onnx" in sys.modules and torch.onnx.is_in_onnx_export()


def is_transformed() -> bool:
    """Whether a `torch.func` transform or forward-mode autograd is active."""
    return _in_torch_func() or getattr(forward_ad, "_current_level", -1) >= 0


def blind_transform() -> str | None:
    """The active transform, if any, that cannot use a kernel even as an operator."""
    if torch.jit.is_tracing():
        return "torch.jit.trace"
    if is_transformed():
        return "a torch.func transform" if _in_torch_func() else "forward-mode autograd"
    return "ONNX export" if torch.compiler.is_exporting() and in_onnx_export() else None


def not_compiled_alone(function: Function) -> Function:
    """Between graphs, the compiler takes up every function that eager code calls. Spare this one.

    Whatever torch calls back needs this, or its results are silently wrong: a backward pass loses
    its gradients, and a `__torch_function__` replays one `func`'s graph for the next. Unlike
    `torch.compiler.disable`, it imports nothing, and the function can still be inlined in a graph.
    """
    try:
        skip = _frames._FrameAction.SKIP
        _frames.set_code_exec_strategy(function.__code__, _frames._FrameExecStrategy(skip, skip))
    except (AttributeError, TypeError):
        return torch.compiler.disable(function)
    return function


def flat_weights(layer: nn.RNNBase) -> list[Any]:
    """The weights that the stock layer would use now. Weight drop may have written to this list."""
    # Parametrized weights stay out of it, where they would keep the layer from being copied.
    if parametrize.is_parametrized(layer) or not hasattr(layer, "_update_flat_weights"):
        return [weight for direction in layer.all_weights for weight in direction]
    layer._update_flat_weights()
    return layer._flat_weights


def forget_weights(module: nn.Module) -> None:
    """Drop what outlives a layer's deleted parameters, and would keep it from being pickled."""
    if isinstance(module, nn.RNNBase):
        module._flat_weights_names, module._flat_weights, module._flat_weight_refs = [], [], []
    hooks = getattr(module, "_load_state_dict_pre_hooks", {})
    for key, hook in list(hooks.items()):
        if getattr(getattr(hook, "hook", hook), "__name__", None) == "_weight_norm_compat_hook":
            del hooks[key]
