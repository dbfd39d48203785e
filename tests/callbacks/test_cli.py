from pathlib import Path

import pytest
from lightning.pytorch.cli import LightningCLI as UnifiedCLI
from pytorch_lightning.cli import LightningCLI

from tests.callbacks.users import Classifier, UnifiedClassifier, loader, small_problem

CONFIG = """
trainer:
  accelerator: cpu
  max_epochs: 1
  logger: false
  enable_checkpointing: false
  enable_progress_bar: false
  callbacks:
    - class_path: lightning_robust.AdversarialTraining
      init_args:
        attack:
          class_path: lightning_robust.PGD
          init_args: {threat: {norm: linf, radius: 0.1, bounds: [0, 1]}, steps: 2}
        warmup_epochs: 1
    - class_path: lightning_robust.AttackCallback
      init_args:
        normalized: [[0, 0, 0, 0], 1]
        attack: %s
"""
THREAT = "{norm: l2, radius: 0.2}"
NAMED = f"""
          pgd: {{class_path: lightning_robust.PGD, init_args: {{threat: {THREAT}}}}}
          apgd:
            class_path: lightning_robust.TorchAttack
            init_args: {{threat: {THREAT}, attack: APGD}}
            dict_kwargs: {{steps: 3}}
"""


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:LightningCLI's args")
@pytest.mark.parametrize(
    ("cli", "attack", "key"),
    [
        (LightningCLI, THREAT, "val/astuteness_upper"),
        (
            LightningCLI,
            f"{{class_path: lightning_robust.Threat, init_args: {THREAT}}}",
            "val/astuteness_upper",
        ),
        (
            LightningCLI,
            f"{{class_path: PGD, init_args: {{threat: {THREAT}}}}}",
            "val/astuteness_upper",
        ),
        (LightningCLI, NAMED, "val/apgd/astuteness_upper"),
        (UnifiedCLI, f"{{default: {THREAT}}}", "val/default/astuteness_upper"),
    ],
    ids=["threat", "threat by class", "attack", "named", "unified"],
)
def test_both_callbacks_come_from_yaml(cli, attack, key):
    net, x, y = small_problem()

    class Model(Classifier if cli is LightningCLI else UnifiedClassifier):
        def __init__(self):
            super().__init__(net)

    Path("given.yaml").write_text(CONFIG % attack)
    made = cli(Model, args=["--config", "given.yaml"], run=False, seed_everything_default=False)
    made.trainer.fit(made.model, loader(x, y), loader(x, y))
    assert (made.model.batches[0][0] - x).abs().max() == pytest.approx(0.1, abs=1e-6)
    assert 0 <= made.trainer.callback_metrics[key] <= made.trainer.callback_metrics["val/accuracy"]
    again = cli(Model, args=["--config", "config.yaml"], run=False, seed_everything_default=False)
    assert again.config.trainer.callbacks == made.config.trainer.callbacks
