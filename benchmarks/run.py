"""Run the benchmarks, each row and size in a fresh process, and print a Markdown table."""

import argparse
import contextlib
import importlib
import multiprocessing
import os
import sys
import traceback
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from harness import Job, Outcome, Row, Target

HERE = Path(__file__).parent
COLUMNS = ["Job", "Size", "Ours", "Baseline", "Speed-up", "Peak", "Answer", "Target", "Notes"]


def main() -> int:
    """The exit status: 1 if an answer is wrong or a row crashes. A missed target is only shown."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("rows", nargs="*", help="how the rows' names begin (default: all rows)")
    parser.add_argument("--list", action="store_true", help="name the rows, and run nothing")
    parser.add_argument(
        "--data-dir",
        type=Path,
        default=os.environ.get("LIGHTNING_ROBUST_DATA", "data"),
        help="holds mnist/, networks/ and tabular/ (default: $LIGHTNING_ROBUST_DATA, else data)",
    )
    parser.add_argument(
        "--scales", type=float, nargs="+", default=[0.1, 1], help="shares of the full size"
    )
    args = parser.parse_args()
    listed = _in_fresh_process(_list_rows)
    for prefix in args.rows:
        if not any(name.startswith(prefix) for _, name, _ in listed):
            parser.error(f"no row's name begins with {prefix!r}. See --list.")
    chosen = [entry for entry in listed if entry[1].startswith(tuple(args.rows) or "")]
    if args.list:
        print("\n".join(f"{name}: {title}" for _, name, title in chosen))
        return 0
    _print_cells(COLUMNS)
    _print_cells(["---"] * len(COLUMNS))
    failed = False
    for module, name, title in chosen:
        for scale in args.scales:
            try:
                cells = _in_fresh_process(
                    _run_row, module, name, Job(scale, args.data_dir.resolve())
                )
            except Exception as error:
                traceback.print_exc()
                cells = {"Answer": "CRASHED", "Notes": type(error).__name__}
            failed |= cells["Answer"] in ("CRASHED", "WRONG")
            _print_cells([{"Job": title, **cells}.get(column, "") for column in COLUMNS])
    return int(failed)


def _in_fresh_process(function, *args):
    """A child inherits its parent's peak memory, so the parent imports no row itself."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *args).result()


def _list_rows() -> list[tuple[str, str, str]]:
    modules = [importlib.import_module(path.stem) for path in sorted(HERE.glob("bench_*.py"))]
    return [(module.__name__, row.name, row.title) for module in modules for row in module.ROWS]


def _run_row(module: str, name: str, job: Job) -> dict[str, str]:
    [row] = [row for row in importlib.import_module(module).ROWS if row.name == name]
    if missing := [path for path in row.needs if not (job.data_dir / path).exists()]:
        return {"Answer": "skipped", "Notes": f"--data-dir holds no {', '.join(missing)}"}
    with contextlib.redirect_stdout(sys.stderr):
        outcome = row.measure(job)
    return _cells(row, job, outcome)


def _cells(row: Row, job: Job, outcome: Outcome) -> dict[str, str]:
    figures = job.figures
    cells = {
        "Size": outcome.size,
        "Ours": f"{_rounded(figures['seconds'])} s",
        "Peak": f"{figures['gigabytes']:.2f} GB",
        "Answer": {True: "agrees", False: "WRONG", None: "unchecked"}[outcome.agrees],
        "Notes": outcome.note,
    }
    if "speedup" in figures:
        remark = " (extrapolated)" if job.extrapolated else ""
        cells["Baseline"] = f"{_rounded(figures['baseline_seconds'])} s{remark}"
        cells["Speed-up"] = f"{_rounded(figures['speedup'])}×"
    if job.scale == 1:
        cells["Target"] = "; ".join(_verdict(target, figures) for target in row.targets)
    return cells


def _verdict(target: Target, figures: dict[str, float]) -> str:
    if (value := figures.get(target.figure)) is None:
        return f"{target.text}: skipped"
    met = target.at_least <= value <= target.at_most
    return f"{target.text}: " + ("met" if met else f"MISSED ({target.figure} {_rounded(value)})")


def _rounded(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def _print_cells(cells: list[str]) -> None:
    print("| " + " | ".join(cell.replace("|", r"\|") for cell in cells) + " |", flush=True)


if __name__ == "__main__":
    sys.exit(main())
