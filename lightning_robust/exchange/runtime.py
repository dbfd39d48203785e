"""onnxruntime, which is the real model behind a network from an ONNX file."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np
import torch

from lightning_robust.core.extras import import_extra

_ONLY_FATAL = 4


class Runtime:
    """A model that onnxruntime runs on the CPU. It never changes, so copies of a network share it.

    Args:
        content: The serialised model, with its weights inside.
        weights: The weights as the file has them, to tell whether a copy still does.
    """

    def __init__(self, content: bytes, weights: Sequence[np.ndarray] = ()) -> None:
        self.weights = list(weights)
        self._content = np.frombuffer(content, np.uint8)

    def run(self, outputs: Sequence[str], name: str, values: np.ndarray) -> list[np.ndarray]:
        return self._session.run(list(outputs), {name: values})

    @cached_property
    def _session(self) -> Any:
        onnxruntime = import_extra("onnxruntime", "onnx")
        options = onnxruntime.SessionOptions()
        options.log_severity_level = _ONLY_FATAL  # Errors are raised, and need no printing too.
        options.intra_op_num_threads = torch.get_num_threads()
        # Idle threads would otherwise spin, and take the cores from the search between two calls.
        options.add_session_config_entry("session.intra_op.allow_spinning", "0")
        return onnxruntime.InferenceSession(
            self._content.tobytes(), options, providers=["CPUExecutionProvider"]
        )

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_session"}

    def __deepcopy__(self, memo: dict[int, Any]) -> "Runtime":
        return self
