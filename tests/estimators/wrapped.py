"""Small models as people deploy them: with cut-offs, calibrators, samplers, votes and stacks."""

import sklearn
from imblearn.ensemble import BalancedBaggingClassifier
from imblearn.pipeline import make_pipeline as make_sampling_pipeline
from imblearn.under_sampling import RandomUnderSampler
from packaging.version import Version
from sklearn import ensemble
from sklearn.calibration import CalibratedClassifierCV
from sklearn.linear_model import LogisticRegression, RidgeClassifier
from sklearn.model_selection import FixedThresholdClassifier as Fixed
from sklearn.model_selection import GridSearchCV, TunedThresholdClassifierCV
from sklearn.multiclass import OneVsRestClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import MinMaxScaler, StandardScaler
from sklearn.tree import DecisionTreeClassifier

from tests.estimators.oracles import ENSEMBLES, catboost

forest = ENSEMBLES["forest"]
xgboost = ENSEMBLES["xgboost"]
lightgbm = ENSEMBLES["lightgbm"]
TEMPERATURE = "temperature" if Version(sklearn.__version__) >= Version("1.8") else "sigmoid"


def logistic():
    return make_pipeline(StandardScaler(), LogisticRegression())


def calibrated(model, method, folds=1):
    return CalibratedClassifierCV(model, method=method, cv=max(2, folds), ensemble=folds > 1)


def members():
    scaled = make_pipeline(MinMaxScaler(), xgboost())
    return [("forest", forest()), ("xgboost", scaled), ("logistic", logistic())]


def stumps(**more):
    return {"n_estimators": 4, "random_state": 0, **more}


TWO_CLASSES = {
    # Six pure votes often tie with a threshold of a half.
    "threshold, forest": lambda: Fixed(forest(), threshold=0.5),
    "threshold, first class": lambda: Fixed(xgboost(), threshold=0.3, pos_label=0),
    "threshold, score": lambda: Fixed(logistic(), threshold=1, response_method="decision_function"),
    "tuned, lightgbm": lambda: TunedThresholdClassifierCV(lightgbm(sigmoid=2), cv=2, thresholds=9),
    "threshold, isotonic": lambda: Fixed(calibrated(logistic(), "isotonic"), threshold=0.5),
    "searched threshold, folds": lambda: GridSearchCV(
        Fixed(calibrated(xgboost(), "sigmoid", 2)), {"threshold": [0.4]}, cv=2
    ),
    "threshold, stack": lambda: Fixed(
        ensemble.StackingClassifier(members(), LogisticRegression(), cv=2), threshold=0.6
    ),
}
ANY_CLASSES = {
    "sigmoid, lightgbm": lambda: calibrated(lightgbm(), "sigmoid"),
    "isotonic, xgboost": lambda: calibrated(xgboost(), "isotonic"),
    "temperature, forest": lambda: calibrated(forest(), TEMPERATURE),
    "sigmoid folds, ridge": lambda: calibrated(RidgeClassifier(), "sigmoid", 3),
    "isotonic folds, forest": lambda: calibrated(forest(), "isotonic", 3),
    "temperature folds, boosting": lambda: calibrated(ENSEMBLES["boosting"](), TEMPERATURE, 2),
    "sigmoid folds, catboost": lambda: calibrated(catboost(), "sigmoid", 2),
    "soft vote": lambda: ensemble.VotingClassifier(members(), voting="soft", weights=[2, 1, 1.5]),
    "hard vote": lambda: ensemble.VotingClassifier(members(), weights=[1, 1, 2]),
    "bagging": lambda: ensemble.BaggingClassifier(**stumps(max_features=2)),
    "bagging, ridge": lambda: ensemble.BaggingClassifier(
        RidgeClassifier(), **stumps(max_features=2)
    ),
    "adaboost": lambda: ensemble.AdaBoostClassifier(
        DecisionTreeClassifier(max_depth=2), **stumps()
    ),
    "adaboost, ridge": lambda: ensemble.AdaBoostClassifier(RidgeClassifier(), **stumps()),
    "one against rest, xgboost": lambda: OneVsRestClassifier(xgboost()),
    "one against rest, logistic": lambda: OneVsRestClassifier(logistic()),
    "dart": lambda: xgboost(booster="dart", rate_drop=0.5, one_drop=1),
    "stack": lambda: ensemble.StackingClassifier(
        members()[:2], LogisticRegression(max_iter=2000), cv=2, passthrough=True
    ),
    "balanced bagging": lambda: BalancedBaggingClassifier(**stumps()),
    "sampler": lambda: make_sampling_pipeline(
        StandardScaler(), RandomUnderSampler(random_state=0), forest()
    ),
}
WRAPPED = TWO_CLASSES | ANY_CLASSES
