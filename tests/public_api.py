"""The public API, as a reference and as a pin. `make api` writes both."""

import inspect
import json
import re
import sys
from functools import cached_property
from itertools import groupby
from pathlib import Path

import lightning_robust
from lightning_robust.metrics import functional

ROOT = Path(__file__).parents[1]
REFERENCE, PIN = ROOT / "docs" / "api.md", ROOT / "tests" / "fixtures" / "api.json"
PUBLIC = {name: getattr(lightning_robust, name) for name in lightning_robust.__all__}
PUBLIC |= {f"metrics.functional.{name}": getattr(functional, name) for name in functional.__all__}
# By the start of the path of the file that defines a name.
SECTIONS = {
    "threat": "Threat",
    "workflows": "Workflows",
    "results": "Results",
    "core": "Errors and warnings",
    "networks.attacks": "Attacks",
    "networks": "Networks",
    "exchange": "ONNX and VNN-LIB",
    "callbacks": "Callbacks",
    "modules": "Modules",
    "estimators": "Estimators",
    "neighbors": "Neighbours",
    "auditing": "The audit",
    "pac_bayes": "PAC-Bayes",
    "bounds": "Bounds",
    "metrics": "Metrics",
    "data": "Data",
    "tracking": "Tracking",
    "plots": "Plots",
}
# Our own classes call these on each other. They are no part of the promise.
INTERNAL = {
    *("as_robust_model", "log_fit", "drawn_vote", "settings", "before_noise", "with_noise"),
    *("under", "unit", "title", "family", "is_ball"),
}


def members(cls):
    """What our own classes define, less the hooks that Lightning and torchmetrics call."""
    ours = [base for base in cls.__mro__ if base.__module__.startswith("lightning_robust")]
    inherited = {name for base in cls.__mro__ if base not in ours for name in vars(base)}
    inherited -= {"forward", "update", "plot", "load_from_checkpoint"}
    found = {name: value for base in reversed(ours) for name, value in vars(base).items()}
    return {
        name: getattr(cls, name)
        for name, value in found.items()
        if (name == "__call__" or name[0] != "_") and name not in inherited | INTERNAL
        if inspect.isroutine(value) or isinstance(value, property | cached_property)
    }


def is_error(value):
    return inspect.isclass(value) and issubclass(value, Exception)


def signature(value):
    """The parameters as they are written, without annotations."""
    if isinstance(value, property | cached_property) or is_error(value):
        return []
    words = []
    for parameter in inspect.signature(value).parameters.values():
        if parameter.kind is parameter.KEYWORD_ONLY and not any(w[0] == "*" for w in words):
            words.append("*")
        if parameter.name != "self":
            words.append(str(parameter.replace(annotation=parameter.empty)))
    return words


def surface():
    """By public name, its parameters without their annotations."""
    names = {}
    for name, value in PUBLIC.items():
        names[name] = signature(value)
        if inspect.isclass(value):
            names |= {f"{name}.{key}": signature(member) for key, member in members(value).items()}
    return names


def positional(words):
    ends = (at for at, word in enumerate(words) if word[0] == "*")
    return [word.partition("=")[0] for word in words[: next(ends, len(words))]]


def breaks(pinned, current):
    """The pinned names for which a call that worked would now fail, or get another default."""
    return [name for name in pinned if name not in current or not fits(pinned[name], current[name])]


def fits(old, new):
    old_names = {word.partition("=")[0] for word in old}
    new_names = {word.partition("=")[0] for word in new}
    return (
        positional(new)[: len(positional(old))] == positional(old)
        and old_names <= new_names
        and all(word in new for word in old if "=" in word)
        and all("=" in word or word[0] == "*" or word in old for word in new)
    )


def markdown(value):
    """A Google-style docstring, with its sections as lists and its examples as code."""
    parts = []
    for block in (inspect.getdoc(value) or "").split("\n\n"):
        if block.startswith(">>>"):
            block = f"```pycon\n{block}\n```"
        elif block.startswith(("Args:", "Attributes:")):
            entries = re.sub(r"\n {8}", " ", block.partition(":")[2])
            heading = "Attributes:\n" if block.startswith("Attributes") else ""
            block = (heading + re.sub(r"\n {4}([*\w]+):", r"\n- `\1`:", entries)).strip()
        elif block.startswith("Returns:"):
            block = " ".join(block.split())
        parts.append(block)
    return "\n\n".join(parts)


def entry(name, value):
    call = (
        ""
        if isinstance(value, property | cached_property) or is_error(value)
        else f"({', '.join(signature(value))})"
    )
    return f"`{name}{call}`\n\n{markdown(value)}\n"


def reference():
    def section(name):
        path = PUBLIC[name].__module__.removeprefix("lightning_robust.")
        return next(at for at, start in enumerate(SECTIONS) if path.startswith(start))

    lines = [
        "# API reference\n",
        "Import each name from `lightning_robust`. `make api` writes this page.\n",
    ]
    for index, names in groupby(sorted(PUBLIC, key=section), section):
        lines.append(f"## {list(SECTIONS.values())[index]}\n")
        for name in names:
            lines += [f"### {name}\n", entry(name, value := PUBLIC[name])]
            for key, member in members(value).items() if inspect.isclass(value) else ():
                if member.__doc__ and key not in documented(value):
                    lines.append(entry(f"{name}.{key}", member))
    return "\n".join(lines)


def documented(cls):
    """The inherited members that a public base class, or PGD for the attacks, already shows."""
    bases = [base for base in cls.__mro__[1:] if base.__name__ in PUBLIC]
    shown = {name for base in bases for name in members(base)} - vars(cls).keys()
    return shown if cls is PUBLIC["PGD"] else shown | {"__call__"}


if __name__ == "__main__":
    REFERENCE.write_text(reference())
    broken = breaks(json.loads(PIN.read_text()), surface())
    if broken and "--break" not in sys.argv:
        sys.exit(f"This breaks: {broken}. Give the step in CHANGELOG.md, and pass ARGS=--break.")
    rows = (f"{json.dumps(k)}: {json.dumps(v)}" for k, v in sorted(surface().items()))
    PIN.write_text("{\n" + ",\n".join(rows) + "\n}\n")
