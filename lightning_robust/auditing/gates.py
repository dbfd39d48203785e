"""What a model must prove for an audit to pass. An undecided row always counts against it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from numbers import Real
from typing import Any

from lightning_robust.auditing.tables.labels import find_value, value_text
from lightning_robust.auditing.tables.reading import option, quoted

ALL_ROWS = "all"

Given = float | Mapping[Any, float] | None
Limits = dict[str | None, float]  # By class. None stands for all rows.


@dataclass(frozen=True)
class Gate:
    """The least astuteness that must be proved, and the most that may be lost to the baseline."""

    minimum: Limits
    max_drop: Limits

    def judge(
        self, figures: Mapping[str, Any], against_baseline: Mapping[str, Any] | None
    ) -> dict[str, Any] | None:
        """The gate's entry in report.json, from a model's entry and the baseline's."""
        checks = []
        for name, limit in self.minimum.items():
            proved = part_of(figures, name)["astuteness_lower"]
            checks.append(_check("min_astuteness", name, limit, proved, proved >= limit))
        for name, limit in self.max_drop.items():
            assert against_baseline is not None
            drop = 0.0 - part_of(against_baseline, name)["astuteness_lower"]
            checks.append(_check("max_drop", name, limit, drop, drop <= limit))
        if not checks:
            return None
        passed = all(check["passed"] for check in checks)
        return {"minimum": self.minimum.get(None), "passed": passed, "checks": checks}


def part_of(figures: Mapping[str, Any], name: str | None) -> Mapping[str, Any]:
    """The figures of one class, or for None those of all rows."""
    return figures if name is None else figures["classes"][name]


def _check(kind: str, name: str | None, limit: float, value: float, passed: bool) -> dict[str, Any]:
    return {"kind": kind, "class": name, "limit": limit, "value": value, "passed": passed}


def check_shares(setting: str, given: Given) -> None:
    """Refuse what is neither a share nor a share for each of some classes."""
    if given is None:
        return
    shares = list(given.values()) if isinstance(given, Mapping) else [given]
    if not shares or not all(_is_share(share) for share in shares):
        raise ValueError(
            f"{option(setting)} is a share from 0 to 1, such as 0.6, or one for each of some "
            f"classes, such as '{{Yes: 0.5}}', not {given!r}."
        )


def _is_share(value: object) -> bool:
    return isinstance(value, Real) and not isinstance(value, bool) and 0 <= float(value) <= 1


def read_limits(setting: str, given: Given, classes: Sequence[str]) -> Limits:
    """The limits under the table's names. `classes` are those that have test rows."""
    if given is None:
        return {}
    if not isinstance(given, Mapping):
        return {None: float(given)}
    limits: Limits = {}
    for key, share in given.items():
        name = _class_of(key, classes)
        if name is None and value_text(key).lower() != ALL_ROWS:
            raise ValueError(
                f"{option(setting)} names the class {key!r}, which no test row has. Choose among "
                f"{quoted(classes, 30)}, or {ALL_ROWS!r} for all rows together."
            )
        if name in limits:
            raise ValueError(f"{option(setting)} has two limits for {name or ALL_ROWS!r}.")
        limits[name] = float(share)
    return limits


def _class_of(key: Any, classes: Sequence[str]) -> str | None:
    at = find_value(key, classes, any_spelling=True)
    if at is None and isinstance(key, bool):  # The caller's own YAML reader made it of Yes or No.
        at = find_value("yes" if key else "no", classes, any_spelling=True)
    return None if at is None else classes[at]
