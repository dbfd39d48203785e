"""An audit's results in sentences and in a table, for the terminal and the page alike."""

import textwrap
from collections.abc import Mapping
from decimal import ROUND_CEILING, ROUND_FLOOR, ROUND_HALF_EVEN, Decimal
from functools import partial
from typing import Any

import pandas as pd

CONSTANT = "constant"

_BRIEF_NOTES = 5

Results = Mapping[str, Any]


def _percent(share: float, rounding: str) -> str:
    return f"{(100 * Decimal(f'{share:.12f}')).quantize(Decimal('0.1'), rounding)}%"


# A bound is rounded outward, so that it stays one.
at_least = partial(_percent, rounding=ROUND_FLOOR)
at_most = partial(_percent, rounding=ROUND_CEILING)
about = partial(_percent, rounding=ROUND_HALF_EVEN)


def interval(bracket: Results) -> str:
    low, high = bracket["interval"]
    return f"{at_least(low)} to {at_most(high)}"


def subject_title(results: Results) -> str:
    name = results["subject"]
    if results["own_model"]:
        return "Your model" if name == "model" else f"Your model {name!r}"
    return f"The best model ({name})"


def answer(results: Results) -> list[str]:
    """The answer in one sentence, and then what a reader must know beside it."""
    model, constant = results["models"][results["subject"]], results["models"][CONSTANT]
    rows = f"{model['rows']:,} test rows"
    undecided = model["rows"] - model["proved"] - model["refuted"]
    sentences = [
        f"{subject_title(results)} is proved right on {at_least(model['astuteness_lower'])} of "
        f"the {rows}, however the threat changes them."
    ]
    if model["method"] == "none":
        sentences[0] = (
            "Nothing can be proved about this kind of model, but attacks show that it stays "
            f"right on at most {at_most(model['astuteness_upper'])} of the {rows}."
        )
    sentences.append(
        f"Its accuracy on the unchanged rows is {about(model['accuracy'])}, and attacks overturn "
        f"{model['refuted'] - model['rows'] + model['correct']:,} of its {model['correct']:,} right "
        + (
            f"answers, while {undecided:,} stay undecided."
            if undecided
            else "answers. No row is undecided."
        )
    )
    always = f"Always answering {results['constant_class'][:40]!r}"
    score = about(constant["accuracy"])
    if model["proved"] > constant["proved"]:
        sentences.append(f"{always} scores {score}.")
    elif model["rows"] - model["refuted"] > constant["proved"]:
        sentences.append(f"{always} scores {score}, and the model is not proved to do better.")
    else:
        sentences.append(f"{always} scores {score}, so under this threat the model does no better.")
    name, weakest = min(model["classes"].items(), key=lambda item: item[1]["astuteness_lower"])
    if weakest["astuteness_lower"] < model["astuteness_lower"]:
        sentences.append(
            f"It is weakest on class {name[:40]!r}, where it is proved on {weakest['proved']:,} of "
            f"{weakest['rows']:,} rows."
        )
    return sentences


def gate(results: Results) -> str | None:
    if (settings := results["gate"]) is None:
        return None
    model = results["models"][results["subject"]]
    outcome, relation = ("passes", "reaches") if settings["passed"] else ("fails", "is below")
    return (
        f"The gate {outcome}: {model['proved']:,} proved rows of {model['rows']:,} {relation} the "
        f"minimum of {100 * settings['minimum']:.10g}%."
    )


def certificates(results: Results) -> list[str]:
    return [
        f"Certificates, for new rows and any attack: the network's worst-case risk is at most "
        f"{at_most(bounds['network_risk'])} (Clopper-Pearson), and that of its PAC-Bayes vote at "
        f"most {at_most(bounds['vote_risk'])}{' (vacuous)' * (bounds['vote_risk'] >= 1)}. Each "
        f"holds with probability {1 - bounds['delta']:g}, if the rows are independent draws and "
        "these settings were not chosen by comparing audits."
        for model in results["models"].values()
        if (bounds := model.get("certificates")) and bounds["network_risk"] is not None
    ]


def brackets_table(results: Results) -> str:
    lines = {
        name: [
            about(model["accuracy"]),
            at_least(model["astuteness_lower"]),
            at_most(model["astuteness_upper"]),
            interval(model),
        ]
        for name, model in results["models"].items()
    }
    lines["ceiling"] = ["", "", at_most(results["ceiling"]), ""]
    columns = ["accuracy", "proved ≥", "attacked ≤", f"new rows ({results['confidence']:.0%})"]
    table = pd.DataFrame.from_dict(lines, orient="index", columns=columns)
    threat = results["threat"]
    title = f"Astuteness on the {results['test_rows']:,} test rows, under {threat['title']}"
    title += "" if "budgets" in threat else f", in {threat['units']}"
    return f"{paragraph(title)}:\n\n{table.to_string(col_space=[10, 10, 12, 17])}"


def opening(results: Results) -> list[str]:
    return [paragraph(text) for text in (" ".join(results["answer"]), gate(results)) if text]


def brief(results: Results) -> str:
    """The answer, the table, and the first notes on what was chosen or left out."""
    notes = [note for note in results["notes"] if not note.startswith("Distances are in")]
    if len(notes) > _BRIEF_NOTES + 1:
        notes[_BRIEF_NOTES:] = [f"The report has {len(notes) - _BRIEF_NOTES} more notes."]
    return "\n\n".join([*opening(results), brackets_table(results), items(notes)])


def paragraph(text: str) -> str:
    return textwrap.fill(text, 100)


def items(texts: Any) -> str:
    return "\n".join(
        textwrap.fill(text, 100, initial_indent="- ", subsequent_indent="  ") for text in texts
    )
