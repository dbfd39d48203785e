"""An audit's results as plain text, for the terminal and report.txt."""

import textwrap
from collections.abc import Iterable

import pandas as pd

from lightning_robust.auditing import wording
from lightning_robust.auditing.wording import Results
from lightning_robust.core.printing import counted

_BRIEF_NOTES = 5
_BRIEF_CLASSES = 10


def brief(results: Results) -> str:
    """The answer, the tables, and the first notes on what was chosen or left out."""
    notes = [note for note in results["notes"] if not note.startswith("Distances are in")]
    if len(notes) > _BRIEF_NOTES + 1:
        notes[_BRIEF_NOTES:] = [f"The report has {len(notes) - _BRIEF_NOTES} more notes."]
    return "\n\n".join([*_findings(results, _BRIEF_CLASSES), items(notes)])


def whole(results: Results) -> list[str]:
    """The paragraphs of report.txt that come from the results."""
    hashes = [
        f"{role.capitalize()} ({each['of']}): {each['kind']} {each['value']}"
        for role, each in results["hashes"].items()
    ]
    return [*_findings(results, None), "\n".join(hashes)]


def _findings(results: Results, most_classes: int | None) -> list[str]:
    gate = wording.gate(results)
    opening = [results["answer"], wording.against_baseline(results)]
    opening += [wording.gain(results, name) for name in results["gains"]]
    parts = [_paragraph(sentences) for sentences in opening if sentences]
    if gate:
        parts.append(f"{_paragraph(gate[:1])}\n{items(gate[1:])}".rstrip())
    parts += [_brackets_table(results), _classes_table(results, most_classes)]
    closing = [wording.obstacles(results), wording.best_column(results)]
    return parts + [_paragraph(sentences) for sentences in closing if sentences]


def _brackets_table(results: Results) -> str:
    lines = {
        name: [wording.about(model["accuracy"]), wording.astuteness(model), wording.interval(model)]
        for name, model in results["models"].items()
    }
    lines["ceiling"] = ["", f"at most {wording.at_most(results['ceiling'])}", ""]
    columns = ["accuracy", "astuteness", f"new rows ({results['confidence']:.0%})"]
    table = pd.DataFrame.from_dict(lines, orient="index", columns=columns)
    title = f"Astuteness on the {counted(results['test_rows'], 'test row')}, under "
    title += textwrap.shorten(results["threat"]["title"], 400, placeholder=" ...")
    return f"{_paragraph([title])}:\n\n{table.to_string(col_space=[10, 18, 18])}"


def _classes_table(results: Results, most: int | None) -> str:
    classes = results["models"][results["subject"]]["classes"]
    shown = sorted(classes, key=lambda name: classes[name]["astuteness_lower"])[:most]
    lines = [
        [
            f"{figures['rows']:,}",
            wording.about(figures["accuracy"]),
            wording.astuteness(figures),
            wording.evasion(figures),
        ]
        for figures in map(classes.get, shown)
    ]
    columns = ["rows", "accuracy", "astuteness", "evasion rate"]
    table = pd.DataFrame(lines, [name[:30] for name in shown], columns)
    which = "By class" if len(shown) == len(classes) else f"The {most} weakest classes"
    title = f"{which}. The evasion rate is the share of right answers that can be overturned:"
    return f"{title}\n\n{table.to_string(col_space=[8, 10, 18, 18])}"


def _paragraph(sentences: Iterable[str]) -> str:
    return textwrap.fill(" ".join(sentences), 100)


def items(texts: Iterable[str]) -> str:
    return "\n".join(
        textwrap.fill(text, 100, initial_indent="- ", subsequent_indent="  ") for text in texts
    )
