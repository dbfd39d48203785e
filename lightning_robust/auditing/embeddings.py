"""An audit of k-NN on the features of a frozen encoder."""

import dataclasses
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset
from tqdm.auto import tqdm

from lightning_robust.auditing.job import audit
from lightning_robust.auditing.report import AuditReport
from lightning_robust.auditing.tables.arrays import frame_of_arrays
from lightning_robust.auditing.tables.reading import check_size
from lightning_robust.auditing.tables.table import read_table
from lightning_robust.networks.calling.modes import eval_mode

_CAVEAT = (
    "Radii, witnesses and the ceiling are in feature space. They say nothing of how far an input "
    "must move, and a witness need not be the features of any input."
)


def audit_embeddings(
    encoder: Callable[[Tensor], Tensor],
    dataset: Dataset,
    radius: float | None = None,
    *,
    norm: str = "l2",
    batch_size: int = 256,
    **options: Any,
) -> AuditReport:
    """Audit k-NN, without and with pruning, on an encoder's features. Radii are in feature space.

    Args:
        encoder: A module or function from a batch of inputs to a tensor of features, which are
            flattened. A module runs in eval mode on its own device, and is left as it was.
        dataset: A Dataset of (x, y). Labels may be text. Its rows are numbered from 0.
        radius: The threat's radius, in feature space. None chooses one from the data.
        norm: "l2", "linf" or "l1".
        batch_size: The inputs that are encoded at once.
        **options: Further arguments of `audit`, such as `k`, `seed`, `experiment` or `logger`.
    """
    frame = frame_of_arrays(*_encode(encoder, dataset, batch_size)).reset_index(drop=True)
    table = read_table(
        frame,
        "label",
        categories=False,
        ignore=options.pop("ignore", ()),
        fill_missing=options.pop(
            "fill_missing", False
        ),  # A NaN is most likely the encoder's fault.
        drop_missing=options.pop("drop_missing", False),
    )
    notes = (_CAVEAT, *table.notes)
    table = dataclasses.replace(table, notes=notes, units="the encoder's feature space")
    defaults: dict[str, Any] = {
        "scale": "none",
        "whole_numbers": False,
        "models": ("knn",),
        "experiment": "embeddings",
    }
    return audit(table, None, radius, norm=norm, **defaults | options)


@torch.no_grad()
def _encode(encoder: Any, dataset: Any, batch_size: int) -> tuple[np.ndarray, np.ndarray]:
    if len(dataset) == 0:
        raise ValueError("the dataset is empty.")
    module = encoder if isinstance(encoder, nn.Module) else nn.Identity()
    device = next(module.parameters(), torch.empty(0)).device
    # With a generator of its own, a loader leaves the global random state alone.
    loader = DataLoader(dataset, batch_size, generator=torch.Generator())
    features = []
    labels = []
    with eval_mode(module):
        for x, y in tqdm(loader, desc="Encoding", unit="batch", delay=2, leave=False):
            found = encoder(x.to(device))
            if not isinstance(found, Tensor) or found.shape[:1] != x.shape[:1]:
                raise ValueError(
                    "the encoder must return a tensor with a row for each input. Wrap it in a "
                    "function that picks one, such as lambda x: model(x).pooler_output."
                )
            check_size(len(dataset), found[0].numel())
            features.append(found.cpu().double().numpy())
            labels.append(np.asarray(y))
    return np.concatenate(features), np.concatenate(labels)
