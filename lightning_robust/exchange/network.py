"""An ONNX file as a torch module."""

import math
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn

from lightning_robust.core.errors import CopyMismatchError, UnsupportedOperation
from lightning_robust.core.seeds import stream
from lightning_robust.exchange.files import existing
from lightning_robust.exchange.program import OPERATORS
from lightning_robust.exchange.reading import OnnxFile, read_onnx
from lightning_robust.exchange.runtime import Runtime
from lightning_robust.exchange.values import MAX_VALUES, Call, Value, shaped
from lightning_robust.networks.calling.deployed import is_deployed

# By operator, the inputs that training may change. Other constants are buffers.
_LEARNT = {
    **dict.fromkeys(("Gemm", "MatMul", "Einsum"), (0, 1, 2)),
    **dict.fromkeys(("Conv", "ConvTranspose", "PRelu", "BatchNormalization"), (1, 2)),
    **dict.fromkeys(("LayerNormalization", "RMSNormalization", "GroupNormalization"), (1, 2)),
    **dict.fromkeys(("LSTM", "GRU", "RNN"), (1, 2, 3)),
    **dict.fromkeys(("Gather", "Transpose"), (0,)),
}
_TRIAL_EXAMPLES = 3
# The trial only finds a misreading. Each proof has a far finer check, on the user's own examples.
_TRIAL_TOLERANCE = 1e-2


def load_onnx(path: str | Path, *, output: str | None = None) -> "OnnxNetwork":
    """Read an ONNX file as an `nn.Module`, which takes batches of any size.

    It runs in torch, so it can be attacked, proved and trained. As long as its weights are the
    file's, onnxruntime is the real model: it checks every proof's copy, and confirms each witness.
    It needs the extra `onnx`.

    Args:
        path: A network with one input, of at most 2 GiB. It may be compressed as `.gz`. Any
            external weights lie in its folder.
        output: The name of the output to use, if it has several.
    """
    path = existing(path, "ONNX file")
    try:
        network = OnnxNetwork(read_onnx(path, output)).eval()
        network._settle_reading()
    except (ImportError, MemoryError, OSError):
        raise
    except Exception as error:  # onnx, onnxruntime and torch each have their own for a bad graph.
        is_ours = isinstance(error, UnsupportedOperation | CopyMismatchError)
        cause = " ".join([str(error), *getattr(error, "__notes__", [])])
        raise (type(error) if is_ours else ValueError)(f"cannot load {path}: {cause}") from error
    return network


class OnnxNetwork(nn.Module):
    """What `load_onnx` returns. Examples have the file's shape or are flat, and outputs are flat.

    Attributes:
        example_shape: The file's input without its batch axis. An open side is None.
        takes_floats: Whether the file's input has a floating-point type.
    """

    like: Tensor

    def __init__(self, file: OnnxFile) -> None:
        super().__init__()
        self._program, self._tail = file.program.parted()
        self._output = file.program.output
        self._input = file.input
        self.takes_floats = file.input.dtype.is_floating_point
        first, *rest = file.input.shape
        is_fixed_batch = first == 1 or file.output_shape[:1] == (first,)
        self._has_batch_axis = first is None or (bool(rest) and is_fixed_batch)
        self.example_shape = tuple(rest) if self._has_batch_axis else file.input.shape
        # How many examples onnxruntime takes at once, if that is fixed, and how many our runs hold.
        self._file_batch = first if self._has_batch_axis else 1
        self._run_batch = 1
        learnt = {
            name
            for node in file.program.nodes
            for place, name in enumerate(node.inputs)
            if place in _LEARNT.get(node.operator, ())
        }
        self._integers: dict[str, Tensor] = {}
        self._weight_names: dict[str, str] = {}
        for name, values in file.constants.items():
            tensor = torch.tensor(values)
            if not tensor.is_floating_point():
                self._integers[name] = tensor
                continue
            attribute = f"weight_{len(self._weight_names)}"
            self._weight_names[name] = attribute
            if name in learnt:
                self.register_parameter(attribute, nn.Parameter(tensor))
            else:
                self.register_buffer(attribute, tensor)
        dtype = file.input.dtype if self.takes_floats else torch.float32
        self.register_buffer("like", torch.empty(0, dtype=dtype), persistent=False)
        self._runtime = Runtime(file.content, [file.constants[name] for name in self._weight_names])

    def forward(self, x: Tensor) -> Tensor:
        if len(x) == 0:
            return self.forward(x.new_zeros(1, *x.shape[1:]))[:0]
        x = self._examples(x)
        if is_deployed() and self._has_file_weights():
            return self._in_onnxruntime(x)
        given = self._constants() | {self._input.name: self._in_runs(x, self._run_batch)}
        file_batch = (self._file_batch or 1) // self._run_batch
        is_widened = self.like.dtype == torch.float64 != self._input.dtype
        result = self._program.run(given, self.like, file_batch, is_widened)
        return self._finished(result, len(x), self._run_batch)

    def extra_repr(self) -> str:
        return f"example_shape={self.example_shape}"

    def _examples(self, x: Tensor) -> Tensor:
        """In the file's shape and type. Axes of length 1 may differ, since they order nothing."""
        given = tuple(x.shape[1:])
        wanted = self.example_shape
        if None in wanted:
            pairs = zip(wanted, given, strict=False)
            fits = len(wanted) == len(given) and all(side in (None, own) for side, own in pairs)
            shape = given
        else:
            shape = tuple(side or 1 for side in wanted)
            fits = _long_sides(given) in (_long_sides(shape), [math.prod(shape)])
        if not fits:
            raise ValueError(
                f"the ONNX file takes examples of shape {wanted}, but a batch has shape "
                f"{tuple(x.shape)}. Its first axis counts the examples."
            )
        dtype = self.like.dtype if self.takes_floats else self._input.dtype
        return shaped(x if x.dtype == dtype else x.to(dtype), (len(x), *shape))

    def _constants(self) -> dict[str, Value]:
        weights = {name: getattr(self, attribute) for name, attribute in self._weight_names.items()}
        return {name: Value.constant(tensor) for name, tensor in (weights | self._integers).items()}

    def _in_runs(self, x: Tensor, size: int) -> Value:
        """So many examples for each run of the graph. Copies of the first fill the last run up."""
        shape = tuple(x.shape[1:])
        missing = -len(x) % size
        if missing:
            x = torch.cat([x, x[:1].expand(missing, *shape)])
        return Value(x, (size, *shape) if self._has_batch_axis else shape, len(x) // size)

    def _by_example(self, result: Value, count: int, size: int) -> Tensor:
        if not result.varies:
            raise ValueError("the ONNX file's output does not depend on its input.")
        is_single_number = result.shape in ((), (size,))
        width = () if is_single_number else (math.prod(result.shape) // size,)
        rows = shaped(result.tensor, (result.copies * size, *width))
        return rows if len(rows) == count else rows[:count]

    def _finished(self, scores: Value, count: int, size: int) -> Tensor:
        """Nothing may follow a last softmax or sigmoid, or our callers would lose its logits."""
        rows = self._by_example(scores, count, size)
        if not self._tail:
            return rows
        first, *rest = scores.shape or (1,)
        value = Value(rows, (first // size, *rest), count)
        for node in self._tail:
            value = OPERATORS[node.operator](Call(node, [value], self._program.opset, self.like))
        return self._by_example(value, count, 1)

    def _has_file_weights(self) -> bool:
        if self.takes_floats and self.like.dtype != self._input.dtype:
            return False
        names = self._weight_names.values()
        with torch._C.DisableTorchFunction():
            return all(
                np.array_equal(getattr(self, name).numpy(force=True), stored, equal_nan=True)
                for name, stored in zip(names, self._runtime.weights, strict=True)
            )

    def _in_onnxruntime(self, x: Tensor) -> Tensor:
        size = self._file_batch or len(x)
        names = list(dict.fromkeys([self._output, self._program.output]))
        runs = np.ascontiguousarray(self._in_runs(x, size).stacked().numpy(force=True))
        answers = [self._runtime.run(names, self._input.name, run) for run in runs]
        values = []
        for parts in zip(*answers, strict=True):
            tensor = torch.from_numpy(np.stack(parts)).to(x.device)
            values.append(Value(tensor, parts[0].shape, len(runs)))
        real = self._by_example(values[0], len(x), size)
        if not self._tail:
            return real
        # Our callers watch a last softmax or sigmoid for the logits behind it. So it runs in torch
        # too, on onnxruntime's logits, and its result then takes onnxruntime's own values.
        result = self._finished(values[1], len(x), size)
        with torch._C.DisableTorchFunction(), torch.no_grad():
            result.copy_(real)
        return result

    def _settle_reading(self) -> None:
        """Try the copy against onnxruntime, with one example a run or else the file's own batch."""
        if None in self.example_shape:
            return
        shape = [side or 1 for side in self.example_shape]
        if math.prod(shape) * (self._file_batch or 1) > MAX_VALUES // 2:
            raise ValueError(f"its input has more than {MAX_VALUES // 2:,} values.")
        x = self._examples(torch.rand(_TRIAL_EXAMPLES, *shape, generator=stream("onnx")))
        try:
            self._require_agreement(x)
        except (ValueError, RuntimeError, IndexError):
            if (self._file_batch or 1) == 1:
                raise
            self._run_batch = self._file_batch or 1
            self._require_agreement(x)

    @torch.no_grad()
    def _require_agreement(self, x: Tensor) -> None:
        ours = self(x).double()
        real = self._in_onnxruntime(x).double()
        allowed = _TRIAL_TOLERANCE * real.nan_to_num(0, 0, 0).abs().max().item() + 1e-6
        if ours.shape != real.shape or not torch.allclose(ours, real, 0, allowed, equal_nan=True):
            raise CopyMismatchError(
                "our copy does not answer as onnxruntime does. The network may let one example "
                "affect another, or its first axis may not count the examples. If neither is so, "
                "please report it, with the file."
            )


def _long_sides(shape: tuple[int, ...]) -> list[int]:
    return [side for side in shape if side != 1]
