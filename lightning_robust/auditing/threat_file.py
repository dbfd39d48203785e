"""A threat file, and budgets matched to a table's columns and categories."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import yaml

from lightning_robust.auditing.tables.labels import find_value, value_text
from lightning_robust.auditing.tables.reading import Findings, find_column, listed, plain_name
from lightning_robust.auditing.tables.table import Table
from lightning_robust.threat import Threat
from lightning_robust.threat.boxes import has_own_boxes
from lightning_robust.threat.budgets import Budget, read_budgets

MAX_BYTES = 2**20
_SWITCHES = {"true": True, "yes": True, "false": False, "no": False}


class _TextLoader(yaml.BaseLoader):
    """Keeps every value as text: YAML's own types turn the category `no` into False, 010 into 8."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        seen = set()
        for key, _ in node.value:
            if not isinstance(key, yaml.ScalarNode) or key.value in seen:
                line = key.start_mark.line + 1
                raise ValueError(f"the key in line {line} is no name, or is given twice.")
            seen.add(key.value)
        return super().construct_mapping(node, deep)


def choose_threat(source: Any, norm: str, radius: float | None) -> Threat | str:
    """The threat that the audit's arguments give, or just the norm if the radius is open."""
    ball = Threat(norm, 0.0 if radius is None else radius)
    if source is None:
        return norm if radius is None else ball
    threat = read_threat(source)
    if norm not in ("linf", threat.norm):
        raise ValueError(f"the threat is {threat}, so leave out the norm {norm!r}.")
    return threat if radius is None else threat.with_radius(radius)


def read_threat(source: Any) -> Threat:
    """A `Threat` as it is, or the budgets in a mapping or a YAML file."""
    if isinstance(source, Threat):
        if has_own_boxes(source, [1]):  # Only the number of a row's axes counts.
            raise ValueError(
                "the threat has a box for each example, but the audit may split or drop rows. Give "
                "bounds= one value for each column, or call verify."
            )
        return source
    if not isinstance(source, str | Path):
        return Threat.from_budgets(source)
    path = Path(source).expanduser()
    try:
        if path.stat().st_size > MAX_BYTES:
            raise ValueError(f"it holds more than the limit of {MAX_BYTES:,} bytes.")
        with path.open("rb") as file:
            return _from_entries(yaml.load(file, _TextLoader))
    except (yaml.YAMLError, ValueError, RecursionError) as error:
        cause = " ".join(str(error).split())
        raise ValueError(f"cannot read the threat file {path}: {cause}") from error


def _from_entries(entries: Any) -> Threat:
    if not isinstance(entries, dict):
        raise ValueError("each line must name a column and its budget, as in 'amount: 10%'.")
    budgets = _each(lambda name: read_budgets({name: _words(entries[name])})[0], list(entries))
    return Threat("linf", 1.0, budgets=budgets)


def _words(given: Any) -> Any:
    """One column's entry, with its words in any letter case."""
    if not isinstance(given, dict):
        return _flat(given)
    words = {word.lower().replace(" ", "_").replace("-", "_"): given[word] for word in given}
    if len(words) < len(given):
        raise ValueError(f"a word is given twice among {', '.join(given)}.")
    for word in ("integer", "drop_first"):
        if isinstance(words.get(word), str):
            words[word] = _SWITCHES.get(words[word].lower(), words[word])
    return {word: _flat(value) for word, value in words.items()}


def _flat(value: Any) -> Any:
    """No budget nests deeper, and aliases could make a nested one too large to print."""
    parts = value if isinstance(value, list) else [value]
    if any(isinstance(part, list | dict) for part in parts):
        raise ValueError("a budget's words take a number, or a list for one_of and one_hot.")
    return value


def named_dummies(threat: Threat | str) -> list[str]:
    """The columns that budgets may mean as dummies, which the table must then read as numbers."""
    names = []
    for budget in () if isinstance(threat, str) else threat.budgets or ():
        names += [*map(str, budget.one_hot), *dummies_of(budget)]
    return names


def dummies_of(budget: Budget) -> list[str]:
    """What `get_dummies` calls the categories of a `one_of`."""
    return [f"{budget.column}_{value_text(value)}" for value in budget.one_of]


def match_table(threat: Threat, table: Table, known: Mapping[str, Sequence[Any]]) -> Threat:
    """Budgets under the table's own names. `known` holds further categories, by column."""
    if threat.is_ball:
        return threat
    try:
        budgets = _each(lambda budget: _matched(budget, table, known), threat.budgets)
    except ValueError as error:
        raise ValueError(f"the threat does not fit the table: {error}") from None
    counts = Counter(column for budget in budgets for column in budget.columns)
    twice = [name for name, count in counts.items() if count > 1]
    if twice:
        raise ValueError(f"the threat has two budgets for column {twice[0]!r}.")
    return replace(threat, budgets=budgets)


def _each(read: Callable[[Any], Budget], items: Sequence[Any]) -> list[Budget]:
    """Read them all, so that one error lists every problem."""
    findings = Findings()
    budgets = []
    for item in items:
        try:
            budgets.append(read(item))
        except ValueError as error:
            findings.problems.append(str(error))
    findings.raise_problems()
    return budgets


def _matched(budget: Budget, table: Table, known: Mapping[str, Sequence[Any]]) -> Budget:
    if budget.one_of and _became_dummies(budget, table):
        # As under one_of, a row in another category stays in it.
        budget = Budget(budget.column, one_hot=tuple(dummies_of(budget)), drop_first=False)
    if budget.one_hot:
        return _matched_group(budget, table)
    name = _column(str(budget.column), table)
    if name not in table.categories:
        try:
            return replace(budget, column=name, one_of=tuple(map(float, budget.one_of)))
        except ValueError:
            raise ValueError(f"column {name!r} holds numbers, but its one_of has text.") from None
    texts = list(table.categories[name])
    texts += [value_text(v) for v in known.get(name, ()) if find_value(v, texts) is None]
    shown = listed([repr(text) for text in texts], 30)
    if not budget.one_of:
        raise ValueError(f"column {name!r} holds categories, so its budget is a one_of of {shown}.")
    chosen = []
    for value in budget.one_of:
        at = find_value(value, texts, any_spelling=True)
        if at is None:
            raise ValueError(f"column {name!r} has no category {value!r}. It has {shown}.")
        chosen.append(texts[at])
    return read_budgets({name: {"one_of": chosen}})[0]


def _became_dummies(budget: Budget, table: Table) -> bool:
    features = {plain_name(name) for name in table.features}
    dummies = {plain_name(name) for name in dummies_of(budget)}
    return plain_name(budget.column) not in features and dummies <= features


def _matched_group(budget: Budget, table: Table) -> Budget:
    names = sorted(_column(str(column), table) for column in budget.one_hot)
    for name in names:
        if name in table.categories:
            raise ValueError(
                f"column {name!r} holds categories, and not the 0 and 1 of a dummy. Give it a "
                "one_of."
            )
    return replace(budget, one_hot=tuple(names))


def _column(key: str, table: Table) -> str:
    """A number is a position among the features, unless columns are named by numbers."""
    numbered = any(name.isdecimal() for name in table.features)
    if key.isdecimal() and not numbered and int(key) < len(table.features):
        return table.features[int(key)]
    return find_column(table.features, key, "features")
