"""report.html: one file, with no script and nothing to fetch."""

import base64
from collections.abc import Mapping, Sequence
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined

from lightning_robust.auditing import wording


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
        "count": "{:,}".format,
        "number": "{:,.4g}".format,
        "before_and_after": _before_and_after,
    }
    return environment.get_template("page.html.jinja").render(
        results,
        title=wording.subject_title(results),
        gate_text=wording.gate(results),
        picture=base64.b64encode(picture).decode(),
        findings=findings,
    )


def _before_and_after(change: Mapping[str, Any]) -> list[str]:
    """Numbers get as many digits as it takes to tell them apart."""
    values = change["before"], change["after"]
    if isinstance(values[0], str):
        return list(values)
    digits = next(n for n in range(6, 18) if len({f"{value:.{n}g}" for value in values}) == 2)
    whole = len(f"{max(map(abs, values)):.0f}")
    return [f"{value:,.{max(digits, min(whole, 17))}g}" for value in values]
