import html.parser
import inspect
import json
import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pandas as pd
import pytest
import skops.io
from sklearn.linear_model import LogisticRegression
from sklearn.tree import DecisionTreeClassifier

from lightning_robust import audit, cli
from lightning_robust.workflows.runs import load_results
from tests.auditing.loans import THREAT, astute, fitted, loans
from tests.tracking.stores import new_store

FIXTURES = Path(__file__).parent / "fixtures"
FRAME, TREE = loans(), fitted(DecisionTreeClassifier(max_depth=4, random_state=0))
OWN = "audit test.csv --label outcome --model tree.skops --threat threat.yaml --out report"


@pytest.fixture
def files():
    FRAME.to_csv("test.csv", index=False)
    skops.io.dump(TREE, "tree.skops")
    Path("threat.yaml").write_text(THREAT)


def run(line):
    return cli.main([*line.split(), *["--track", "false"] * line.startswith("audit")])


def written(folder="report"):
    return json.loads(Path(folder, "report.json").read_text())


@pytest.mark.slow
def test_help_imports_nothing_slow_and_has_a_flag_for_each_argument():
    command = [sys.executable, "-X", "importtime", "-m", "lightning_robust", "audit", "--help"]
    done = subprocess.run(command, capture_output=True, text=True, cwd=Path(__file__).parents[1])
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "jsonargparse" in imported
    assert not imported & {"torch", "numpy", "pandas", "sklearn", "mlflow"}
    for name in inspect.signature(audit).parameters.keys() - {"data", "logger"}:
        assert f"--{name.replace('_', '-')}" in done.stdout


@pytest.mark.slow
def test_the_gate_passes_at_the_proved_share_and_fails_just_above_it(files, capsys):
    share = astute(TREE.predict, FRAME.drop(columns="outcome"), FRAME.outcome).mean()
    assert run(f"{OWN} --min-astuteness {share}") == 0
    passed, shown = written(), capsys.readouterr()
    assert run(f"{OWN} --min-astuteness {share + 1e-9}") == 1
    assert "The gate fails" in capsys.readouterr().out
    assert passed["models"]["model"]["astuteness_lower"] == share
    assert written() | {"gate": passed["gate"]} == passed
    assert shown.out.startswith("Your model is proved right on")
    assert len(shown.out.splitlines()) < 40
    assert all(line.startswith("Auditing, after") for line in shown.err.splitlines())


def kinds(value, path=()):
    """The type of each value in a JSON document, by its path."""
    if isinstance(value, list):
        value = dict(enumerate(value[:1]))
    if not isinstance(value, dict):
        return {(path, type(value))}
    return {kind for key, part in value.items() for kind in kinds(part, (*path, key))}


@pytest.mark.slow
def test_the_json_keeps_every_field_of_every_format(files):
    FRAME.assign(id=range(60)).to_csv("test.csv", index=False)
    line = f"{OWN} --min-astuteness 0.5 --threshold 0.4 --baseline tree.skops --max-drop 0"
    assert run(line) == 0
    now = written()
    assert now["format"] == 2
    for version in (1, 2):
        stored = json.loads((FIXTURES / f"report_v{version}.json").read_text())
        assert stored["format"] == version
        assert kinds(stored) <= kinds(now)
    assert (now["rows"], now["features"]) == (60, list(FRAME)[:-1])


def test_a_gate_for_a_class_is_read_as_the_report_prints_it(seen):
    assert cli.main(["audit", "t.csv", "--min-astuteness", "{all: 0.9, Yes: 0.5, 010: 1}"]) == 130
    assert seen["min_astuteness"] == {"all": 0.9, "Yes": 0.5, "010": 1}
    Path("c.yaml").write_text("max_drop:\n  No: 0.01\n")
    assert run("audit t.csv --config c.yaml") == 130
    assert seen["max_drop"] == {"No": 0.01}


@pytest.fixture
def seen(monkeypatch):
    """The arguments that the command last gave to `audit`, which does not run."""

    def record(**given):
        arguments.update(given)
        raise KeyboardInterrupt

    arguments = {}
    record.__signature__, record.__doc__ = inspect.signature(audit), audit.__doc__
    monkeypatch.setattr(cli, "audit", record)
    return arguments


def test_the_command_and_the_function_have_one_set_of_defaults(seen):
    assert cli.main(["audit", "t.csv"]) == 130
    for name, parameter in inspect.signature(audit).parameters.items():
        if name not in ("data", "logger"):
            default = parameter.default
            assert seen[name] == (list(default) if isinstance(default, tuple) else default)
    assert {"forest", "boosted", "linear", "constant", "knn", "network"} <= set(seen["models"])
    assert seen["categories"] is seen["fill_missing"] is True


def test_a_flag_overrides_the_config(seen):
    Path("settings.yaml").write_text(
        "min_astuteness: 0.5\nk: 9\ndrop_missing: yes\nradius: 1e-3\nsheet: null\nfirst_index: 0\n"
    )
    line = "audit t.csv --config settings.yaml --k 3 --label -1 --header false --ignore zip"
    assert run(f"{line} --allow-code-execution --decimal ,") == 130
    assert seen["drop_missing"] is seen["allow_code_execution"] is True
    assert (seen["label"], seen["header"], seen["ignore"]) == ("-1", False, ["zip"])
    assert (seen["k"], seen["min_astuteness"], seen["radius"]) == (3, 0.5, 0.001)
    assert (seen["sheet"], seen["first_index"], seen["decimal"]) == (None, 0, ",")


@pytest.mark.parametrize("word", ["no", "true", "010", "1e3", "1.50", "1_000", "12:30", "a:b"])
def test_yaml_turns_no_name_into_a_boolean_or_a_number(seen, word):
    flags = {"label": word, "sheet": word, "experiment": word, "ignore": word}
    flags["classes"] = f"[{word}, '{word}', null]"
    Path("c.yaml").write_text("".join(f"{name}: {value}\n" for name, value in flags.items()))
    for words in ([f"--{name}={value}" for name, value in flags.items()], ["--config", "c.yaml"]):
        seen.clear()
        cli.main(["audit", "t.csv", *words])
        assert seen["label"] == seen["sheet"] == seen["experiment"] == word
        assert (seen["ignore"], seen["classes"]) == ([word], [word, word, "null"])


def test_the_advice_on_classes_works_as_it_is_printed(capsys):
    frame = pd.DataFrame({"a": range(10), "y": ["no"] * 5 + ["yes, late"] * 5})
    frame.to_csv("t.csv", index=False)
    skops.io.dump(DecisionTreeClassifier().fit(frame[["a"]], [0] * 5 + [1] * 5), "m.skops")
    line = "audit t.csv --label y --model m.skops --radius 0.01 --track false"
    assert run(line) == 2
    advice = re.search(r"If 0 is 'no', 1 is 'yes, late', pass (.*) \(", capsys.readouterr().err)
    assert cli.main([*line.split(), *shlex.split(advice[1])]) == 0
    assert written("outputs/audit")["models"]["model"]["accuracy"] == 1


def test_the_input_is_not_replaced_and_no_work_begins(seen, capsys):
    FRAME.to_csv("rows.csv")
    before = Path("rows.csv").read_bytes()
    assert run("audit rows.csv --label outcome --out .") == 2
    assert "would replace rows.csv" in capsys.readouterr().err
    assert (seen, Path("rows.csv").read_bytes(), os.listdir()) == ({}, before, ["rows.csv"])


@pytest.mark.parametrize(("given", "expected"), [(None, "true"), ("false", "false")])
def test_telemetry_is_off_before_a_users_module_is_imported(seen, monkeypatch, given, expected):
    monkeypatch.setenv("MLFLOW_DISABLE_TELEMETRY", given or "")
    if given is None:
        monkeypatch.delenv("MLFLOW_DISABLE_TELEMETRY")
    run("audit t.csv --track false")
    assert os.environ["MLFLOW_DISABLE_TELEMETRY"] == expected


def test_a_file_without_a_header_takes_its_threat_by_position():
    FRAME.to_csv("t.csv", index=False, header=False)
    Path("t.yaml").write_text("0: 2\n3: {one_of: [yes, no]}\n")
    assert run("audit t.csv --header false --label -1 --threat t.yaml --models linear") == 0
    report = written("outputs/audit")
    assert (report["rows"], list(report["threat"]["columns"])) == (60, ["0", "3"])
    assert list(report["models"]) == ["linear", "constant"]


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("audit nothing.csv --label a", "nothing.csv"),
        ("audit test.csv --label sort", "no header names a column 'sort'"),
        (f"{OWN} --out test.csv/report", "cannot write the report"),
        (f"{OWN} --models tree", "models must list"),
        (f"{OWN} --model=other.skops", "--model is given twice. To compare"),
        (f"{OWN} --min-astuteness 0.9 --min_astuteness 0", "given twice"),
        (f"{OWN} --min-astuteness {{bad:0.5}}", "such as '{Yes: 0.5}'"),
        (f"{OWN} --min-astuteness 50%", "a share from 0 to 1"),
        ("demo --radius -1", "radius"),
        ("ui", "there are no runs"),
    ],
)
def test_an_error_is_one_message_and_the_status_2(files, capsys, line, cause):
    assert run(line) == 2
    error = capsys.readouterr().err
    assert error.startswith("error: ")
    assert cause in error


def test_a_crash_is_never_taken_for_a_failed_gate(files, capsys, monkeypatch):
    monkeypatch.setattr("lightning_robust.auditing.steps.ceiling", lambda *_, **__: 1 / 0)
    assert run(OWN) == 2
    assert "ZeroDivisionError" in capsys.readouterr().err


class Page(html.parser.HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.attributes, self.text = set(), [], ""
        self.feed(Path(path).read_text(encoding="utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.attributes += attributes

    def handle_data(self, data):
        self.text += data


def test_users_text_stays_text_in_a_page_that_fetches_nothing():
    column, label, name = "<script>a()</script>", '"><iframe src=x>', "<u>$\\x$"
    frame = FRAME[["months", "outcome"]].replace("bad", label).rename(columns={"months": column})
    frame.index = [f"<s onclick=b>{row}" for row in frame.index]
    model = LogisticRegression().fit(frame[[column]], frame.outcome)
    audit(frame, "outcome", model={name: model}, threat={column: 2}, logger=False).save("report")
    page = Page("report/report.html")
    assert all(text in page.text for text in (column, label, name, "<s onclick=b>"))
    assert not page.tags & {"script", "iframe", "u", "s", "link"}
    links = [value for key, value in page.attributes if key in ("src", "href")]
    assert [link[:10] for link in links] == ["data:image"]


@pytest.mark.slow
def test_the_demo_certifies_the_drawn_vote_quietly_and_the_ui_opens_its_store(capfd, monkeypatch):
    new_store()
    assert run("demo --epochs 2") == 0
    shown = capfd.readouterr()
    assert "drawn" in shown.out
    assert "GPU available" not in shown.out + shown.err
    assert load_results("demo").status.tolist() == ["FINISHED"]

    def serve(command, env):
        started.extend(command)
        return subprocess.CompletedProcess(command, 0)

    started = []
    monkeypatch.setattr(subprocess, "run", serve)
    assert run("ui --port 5055") == 0
    assert {f"sqlite:///{Path('mlruns/mlflow.db').resolve().as_posix()}", "5055"} <= set(started)
