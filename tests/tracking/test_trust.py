"""No file grants itself trust, or runs code. Each planted payload only makes a file, `ran`."""

import io
import json
import sys
import zipfile
from pathlib import Path

import pytest
import torch
from pytorch_lightning.core import saving
from sklearn.tree import DecisionTreeClassifier
from torch import nn

from lightning_robust import EstimatorModule, KNNModule
from lightning_robust.tracking.programs import PROGRAM, Program, save_network
from lightning_robust.trainer.checkpoints import CheckpointedModule

PAYLOAD = "open('ran', 'w').close()"


class OwnTree(DecisionTreeClassifier):
    pass


class Grants(CheckpointedModule):
    def __init__(self, allow_code_execution=False):
        super().__init__()
        self.weight = nn.Parameter(torch.zeros(()))
        self.allowed = allow_code_execution


def edited(module, **entries):
    module.save("model.ckpt")
    checkpoint = torch.load("model.ckpt", weights_only=True)
    for key, value in entries.items():
        checkpoint[key] = checkpoint.get(key, {}) | value if isinstance(value, dict) else value
    torch.save(checkpoint, "model.ckpt")
    return "model.ckpt"


OWN = f"{__name__}.OwnTree"


@pytest.mark.parametrize(
    "entries",
    [
        {"hyper_parameters": {"trusted": [OWN]}},
        {"hparams": {"trusted": [OWN]}},
        {"hyper_parameters": {OWN: 1}, "hparams_name": "trusted"},
    ],
)
def test_only_the_caller_grants_trust(entries):
    path = edited(EstimatorModule(OwnTree(), trusted=[OWN]).fit([[0], [1]], [0, 1]), **entries)
    with pytest.raises(ValueError, match="If you trust the file"):
        EstimatorModule.load_from_checkpoint(path)
    assert EstimatorModule.load_from_checkpoint(path, trusted=[OWN]).predict([[1]]).tolist() == [1]


def test_that_holds_for_any_module_and_any_such_argument():
    path = edited(Grants(), hyper_parameters={"allow_code_execution": True})
    assert not Grants.load_from_checkpoint(path).allowed
    assert Grants.load_from_checkpoint(path, allow_code_execution=True).allowed


@pytest.mark.parametrize(
    "instantiator", ["planted.make", "pytorch_lightning.cli.instantiate_module"]
)
def test_a_checkpoint_imports_nothing(instantiator, monkeypatch):
    Path("planted.py").write_text(PAYLOAD)
    monkeypatch.syspath_prepend(".")
    monkeypatch.delitem(sys.modules, "planted", raising=False)
    # Lightning 2.6.0 has neither of these checks.
    monkeypatch.setattr(saving, "_ALLOWED_INSTANTIATORS", {instantiator}, raising=False)
    monkeypatch.setattr(saving, "_is_imported_subclass", lambda *_: True, raising=False)
    names = {"_instantiator": instantiator, "_class_path": "planted.Module"}
    path = edited(KNNModule().fit([[0], [1]], [0, 1]), hyper_parameters=names)
    assert KNNModule.load_from_checkpoint(path).predict([[1]]).tolist() == [1]
    assert not Path("ran").exists()


class Varied(nn.Module):
    """It has an operation with text, a nested graph, and a size that depends on the data."""

    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.eye(2))

    def forward(self, x):
        with torch.autocast("cpu", enabled=False):
            x = torch.einsum("...i,ij->...j", x, self.weight).clamp(max=torch.inf)
        return x + x[x > 100].sum()


@pytest.fixture(scope="module")
def members(tmp_path_factory):
    folder = tmp_path_factory.mktemp("program")
    save_network(Varied(), torch.ones(2, 2), folder)
    with zipfile.ZipFile(folder / PROGRAM) as archive:
        return {name.split("/", 1)[-1]: archive.read(name) for name in archive.namelist()}


def loaded(members):
    with zipfile.ZipFile(PROGRAM, "w") as archive:
        for name, content in members.items():
            archive.writestr(FOLDER + name, content)
    return Program(Path())


class Runs:
    def __reduce__(self):
        return exec, (PAYLOAD,)


def pickled():
    file = io.BytesIO()
    torch.save(Runs(), file)
    return file.getvalue()


CONSTANTS = "data/constants/model_constants_config.json"
FOLDER, GRAPH = "network/", "models/model.json"
if torch.__version__ < "2.8":
    FOLDER, GRAPH = "", "serialized_exported_program.json"


@pytest.mark.skipif(not FOLDER, reason="the older layout has no guards")
def test_a_program_runs_without_the_guards_in_its_file(members):
    graph = json.loads(members[GRAPH]) | {"guards_code": [f"{PAYLOAD} is None"]}
    x = torch.rand(3, 2)
    assert torch.equal(loaded(members | {GRAPH: json.dumps(graph)})(x), x)
    assert not Path("ran").exists()


@pytest.mark.parametrize(
    ("name", "old", "new"),
    [
        ("data/sample_inputs/model.pt", None, None),
        ("data/weights/model.pt", None, None),
        ("serialized_state_dict.pt", None, None),
        ("data/constants/opaque_obj_0", None, None),
        ("data/aotinductor/model/model.so", None, None),
        (CONSTANTS, '"use_pickle": false', '"use_pickle": true'),
        (GRAPH, "torch.ops.aten.sum.default", "torch.load"),
        (GRAPH, "torch.ops.aten.sum.default", "torch.ops.aten.from_file.default"),
        (GRAPH, '"expr_str": "', f'"expr_str": "{PAYLOAD} or '),
        (GRAPH, '"weights"]', f'"weights={PAYLOAD}"]'),
        (GRAPH, "builtins.dict", "collections.defaultdict"),
    ],
)
def test_a_program_that_could_run_code_is_refused(members, name, old, new):
    if old is not None and name not in members:
        pytest.skip("an older layout")
    content = pickled() if old is None else members[name].decode().replace(old, new)
    with pytest.raises(ValueError, match="could run code"):
        loaded(members | {name: content})
    assert not Path("ran").exists()
