"""The audit's small certified network."""

import copy
import math
import warnings
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import nn

from lightning_robust.auditing.measure import Trained
from lightning_robust.auditing.study import Study
from lightning_robust.auditing.views import View, as_budgets
from lightning_robust.core.seeds import seeded
from lightning_robust.data.independence import read_sample
from lightning_robust.pac_bayes.fit_and_certify import fit_and_certify

_HIDDEN_UNITS = 64
_PRIOR_STEPS = 800
_BATCH_SIZE = 64
# A network this small gains nothing from an accelerator, and its proofs need float64.
_TRAINER = {"accelerator": "cpu", "devices": 1, "enable_progress_bar": False}


def network_obstacle(study: Study) -> str | None:
    """Why no network can be certified, if that is so. A mere doubt becomes a note."""
    table = study.table
    threat = study.threat
    if threat.norm == "l1":
        return "networks are not certified under L1"
    if study.split.bound_size == 0:
        return "there are too few training rows"
    if table.categories and (threat.norm != "linf" or threat.bounds or not table.numeric.any()):
        return "it cannot hold categories still under this threat"
    if any(budget.switches for budget in threat.budgets or ()):
        return "its categories cannot switch"
    moving = table.features if threat.is_ball else [budget.column for budget in threat.budgets]
    if np.isnan(table.x[:, np.isin(table.features, moving)]).any():
        return "it cannot hold a missing value still"
    rows = study.split.train_set(_view(study).x)
    # Its advice names arguments that an audit does not take, so the audit words its own.
    with warnings.catch_warnings(record=True) as doubts:
        warnings.simplefilter("always", UserWarning)
        try:
            read_sample(rows, "the table", allow_duplicates=False)
        except ValueError:
            return "rows repeat, or nearly so, and are not independent. Remove the copies"
    if any(doubt.category is UserWarning for doubt in doubts):
        study.notes.append(
            "Some training rows equal others, or nearly so. If they are copies, as from "
            "oversampling, the network's certificates are void: remove them from the table."
        )
    return None


def train_network(study: Study, logger: Any) -> Trained:
    split = study.split
    view = _view(study)
    run = fit_and_certify(
        _fresh_network(view.x[split.prior], study),
        split.train_set(view.x),
        None,  # The run's test figures are the network's bracket, not the vote's.
        view.threat,
        method="intervals",
        bound_size=split.bound_size,
        prior_epochs=math.ceil(_PRIOR_STEPS / math.ceil(len(split.prior) / _BATCH_SIZE)),
        seed=study.seed,
        logger=logger or False,
        data_kwargs={"allow_duplicates": True},  # `network_obstacle` has looked.
        prior_kwargs={"pick_last": 1, "learning_rate": 0.01},  # One candidate, so T = 1.
        trainer_kwargs=_TRAINER | {"limit_val_batches": 0},
    )
    # In float64, so that the regions are centred on the very rows that the other models get.
    network = copy.deepcopy(run.posterior.prior_network()).double().eval()
    # It was trained for intervals, so a slower verifier would prove little more.
    return Trained(network, view, method="intervals", certificate=run.certificate)


def _view(study: Study) -> View:
    """The numbers, and then a column for each category. Both learn from the prior's rows alone."""
    if study.is_plain:
        return study.view
    table = study.table
    split = study.split
    threat = study.threat
    numbers = pd.DataFrame(split.x[:, table.numeric])
    parts = [numbers.fillna(numbers.iloc[split.prior].median()).fillna(0).to_numpy()]
    parts += [
        codes[:, None] == np.unique(codes[split.prior]) for codes in split.x.T[~table.numeric]
    ]
    names = [name for name in table.features if name not in table.categories]
    if threat.is_ball:
        threat = as_budgets(threat, dict.fromkeys(names, 1.0))
    unit = split.unit[table.numeric] if split.is_scaled else None
    threat = threat.for_columns(names)
    return replace(study.view, x=np.hstack(parts), threat=threat, features=names, unit=unit)


def _fresh_network(x: np.ndarray, study: Study) -> nn.Module:
    """One hidden layer behind a fixed centring, without which it trains badly on small ranges."""
    features = x.shape[1]
    variance = x.var(axis=0)
    # One ball treats all features alike, and budgets come in any units.
    variance = np.full(features, variance.mean()) if study.is_plain else variance
    centring = nn.BatchNorm1d(features, affine=False).eval()
    centring.running_mean = torch.tensor(x.mean(axis=0)).float()
    centring.running_var = torch.tensor(np.where(variance > 0, variance, 1.0)).float()
    with seeded("audit", study.seed):
        hidden = nn.Linear(features, _HIDDEN_UNITS)
        output = nn.Linear(_HIDDEN_UNITS, len(study.table.classes))
    return nn.Sequential(centring, hidden, nn.ReLU(), output)
