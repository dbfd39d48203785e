"""The tag `data_fingerprint`, for a run whose data only a Trainer has seen."""

import random
from collections.abc import Sized
from numbers import Number
from typing import Any

import numpy as np
from lightning_utilities import apply_to_collection
from pytorch_lightning.utilities.seed import isolate_rng
from torch import Tensor
from torch.utils.data import IterableDataset, Subset, TensorDataset

from lightning_robust.core.fingerprint import fingerprint
from lightning_robust.core.seeds import seeded
from lightning_robust.tracking.artifacts import writes_to_mlflow
from lightning_robust.tracking.status import best_effort
from lightning_robust.trainer.lightning_state import measured_loaders

_TAG = "data_fingerprint"
# A run is compared by the first of these that it has.
_SPLITS = ("test", "val", "train")
# Any other data set may decode a file for each example.
_MOST_EXAMPLES_READ = 1000


def tag_data(logger: Any, trainer: Any) -> None:
    """At a stage's end, name the data that its figures are about. A tag set elsewhere stays."""
    if not writes_to_mlflow(logger):
        return
    with best_effort("the data's fingerprint"):
        tags = logger.experiment.get_run(logger.run_id).data.tags
        ours = {split: tags.get(f"{_TAG}.{split}") for split in _SPLITS}
        if _TAG in tags and tags[_TAG] not in ours.values():
            return
        split, loaders = measured_loaders(trainer)
        names = [_name_of(loader) for loader in loaders]
        if not names or None in names:
            return
        ours[split] = names[0] if len(names) == 1 else fingerprint(np.array(names))
        logger.experiment.set_tag(logger.run_id, f"{_TAG}.{split}", ours[split])
        logger.experiment.set_tag(logger.run_id, _TAG, next(filter(None, ours.values())))


def _name_of(loader: Any) -> str | None:
    """The same for any batch size, shuffling and number of ranks. None for a stream."""
    dataset = getattr(loader, "dataset", loader)
    is_indexed = isinstance(dataset, Sized) and hasattr(dataset, "__getitem__")
    if not is_indexed or isinstance(dataset, IterableDataset):
        return None
    chosen = getattr(getattr(loader, "sampler", None), "indices", None)
    rows = np.arange(len(dataset)) if chosen is None else np.sort(chosen)
    while type(dataset) is Subset:
        rows = np.asarray(dataset.indices)[rows]
        dataset = dataset.dataset
    if type(dataset) is TensorDataset:
        return fingerprint(*(tensor[rows] for tensor in dataset.tensors))
    step = -(-len(rows) // _MOST_EXAMPLES_READ) or 1
    # Seeded, so that a random transform gives the same examples in every run.
    with isolate_rng(include_cuda=False), seeded(_TAG):
        random.seed(0)
        np.random.seed(0)
        names = [_name_of_example(dataset[row]) for row in rows[::step].tolist()]
    return fingerprint(np.array(len(rows)), np.array(names))


def _name_of_example(example: Any) -> str:
    values: list[Any] = []
    kinds = (Tensor, np.ndarray, Number, str)
    apply_to_collection(example, kinds, values.append, allow_frozen=True)
    return fingerprint(*values)
