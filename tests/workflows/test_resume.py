import shutil
import signal
from pathlib import Path

import pytest
import torch

from lightning_robust import PGD, Verdicts, robust_radii, verify
from lightning_robust.core.ranks import Ranks
from lightning_robust.search.journal import Journal
from tests import grid
from tests.cross_check import MODELS, case, threat_and_steps
from tests.ranks import on_two_ranks
from tests.workflows import killed

ROOT = Path(__file__).parents[2]


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::lightning_robust.NoProofWarning")
@pytest.mark.parametrize("name", MODELS)
def test_a_run_goes_on_from_its_file_and_loses_nothing(name):
    question = (*case(name, 0), threat_and_steps("linf", 0.1)[0])
    options = {"method": MODELS[name][2], "resume": "run.pt"}
    whole = verify(*question, method=options["method"])
    begun = verify(*question, time_budget=0, **options)
    finished = verify(*question, **options)
    recalled = verify(*question, time_budget=0, **options)
    assert begun.undecided.sum() > whole.undecided.sum() or name == "anything else"
    for found in (finished, recalled):
        assert torch.equal(found.proved, whole.proved)
        assert torch.equal(found.refuted, whole.refuted)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["network, linear", "3-NN", "forest", "logistic"])
def test_radii_go_on_from_their_file(name):
    question = (*case(name, 0), threat_and_steps("linf", 0.1)[0])
    finished = robust_radii(*question, resume="run.pt")
    recalled = robust_radii(*question, resume="run.pt", time_budget=0)
    assert finished.lower.any()
    assert torch.equal(recalled.lower, finished.lower)
    assert torch.equal(recalled.upper, finished.upper)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"model": grid.threshold(slope=2)}, "model"),
        ({"normalized": (0, 2)}, "model"),
        ({"attack": PGD(grid.THREAT, normalized=(0, 2))}, "model"),
        ({"x": grid.X.flip(0)}, "data"),
        ({"y": 1 - grid.Y}, "data"),
        ({"threat": grid.THREAT.with_radius(0.2)}, "threat"),
    ],
)
def test_a_file_is_refused_for_another_question_and_kept(change, cause):
    call = {"model": grid.threshold(), "x": grid.X, "y": grid.Y, "threat": grid.THREAT}
    verify(**call, resume="run.pt")
    before = Path("run.pt").read_bytes()
    with pytest.raises(ValueError, match=f"another {cause},"):
        verify(**call | change, resume="run.pt")
    assert Path("run.pt").read_bytes() == before


def test_a_file_of_the_user_is_never_replaced():
    torch.save(grid.threshold().state_dict(), "net.pt")
    with pytest.raises(ValueError, match="not a resume file"):
        verify(grid.threshold(), grid.X, grid.Y, grid.THREAT, resume="net.pt")
    assert set(torch.load("net.pt")) == {"weight", "bias"}


def test_format_1_opens():
    shutil.copy(ROOT / "tests" / "fixtures" / "resume_v1.pt", "run.pt")
    entries = Journal("run.pt", {}, Ranks()).lookup(torch.arange(3).numpy())
    assert (entries.lower > 0.3).tolist() == [True, False, False]
    assert entries.witness_positions.tolist() == [1, 2]


@pytest.mark.slow
def test_a_killed_job_of_two_ranks_resumes_on_one_and_on_two():
    assert on_two_ranks(killed.run, "killed") == [-signal.SIGKILL] * 2
    for path in Path().glob("run.pt*"):
        shutil.copy(path, f"copy of {path}")
    saved = verify(*killed.question(), resume="copy of run.pt", time_budget=0)
    whole = verify(*killed.question())
    assert saved.proved[:1500].any()
    assert saved.proved[1500:].any()
    assert saved.undecided.sum() > whole.undecided.sum()

    assert on_two_ranks(killed.run, "finishes") == [0, 0]
    assert sorted(map(str, Path().glob("run.pt*"))) == ["run.pt"]
    alone = verify(*killed.question(), resume="run.pt", time_budget=0)
    for found in (Verdicts.load("verdicts0.pt"), Verdicts.load("verdicts1.pt"), alone):
        assert torch.equal(found.proved, whole.proved)
        assert torch.equal(found.refuted, whole.refuted)
