"""The rules on imports that import-linter's layers cannot state."""

import ast
import graphlib
from pathlib import Path

import grimp
import pytest

import lightning_robust

RECIPES = sorted((Path(__file__).parents[1] / "recipes").glob("*.py"))


def test_no_files_import_each_other():
    """Imports inside functions and under TYPE_CHECKING count, and so do longer circles."""
    graph = grimp.build_graph("lightning_robust", cache_dir=None)
    imports = {name: graph.find_modules_directly_imported_by(name) for name in graph.modules}
    assert len(imports) > 100
    try:
        graphlib.TopologicalSorter(imports).prepare()
    except graphlib.CycleError as error:
        pytest.fail(" is imported by ".join(error.args[1]))


def private_imports(source):
    names = []
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            names += [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            names += [f"{node.module}.{alias.name}" for alias in node.names]
    ours = [name.partition(".")[2] for name in names if name.startswith("lightning_robust.")]
    return [name for name in ours if name not in lightning_robust.__all__]


@pytest.mark.parametrize("recipe", RECIPES, ids=lambda path: path.name)
def test_recipes_import_public_names_only(recipe):
    assert private_imports(recipe.read_text(encoding="utf-8")) == []


def test_a_private_import_is_noticed():
    source = "import lightning_robust.cli\nfrom lightning_robust import Threat, adapt\n"
    source += "def main():\n    from lightning_robust.threat import Threat"
    assert private_imports(source) == ["cli", "adapt", "threat.Threat"]
