"""Flags, `--help` and `--config FILE.yaml` for a recipe, from the signature of its `main`."""

import inspect
import logging
import sys
import warnings
from collections.abc import Callable, Sequence
from typing import Any

from jsonargparse import ArgumentParser


class _DashedParser(ArgumentParser):
    """Spells `data_dir` as `--data-dir`. The underscore works too, and is what YAML uses."""

    def add_argument(self, *names: str, **settings: Any) -> Any:
        if names[0].startswith("--") and "_" in names[0]:
            settings.setdefault("dest", names[0][2:])
            names = (names[0].replace("_", "-"), *names)
        return super().add_argument(*names, **settings)


def run(main: Callable[..., Any], args: Sequence[str] | None = None) -> Any:
    """Call `main` with the command line's values, and return its result.

    A parameter without a default is positional, unless it is keyword-only: then it is a
    required flag. Either can come from the YAML file instead.

    Args:
        main: A function with type annotations and a docstring with Args.
        args: The words to parse, in place of the command line's.
    """
    parameters = inspect.signature(main).parameters
    flags = {name for name, p in parameters.items() if p.kind is p.KEYWORD_ONLY}
    parser = _DashedParser(description=(inspect.getdoc(main) or "").split("Args:")[0].strip())
    parser.add_argument("--config", action="config", help="A YAML file of these settings.")
    parser.add_function_arguments(main, as_positional=True, as_group=False, skip=flags)
    parser.add_function_arguments(main, as_group=False, skip=set(parameters) - flags)
    settings = parser.instantiate(parser.parse_args(args))
    if args is None:
        _quieten_lightning()
        sys.stdout.reconfigure(errors="backslashreplace")  # Not every terminal can print "L∞".
    try:
        return main(**{name: settings[name] for name in parameters})
    except (ValueError, OSError) as error:
        sys.exit("error: " + " ".join(str(error).split("\n")))


def _quieten_lightning() -> None:
    """Drop the notices that every Trainer prints, and advice that does not fit small data."""
    for name in ("pytorch_lightning", "lightning_fabric", "lightning.pytorch", "lightning.fabric"):
        logging.getLogger(f"{name}.utilities.rank_zero").setLevel(logging.WARNING)
    for message in ("does not have many workers", "smaller than the logging interval", "LeafSpec"):
        warnings.filterwarnings("ignore", f".*{message}")
