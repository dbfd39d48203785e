"""A model that errs from 1 upwards, and copies of it that are right, rounded or wrong."""

from dataclasses import dataclass

import numpy as np
import pytest
import torch

from lightning_robust import ContradictionError, CopyMismatchError, RoundingWarning, Threat
from lightning_robust.core.ranks import Ranks
from lightning_robust.search.evidence import Evidence
from lightning_robust.search.journal import Journal
from lightning_robust.search.model import Search

X = np.array([[0.0], [0.5], [0.9], [2.0]])
ROWS = np.arange(4)


@dataclass
class Step:
    centers: np.ndarray
    title = "step"

    def violates(self, rows, points):
        return points[:, 0] >= 1

    def distances(self, rows, points):
        return np.abs(points - self.centers[rows])[:, 0]


@dataclass
class Copy:
    """It has another threshold wherever the point is beyond `start`."""

    threshold: float
    start: float = -np.inf

    def scores(self, points):
        return points - np.where(points > self.start, self.threshold, 1)

    def compare(self, rows, points):
        return points - 1, self.scores(points), np.array(1e-6)

    def holds(self, rows, points):
        return self.scores(points)[:, 0] < 0

    def explain(self, row, point):
        return "Its threshold differs."


def evidence(rows=ROWS, journal=None):
    search = Search(journal=journal, positions=torch.tensor(rows))
    return Evidence(Step(X[rows]), X[rows], X[rows, 0] < 1, Threat("linf", 0.6), search)


def test_only_the_nearest_point_that_the_model_gets_wrong_is_kept():
    found = evidence()
    wrong = found.offer(np.array([1, 1, 1, 0]), np.array([[1.05], [1.0], [0.9], [1.5]]))
    assert wrong.tolist() == [True, True, False, True]
    assert found.distances.tolist() == [1.5, 0.5, np.inf, 0]
    assert found.undecided().tolist() == [0, 2]


@pytest.mark.parametrize("threshold", [1.01, np.nan])
def test_a_copy_with_other_scores_voids_every_proof_and_names_the_cause(threshold):
    found = evidence()
    found.prove(ROWS[:1], 0.6, "a method")
    with pytest.raises(CopyMismatchError, match=r"example 0.*threshold differs"):
        found.check_copy(Copy(threshold), ROWS, X)
    assert not found.proved.any()


def with_a_witness_against_a_proof(copy):
    found = evidence()
    if copy is not None:
        found.check_copy(copy, ROWS[:3], X[:3])
    found.prove(ROWS[:2], np.array([0.6, 0.6]), "a method")
    found.offer(ROWS[1:2], np.array([[1.0]]))
    return found


def test_a_witness_is_put_down_to_rounding_only_where_the_copy_agrees_with_the_model():
    found = with_a_witness_against_a_proof(Copy(1 + 1e-7))
    with pytest.warns(RoundingWarning):
        found.reconcile()
    assert (found.proved.tolist(), found.undecided().tolist()) == ([1, 0, 0, 0], [1, 2])

    found = with_a_witness_against_a_proof(Copy(5, start=0.95))
    with pytest.raises(CopyMismatchError):
        found.reconcile()
    assert not found.proved.any()


@pytest.mark.parametrize("copy", [None, Copy(1)])
def test_any_other_witness_against_a_proof_is_a_contradiction(copy):
    with pytest.raises(ContradictionError, match=r"example 1 is proved \(a method\)"):
        with_a_witness_against_a_proof(copy).reconcile()


def journal():
    return Journal("run.pt", {"model": "step"}, Ranks())


def saved_in_two_parts():
    first = journal()
    evidence(ROWS[[1, 3]], first).offer(np.array([0]), np.array([[1.0]]))
    evidence(ROWS[[0, 2]], first).prove(np.array([0]), 0.6, "a method")
    first.close()


def test_evidence_is_found_again_by_position_however_the_rows_are_cut():
    saved_in_two_parts()
    found = evidence(ROWS[::-1].copy(), journal())
    assert found.proved.tolist() == [False, False, False, True]
    assert found.distances.tolist() == [0, np.inf, 0.5, np.inf]
    assert found.methods.tolist() == ["none", "none", "none", "a method"]


def test_a_mismatch_also_voids_the_saved_proofs_of_other_rows():
    saved_in_two_parts()
    with pytest.raises(CopyMismatchError):
        evidence(ROWS[2:], journal()).check_copy(Copy(2), ROWS[:1], X[2:3])
    found = evidence(ROWS, journal())
    assert (found.proved.any(), found.refuted.tolist()) == (False, [False, True, False, True])
