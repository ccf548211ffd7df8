"""The dispatch mode that turns a step's operators into nodes, or finds a reason not to.

What depends on neither inputs nor state, such as a transposed weight or a question's projection, is
fixed: the same at every step. It is not recorded. The tensors that this step made are used as they
are, with their history in autograd.

A tensor that is fixed by mistake would give a wrong result. So each must be one that the cell held
before the step, or one that an operator made of those.
"""

import functools
from collections import defaultdict
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tag, Tensor, nn

from ...reference.scan import Tensors
from .._dispatch import compat
from . import separation
from .graph import Node, Step, UnfusableError, mapped, nodes_among

_ALLOCATIONS = {"empty", "empty_strided", "empty_like", "new_empty", "new_empty_strided"}
_READ_NO_VALUES = _ALLOCATIONS | {
    *("zeros_like", "ones_like", "full_like", "new_zeros", "new_ones", "new_full", "lift_fresh")
}
_OVERWRITES = {"copy", "fill", "zero", *separation.DRAWS}  # when they work in place
_DRAWS_ALIKE = {"rand_like", "randn_like"}


class _Operator(NamedTuple):
    function: Any
    name: str  # without the underscore of one that works in place
    parameters: dict[str, Any]  # with their defaults
    tensors: list[str]  # those that take tensors
    written: list[str]
    is_pointwise: bool
    is_random: bool


@functools.cache
def _described(function: Any) -> _Operator:
    name = function.overloadpacket.__name__.removesuffix("_")
    name = name if function.namespace == "aten" else f"{function.namespace}::{name}"
    tags = [tag in function.tags for tag in (Tag.pointwise, Tag.nondeterministic_seeded)]
    return _Operator(function, name, *compat.parameters_of(function), *tags)


class _Call(NamedTuple):
    """An operator's arguments, as they were before it ran."""

    operator: _Operator
    arguments: dict[str, Any]  # with a node in place of each recorded tensor
    nodes: list[Node]
    fixed: list[Tensor]
    target: Any  # the tensor that it changes, if it works in place


def _is_plain(x: Any) -> bool:
    return type(x) in (Tensor, nn.Parameter) and x.layout is torch.strided and not x.is_nested


def _memory(x: Tensor) -> int:
    return x.untyped_storage().data_ptr()


def _lie_side_by_side(a: Tensor, b: Tensor) -> bool:
    """Whether two views are different columns of the same rows, as the gates of a cell are."""
    if not (a.dim() == b.dim() == 2 and a.stride() == b.stride() and a.stride(1) == 1):
        return False
    left, right = sorted([a, b], key=Tensor.storage_offset)
    gap = int(right.storage_offset() - left.storage_offset())
    return gap >= left.shape[1] and (len(a) == len(b) == 1 or gap + right.shape[1] <= a.stride(0))


class Recorder(compat.DispatchMode):
    """A tensor is either recorded, with a node, or fixed. Memory is known by its address."""

    def __init__(self, inputs: Tensors, state: Tensors, reachable: Tensors) -> None:
        super().__init__()
        self.refusal: UnfusableError | None = None
        self.is_busy = False
        self.is_in_python_call = False
        self._batch, self._device = len(state[0]), state[0].device
        self._trains = torch.is_grad_enabled()
        self._random_state, self._has_drawn = torch.get_rng_state(), False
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
        call = self._guarded(self._before, operator, args, kwargs)
        result = operator(*args, **kwargs)
        if call:
            self._guarded(self._after, call, result)
        return result

    def _guarded(self, method: Callable[..., Any], *arguments: Any) -> Any:
        self.is_busy = True
        try:
            return method(*arguments)
        except UnfusableError as refusal:
            self.refusal = refusal
        finally:
            self.is_busy = False

    def _before(self, function: Any, args: Any, kwargs: Any) -> _Call:
        operator = _described(function)
        arguments = operator.parameters | dict(zip(operator.parameters, args)) | kwargs
        name, target = operator.name, arguments.get("self")
        if name == "detach":
            # Not the cell's, but TorchScript's or that of a hook. A use of the result is refused.
            is_foreign = not self.is_in_python_call or self._lacks_grad_mode()
            if is_foreign or id(target) not in self._node_of:
                return _Call(operator, {}, [], [], None)
        if self._node_of.get(id(target)) in self._differentiable:  # even if it reads no values
            self._check_grad_mode(name)
        if name in _READ_NO_VALUES:
            return _Call(operator, {}, [], [], None)
        if operator.is_random:
            self._check_generator(name, arguments.get("generator"))
        if operator.written or (arguments.get("training") and "running_mean" in arguments):
            self._check_writable(operator, target)
        overwrites = name in _OVERWRITES if operator.written else name in _DRAWS_ALIKE
        operands = []
        for key in operator.tensors[overwrites:]:
            arguments[key] = value = mapped(arguments[key], Tensor, self._operand)
            operands += value if type(value) is list else [value]
        nodes = [x for x in operands if type(x) is Node]
        varies = operator.is_random or nodes
        if overwrites and (varies or id(target) in self._node_of):
            arguments["self"] = self._added(Node("blank", target.shape, target.dtype))
            nodes.append(arguments["self"])
        elif varies and operator.written and arguments["self"] is target:
            if target.requires_grad:
                raise UnfusableError(f"calls {name}_ on a tensor that is the same at every step")
            arguments["self"] = target.clone()
        fixed = [x for x in operands if isinstance(x, Tensor)]
        return _Call(operator, arguments, nodes, fixed, target)

    def _lacks_grad_mode(self) -> bool:
        return self._trains and not torch.is_grad_enabled()

    def _check_grad_mode(self, name: str) -> None:
        if self._lacks_grad_mode():
            raise UnfusableError(f"calls {name} in an autograd.Function or under no_grad")

    def _check_generator(self, name: str, generator: Any) -> None:
        """A step that seeds its generator draws the same numbers each time."""
        is_seeded = not self._has_drawn and not self._random_state.equal(torch.get_rng_state())
        if generator is not None or is_seeded:
            raise UnfusableError(f"calls {name} with a generator or a seed of its own")
        self._has_drawn = True

    def _check_writable(self, operator: _Operator, target: Any) -> None:
        memory = _memory(target) if operator.written == ["self"] and _is_plain(target) else 0
        if id(target) in self._node_of and memory:
            return
        if memory not in self._made or memory in self._held or memory in self._recorded:
            raise UnfusableError(f"changes a buffer or its context in place, with {operator.name}")

    def _operand(self, x: Tensor) -> Node | Tensor:
        if node := self._node_of.get(id(x)):
            return node
        if not _is_plain(x):
            raise UnfusableError("reads a tensor that is sparse or of a subclass")
        memory = _memory(x)
        if memory in self._recorded:
            raise UnfusableError("reads a tensor through a view that is detached or out of date")
        if memory in self._unwritten or not (memory in self._reachable or memory in self._made):
            raise UnfusableError("reads a tensor that it neither holds nor made with an operator")
        self._used.add(memory)
        return x

    def _after(self, call: _Call, result: Any) -> None:
        operator, name = call.operator, call.operator.name
        results = result if isinstance(result, tuple | list) else [result]
        tensors = [x for x in results if isinstance(x, Tensor)]
        if not all(map(_is_plain, tensors)) or (tensors and "::" in name):
            raise UnfusableError(f"calls {name}")
        if not (operator.is_random or call.nodes):
            return self._note_fixed(operator, tensors)
        if not tensors:
            raise UnfusableError("takes a tensor's value into Python, as `.item()` and `if` do")
        differentiable = any(x.requires_grad for x in call.fixed)
        differentiable |= not self._differentiable.isdisjoint(call.nodes)
        if differentiable:
            self._check_grad_mode(name)
        nodes = self._rearranged(call, tensors) or self._by_one_matrix(call, tensors[0])
        nodes = nodes or self._computed(call, tensors)
        if operator.written and nodes[0].name != "reshape":  # other views are now out of date
            for other in self._recorded[_memory(call.target)]:
                if not _lie_side_by_side(other, call.target):
                    self._node_of.pop(id(other), None)
        for x, node in zip(tensors, nodes):
            self._bind(x, node, differentiable and name != "detach")

    def _note_fixed(self, operator: _Operator, results: Tensors) -> None:
        for x in results:
            memory = _memory(x)
            if operator.written:
                self._unwritten.discard(memory)
            elif operator.name != "detach" and memory not in self._reachable:
                self._made.setdefault(memory, x)
                if operator.name in _ALLOCATIONS:
                    self._unwritten.add(memory)

    def _rearranged(self, call: _Call, results: Tensors) -> list[Node]:
        """The result, if it is the one argument in another shape, whichever axis comes first."""
        name, result = call.operator.name, results[0]
        if name not in separation.REARRANGEMENTS or call.fixed or call.nodes[1:] or results[1:]:
            return []
        (x,) = call.nodes
        if (x.size, x.dtype) != (result.numel(), result.dtype):
            return []
        order = separation.order_of_axes(name, call.arguments, len(x.shape))
        if (moved := [axis for axis in order if x.shape[axis] > 1]) == sorted(moved):
            return [x.reshaped(result.shape)]
        if self._batch > 1:
            return []
        whole = self._added(x.reshaped((1, *x.shape)))  # einsum drops a batch of one
        named = {"self": whole, "dims": [0, *[axis + 1 for axis in order]]}
        permuted = Node("permute", (1, *result.shape), x.dtype, named, torch.ops.aten.permute)
        return [self._added(permuted).reshaped(result.shape)]

    def _by_one_matrix(self, call: _Call, result: Tensor) -> list[Node]:
        """`einsum` and `matmul` may hand a weight to `bmm`, as a batch of one or of copies."""
        if call.operator.name != "bmm" or not call.fixed or call.arguments["self"] is call.fixed[0]:
            return []
        (x,), (weights,) = call.nodes, call.fixed
        rows, depth = x.shape[0] * x.shape[1], x.shape[2]
        are_copies = weights.stride(0) == 0 and not weights.requires_grad
        may_be_memory = self._batch == 1 and 1 in result.shape[1:]
        if may_be_memory or rows % self._batch or not (len(weights) == 1 or are_copies):
            return []
        self._held.add(_memory(weights))
        named = {"x": self._added(x.reshaped((rows, depth))), "weights": weights}
        product = Node("mm", (rows, weights.shape[2]), x.dtype, named, _times_the_first)
        return [self._added(product).reshaped(result.shape)]

    def _computed(self, call: _Call, results: Tensors) -> list[Node]:
        operator, name, arguments = call.operator, call.operator.name, call.arguments
        results = results[:1] if name == "log_sigmoid_forward" else results  # it adds a workspace
        shape = results[0].shape
        if not shape or shape[0] % self._batch or not all(x.numel() for x in results):
            raise UnfusableError(f"calls {name}, which may mix sequences")
        sliced = separation.sliced_arguments(name, operator.is_pointwise, arguments, shape)
        is_other_draw = operator.is_random and name not in separation.DRAWS
        if sliced is None or is_other_draw or results[0].device != self._device:
            raise UnfusableError(f"calls {name}, which is not known to keep sequences apart")
        self._held.update(map(_memory, call.fixed))
        for key in sliced if call.fixed else ():
            arguments[key] = mapped(arguments[key], Tensor, self._context)
        function = operator.function
        if operator.written:
            function = functools.partial(_on_a_copy, function)
        nodes = [
            Node(name, x.shape, x.dtype, arguments, function, k) for k, x in enumerate(results)
        ]
        slices = nodes_among(arguments[key] for key in sliced)
        if len(slices) < len(nodes[0].operands) or any(x.shape[:1] != shape[:1] for x in slices):
            raise UnfusableError(f"calls {name}, which may mix sequences")
        return nodes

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

    def is_fixed(self, x: Tensor) -> bool:
        return _is_plain(x) and _memory(x) not in self._recorded

    def is_recomputed(self, old: Any, new: Any) -> bool:
        """Whether an attribute is made anew from fixed tensors, as `weight_norm` makes its own."""
        if not all(map(_is_plain, (old, new))):
            return False
        return _memory(new) in self._made and self.is_fixed(new) and _memory(old) not in self._used

    def finish(self, after: Tensors) -> Step:
        updates = [mapped(self._operand(x), Tensor, self._context) for x in after]
        return Step(self._batch, self._nodes, self._states, updates)


def _on_a_copy(operator: Any, /, **arguments: Any) -> Tensor:
    return operator(**arguments | {"self": arguments["self"].clone()})


def _times_the_first(x: Tensor, weights: Tensor) -> Tensor:
    return x @ weights[0]
