import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def run_snippets(page):
    names = {}
    for snippet in re.findall(r"```python\n(.*?)```", (ROOT / page).read_text(), re.DOTALL):
        exec(snippet, names)
    return names


def test_the_readme_runs():
    names = run_snippets("README.md")
    logged = names["trainer"].callback_metrics
    assert 0.5 < logged["test/astuteness_lower"] <= logged["test/astuteness_upper"]
    assert names["run"].test_risks.white_box < names["run"].certificate.bound < 0.55
    assert names["radii"].exact.all()


def test_the_page_on_certificates_runs():
    assert run_snippets("docs/certificates.md")["certificate"].priors == 6


def test_the_page_on_pruning_runs():
    assert run_snippets("docs/pruning.md")["pruning"].exact


def test_the_page_on_neighbours_runs():
    names = run_snippets("docs/neighbors.md")
    assert 0.8 < names["at_least"] <= names["at_most"]
    assert names["model"].predict([[0.1, 0], [1, 0.9]]).tolist() == [0, 1]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\((?!http)([^)#]+)", page.read_text())
    assert [target for target in targets if not (page.parent / target).exists()] == []


def test_the_map_of_the_papers_names_real_functions_and_tests():
    cited = re.findall(r"`([\w/]+\.py)::(\w+)`", (ROOT / "docs" / "papers.md").read_text())
    assert len(cited) > 30
    for path, name in cited:
        source = ROOT / (
            path if path.startswith(("tests", "recipes")) else f"lightning_robust/{path}"
        )
        assert re.search(rf"(def|class) {name}\b", source.read_text()), (path, name)
