"""An audit's results in sentences and in a table, for the terminal and the page alike."""

import textwrap
from collections.abc import Iterable, Mapping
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


def about(share: float) -> str:
    """An exact share, to the nearest digit. Only all rows are 100%, and only none 0%."""
    if share < 0.001:
        return at_most(share)
    return at_least(share) if share > 0.999 else _percent(share, ROUND_HALF_EVEN)


def is_exact(bracket: Results) -> bool:
    return bool(bracket["proved"] + bracket["refuted"] == bracket["rows"])


def astuteness(bracket: Results) -> str:
    """One figure where every row is decided, and else the two ends."""
    if is_exact(bracket):
        return f"{about(bracket['astuteness_lower'])} (exact)"
    return f"{at_least(bracket['astuteness_lower'])} to {at_most(bracket['astuteness_upper'])}"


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
    model = results["models"][results["subject"]]
    sentences = [_headline(results, model), _threat(results), _attacks(model)]
    if model["obstacle"] is not None:
        cause = model["obstacle"].rstrip(".")
        return [*sentences, f"What stops our proof: {cause}.", _against_constant(results, model)]
    return [*sentences, _against_constant(results, model), *_weakest_class(model)]


def _headline(results: Results, model: Results) -> str:
    title = subject_title(results)
    rows = f"the {model['rows']:,} test rows"
    if model["obstacle"] is not None:
        upper = at_most(model["astuteness_upper"])
        return (
            f"{title} is beyond what lightning-robust can prove. Attacks show that it is robust "
            f"on at most {upper} of {rows}."
        )
    lower = (about if is_exact(model) else at_least)(model["astuteness_lower"])
    return (
        f"{title} is proved right on {lower} of {rows} under every change that the threat allows."
    )


def _threat(results: Results) -> str:
    threat = results["threat"]
    count = len(results["features"])
    if not threat["columns"]:
        return "The threat changes nothing, so this is only its accuracy."
    limit = "their budgets" if "budgets" in threat else f"{threat['title']}, in {threat['units']}"
    return f"The threat may change {len(threat['columns']):,} of {count:,} columns, within {limit}."


def _attacks(model: Results) -> str:
    overturned = model["refuted"] - (model["rows"] - model["correct"])
    undecided = model["rows"] - model["proved"] - model["refuted"]
    return (
        f"The model's accuracy on the unchanged rows is {about(model['accuracy'])}. Attacks "
        f"overturn {overturned:,} of its {model['correct']:,} right answers, and leave "
        f"{f'{undecided:,}' if undecided else 'none'} undecided."
    )


def _against_constant(results: Results, model: Results) -> str:
    constant = results["models"][CONSTANT]
    text = (
        f"Always answering {results['constant_class'][:40]!r} scores {about(constant['accuracy'])}"
    )
    if model["proved"] > constant["proved"]:
        return f"{text}."
    if model["rows"] - model["refuted"] > constant["proved"]:
        return f"{text}, and the model is not proved to do better."
    return f"{text}, so under this threat the model does no better than that."


def _weakest_class(model: Results) -> list[str]:
    name, weakest = min(model["classes"].items(), key=lambda item: item[1]["astuteness_lower"])
    text = (
        f"The model is weakest on class {name[:40]!r}, where it is proved on "
        f"{weakest['proved']:,} of {weakest['rows']:,} rows."
    )
    return [text] if weakest["astuteness_lower"] < model["astuteness_lower"] else []


def gate(results: Results) -> str | None:
    settings = results["gate"]
    if settings is None:
        return None
    model = results["models"][results["subject"]]
    outcome = "passes" if settings["passed"] else "fails"
    return (
        f"The gate {outcome}: {model['proved']:,} of {model['rows']:,} rows are proved, and the "
        f"minimum is {100 * settings['minimum']:.10g}%."
    )


def certificates(results: Results) -> list[str]:
    sentences = []
    for model in results["models"].values():
        bounds = model.get("certificates")
        if bounds is None or bounds["network_risk"] is None:
            continue
        vote = at_most(bounds["vote_risk"]) + (" (vacuous)" if bounds["vote_risk"] >= 1 else "")
        sentences.append(
            "Certificates, for new rows and any attack: the drawn vote's worst-case risk is at "
            f"most {vote} (PAC-Bayes), and the network's at most {at_most(bounds['network_risk'])} "
            f"(Clopper-Pearson). Each holds with probability {1 - bounds['delta']:g}, if the rows "
            "are independent draws and these settings were not chosen by comparing audits."
        )
    return sentences


def brackets_table(results: Results) -> str:
    lines = {
        name: [about(model["accuracy"]), astuteness(model), interval(model)]
        for name, model in results["models"].items()
    }
    lines["ceiling"] = ["", f"at most {at_most(results['ceiling'])}", ""]
    columns = ["accuracy", "astuteness", f"new rows ({results['confidence']:.0%})"]
    table = pd.DataFrame.from_dict(lines, orient="index", columns=columns)
    title = f"Astuteness on the {results['test_rows']:,} test rows, under "
    title += textwrap.shorten(results["threat"]["title"], 400, placeholder=" ...")
    return f"{paragraph(title)}:\n\n{table.to_string(col_space=[10, 18, 18])}"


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


def items(texts: Iterable[str]) -> str:
    return "\n".join(
        textwrap.fill(text, 100, initial_indent="- ", subsequent_indent="  ") for text in texts
    )
