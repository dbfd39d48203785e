"""report.html: one file, with no script and nothing to fetch."""

import base64
from collections.abc import Mapping, Sequence
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined

from lightning_robust.auditing import wording
from lightning_robust.core.printing import counted

_CLASS_COLUMNS = 3


def render_page(results: Mapping[str, Any], picture: bytes, findings: Sequence[str]) -> str:
    """The page, with the figure as a PNG inside it. Every value is escaped."""
    environment = Environment(
        loader=PackageLoader(__package__, "."),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {
        "about": wording.about,
        "astuteness": wording.astuteness,
        "at_most": wording.at_most,
        "interval": wording.interval,
        "evasion": wording.evasion,
        "change": wording.change,
        "change_interval": wording.change_interval,
        "count": "{:,}".format,
        "counted": counted,
        "number": "{:,.4g}".format,
        "before_and_after": _before_and_after,
    }
    return environment.get_template("page.html.jinja").render(
        results,
        title=wording.subject_title(results),
        gate_text=wording.gate(results),
        blind_spots=wording.blind_spots(results),
        baseline_text=wording.against_baseline(results),
        gains_text={name: wording.gain(results, name) for name in results["gains"]},
        best_column=wording.best_column(results),
        obstacles=wording.obstacles(results),
        weakest_classes=_weakest_classes(results),
        picture=base64.b64encode(picture).decode(),
        findings=findings,
    )


def _weakest_classes(results: Mapping[str, Any]) -> list[str]:
    """Those that get a column in the table on hardening."""
    classes = results["models"][results["subject"]]["classes"]
    names = sorted(classes, key=lambda name: classes[name]["astuteness_lower"])
    return names[:_CLASS_COLUMNS] if len(names) > 1 else []


def _before_and_after(change: Mapping[str, Any]) -> list[str]:
    """Numbers get as many digits as it takes to tell them apart."""
    values = change["before"], change["after"]
    if isinstance(values[0], str):
        return list(values)
    digits = next(n for n in range(6, 18) if len({f"{value:.{n}g}" for value in values}) == 2)
    whole = len(f"{max(map(abs, values)):.0f}")
    return [f"{value:,.{max(digits, min(whole, 17))}g}" for value in values]
