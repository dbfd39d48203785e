"""`lightning-robust verify`. Its flags come from here, so the imports at the top are quick."""

import csv
import sys
import time
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from lightning_robust.core.checks import check_seconds
from lightning_robust.core.printing import printable
from lightning_robust.exchange.instances import Instance, read_instances

_COLUMNS = ("onnx", "vnnlib", "answer", "seconds", "margin", "counterexample")


def verify_files(
    file: str, vnnlib: str | None = None, time_budget: float | None = None, out: str | None = None
) -> int:
    """Answer unsat, sat, timeout or unknown for a VNN-LIB property, or for a benchmark's list.

    Args:
        file: An ONNX network. Or a .csv list whose lines are: network, property, seconds.
        vnnlib: The network's property, which says when it is unsafe. So unsat means safe.
        time_budget: Seconds for the property. Without it the effort is fixed. For a list, it
            shortens any longer limit.
        out: A file for the answer and its counterexample. For a list it is a CSV, and the
            counterexamples go to a folder beside it.
    """
    check_seconds(time_budget)
    is_list = file.lower().endswith((".csv", ".csv.gz"))
    if is_list != (vnnlib is None):
        raise ValueError("give a network and a property (net.onnx prop.vnnlib), or one .csv list.")
    target = None if out is None else Path(out).expanduser()
    if vnnlib is None:
        instances = read_instances(file)
        _prepare(target, [file, *(path for each in instances for path in each.files)])
        return _verify_list(instances, time_budget, target)
    _prepare(target, [file, vnnlib])

    from lightning_robust.exchange.verify import verify_vnnlib

    result = verify_vnnlib(file, vnnlib, time_budget=time_budget)
    if target is not None:
        target.write_text(f"{result}\n")
    print(result)
    return 0


def _prepare(target: Path | None, inputs: Sequence[str | Path]) -> None:
    """It is emptied now, so that an error leaves no earlier run's answer in it."""
    if target is None:
        return
    if target.resolve() in {Path(path).expanduser().resolve() for path in inputs}:
        raise ValueError(f"--out would overwrite the input {target}. Name another file.")
    target.parent.mkdir(parents=True, exist_ok=True)
    target.write_text("")


def _verify_list(instances: list[Instance], most: float | None, target: Path | None) -> int:
    """Each answer is written as it comes. An instance that fails does not end the others."""
    from lightning_robust.exchange.verify import verify_vnnlib

    counts: Counter[str] = Counter()
    start = time.monotonic()
    _append(target, _COLUMNS)
    for instance in instances:
        budget = instance.seconds if most is None else min(most, instance.seconds)
        try:
            result = verify_vnnlib(*instance.files, time_budget=budget)
        except (ValueError, OSError) as error:
            print(printable(f"error: line {instance.line}: {error}"), file=sys.stderr)
            cells = ["error", "", "", ""]
        else:
            is_sat = result.answer == "sat"
            saved = _save(str(result), instance, target) if target and is_sat else ""
            cells = [result.answer, f"{result.seconds:.3f}", repr(result.margin), _as_text(saved)]
        counts[cells[0]] += 1
        _append(target, [_as_text(instance.onnx), _as_text(instance.vnnlib), *cells])
        print(printable(f"{cells[0]:8}{instance.onnx} {instance.vnnlib}"), flush=True)
    summary = ", ".join(f"{count} {answer}" for answer, count in counts.most_common())
    print(f"{summary}, in {time.monotonic() - start:.0f} s")
    return 2 if counts["error"] else 0


def _save(counterexample: str, instance: Instance, target: Path) -> str:
    """Returns its path from the CSV's folder."""
    stems = (Path(name.removesuffix(".gz")).stem for name in (instance.onnx, instance.vnnlib))
    name = f"{target.stem}_counterexamples/{instance.line}_{'_'.join(stems)}.counterexample"
    path = target.parent / name
    path.parent.mkdir(exist_ok=True)
    path.write_text(f"{counterexample}\n")
    return name


def _append(target: Path | None, cells: Sequence[str]) -> None:
    if target is not None:
        with target.open("a", encoding="utf-8", newline="") as file:
            csv.writer(file, lineterminator="\n").writerow(cells)


def _as_text(path: str) -> str:
    """The same path, spelled so that no spreadsheet runs it as a formula."""
    return f"./{path}" if path.startswith(("=", "+", "-", "@")) else path
