"""The loader that `mlflow.pyfunc.load_model` calls. Stored models name this file."""

from pathlib import Path
from typing import Any

import numpy as np
import torch

from lightning_robust.tracking.models import CHECKPOINT, FORMAT
from lightning_robust.tracking.programs import Program
from lightning_robust.tracking.signatures import Layout, as_array
from lightning_robust.workflows.runs import module_class


class _ServedModule:
    def __init__(self, folder: Path) -> None:
        checkpoint = folder / CHECKPOINT
        self._module = module_class(checkpoint).load_from_checkpoint(checkpoint).eval()
        self._layout = Layout.load(folder)

    def predict(self, x: Any, params: Any = None) -> np.ndarray:
        return as_array(self._module.predict(self._layout.restore(x)))


class _ServedProgram:
    def __init__(self, folder: Path) -> None:
        self._program = Program(folder)

    def predict(self, x: Any, params: Any = None) -> np.ndarray:
        outputs = self._program(torch.from_numpy(np.array(x)))
        return as_array(outputs if self._program.vote is None else outputs.argmax(1))


def _load_pyfunc(path: str, model_config: dict[str, Any]) -> _ServedModule | _ServedProgram:
    if model_config["format"] > FORMAT:
        raise ValueError(
            f"the model has the newer format {model_config['format']}, and this version reads up "
            f"to {FORMAT}. Upgrade lightning_robust."
        )
    folder = Path(path)
    return _ServedModule(folder) if (folder / CHECKPOINT).exists() else _ServedProgram(folder)
