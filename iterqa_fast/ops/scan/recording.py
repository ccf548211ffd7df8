"""Watches a cell take its first step, and lists what it computes from its inputs and its state.

The step is a real one, which the recorder never interrupts. So if it cannot stand for the others,
the loop goes on from its result, and the cell has been called exactly as a plain loop calls it.

What depends on neither inputs nor state, such as a transposed weight or a question's projection, is
the same at every step. It is not recorded: the tensors that this step made are used as they are,
with their history in autograd.
"""

import contextlib
import functools
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from ...reference.scan import Step as Function
from ...reference.scan import Tensors
from .._dispatch import compat
from . import separation
from .graph import Node, Step, UnfusableError, mapped, members
from .snapshot import Snapshot
from .substitutes import SUBSTITUTES

_ALLOCATIONS = {"empty", "empty_strided", "empty_like", "new_empty", "new_empty_strided"}
_READ_NO_VALUES = _ALLOCATIONS | {
    *("zeros_like", "ones_like", "full_like", "new_zeros", "new_ones", "new_full", "lift_fresh")
}
_OVERWRITES = {"copy", "fill", "zero", *separation.DRAWS}  # when they work in place
_UNSEEN = {  # by a dispatch mode: they reach a tensor's memory or its place in autograd
    *("tolist", "numpy", "__array__", "__dlpack__", "__repr__", "__format__", "apply_", "map_"),
    *("data_ptr", "storage", "untyped_storage", "data", "__deepcopy__", "__reduce_ex__"),
    *("register_hook", "retain_grad", "requires_grad", "requires_grad_", "grad_fn"),
}


def record(
    step: Function, reachable: Sequence[Any], inputs: Tensors, state: Tensors
) -> tuple[Tensors, Step | UnfusableError]:
    """Takes a step. Returns the next state, and the recording or the reason why there is none."""
    snapshot = Snapshot(reachable)
    recorder = _Recorder(inputs, state, snapshot.tensors)
    with _every_operator_shown(), _Watcher(recorder), recorder:
        after = step(inputs, state)
    try:
        if recorder.refusal:
            raise recorder.refusal
        if changed := snapshot.changed(recorder.is_recomputed):
            raise UnfusableError(f"changes {changed} at each step, or may do so")
        return after, recorder.finish(after)
    except UnfusableError as refusal:
        return after, refusal


@contextlib.contextmanager
def _every_operator_shown() -> Iterator[None]:
    """Autocast would take its weights from a cache, and TorchScript would fuse operators."""
    caches = torch.is_autocast_cache_enabled()
    torch.set_autocast_cache_enabled(False)
    try:
        with torch.jit.optimized_execution(False):
            yield
    finally:
        torch.set_autocast_cache_enabled(caches)


class _Operator(NamedTuple):
    name: str  # without the underscore of one that works in place
    parameters: dict[str, Any]  # with their defaults
    written: list[str]
    is_pointwise: bool
    is_random: bool


@functools.cache
def _described(operator: Any) -> _Operator:
    name = operator.overloadpacket.__name__.removesuffix("_")
    name = name if operator.namespace == "aten" else f"{operator.namespace}::{name}"
    tags = torch.Tag.pointwise, torch.Tag.nondeterministic_seeded
    return _Operator(name, *compat.parameters_of(operator), *[tag in operator.tags for tag in tags])


def _is_plain(x: Tensor) -> bool:
    return type(x) in (Tensor, nn.Parameter) and x.layout is torch.strided and not x.is_nested


def _memory(x: Tensor) -> int:
    return x.untyped_storage().data_ptr()


def _lie_side_by_side(a: Tensor, b: Tensor) -> bool:
    """Whether two views are different columns of the same rows, as the gates of a cell are."""
    if not (a.dim() == b.dim() == 2 and a.stride() == b.stride() and a.stride(1) == 1):
        return False
    left, right = sorted([a, b], key=Tensor.storage_offset)
    gap = right.storage_offset() - left.storage_offset()
    return gap >= left.shape[1] and (len(a) == len(b) == 1 or gap + right.shape[1] <= a.stride(0))


class _Recorder(compat.DispatchMode):
    """A tensor is either recorded, with a node, or fixed. Memory is known by its address."""

    def __init__(self, inputs: Tensors, state: Tensors, reachable: Tensors) -> None:
        super().__init__()
        self.refusal: UnfusableError | None = None
        self.is_busy = False
        self._batch, self._device = len(state[0]), state[0].device
        self._trains = torch.is_grad_enabled()
        self._nodes: list[Node] = []
        self._node_of: dict[int, Node] = {}  # by the tensor's id
        self._recorded: defaultdict[int, list[Tensor]] = defaultdict(list)  # by memory
        self._differentiable: set[Node] = set()
        self._reachable = {_memory(x) for x in reachable if _is_plain(x)}
        self._made: dict[int, Tensor] = {}  # fixed tensors that the step has allocated
        self._unwritten: set[int] = set()  # of those
        self._used: set[int] = set()  # fixed memory that any operator has read
        self._held: set[int] = set()  # and that a node refers to
        for kind, tensors in (("input", inputs), ("state", state)):
            for number, x in enumerate(tensors):
                self._bind(x, Node(kind, x.shape, x.dtype, output=number), differentiable=True)
        self._states = self._nodes[len(inputs) :]

    @compat.not_compiled_alone
    def __torch_dispatch__(self, operator: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if self.refusal:
            return operator(*args, **kwargs)
        if torch.is_inference_mode_enabled():  # or else autograd has taken composites apart
            with self:
                if (result := operator.decompose(*args, **kwargs)) is not NotImplemented:
                    return result
        described = _described(operator)
        arguments = described.parameters | dict(zip(described.parameters, args)) | kwargs
        with self._noting():
            target, arguments = arguments.get("self"), self._read(described, arguments)
        result = operator(*args, **kwargs)
        if not self.refusal:
            with self._noting():
                self._note(operator, described, arguments, target, result)
        return result

    @contextlib.contextmanager
    def _noting(self) -> Iterator[None]:
        self.is_busy = True
        try:
            yield
        except UnfusableError as refusal:
            self.refusal = refusal
        finally:
            self.is_busy = False

    def _read(self, operator: _Operator, arguments: dict[str, Any]) -> dict[str, Any]:
        """The arguments, with a node for each recorded tensor, before the operator changes one."""
        name, target = operator.name, arguments.get("self")
        if not all(map(_is_plain, members(arguments, Tensor))):
            raise UnfusableError(f"calls {name} on a tensor that is sparse or of a subclass")
        # Autograd detaches whatever it saves. Should the cell use the result, it is checked then.
        if name in _READ_NO_VALUES or (name == "detach" and id(target) not in self._node_of):
            return {}
        if operator.written or (arguments.get("training") and "running_mean" in arguments):
            self._check_writable(operator, target)
        overwrites = name in ("rand_like", "randn_like")
        overwrites |= bool(operator.written) and name in _OVERWRITES
        arguments = {
            key: x if overwrites and key == "self" else mapped(x, Tensor, self._operand)
            for key, x in arguments.items()
        }
        varies = operator.is_random or members(arguments, Node)
        if overwrites and (varies or id(target) in self._node_of):
            arguments["self"] = self._added(Node("blank", target.shape, target.dtype))
        elif varies and operator.written and arguments["self"] is target:
            if target.requires_grad:
                raise UnfusableError(f"calls {name}_ on a tensor that is the same at every step")
            arguments["self"] = target.clone()
        return arguments

    def _check_writable(self, operator: _Operator, target: Any) -> None:
        memory = _memory(target) if operator.written == ["self"] and torch.is_tensor(target) else 0
        if id(target) in self._node_of and memory:
            return
        if memory not in self._made or memory in self._held or memory in self._recorded:
            raise UnfusableError(f"changes a buffer or its context in place, with {operator.name}")

    def _operand(self, x: Tensor) -> Node | Tensor:
        if node := self._node_of.get(id(x)):
            return node
        memory = _memory(x)
        if memory in self._recorded:
            raise UnfusableError("changes a tensor in place, and reads it through another view")
        if memory in self._unwritten or not (memory in self._reachable or memory in self._made):
            raise UnfusableError("reads a tensor that it neither holds nor made with an operator")
        self._used.add(memory)
        return x

    def _note(
        self, call: Any, operator: _Operator, arguments: dict[str, Any], target: Any, result: Any
    ) -> None:
        results = result if isinstance(result, tuple | list) else [result]
        tensors = [x for x in results if isinstance(x, Tensor)]
        if not all(map(_is_plain, tensors)) or (tensors and "::" in operator.name):
            raise UnfusableError(f"calls {operator.name}")
        if not (operator.is_random or members(arguments, Node)):
            return self._note_fixed(operator, tensors)
        if not tensors:
            raise UnfusableError("takes a tensor's value into Python, as `.item()` and `if` do")
        differentiable = operator.name != "detach" and self._has_gradient(arguments)
        if differentiable and self._trains and not torch.is_grad_enabled():
            raise UnfusableError(f"calls {operator.name} in an autograd.Function or under no_grad")
        nodes = self._nodes_for(call, operator, arguments, tensors)
        if operator.written and nodes[0].name != "reshape":  # other views are now out of date
            for other in self._recorded[_memory(target)]:
                if not _lie_side_by_side(other, target):
                    self._node_of.pop(id(other), None)
        for x, node in zip(tensors, nodes):
            self._bind(x, node, differentiable)

    def _note_fixed(self, operator: _Operator, results: Tensors) -> None:
        for x in results:
            memory = _memory(x)
            if operator.written:
                self._unwritten.discard(memory)
            elif operator.name != "detach" and memory not in self._reachable:
                self._made.setdefault(memory, x)
                if operator.name in _ALLOCATIONS:
                    self._unwritten.add(memory)

    def _has_gradient(self, arguments: dict[str, Any]) -> bool:
        if not self._differentiable.isdisjoint(members(arguments, Node)):
            return True
        return any(x.requires_grad for x in members(arguments, Tensor))

    def _nodes_for(
        self, call: Any, operator: _Operator, arguments: dict[str, Any], results: Tensors
    ) -> list[Node]:
        name, first, operands = operator.name, results[0], members(arguments, Node)
        if len(operands) == len(results) == 1 and not members(arguments, Tensor):
            (x,) = operands
            is_alike = (x.size, x.dtype) == (first.numel(), first.dtype)
            if is_alike and separation.keeps_order(name, arguments, x.shape):
                return [x.reshaped(first.shape)]
            order = separation.order_of_axes(name, arguments, len(x.shape))
            if order and self._batch == 1:  # einsum drops an axis of one, so put it back
                whole = self._added(x.reshaped((1, *x.shape)))
                named = {"self": whole, "dims": [0, *[axis + 1 for axis in order]]}
                moved = Node("permute", (1, *first.shape), x.dtype, named, torch.ops.aten.permute)
                return [self._added(moved).reshaped(first.shape)]
        if not first.dim() or not first.numel() or len(first) % self._batch:
            raise UnfusableError(f"calls {name}, which may mix sequences")
        sliced = separation.sliced_arguments(name, operator.is_pointwise, arguments, first.shape)
        is_other_draw = operator.is_random and name not in separation.DRAWS
        if sliced is None or is_other_draw or first.device != self._device:
            raise UnfusableError(f"calls {name}, which is not known to keep sequences apart")
        for key, value in arguments.items():
            if key in sliced:
                arguments[key] = value = mapped(value, Tensor, self._context)
            for x in members({key: value}, Node):
                if key not in sliced or x.shape[:1] != first.shape[:1]:
                    raise UnfusableError(f"calls {name}, which may mix sequences")
        self._held.update(map(_memory, members(arguments, Tensor)))
        if operator.written:
            call = functools.partial(_on_a_copy, call)
        kept = results[:1] if name == "log_sigmoid_forward" else results  # it adds a workspace
        return [Node(name, x.shape, x.dtype, arguments, call, k) for k, x in enumerate(kept)]

    def _context(self, x: Tensor) -> Node:
        self._held.add(_memory(x))
        return self._added(Node("context", x.shape, x.dtype, {"self": x}))

    def _added(self, node: Node) -> Node:
        self._nodes.append(node)
        return node

    def _bind(self, x: Tensor, node: Node, differentiable: bool) -> None:
        self._node_of[id(x)] = self._added(node)
        self._recorded[_memory(x)].append(x)  # which also keeps its id and address from reuse
        if differentiable and x.is_floating_point():
            self._differentiable.add(node)

    def is_recomputed(self, old: Any, new: Any) -> bool:
        """Whether an attribute is made anew from fixed tensors, as `weight_norm` makes its own."""
        if not all(isinstance(x, Tensor) and _is_plain(x) for x in (old, new)):
            return False
        is_fixed = _memory(new) in self._made and _memory(new) not in self._recorded
        return is_fixed and _memory(old) not in self._used

    def finish(self, after: Tensors) -> Step:
        if not all(map(_is_plain, after)):
            raise UnfusableError("returns a tensor that is sparse or of a subclass")
        updates = [mapped(self._operand(x), Tensor, self._context) for x in after]
        return Step(self._batch, self._nodes, self._states, updates)


def _on_a_copy(operator: Any, /, **arguments: Any) -> Tensor:
    return operator(**arguments | {"self": arguments["self"].clone()})


class _Watcher(TorchFunctionMode):
    """Sees the calls that reach no operator."""

    def __init__(self, recorder: _Recorder) -> None:
        self._recorder = recorder

    @compat.not_compiled_alone
    def __torch_function__(self, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        recorder, name = self._recorder, getattr(function, "__name__", "")
        if not (recorder.is_busy or recorder.refusal):
            if name in ("__get__", "__set__"):  # of an attribute
                access, name = name, getattr(function.__self__, "__name__", "")
                if (access, name) == ("__get__", "data"):
                    return args[0].detach()
            if name in _UNSEEN:
                recorder.refusal = UnfusableError(f"uses a tensor's {name}")
            function = SUBSTITUTES.get(function, function)
        return function(*args, **kwargs or {})
