import itertools
from pathlib import Path

import pytest
import torch
from hypothesis import Phase, given, settings
from hypothesis import strategies as st

from lightning_robust import NoProofWarning, SmoothedModule, robust_radii, verify
from lightning_robust.core.errors import NoProofError
from tests import cross_check
from tests.cross_check import (
    ENTRY_POINTS,
    KINDS,
    MODELS,
    OWN_BOXES,
    REGRESSORS,
    TABLE,
    THREATS,
    by_the_audit,
    by_the_callback,
    by_the_command,
    by_vnnlib,
    case,
    logged,
    predict,
    question,
    threat_and_steps,
    threats_of,
)
from tests.ranks import on_two_ranks

# An ONNX network has the other networks' provers, so its pairings below will do.
ACCEPTED = [(name, kind) for name in MODELS if name != "ONNX network" for kind in MODELS[name][1]]
EVERY_THREAT = (*THREATS, OWN_BOXES, TABLE)
REFUSED = [(name, kind) for name in KINDS for kind in EVERY_THREAT if kind not in threats_of(name)]
# A network answers with numbers, so any specification applies to it.
UNFIT = [
    (name, asked)
    for name in KINDS
    for asked in (("label", "NeverClass") if name in REGRESSORS else ("OutputRange",))
    if "network" not in name
]
INEXACT = ("k-NN", "perceptron", "anything else")
# One for each format that the command reads, with the threat that it meets there.
IN_FILES = {
    "ONNX network": "l2",
    "xgboost": "budgets",
    "lightgbm": "l1",
    "catboost": "linf",
    "robust booster": TABLE,
    "calibrated": TABLE,
    "1-NN": "l2",
}


def pairings():
    """Each model meets each of its threats and each entry point, with the questions in turn.

    Labels under the plain threats have a test of their own.
    """
    entries = list(ENTRY_POINTS)
    for index, name in enumerate(KINDS):
        kinds = threats_of(name)
        for turn in range(max(len(kinds), len(entries))):
            kind = kinds[turn % len(kinds)]
            asked = "label" if kind not in THREATS and (index + turn) % 2 else "NeverClass"
            entry = entries[(index + turn) % len(entries)]
            yield name, kind, "OutputRange" if name in REGRESSORS else asked, entry


def audits():
    """The audit asks about labels, and picks the verifier. Its other threats come in turn."""
    names = [name for name in MODELS if name not in ("network, intervals", "network, branch")]
    for index, name in enumerate(names):
        kinds = [kind for kind in threats_of(name) if kind != OWN_BOXES]
        if name in IN_FILES:
            yield name, IN_FILES[name], by_the_command
        else:
            yield name, kinds[index % len(kinds)], by_the_audit


def is_exact(name, kind):
    """Only a table's points are all that the threat allows, and these provers leave none open."""
    return kind == TABLE and KINDS[name][2] is None and not name.endswith(INEXACT)


@pytest.mark.slow
@pytest.mark.parametrize(("name", "kind"), ACCEPTED)
@settings(max_examples=2, phases=[Phase.generate])
@given(seed=st.integers(0, 10**6), radius=st.sampled_from([0.1, 0.04, 0.25]))
def test_proved_then_brute_force_then_attacked(name, kind, seed, radius):
    (model, x, y), (threat, steps), method = (
        case(name, seed),
        threat_and_steps(kind, radius),
        MODELS[name][2],
    )
    grid = (x[:, None] + steps * (1 - 1e-9)).flatten(0, 1)
    broken = (predict(model, grid).view(len(x), -1) != y[:, None]).any(1)
    verdicts = verify(model, x, y, threat, method=method)
    logged = by_the_callback(model, x, y, threat, method)
    radii = robust_radii(model, x, y, threat, method=method, tolerance=threat.radius / 2)

    proved = torch.stack([verdicts.proved, logged.proved, radii.proved(threat.radius)])
    refuted = torch.stack([verdicts.refuted, logged.refuted, radii.refuted(threat.radius)])
    assert not (proved.any(0) & (broken | refuted.any(0))).any()
    assert torch.equal(verdicts.proved, logged.proved)
    if not isinstance(model, SmoothedModule):  # Its tests at one radius and for radii differ.
        assert refuted[:, 0].all()
        assert torch.equal(proved[0], proved[2])
    if name not in ("smoothed", "anything else", "network, intervals") and radius <= 0.1:
        assert verdicts.undecided.sum() <= 3

    for found in (verdicts, logged):
        witness = torch.as_tensor(found.witness)
        assert (predict(model, witness) != y)[found.refuted].all()
        change = witness - x
        assert ((steps.amin(0) - 1e-12 <= change) & (change <= steps.amax(0) + 1e-12)).all()
        if kind in ("l1", "l2"):
            assert (change.norm(int(kind[1]), dim=1) <= radius + 1e-12).all()


@pytest.mark.slow
@pytest.mark.parametrize(("name", "kind", "wanted", "entry"), list(pairings()))
def test_every_pairing_agrees_with_brute_force(name, kind, wanted, entry):
    asked, points = question(name, kind, wanted)
    if (name, entry) == ("anything else", "certify_network"):
        with pytest.raises(NoProofError, match="GaussianNB"):
            ENTRY_POINTS[entry](asked)
        return
    found = ENTRY_POINTS[entry](asked)
    if entry == "certify_network":
        broken = asked.fails(points).any(1).sum()
        unproved = round(found.empirical * len(points))
        assert unproved == broken if is_exact(name, kind) else unproved >= broken
        return

    proved, refuted = found.proved, found.refuted
    if entry == "robust_radii":
        proved, refuted = proved(asked.threat.radius), refuted(asked.threat.radius)
    assert_agrees(name, kind, asked, points, proved, refuted, found.witness)


def assert_agrees(name, kind, asked, points, proved, refuted, witness):
    assert not (proved & (asked.fails(points).any(1) | refuted)).any()
    assert (proved | refuted).all() if is_exact(name, kind) else (proved | refuted).any()
    if name == "smoothed":  # Its witnesses are about the noise too.
        return
    witness = torch.where(refuted[:, None], torch.as_tensor(witness).to(asked.x), asked.x)
    assert asked.fails(witness[:, None])[refuted].all()
    if kind == TABLE:
        assert (witness[:, None] == points).all(2).any(1).all()
    assert ((points.amin(1) - 1e-5 <= witness) & (witness <= points.amax(1) + 1e-5)).all()
    if kind in ("l1", "l2"):
        assert ((witness - asked.x).norm(int(kind[1]), dim=1) <= asked.threat.radius + 1e-5).all()


@pytest.mark.slow
@pytest.mark.parametrize(("name", "kind", "entry"), list(audits()))
def test_every_audit_agrees_with_brute_force(name, kind, entry):
    asked, points = question(name, kind, "label")
    rows = entry(asked).sort_values("row")
    proved = torch.tensor(rows.verdict.eq("proved").tolist())
    refuted = torch.tensor(rows.verdict.eq("refuted").tolist())
    witness = torch.tensor(rows.filter(like="witness: ").to_numpy(float))
    assert_agrees(name, kind, asked, points, proved, refuted, witness)
    assert proved.any() == (name != "anything else")


@pytest.mark.parametrize(
    ("name", "kind", "cause"),
    [
        ("tree", OWN_BOXES, "a box for each example"),
        ("network, linear", "l1", "L1"),
        ("smoothed", "budgets", "budgets"),
        ("1-NN", TABLE, "budgets"),
        ("regressor, forest", "linf", "regressor"),
    ],
)
def test_the_audit_refuses_the_others_by_name(name, kind, cause):
    with pytest.raises(ValueError, match=cause):
        by_the_audit(question(name, kind, "label")[0])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "wanted"),
    [
        ("ONNX network", "label"),
        ("network, branch", "NeverClass"),
        ("regressor, network", "OutputRange"),
    ],
)
def test_every_vnnlib_answer_agrees_with_brute_force(name, wanted):
    asked, points = question(name, OWN_BOXES, wanted)
    results = [by_vnnlib(asked, points, row) for row in range(len(points))]
    assert {result.answer for result in results} == {"sat", "unsat"}
    proved = torch.tensor([result.answer == "unsat" for result in results])
    pairs = zip(results, asked.x, strict=True)
    witness = torch.stack([x if each.witness is None else each.witness for each, x in pairs])
    assert_agrees(name, OWN_BOXES, asked, points, proved, ~proved, witness)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:Masked gradients")
@pytest.mark.parametrize("name", ["drawn vote", "smoothed", "1-NN", "tree"])
def test_other_modules_get_no_vnnlib_proof(name):
    asked, points = question(name, OWN_BOXES, "label")
    robust = int(asked.fails(points).sum(1).argmin())
    with pytest.warns(NoProofWarning, match="no bound can be proved through"):
        assert by_vnnlib(asked, points, robust).answer == "unknown"


@pytest.mark.slow
def test_a_served_model_is_only_attacked():
    import mlflow

    asked, points = question("tree", TABLE, "label")
    served = mlflow.pyfunc.load_model(logged(asked.model, asked.x))
    with pytest.warns(NoProofWarning):
        found = verify(served, asked.x.numpy(), asked.y, asked.threat)
    assert not found.proved.any()
    assert_agrees("anything else", TABLE, asked, points, found.proved, found.refuted, found.witness)


def test_the_pairings_leave_out_no_pair():
    plain = [(name, kind, "label", "verify") for name, kind in ACCEPTED]
    cases = [*pairings(), *plain]
    for first, second in itertools.combinations(range(1, 4), 2):
        sides = ({each[side] for each in cases} for side in (first, second))
        assert {(each[first], each[second]) for each in cases} == set(itertools.product(*sides))
    assert {(name, entry) for name, *_, entry in cases} == set(
        itertools.product(KINDS, ENTRY_POINTS)
    )


def assert_refused_everywhere(asked, cause):
    for entry in ENTRY_POINTS.values():
        with pytest.raises(ValueError, match=cause):
            entry(asked)
        Path("run.resume").unlink(missing_ok=True)


@pytest.mark.parametrize(("name", "kind"), REFUSED)
def test_every_other_threat_is_refused_by_name(name, kind):
    asked, _ = question(name, kind, "OutputRange" if name in REGRESSORS else "label")
    assert_refused_everywhere(asked, "L1" if kind == "l1" else "budgets")


@pytest.mark.parametrize(("name", "wanted"), UNFIT)
def test_every_other_specification_is_refused_by_name(name, wanted):
    asked, _ = question(name, "linf", wanted)
    if wanted == "label":
        asked = asked._replace(y=asked.y.round().long())
    assert_refused_everywhere(asked, "OutputRange")


@pytest.mark.slow
def test_two_ranks_agree_with_one():
    assert on_two_ranks(cross_check.save_everything) == [0, 0]
    assert torch.load("0.pt") == torch.load("1.pt") == cross_check.everything()
