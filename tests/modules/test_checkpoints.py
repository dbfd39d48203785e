import io
from pathlib import Path

import numpy as np
import pytest
import pytorch_lightning as pl
import torch
from pytorch_lightning.demos.boring_classes import BoringModel

from lightning_robust.trainer.checkpoints import CheckpointedModule


class Small(CheckpointedModule, BoringModel):
    def __init__(self, width=1):
        super().__init__()
        self.save_hyperparameters()


class Other(CheckpointedModule):
    def __init__(self, required):
        super().__init__()


class Trap:
    def __reduce__(self):
        return Path.touch, (Path("sprung"),)


def edited(**changes):
    Small().save("m.ckpt")
    torch.save(torch.load("m.ckpt") | changes, "m.ckpt")
    return "m.ckpt"


def trainer():
    return pl.Trainer(max_steps=1, barebones=True)


def test_save_and_a_trainer_both_write_a_checkpoint_that_loads():
    module, fitter = Small(width=3), trainer()
    fitter.fit(module)
    fitter.save_checkpoint("trainer.ckpt")
    module.save("new/own.ckpt")
    for source in ("trainer.ckpt", "new/own.ckpt", io.BytesIO(Path("new/own.ckpt").read_bytes())):
        loaded = Small.load_from_checkpoint(source)
        assert loaded.hparams.width == 3
        assert torch.equal(loaded.layer.weight, module.layer.weight)


def test_a_subclass_loads_its_parents_checkpoint_and_another_kind_does_not():
    class Mine(Small):
        pass

    assert isinstance(Mine.load_from_checkpoint(edited()), Mine)
    with pytest.raises(ValueError, match="holds a Small, not a Other"):
        Other.load_from_checkpoint(edited())


def test_a_newer_format_is_refused_also_by_a_trainer():
    path = edited(lightning_robust={"format": 2})
    with pytest.raises(ValueError, match="newer format 2"):
        Small.load_from_checkpoint(path)
    with pytest.raises(ValueError, match="newer format 2"):
        trainer().test(Small(), ckpt_path=path)


def test_a_cut_anywhere_is_a_clear_error():
    whole = Path(edited()).read_bytes()
    for length in range(0, len(whole), 41):
        Path("cut.ckpt").write_bytes(whole[:length])
        with pytest.raises(ValueError, match=r"cut\.ckpt is .*damaged"):
            Small.load_from_checkpoint("cut.ckpt")


@pytest.mark.parametrize("content", [torch.zeros(2), {"state_dict": {}}, {"lightning_robust": 1}])
def test_a_foreign_file_is_refused(content):
    torch.save(content, "m.ckpt")
    with pytest.raises(ValueError, match="not written by a lightning_robust module"):
        Small.load_from_checkpoint("m.ckpt")


def test_code_is_never_unpickled_even_on_request():
    with pytest.raises(ValueError, match="pickled code"):
        Small.load_from_checkpoint(edited(extra=Trap()), weights_only=False)
    assert not Path("sprung").exists()


@pytest.mark.parametrize("width", [np.float64(1), Path("a"), torch.nn.ReLU()])
def test_a_save_that_would_not_load_fails_and_keeps_the_old_file(width):
    Small(width=5).save("m.ckpt")
    with pytest.raises(ValueError, match="would not load"):
        Small(width).save("m.ckpt")
    assert Small.load_from_checkpoint("m.ckpt").hparams.width == 5
    assert [path.name for path in Path().iterdir()] == ["m.ckpt"]
