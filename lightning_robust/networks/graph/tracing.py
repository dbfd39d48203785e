"""Record what a network's real forward does to real tensors.

Nothing is simulated, so hooks, parametrizations, shared layers and branches on shapes are recorded
as they ran. A forward that looks at the input's values in any other way is refused.
"""

import inspect
from collections.abc import Callable, Container, Iterator
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from lightning_robust.core.errors import UnsupportedOperation
from lightning_robust.networks.calling.modes import eager

_READS_LAYOUT = {
    *("shape", "size", "numel", "nelement", "len", "stride", "is_contiguous", "dim", "ndim"),
    *("ndimension", "dtype", "device", "layout", "is_cuda", "is_cpu", "is_floating_point"),
    *("is_complex", "is_nested", "is_sparse", "requires_grad", "is_inference", "grad_fn"),
}
# Whole numbers that depend on the input are values to these, wherever they stand, and never sizes.
_TAKE_WHOLE_NUMBERS = {"add", "radd", "iadd", "sub", "isub", "mul", "imul", "index_select"}
# TransformerEncoder asks this before it takes the path that drops padded tokens.
_PADDING_CHECK = "nested_tensor_from_mask_left_aligned"
# These take only the layout of their first argument. `new_full` takes values from the others.
_FIRST_IS_TEMPLATE = {
    *("zeros_like", "ones_like", "full_like", "new_zeros", "new_ones", "new_full", "new_tensor"),
}
# These take values from their first argument, and only the layout of the others.
_REST_ARE_TEMPLATES = {"to", "type_as", "view_as", "reshape_as", "expand_as"}
_NESTED = (list, tuple, dict, slice)


def refusal(name: str, place: str, reason: str) -> UnsupportedOperation:
    return UnsupportedOperation(
        f"no bound can be proved through '{name}' in {place}: {reason}. "
        "SmoothedModule gives an L2 guarantee for any network."
    )


@dataclass(frozen=True, eq=False)
class Varying:
    """A tensor that depends on the input, as one call left it."""

    tensor: Tensor
    call: "Call | None" = None
    version: int = 0
    # The first operation without a rule that it came through. Its very shape may then vary.
    obstacle: "Call | None" = None


@dataclass(eq=False)
class Call:
    """One function of torch, with `Varying` in place of the tensors that depend on the input."""

    function: Callable[..., Any]
    name: str
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    modules: list[nn.Module]
    results: list[Varying] = field(default_factory=list)

    @property
    def arguments(self) -> list[Any]:
        return list(leaves((self.args, self.kwargs)))

    def refuse(self, reason: str) -> UnsupportedOperation:
        return refusal(self.name, _place(self.modules), reason)


@dataclass(frozen=True)
class Tape:
    """The calls that lead from the input to the output, in order.

    `start` is the input as it was given. The forward may have overwritten the source's tensor.
    """

    start: Tensor
    source: Varying
    calls: list[Call]
    output: Varying

    def same_functions(self, other: "Tape", ignore: Container[Any] = ()) -> bool:
        """Whether both called the same functions, apart from those to ignore."""
        return self._functions(ignore) == other._functions(ignore)

    def same_as(self, other: "Tape", ignore: Container[Any] = ()) -> bool:
        """Whether they also had the same constants.

        With functions to ignore, `other` may be of a larger batch, and repeat constants for it.
        """
        if not self.same_functions(other, ignore):
            return False
        ours = self._arguments(ignore)
        theirs = other._arguments(ignore)
        same = _same_or_repeated if ignore else _same
        return len(ours) == len(theirs) and all(map(same, ours, theirs))

    def _functions(self, ignore: Container[Any]) -> list[Callable[..., Any]]:
        return [call.function for call in self.calls if call.function not in ignore]

    def _arguments(self, ignore: Container[Any]) -> list[Any]:
        calls = (call for call in self.calls if call.function not in ignore)
        return [value for call in calls for value in call.arguments]


def record(net: Callable[[Tensor], Any], x: Tensor, known: Container[Any], guard: bool) -> Tape:
    """Run `net(x)` once. `known` holds the functions that have rules.

    With `guard`, constants are copied as they are used, and work that bypasses torch's Python
    functions is refused. Proofs need that. Training does not, and `vmap` does not allow it.
    """
    start = x.clone()  # A network may work on its input in place.
    recorder = _Recorder(known, guard)
    source = recorder.track(start, None, None)
    with ExitStack() as stack:
        stack.enter_context(eager())
        if guard:
            stack.enter_context(_Guard(recorder))
        stack.enter_context(recorder)
        try:
            result = net(start)
        finally:
            if recorder.refused:  # The forward may have caught it, and TorchScript wraps it.
                raise recorder.refused
    output = recorder.read(result, "forward") if isinstance(result, Tensor) else None
    if not isinstance(output, Varying):
        reason = "it must return one tensor of logits that torch computed from the input"
        raise refusal("forward", type(net).__name__, reason)
    return Tape(x, source, _leading_to([output], recorder.calls), output)


def record_part(
    function: Callable[[], Any], inputs: list[Tensor]
) -> tuple[list[Varying], list[Call], list[Any]]:
    """Run a function of our own that reads these tensors: their records, its calls and results."""
    recorder = _Recorder((), guard=False, trusted=True)
    sources = [recorder.track(tensor, None, None) for tensor in inputs]
    with recorder:
        returned = function()
    results = [recorder.read(value, "forward") for value in leaves(returned) if value is not None]
    return sources, _leading_to(results, recorder.calls), results


def _leading_to(outputs: list[Any], calls: list[Call]) -> list[Call]:
    needed = {output.call for output in outputs if isinstance(output, Varying)}
    found = []
    for call in reversed(calls):
        if call in needed:
            found.append(call)
            needed.update(value.call for value in call.arguments if isinstance(value, Varying))
    return found[::-1]


class _Recorder(TorchFunctionMode):
    def __init__(self, known: Container[Any], guard: bool, trusted: bool = False) -> None:
        super().__init__()
        self.calls: list[Call] = []
        self.storages: set[int] = set()
        self.expected = False  # Whether a function that was seen here is at work on the input.
        self.refused: UnsupportedOperation | None = None
        self._known = known
        self._guard = guard
        self._trusted = trusted
        self._varying: dict[int, Varying] = {}

    def track(self, tensor: Tensor, call: Call | None, obstacle: Call | None) -> Varying:
        if self._guard and tensor.numel():
            self.storages.add(tensor.untyped_storage().data_ptr())
        value = self._varying[id(tensor)] = Varying(tensor, call, tensor._version, obstacle)
        return value

    def read(self, value: Any, name: str) -> Any:
        if not isinstance(value, Tensor):
            return value
        known = self._varying.get(id(value))
        if known is None:
            return value.detach().clone() if self._guard else value
        # Views share one counter, so this sees a write under any other name.
        if value._version != known.version:
            reason = "it overwrites a tensor that is read again; do not work in place"
            raise refusal(name, _place(_running_modules()), reason)
        return known

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        tensors = [value for value in leaves((args, kwargs)) if isinstance(value, Tensor)]
        varying = [self._varying[id(t)] for t in tensors if id(t) in self._varying]
        if not varying:
            return func(*args, **kwargs)
        name = _name(func)
        obstacle = next((value.obstacle for value in varying if value.obstacle), None)
        self.expected = True
        try:
            if name == _PADDING_CHECK and not self._varies(args[1:]):
                return _keeps_padded_tokens(func(*args), args[1])
            if self._reads_only_layout(name, args, kwargs):
                if obstacle and name not in ("dtype", "device"):
                    raise obstacle.refuse("it is not supported")
                return func(*args, **kwargs)
            return self._record(func, args, kwargs, obstacle)
        except UnsupportedOperation as error:
            self.refused = error
            raise
        finally:
            self.expected = False

    def _reads_only_layout(self, name: str, args: tuple, kwargs: dict[str, Any]) -> bool:
        """Whether no value that depends on the input can reach the call's result."""
        if name in _FIRST_IS_TEMPLATE:
            return bool(args) and not self._varies((args[1:], kwargs))
        if name in _REST_ARE_TEMPLATES:
            return bool(args) and not self._varies(args[0])
        if name == "type":  # With an argument it is a cast.
            return len(args) == 1 and not kwargs
        if name in _READS_LAYOUT:  # As in `w.size(dim)`, other arguments are values.
            return not self._varies((args[1:], kwargs))
        return False

    def _varies(self, values: Any) -> bool:
        return any(id(value) in self._varying for value in leaves(values))

    def _record(self, func: Any, args: tuple, kwargs: dict[str, Any], obstacle: Call | None) -> Any:
        name = _name(func)
        tensors = [value for value in leaves((args, kwargs)) if isinstance(value, Tensor)]
        read = partial(self.read, name=name)
        modules = [] if self._trusted else _running_modules()
        call = Call(func, name, map_leaves(read, args), map_leaves(read, kwargs), modules)
        if name == "data":
            raise call.refuse("a write through .data cannot be followed")
        if kwargs.get("out") is not None:
            raise call.refuse("it writes to out=")
        constants = [t for t in tensors if id(t) not in self._varying and not t.is_inference()]
        versions = [tensor._version for tensor in constants]
        result = func(*args, **kwargs)
        keeps_statistics = name in ("batch_norm", "instance_norm")
        if versions != [tensor._version for tensor in constants] and not keeps_statistics:
            raise call.refuse("it writes the input into another tensor; do not work in place")
        outputs = list(leaves(result))
        if name == "multi_head_attention_forward" and outputs[1] is None:  # No weights were asked.
            outputs.pop()
        if name == "setitem" or not all(isinstance(output, Tensor) for output in outputs):
            raise call.refuse("it takes the input's values out of torch, so we cannot trace it")
        if not (obstacle or self._trusted) and (func not in self._known or _sizes_may_vary(call)):
            obstacle = call
        call.results = [self.track(output, call, obstacle) for output in outputs]
        self.calls.append(call)
        return result


def _sizes_may_vary(call: Call) -> bool:
    """Whether the input's values may decide the shape of a supported function's result."""
    if call.name == "where":
        return len(call.arguments) == 1
    whole = [
        value
        for value in call.arguments
        if isinstance(value, Varying) and not value.tensor.is_floating_point()
    ]
    if not whole:
        return False
    if any(value.tensor.dtype not in (torch.int32, torch.int64) for value in whole):
        return True  # It may be a mask.
    if call.name == "one_hot":
        return not any(isinstance(value, int) and value > 0 for value in call.arguments)
    if call.name in _TAKE_WHOLE_NUMBERS or (call.name == "getitem" and whole[0] is call.args[1]):
        return False
    later = leaves((call.args[1:], call.kwargs))
    is_size = any(value is number for value in later for number in whole)
    return is_size or call.name == "repeat_interleave"


def _keeps_padded_tokens(is_aligned: bool, kept: Tensor) -> bool:
    if is_aligned and not kept.all():
        reason = (
            "it writes zeros for padded tokens without gradients, and other values with them. "
            "Build it with enable_nested_tensor=False"
        )
        raise refusal("src_key_padding_mask", _place(_running_modules()), reason)
    return is_aligned


class _Guard(TorchDispatchMode):
    """Sees every kernel that runs, also those of TorchScript and of extensions."""

    def __init__(self, recorder: _Recorder) -> None:
        super().__init__()
        self._recorder = recorder

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        recorder = self._recorder
        with torch._C.DisableTorchFunction():
            tensors = (value for value in leaves((args, kwargs)) if isinstance(value, Tensor))
            if not recorder.expected and any(
                t.layout == torch.strided and t.untyped_storage().data_ptr() in recorder.storages
                for t in tensors
            ):
                reason = "it runs outside Python, as TorchScript does, so we cannot trace it"
                name = func.__name__.partition(".")[0]
                recorder.refused = refusal(name, _place(_running_modules()), reason)
                raise recorder.refused
            return func(*args, **kwargs)


def leaves(value: Any) -> Iterator[Any]:
    """Everything inside nested lists, tuples, dicts and slices."""
    if not isinstance(value, _NESTED):
        yield value
        return
    if isinstance(value, slice):
        value = (value.start, value.stop, value.step)
    for item in value.values() if isinstance(value, dict) else value:
        # Most items are leaves, which need no generator of their own.
        if isinstance(item, _NESTED):
            yield from leaves(item)
        else:
            yield item


def map_leaves(function: Callable[[Any], Any], value: Any) -> Any:
    if not isinstance(value, _NESTED):
        return function(value)
    if isinstance(value, slice):
        return slice(*map_leaves(function, (value.start, value.stop, value.step)))
    if isinstance(value, dict):
        return {key: map_leaves(function, item) for key, item in value.items()}
    items = [map_leaves(function, item) for item in value]
    return items if isinstance(value, list) else tuple(items)


def _same(one: Any, other: Any) -> bool:
    if type(one) is not type(other):
        return False
    if isinstance(one, Tensor):
        return one.shape == other.shape and bool(((one == other) | (one != one)).all())
    return isinstance(one, Varying) or bool(one == other)


def _same_or_repeated(one: Any, other: Any) -> bool:
    """As a class token or a first hidden state is repeated for each example."""
    if isinstance(one, Tensor) and isinstance(other, Tensor) and one.ndim == other.ndim:
        grown = [
            size for size, theirs in zip(one.shape, other.shape, strict=True) if size != theirs
        ]
        if grown == [1]:
            one = one.expand_as(other)
    return _same(one, other)


def _name(function: Any) -> str:
    name = getattr(function, "__name__", repr(function))
    if name in ("__get__", "__set__"):
        name = function.__self__.__name__
    return name.strip("_")


def _running_modules() -> list[nn.Module]:
    """The user's modules whose forward is running, innermost first."""
    modules = []
    frame = inspect.currentframe()
    while frame is not None and frame.f_code is not record.__code__:
        if frame.f_code.co_name == "_call_impl":
            modules.append(frame.f_locals["self"])
        frame = frame.f_back
    return [m for m in modules if not type(m).__module__.startswith("lightning_robust")]


def _place(modules: list[nn.Module]) -> str:
    if not modules:
        return "the network"
    path = next((name for name, part in modules[-1].named_modules() if part is modules[0]), "")
    return type(modules[0]).__name__ + (f" '{path}'" if path else "")
