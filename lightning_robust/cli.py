"""The command `lightning-robust`. Nothing slow is imported until a job starts.

It exits with 0, with 1 if an audit's gate fails, and with 2 on an error.
"""

import inspect
import os
import sys
import traceback
import warnings
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, Literal, get_args

import yaml
from docstring_parser import parse
from jsonargparse import ArgumentParser, set_loader

from lightning_robust import __version__
from lightning_robust.auditing.folder import PAGE, check_folder
from lightning_robust.auditing.job import audit
from lightning_robust.core.printing import printable
from lightning_robust.exchange.command import verify_files
from lightning_robust.pac_bayes.demo import demo
from lightning_robust.workflows.ui import ui

# It lets text through, since the audit words the error better than the parser does.
_SHARES = float | dict[str, float | str | None] | str | None
# Where a flag takes other values than its argument does.
_AUDIT_TYPES = {
    "label": str | None,
    "model": str | None,
    "baseline": str | None,
    "threat": str | None,
    "min_astuteness": _SHARES,
    "max_drop": _SHARES,
    "train": str | None,
    "norm": Literal["linf", "l2", "l1"],
    "scale": Literal["minmax", "standard", "none"],
    "models": str | list[str],
    "classes": str | list[str] | None,
    "ignore": str | list[str],
}
# A second one would silently take the first one's place, and the gate judge something else.
_ONLY_ONCE = {
    "--model": "To compare two models, give the earlier one as --baseline.",
    "--baseline": "An audit has one baseline.",
    "--threat": "Put all budgets into one file.",
    "--min-astuteness": "Give all limits at once, as in '{all: 0.9, Yes: 0.5}'.",
    "--max-drop": "Give all limits at once, as in '{all: 0.01, Yes: 0.05}'.",
}
_TEXT_YAML = "lightning_robust"


def main(args: Sequence[str] | None = None) -> int:
    """Run the command line, or these words, and return the exit status."""
    words = sys.argv[1:] if args is None else args
    settings = _parser().parse_args(words).as_dict()
    command = settings["command"]
    flags = {name: value for name, value in settings[command].items() if name != "config"}
    try:
        _refuse_repeats(words)
        _turn_off_telemetry()
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_, **__: _complain(f"warning: {message}")
            jobs: dict[str, Callable[..., int]] = {
                "audit": _audit,
                "verify": verify_files,
                "demo": _demo,
                "ui": ui,
            }
            return jobs[command](**flags)
    except KeyboardInterrupt:
        return 130
    except (ValueError, TypeError, OSError, ImportError) as error:
        _complain(f"error: {error}")
    except (Exception, SystemExit):  # Python's own status, 1, would read as a failed gate.
        traceback.print_exc()
    return 2


def _refuse_repeats(words: Sequence[str]) -> None:
    flags = [word.partition("=")[0].replace("_", "-") for word in words]
    for flag, advice in _ONLY_ONCE.items():
        if flags.count(flag) > 1:
            raise ValueError(f"{flag} is given twice. {advice}")


def _turn_off_telemetry() -> None:
    """Before anything imports MLflow, which the module of a user's model may do."""
    from lightning_robust.tracking.store import NO_TELEMETRY

    for name, value in NO_TELEMETRY.items():
        os.environ.setdefault(name, value)


def _complain(text: str) -> None:
    print(printable(text), file=sys.stderr)


def _audit(out: str, track: bool, **flags: Any) -> int:
    for name in ("models", "classes", "ignore"):
        flags[name] = [flags[name]] if isinstance(flags[name], str) else flags[name]
    folder = Path(out).expanduser()
    files = ("data", "train", "threat", "model", "baseline")
    inputs = [flags[name] for name in files if flags[name]]
    check_folder(folder, inputs)  # Now, and not once the work is done.
    report = audit(**flags, logger=track)
    report.save(folder)

    from lightning_robust.auditing.terminal import brief

    print(printable(f"{brief(report.results)}\n\nOpen {folder / PAGE} for the report."))
    return 0 if report.passed else 1


def _demo(**flags: Any) -> int:
    demo(**flags)
    return 0


def _parser() -> ArgumentParser:
    set_loader(_TEXT_YAML, _load_as_text, (yaml.YAMLError,))
    parser = ArgumentParser(
        prog="lightning-robust",
        description="How robust a classifier is, and how sure that answer is.",
        version=__version__,
        parser_mode=_TEXT_YAML,
    )
    audits = _command(audit, _AUDIT_TYPES, skip=("logger",))
    _add_flag(
        audits, "out", str, "outputs/audit", "The folder for report.html and the other files."
    )
    _add_flag(audits, "track", bool, True, "Record the audit in MLflow.")
    audits.epilog = "The exit status is 0, 1 if the gate fails, and 2 on an error."
    commands = parser.add_subcommands(dest="command")
    verifies = _command(verify_files, skip=("vnnlib",))
    verifies.add_argument("vnnlib", nargs="?", help="When the network is unsafe. unsat means safe.")
    parsers = {"audit": audits, "verify": verifies, "demo": _command(demo), "ui": _command(ui)}
    for name, command in parsers.items():
        commands.add_subcommand(name, command, help=command.description)
    return parser


def _load_as_text(source: str) -> Any:
    """YAML with every value as text, since its own types turn `no` into False and 010 into 8.

    Each flag's type then reads the numbers and the switches. A setting may still be null.
    """
    values = yaml.load(source, yaml.BaseLoader)
    node = yaml.compose(source, yaml.SafeLoader)
    if isinstance(node, yaml.MappingNode):
        _refuse_repeated_keys(node)
        for _, value in node.value:
            if isinstance(value, yaml.MappingNode):
                _refuse_repeated_keys(value)
        values |= {key.value: None for key, value in node.value if value.tag.endswith(":null")}
    return values


def _refuse_repeated_keys(node: yaml.MappingNode) -> None:
    keys = [key.value for key, _ in node.value]
    for key in keys:
        if keys.count(key) > 1:
            raise yaml.YAMLError(f"{key} is given twice.")


def _command(
    job: Callable[..., Any], types: Mapping[str, Any] | None = None, skip: Sequence[str] = ()
) -> ArgumentParser:
    """A flag for each argument. jsonargparse's own reader would import all that a type names."""
    doc = parse(inspect.getdoc(job) or "")
    helps = {param.arg_name: param.description or "" for param in doc.params}
    parser = ArgumentParser(description=doc.short_description, parser_mode=_TEXT_YAML)
    parser.add_argument("--config", action="config", help="A YAML file of these settings.")
    for name, parameter in inspect.signature(job).parameters.items():
        default = parameter.default
        text = helps[name].replace("%", "%%")  # argparse formats it.
        if default is parameter.empty:
            parser.add_argument(name, type=str, help=text)
        elif name not in skip:
            kind = (types or {}).get(name, parameter.annotation)
            default = list(default) if isinstance(default, tuple) else default
            _add_flag(parser, name, kind, default, text)
    return parser


def _add_flag(parser: ArgumentParser, name: str, kind: Any, default: Any, text: str) -> None:
    """The underscore works too, and is what YAML uses. A switch alone means true."""
    spellings = dict.fromkeys([f"--{name.replace('_', '-')}", f"--{name}"])
    is_switch = bool in (kind, *get_args(kind))
    switch: dict[str, Any] = {"nargs": "?", "const": True} if is_switch else {}
    parser.add_argument(*spellings, dest=name, type=kind, default=default, help=text, **switch)
