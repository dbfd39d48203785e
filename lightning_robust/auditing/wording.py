"""An audit's results in figures and sentences, for the terminal and the page alike."""

import json
import shlex
from collections.abc import Mapping
from decimal import ROUND_CEILING, ROUND_FLOOR, ROUND_HALF_EVEN, ROUND_UP, Decimal
from functools import partial
from typing import Any

from lightning_robust.auditing.gates import ALL_ROWS, Limits, part_of
from lightning_robust.core.printing import counted

CONSTANT = "constant"
BASELINE = "baseline"
ROBUST = "robust boosting"
BALANCED = "robust boosting, balanced"

_FAR_BELOW = 0.5  # A class under this part of the overall astuteness belongs in the headline.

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


def interval(bracket: Results, key: str = "interval") -> str:
    low, high = bracket[key]
    return f"{at_least(low)} to {at_most(high)}"


def evasion(bracket: Results) -> str:
    """The share of the right answers that an attacker can overturn."""
    if bracket["evasion_lower"] is None:
        return "no right answer"
    if bracket["evasion_lower"] == bracket["evasion_upper"]:
        return f"{about(bracket['evasion_lower'])} (exact)"
    return f"{at_least(bracket['evasion_lower'])} to {at_most(bracket['evasion_upper'])}"


def _points(share: float, rounding: str) -> str:
    """A difference of shares in percentage points, with its sign. Only none is 0.0."""
    if rounding == ROUND_HALF_EVEN and abs(share) < 0.001:
        rounding = ROUND_UP
    size = _percent(share, rounding).rstrip("%")
    return "0.0" if float(size) == 0 else f"{float(size):+.1f}"


exact_points = partial(_points, rounding=ROUND_HALF_EVEN)


def _range_of_points(low: float, high: float) -> str:
    return f"{_points(low, ROUND_FLOOR)} to {_points(high, ROUND_CEILING)}"


def change(difference: Results, unit: str = "") -> str:
    """A paired difference in astuteness on the test rows, in percentage points."""
    low = difference["astuteness_lower"]
    high = difference["astuteness_upper"]
    if low == high:
        return f"{exact_points(low)}{unit} (exact)"
    return _range_of_points(low, high) + unit


def change_interval(difference: Results) -> str:
    return _range_of_points(*difference["interval"])


def _class(name: str) -> str:
    return f"class {name[:40]!r}"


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
        sentences.append(f"What stops our proof: {model['obstacle'].rstrip('.')}.")
    sentences += _evasion_of_weakest(model)
    return [*sentences, _against_constant(results, model), *_thresholds(results)]


def _headline(results: Results, model: Results) -> str:
    title = subject_title(results)
    rows = f"the {counted(model['rows'], 'test row')}"
    name, weakest = weakest_class(model)
    of_class = f"of the {counted(weakest['rows'], 'row')} of {_class(name)}"
    if model["obstacle"] is not None:
        text = (
            f"{title} is beyond what lightning-robust can prove. Attacks show that it is robust "
            f"on at most {at_most(model['astuteness_upper'])} of {rows}"
        )
        if weakest["astuteness_upper"] < _FAR_BELOW * model["astuteness_upper"]:
            return f"{text}, and on at most {weakest['rows'] - weakest['refuted']:,} {of_class}."
        return f"{text}."
    lower = (about if is_exact(model) else at_least)(model["astuteness_lower"])
    text = f"{title} is proved right on {lower} of {rows} under every change that the threat allows"
    if weakest["astuteness_lower"] < _FAR_BELOW * model["astuteness_lower"]:
        count = f"only {weakest['proved']:,}" if weakest["proved"] else "none"
        return f"{text}, but on {count} {of_class}."
    return f"{text}."


def weakest_class(model: Results) -> tuple[str, Results]:
    classes = model["classes"]
    name = min(
        classes, key=lambda n: (classes[n]["astuteness_lower"], classes[n]["astuteness_upper"])
    )
    return name, classes[name]


def _threat(results: Results) -> str:
    threat = results["threat"]
    if not threat["columns"]:
        return "The threat changes nothing, so this is only its accuracy."
    count = len(threat["columns"]) + len(threat["fixed"])
    limit = f"{threat['title']}, in {threat['units']}" if threat["is_ball"] else "their budgets"
    whole = ", and keeps whole numbers whole" if threat["whole"] else ""
    moving = f"{len(threat['columns']):,} of {counted(count, 'column')}"
    return f"The threat may change {moving}, within {limit}{whole}."


def _attacks(model: Results) -> str:
    overturned = model["refuted"] - (model["rows"] - model["correct"])
    undecided = model["rows"] - model["proved"] - model["refuted"]
    return (
        f"The model's accuracy on the unchanged rows is {about(model['accuracy'])}. Attacks "
        f"overturn {overturned:,} of its {counted(model['correct'], 'right answer')}, and leave "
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


def _evasion_of_weakest(model: Results) -> list[str]:
    name, weakest = weakest_class(model)
    if len(model["classes"]) == 1 or weakest["proved"] == weakest["rows"]:
        return []
    text = f"The model is weakest on {_class(name)}, where"
    correct = weakest["correct"]
    if correct == 0:
        return [f"{text} it gives no right answer at all."]
    overturned = weakest["refuted"] - (weakest["rows"] - correct)
    answers = f"its {counted(correct, 'right answer')}"
    if overturned == correct:
        return [f"{text} {'every one of ' * (correct > 1)}{answers} can be evaded."]
    return [f"{text} the evasion rate of {answers} is {evasion(weakest)}."]


def _thresholds(results: Results) -> list[str]:
    models = results["models"]
    own = models[results["subject"]].get("threshold")
    sentences = [] if own is None else [f"The model {_cut_off(own)}."]
    if results["baseline"] is None:
        return sentences
    other = models[BASELINE]["threshold"]
    if other is not None and other == own:
        return [f"The model {_cut_off(own)}, and so does the baseline."]
    if other is not None:
        sentences.append(f"The baseline {_cut_off(other)}.")
    elif own is not None:
        sentences.append("The baseline decides by its own rule.")
    return sentences


def _cut_off(threshold: Results) -> str:
    name = threshold["class"][:40]
    return f"answers {name!r} where its probability is at least {threshold['probability']:g}"


def against_baseline(results: Results) -> list[str]:
    difference = results["baseline"]
    if difference is None:
        return []
    return [
        f"Against the baseline, on the same rows, {_changes(difference)}.",
        f"On new rows the astuteness changes by {change_interval(difference)} points, with "
        f"{results['confidence']:.0%} confidence.",
        *_changes_by_class(results, difference),
    ]


def gain(results: Results, name: str) -> list[str]:
    """What a robust booster would gain in the place of the user's model, and at what cost."""
    difference = results["gains"][name]
    return [
        f"With {name!r} in your model's place, {_changes(difference)}.",
        *_changes_by_class(results, difference),
    ]


def _changes(difference: Results) -> str:
    return (
        f"the astuteness changes by {change(difference, ' points')}, and the accuracy by "
        f"{exact_points(difference['accuracy'])} points"
    )


def _changes_by_class(results: Results, difference: Results) -> list[str]:
    """For the subject's weakest class, and for the one that loses most."""
    classes = difference["classes"]
    names = [weakest_class(results["models"][results["subject"]])[0]] if len(classes) > 1 else []
    losing = _losing_most(difference)
    if names and losing not in names and classes[losing]["astuteness_lower"] < 0:
        names.append(losing)
    return [f"On {_class(name)} {_changes(classes[name])}." for name in names]


def _losing_most(difference: Results) -> str:
    classes = difference["classes"]
    return min(classes, key=lambda name: classes[name]["astuteness_lower"])


def gate(results: Results) -> list[str]:
    """The outcome, then a sentence for each limit, then what those limits do not see."""
    settings = results["gate"]
    if settings is None:
        return []
    outcome = "passes" if settings["passed"] else "fails"
    checks = [_check(results, check) for check in settings["checks"]]
    return [f"The gate {outcome}.", *checks, *blind_spots(results)]


def _check(results: Results, check: Results) -> str:
    name = check["class"]
    where = "all rows together" if name is None else _class(name)
    text = f"{'Passed' if check['passed'] else 'Failed'} for {where}:"
    limit = f"{100 * check['limit']:.10g}"
    if check["kind"] == "min_astuteness":
        part = part_of(results["models"][results["subject"]], name)
        share = (about if is_exact(part) else at_least)(part["astuteness_lower"])
        return f"{text} {_proved_rows(part)} ({share}), and the minimum is {limit}%."
    part = part_of(results["baseline"], name)
    allowed = f"The limit is {limit} {'point' if limit == '1' else 'points'}."
    if check["value"] <= 0:
        return f"{text} the astuteness is not below the baseline's. {allowed}"
    if part["astuteness_lower"] == part["astuteness_upper"]:
        size = about(check["value"]).rstrip("%")
        return f"{text} the astuteness is {size} points below the baseline's. {allowed}"
    size = at_most(check["value"]).rstrip("%")
    return (
        f"{text} since rows are undecided, the astuteness may be {size} points below the "
        f"baseline's. {allowed}"
    )


def _proved_rows(part: Results) -> str:
    verb = "is" if 1 in (part["proved"], part["rows"]) else "are"
    return f"{part['proved']:,} of {counted(part['rows'], 'row')} {verb} proved"


def blind_spots(results: Results) -> list[str]:
    """For a gate that passes: the worst class that only a limit on all rows covers."""
    settings = results["gate"]
    if settings is None or not settings["passed"]:
        return []
    sentences = []
    minimum = _limits(settings, "min_astuteness")
    name, weakest = weakest_class(results["models"][results["subject"]])
    if name not in minimum and weakest["astuteness_lower"] < _FAR_BELOW * minimum.get(None, 0):
        sentences.append(
            f"But no minimum is set for {_class(name)}, where {_proved_rows(weakest)}. Set one "
            f"with --min-astuteness {_as_argument(minimum | {name: 0.5})}."
        )
    max_drop = _limits(settings, "max_drop")
    if None in max_drop:
        name = _losing_most(results["baseline"])
        part = part_of(results["baseline"], name)
        if name not in max_drop and -part["astuteness_lower"] > max_drop[None]:
            sentences.append(
                f"But no limit is set for {_class(name)}, whose astuteness changes by "
                f"{change(part, ' points')}. Set one with "
                f"--max-drop {_as_argument(max_drop | {name: max_drop[None]})}."
            )
    return sentences


def _limits(settings: Results, kind: str) -> Limits:
    return {check["class"]: check["limit"] for check in settings["checks"] if check["kind"] == kind}


def _as_argument(limits: Limits) -> str:
    pairs = []
    for name, share in limits.items():
        key = ALL_ROWS if name is None else name
        pairs.append(f"{key if key.isalnum() else json.dumps(key, ensure_ascii=False)}: {share:g}")
    return shlex.quote(f"{{{', '.join(pairs)}}}")


def obstacles(results: Results) -> list[str]:
    """For each model beside the subject that was only attacked, why."""
    return [
        f"What stops our proof for {name!r}: {model['obstacle'].rstrip('.')}."
        for name, model in results["models"].items()
        if model["obstacle"] and name != results["subject"]
    ]


def best_column(results: Results) -> list[str]:
    """The column that gains most from being fixed, on all rows and on the weakest class."""
    model = results["models"][results["subject"]]
    names = [None, weakest_class(model)[0]] if len(model["classes"]) > 1 else [None]
    sentences = []
    for name in names:
        columns = results["hardening"]["columns"]
        parts = {entry["column"]: part_of(entry, name) for entry in columns}
        best = max(parts, key=lambda column: parts[column]["proved"], default=None)
        if best is not None and parts[best]["proved"] > part_of(model, name)["proved"]:
            sentences.append(
                f"For {'all rows' if name is None else _class(name)}, the best column to harden "
                f"is {best!r}: with it fixed, the astuteness would be {astuteness(parts[best])}."
            )
    return sentences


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
