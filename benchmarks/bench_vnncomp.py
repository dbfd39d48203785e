"""Three benchmarks of VNN-COMP 2021, and a sample of each beside Marabou.

Each is a folder of github.com/stanleybak/vnncomp2021's `benchmarks/`, copied into `vnncomp/`. The
known answers are in `vnncomp/answers.csv`. Each instance's outcome goes to standard error.
"""

import csv
import shutil
import subprocess
import sysconfig
from collections import Counter
from functools import partial

import numpy as np
from harness import Job, Outcome, Row, Target, seconds

from lightning_robust import VnnlibResult, verify_vnnlib
from lightning_robust.exchange.expressions import Expression, expressions
from lightning_robust.exchange.instances import Instance, read_instances

SECONDS = 100
SAMPLE = 12
SAMPLE_SECONDS = 20
DECIDED = ("sat", "unsat")


def instances(name: str, job: Job, count: int | None = None) -> list[Instance]:
    """So many, spread evenly over the list."""
    [path] = (job.data_dir / "vnncomp" / name).glob("*instances.csv")
    listed = read_instances(path)
    places = np.linspace(0, len(listed), job.scaled(count or len(listed)), endpoint=False)
    return [listed[int(place)] for place in places]


def ours(instance: Instance, limit: float) -> VnnlibResult:
    result = verify_vnnlib(*instance.files, time_budget=min(limit, instance.seconds))
    print(instance.onnx, instance.vnnlib, repr(result), f"margin {result.margin:.3g}", flush=True)
    return result


def marabou(program: str, instance: Instance) -> str:
    """Its own command with its defaults, which use one core."""
    command = [program, *instance.files, "--verbosity", "0"]
    try:
        done = subprocess.run(command, capture_output=True, text=True, timeout=SAMPLE_SECONDS)
        answer = next((line for line in done.stdout.splitlines() if line in DECIDED), "error")
    except subprocess.TimeoutExpired:
        answer = "timeout"
    print(instance.onnx, instance.vnnlib, f"Marabou: {answer}", flush=True)
    return answer


def is_confirmed(instance: Instance, witness: np.ndarray) -> bool:
    """By onnxruntime alone, and by the file's assertions as they are written."""
    import onnxruntime

    network, vnnlib = instance.files
    session = onnxruntime.InferenceSession(str(network))
    [source] = session.get_inputs()
    shape = [side if isinstance(side, int) else 1 for side in source.shape]
    [outputs] = session.run(None, {source.name: witness.reshape(shape)})
    values = {f"X_{i}": x for i, x in enumerate(witness.tolist())}
    values |= {f"Y_{i}": y for i, y in enumerate(outputs.ravel().tolist())}

    def value(part: Expression) -> float:
        if part.word:
            return values[part.word] if part.word in values else float(part.word)
        operands = list(map(value, part.operands))
        if part.operator in ("<=", ">="):
            return operands == sorted(operands, reverse=part.operator == ">=")
        return {"assert": all, "and": all, "or": any}[part.operator](operands)

    return all(value(each) for each in expressions(vnnlib.read_text()) if each.operator == "assert")


def known_answers(chosen: list[Instance], job: Job) -> list[str | None]:
    with (job.data_dir / "vnncomp" / "answers.csv").open() as file:
        known = {(row["onnx"], row["vnnlib"]): row["answer"] for row in csv.DictReader(file)}
    return [known.get((each.onnx, each.vnnlib)) for each in chosen]


def contradictions(answers: list[str], others: list[str | None]) -> int:
    return sum(set(pair) == set(DECIDED) for pair in zip(answers, others, strict=True))


def are_right(chosen: list[Instance], results: list[VnnlibResult], job: Job) -> bool:
    pairs = zip(chosen, results, strict=True)
    confirmed = [is_confirmed(each, r.witness.numpy()) for each, r in pairs if r.answer == "sat"]
    answers = [result.answer for result in results]
    return all(confirmed) and not contradictions(answers, known_answers(chosen, job))


def tally(answers: list[str]) -> str:
    return ", ".join(f"{count} {answer}" for answer, count in Counter(answers).most_common())


def whole(name: str, job: Job) -> Outcome:
    chosen = instances(name, job)
    results = job.ours(lambda: [ours(each, SECONDS) for each in chosen])
    answers = [result.answer for result in results]
    job.figures["decided"] = sum(answer in DECIDED for answer in answers)
    return Outcome(f"{len(chosen)} instances", are_right(chosen, results, job), tally(answers))


def beside_marabou(name: str, job: Job) -> Outcome:
    """A timeout counts as its limit, on both sides."""
    chosen = instances(name, job, SAMPLE)
    results = job.ours(lambda: [ours(each, SAMPLE_SECONDS) for each in chosen])
    note = tally([result.answer for result in results])
    program = shutil.which("Marabou", path=sysconfig.get_path("scripts"))
    if program is None:
        note += "; maraboupy is not installed"
    else:
        theirs = job.baseline(lambda: [marabou(program, each) for each in chosen])
        wrong = contradictions(theirs, known_answers(chosen, job))
        note += f"; Marabou: {tally(theirs)}, of which {wrong} wrong"
    size = f"{len(chosen)} instances, {SAMPLE_SECONDS} s each"
    return Outcome(size, are_right(chosen, results, job), note)


def rows(name: str, decided: int, *targets: Target) -> list[Row]:
    needs = [f"vnncomp/{name}", "vnncomp/answers.csv"]
    goals = [Target(f"{decided} decided", "decided", at_least=decided), *targets]
    return [
        Row(f"vnncomp-{name}", f"VNN-COMP, {name}", partial(whole, name), goals, needs),
        Row(f"marabou-{name}", f"Beside Marabou, {name}", partial(beside_marabou, name), [], needs),
    ]


ROWS = [*rows("acasxu", 186, seconds(600)), *rows("mnistfc", 70), *rows("cifar10_resnet", 55)]
