import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", page.read_text(encoding="utf-8"), re.DOTALL)


def the_readme_holds(names):
    assert 0.3 < names["verdicts"].lower == names["verdicts"].upper
    assert names["run"].test_risks.white_box < names["run"].certificate.bound < 0.4
    [commands] = [block for block in blocks(PAGES[0], "sh") if " audit " in block]
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    subprocess.run(["sh", "-ec", commands], check=True, env=os.environ | {"PATH": path})
    audited = json.loads(Path("report/report.json").read_text())["models"]["model"]
    verdicts = names["verify"](*(names[key] for key in ("forest", "x_test", "y_test", "budgets")))
    return audited["astuteness_lower"] == verdicts.lower == verdicts.upper < 1


CHECKS = {
    "README.md": the_readme_holds,
    "audit.md": lambda n: n["report"].passed and Path("report/report.html").exists(),
    "callbacks.md": lambda n: 0.6 < n["callback"].verdicts.lower == n["callback"].verdicts.upper,
    "certificates.md": lambda n: n["certificate"].priors == 6 and n["certificate"].bound < 0.1,
    "neighbors.md": lambda n: (
        0.8 < n["at_least"] <= n["at_most"]
        and n["model"].predict([[0.1, 0], [1, 0.9]]).tolist() == [0, 1]
    ),
    "networks.md": lambda n: (
        n["verdicts"].lower == n["verdicts"].upper == n["exported"].lower
        and n["result"].answer == "unsat"
    ),
    "mending.md": lambda n: n["pruning"].exact and n["verdicts"].lower > 0.5,
    "tables.md": lambda n: 0.5 < n["verdicts"].lower == n["verdicts"].upper < 0.9,
    "tracking.md": lambda n: n["labels"].tolist() == n["model"].predict(n["x"][:5]).tolist(),
    "training.md": lambda n: n["verdicts"].lower > 0.6,
}


@pytest.mark.slow
@pytest.mark.parametrize("page", [p for p in PAGES if blocks(p, "python")], ids=lambda p: p.name)
def test_the_snippets_run(page, monkeypatch):
    monkeypatch.setattr("mlflow.tracking._tracking_service.utils._tracking_uri", None)
    monkeypatch.setenv("MLFLOW_TRACKING_URI", "")  # Both are restored after a page sets them.
    names = {"__name__": __name__}
    for snippet in blocks(page, "python"):
        exec(snippet, names)
    assert CHECKS[page.name](names)


def anchors(page):
    titles = re.findall(r"^#+ (.*)", page.read_text(encoding="utf-8"), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in titles}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    text = page.read_text(encoding="utf-8")
    for name, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", text):
        target = page.parent / (name or page.name)
        assert target.exists(), name
        assert not anchor or anchor in anchors(target), (name, anchor)


def test_the_map_of_the_papers_names_real_functions_and_tests():
    cited = re.findall(r"`([\w/]+\.py)::(\w+)`", (ROOT / "docs" / "proofs.md").read_text())
    assert len(cited) > 30
    for path, name in cited:
        source = ROOT / (
            path if path.startswith(("tests", "recipes")) else f"lightning_robust/{path}"
        )
        assert re.search(rf"(def|class) {name}\b", source.read_text()), (path, name)
