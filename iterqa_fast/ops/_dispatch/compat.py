"""Every private name, of torch or Python, that the ops and layers use. Check them on upgrades."""

import os
import sys
from collections.abc import Callable, Sequence
from types import FrameType
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.autograd import forward_ad
from torch.utils._pytree import tree_leaves, tree_map_only

__all__ = ["tree_leaves", "tree_map_only"]

Function = TypeVar("Function", bound=Callable[..., Any])

is_any_autocast_enabled = torch._C._is_any_autocast_enabled
pack_padded_sequence = torch._pack_padded_sequence
pad_packed_sequence = torch._pad_packed_sequence
subclasses_ignored = torch._C.DisableTorchFunctionSubclass
without_innermost_function_mode = torch.overrides._pop_mode_temporarily
outside_compiled_graphs = torch._disable_dynamo  # `torch.compiler.disable` imports the compiler
frame_compiler = torch._C._dynamo.eval_frame.get_eval_frame_callback  # set between graphs too
scripted_overload = torch._jit_internal._overload_method
MODULE_CALL = torch.nn.Module._call_impl.__code__
# Reentrant checkpoints, other libraries' too, are autograd functions.
CHECKPOINT_MODULES = ("torch.utils.checkpoint", "torch.autograd.function")


_dispatch_modes = torch._C._len_torch_dispatch_stack
_dispatch_stack = torch.utils._python_dispatch._get_current_dispatch_mode_stack
is_jit_tracing = torch._C._is_tracing
_in_torch_func = torch._C._are_functorch_transforms_active
_functorch = torch._C._functorch

raw_variable = os.environ._data.get  # type: ignore[attr-defined]
"""`os.environb.get`, which costs an exception for every variable that is not set."""

_guards: Any = torch._C._dynamo.guards

empty_strided_cpu = _guards._empty_strided_cpu
"""`(shape, strides, dtype)`: how Inductor allocates, in a third of the time of `new_empty`."""

reshaped_for_good: Callable[[Tensor, Sequence[int]], Tensor] = torch.ops.aten._unsafe_view.default
"""`view` of a tensor that nothing else will use. Its result has none of the limits of a view."""


def in_dispatch_mode() -> bool:
    """Whether something, such as `make_fx` or a FLOP counter, watches every operator."""
    return _dispatch_modes() > 0


def is_traced() -> bool:
    """Whether calls are being recorded, so that a kernel has to run as an operator."""
    return torch.compiler.is_compiling() or in_dispatch_mode()


def is_making_a_graph() -> bool:
    """Whether calls are traced by one of torch's own tracers, and not merely watched."""
    if torch.compiler.is_compiling():
        return True
    return in_dispatch_mode() and any(mode.is_infra_mode() for mode in _dispatch_stack())


def is_transformed() -> bool:
    """Whether a `torch.func` transform or forward-mode autograd is active."""
    return _in_torch_func() or forward_ad._current_level >= 0


def hides_its_values(tensor: Tensor) -> bool:
    """Whether `vmap` or `functionalize` wraps a tensor. Other transforms let `tolist` through."""
    while _functorch.is_gradtrackingtensor(tensor):
        tensor = _functorch.get_unwrapped(tensor)
    return _functorch.is_functorch_wrapped_tensor(tensor)


def blind_transform() -> str | None:
    """The active transform, if any, that cannot use a kernel even as an operator."""
    if torch._C._is_tracing():
        return "torch.jit.trace"
    if _in_torch_func():
        return "a torch.func transform"
    if forward_ad._current_level >= 0:
        return "forward-mode autograd"
    return "ONNX export" if torch.compiler.is_exporting() and in_onnx_export() else None


def in_onnx_export() -> bool:
    return "torch.onnx" in sys.modules and torch.onnx.is_in_onnx_export()


def is_read_by_a_tool() -> bool:
    """Whether an exporter or a dispatch mode is looking for operators that it knows."""
    if torch.compiler.is_compiling():
        return torch.compiler.is_exporting()
    if in_dispatch_mode():  # a selective checkpoint has one too, but takes any operator
        return any(type(mode).__module__ not in CHECKPOINT_MODULES for mode in _dispatch_stack())
    return torch._C._is_tracing() and in_onnx_export()


def is_watched() -> bool:
    """Whether calls are traced, or a blind transform is active."""
    return is_traced() or is_jit_tracing() or is_transformed()


def has_saved_tensor_hooks() -> bool:
    """Whether something, such as a non-reentrant checkpoint, handles what autograd saves."""
    return torch._C._autograd._top_saved_tensors_default_hooks(True) is not None


def may_be_recomputed() -> bool:
    """Whether this is either pass of an activation checkpoint, or anything that might be one."""
    frame: FrameType | None = sys._getframe()
    while frame and frame.f_globals.get("__name__") not in CHECKPOINT_MODULES:
        frame = frame.f_back
    return frame is not None or has_saved_tensor_hooks()


def direct_apply(function: Any) -> Callable[..., Any]:
    """An `autograd.Function`'s `apply`, less what it does for transforms, which never get here."""
    apply: Callable[..., Any] = super(torch.autograd.Function, function).apply
    return apply


def intercepts_operators(kind: type[Tensor]) -> bool:
    """Whether a tensor class gives operators a meaning of its own."""
    handler = getattr(kind.__torch_function__, "__func__", kind.__torch_function__)
    default: Any = Tensor.__torch_function__
    inert = (default.__func__, torch._C._disabled_torch_function_impl)
    return kind.__torch_dispatch__ is not Tensor.__torch_dispatch__ or handler not in inert


def is_virtual(tensor: Tensor) -> bool:
    """Whether it is one of torch's own tensors whose values lie elsewhere, or nowhere."""
    return tensor.is_meta or tensor._is_zerotensor() or torch._is_functional_tensor(tensor)


def matcher(tensors: Sequence[Tensor]) -> Callable[..., bool]:
    """The compiler's test, in one call, that other tensors are like these, which are distinct.

    It compares the class, dispatch keys, dtype, device, shape, strides and `requires_grad`.
    """
    guards = _guards.TensorGuards(
        *tensors,
        dynamic_dims_sizes=[list(x.shape) for x in tensors],
        dynamic_dims_strides=[list(x.stride()) for x in tensors],
    )
    return guards.check


def attributes(module: torch.nn.Module, groups: Sequence[Sequence[str]]) -> list[list[Any]]:
    """`getattr` for each name, without its detour through an exception for a plain parameter."""
    plain, shadowing = module._parameters, module.__dict__
    return [
        [plain[k] if k in plain and k not in shadowing else getattr(module, k) for k in names]
        for names in groups
    ]


def weight_names(layer: torch.nn.RNNBase) -> list[list[str]]:
    """Those of each direction of each layer."""
    return layer._all_weights


def forget_flat_weights(layer: torch.nn.RNNBase) -> None:
    """Empties the lists in which a stock layer keeps its parameters a second time."""
    layer._flat_weights_names, layer._flat_weights, layer._flat_weight_refs = [], [], []


def forget_weight_norm(module: torch.nn.Module) -> None:
    """Removes the hook that outlives that parametrization, and which cannot be pickled."""
    hooks = module._load_state_dict_pre_hooks
    for key, hook in list(hooks.items()):
        if getattr(getattr(hook, "hook", hook), "__name__", None) == "_weight_norm_compat_hook":
            del hooks[key]


def constant_when_compiled(function: Function) -> Function:
    """`torch.compiler.assume_constant_result`, which would import the whole compiler."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


def not_compiled_alone(function: Function, *, nor_its_callees: bool = True) -> Function:
    """Between graphs, the compiler takes up every function that eager code calls. Spare this one.

    Whatever torch calls back needs this, or its results are silently wrong: a backward pass loses
    its gradients, and a `__torch_function__` replays one `func`'s graph for the next. Unlike
    `torch.compiler.disable`, it costs nothing, and the function can still be inlined in a graph.
    """
    frames: Any = torch._C._dynamo.eval_frame
    actions = frames._FrameAction
    callees = actions.SKIP if nor_its_callees else actions.DEFAULT
    strategy = frames._FrameExecStrategy(actions.SKIP, callees)
    frames.set_code_exec_strategy(function.__code__, strategy)
    return function


def innermost_function_mode() -> object:
    """The `TorchFunctionMode` that an eager call would meet first, or None."""
    return None if torch.compiler.is_compiling() else torch.overrides._get_current_function_mode()
