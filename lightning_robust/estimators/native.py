"""The way to ask each library's model, since native Boosters lack scikit-learn's interface."""

from typing import Any

from lightning_robust.estimators.fitted import Fitted, library_of
from lightning_robust.estimators.from_catboost import FittedCatBoost
from lightning_robust.estimators.from_lightgbm import FittedLightGBMBooster
from lightning_robust.estimators.from_xgboost import FittedXGBooster


def as_fitted(model: Any) -> Fitted:
    library = library_of(model)
    is_booster = type(model).__name__ == "Booster"
    if is_booster and library == "xgboost":
        return FittedXGBooster(model)
    if is_booster and library == "lightgbm":
        return FittedLightGBMBooster(model)
    return FittedCatBoost(model) if library == "catboost" else Fitted(model)
