"""A small table of loans, with categories and gaps, and a threat small enough to enumerate."""

import itertools

import numpy as np
import pandas as pd
from sklearn.compose import make_column_transformer
from sklearn.impute import SimpleImputer
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder

THREAT = """\
months: {change: 2, integer: true, min: 1}
debts: {up: 1, integer: true}
insured: {one_of: [yes, no]}
"""
BUDGETS = {
    "months": {"change": 2, "integer": True, "min": 1},
    "debts": {"up": 1, "integer": True},
    "insured": {"one_of": ["yes", "no"]},
}


def loans(count=60, seed=0):
    generator = np.random.default_rng(seed)
    frame = pd.DataFrame(
        {
            "months": generator.integers(1, 25, count),
            "debts": generator.integers(0, 5, count),
            "income": generator.normal(3000, 500, count).round(2),
            "insured": generator.choice(["yes", "no"], count),
            "branch": generator.choice([10, 20, 30], count),
        }
    )
    risk = frame.months / 4 + frame.debts + (frame.insured == "no") + generator.normal(size=count)
    frame.loc[::7, "income"] = np.nan
    return frame.assign(outcome=np.where(risk > 6, "bad", "good"))


def fitted(classifier, frame=None):
    frame = loans(200, seed=1) if frame is None else frame
    encoder = make_column_transformer(
        (OneHotEncoder(), ["insured", "branch"]), remainder=SimpleImputer()
    )
    return make_pipeline(encoder, classifier).fit(frame.drop(columns="outcome"), frame.outcome)


def astute(predict, x, y):
    """By brute force, the rows that stay right under THREAT."""
    right = np.ones(len(x), bool)
    for months, debts, insured in itertools.product(range(-2, 3), (0, 1), ("yes", "no")):
        changed = x.assign(months=(x.months + months).clip(lower=1), debts=x.debts + debts)
        changed.loc[:, "insured"] = insured
        right &= np.asarray(predict(changed)) == np.asarray(y)
    return right
