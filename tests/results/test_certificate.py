import json
from dataclasses import replace
from pathlib import Path

import pytest

from lightning_robust import Certificate

FIXTURE = Path(__file__).parents[1] / "fixtures" / "certificate_v1.json"


@pytest.fixture
def certificate():
    return Certificate.load(FIXTURE)


def test_format_1_loads_whole(certificate):
    stored, again = json.loads(FIXTURE.read_text()), json.loads(certificate.to_json())
    del stored["assumptions"], stored["format"]  # The wording may improve.
    baseline = stored.pop("baseline")
    assert {key: again["baseline"][key] for key in baseline} == baseline
    assert (certificate.subject, certificate.method) == ("majority vote", "pac_bayes")
    assert (certificate.baseline.subject, certificate.baseline.method) == ("network", "hold_out")
    assert {key: again[key] for key in stored} == stored
    assert (certificate.threat.radius, certificate.baseline.form) == (0.1, "clopper_pearson")


def test_it_says_what_it_guarantees_and_rounds_upward(certificate):
    text = " ".join(str(replace(certificate, bound=0.91231)).split())
    assert "probability at least 0.95, the majority vote's averaged risk is at most 0.9124" in text
    for words in ("L∞ radius 0.1", "PGD(steps=2, noise=0.01)", "nothing about any other attack"):
        assert words in text
    assert "independent draws" in text
    assert "against any attack" in str(replace(certificate, risk="worst_case", attack=None))
    assert "vacuous" in str(replace(certificate, bound=1.0))
    assert not certificate.vacuous


HOLD_OUT = {"method": "hold_out", "form": "clopper_pearson", "risk": "worst_case", "empirical": 1.0}
DRAWN = {"method": "drawn_vote", "form": "drawn_budget", "kl_budget": 500.0, "vote_size": 5}


@pytest.mark.parametrize(
    ("fields", "step"),
    [
        (HOLD_OUT | {"verifier": "intervals"}, "method='linear'"),
        (HOLD_OUT | {"verifier": "linear"}, "method='branch'"),
        (HOLD_OUT | {"verifier": "tree search"}, "longer time_budget"),
        (HOLD_OUT | {"verifier": "sampling", "alpha": 0.01}, "more samples"),
        (DRAWN, "smaller kl_budget"),
        ({"empirical": 0.6}, "Train the prior"),
        ({"empirical": 0.1, "empirical_upper": 0.5, "voter_bound": 0.6}, "raise draws"),
        ({"empirical": 0.1, "empirical_upper": 0.11, "voter_bound": 0.6}, "raise bound_size"),
    ],
)
def test_a_vacuous_certificate_suggests_the_step_that_fits(certificate, fields, step):
    assert step in " ".join(str(replace(certificate, bound=1.0, **fields)).split())
    assert "Next:" not in str(certificate)


def test_a_failed_write_leaves_the_old_file(certificate, monkeypatch):
    def fill_the_disk(path, text, encoding):
        path.write_bytes(text[:20].encode())
        raise OSError("no space left")

    certificate.save("c.json")
    monkeypatch.setattr(Path, "write_text", fill_the_disk)
    with pytest.raises(OSError, match="no space"):
        replace(certificate, bound=1.0).save("c.json")
    assert Certificate.load("c.json") == certificate
    assert list(Path().iterdir()) == [Path("c.json")]


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda text: text[:200], "truncated"),
        (lambda text: "[]", "not a certificate"),
        (lambda text: text.replace('"bound"', '"bond"'), "damaged"),
        (lambda text: json.dumps(json.loads(text) | {"bound": -1}), "damaged"),
        (lambda text: json.dumps(json.loads(text) | {"format": 4}), "newer format 4"),
        (lambda text: text * 2000, "bytes"),
    ],
)
def test_damaged_files(damage, cause):
    Path("c.json").write_text(damage(FIXTURE.read_text()))
    with pytest.raises(ValueError, match=cause):
        Certificate.load("c.json")
