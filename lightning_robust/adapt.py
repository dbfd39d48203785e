"""The only place that asks what kind of model a user brought."""

from typing import Any

from torch import nn

from lightning_robust.search.model import KnowsItsKind, RobustModel


def adapt(model: Any, **access: Any) -> RobustModel:
    """`model` behind the common interface. `access` says how to call a network."""
    given = {name: value for name, value in access.items() if value is not None}
    if isinstance(model, nn.Module) and not isinstance(model, KnowsItsKind):
        from lightning_robust.networks.model import NetworkModel
        from lightning_robust.votes.model import VoteModel, votes_in

        return (VoteModel if len(votes_in(model)) == 1 else NetworkModel)(model, **given)
    if given:
        raise ValueError(
            f"{type(model).__name__} is measured in the space that it was fitted in, so "
            "outputs=, forward= and normalized= do not apply. State the threat in those units. "
            "(A SmoothedModule takes normalized= and outputs= when it is built.)"
        )
    if isinstance(model, KnowsItsKind):
        return model.as_robust_model()
    if hasattr(model, "predict"):
        from lightning_robust.estimators.choose import adapt_estimator

        return adapt_estimator(model)
    raise TypeError(
        "the model must be a torch.nn.Module or a fitted classifier with predict(), not a "
        f"{type(model).__name__}."
    )
