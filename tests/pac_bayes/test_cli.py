from pathlib import Path

import pytest
from pytorch_lightning.cli import LightningCLI

from lightning_robust import Threat, certify
from tests import toys

COMMON = """
data:
  class_path: tests.toys.BlobsData
trainer:
  max_epochs: 2
  logger: false
  enable_progress_bar: false
  default_root_dir: {stage}
  callbacks: {callbacks}
"""
PRIOR = """
model:
  class_path: lightning_robust.PriorModule
  init_args:
    net: {class_path: torch.nn.Linear, init_args: {in_features: 4, out_features: 2}}
    variance: [1.0e-4, 1.0e-3]
    defense:
      class_path: lightning_robust.PGD
      init_args: {threat: {norm: linf, radius: 0.1}, steps: 2, noise: 0.01}
    optimizer: {class_path: torch.optim.SGD, init_args: {lr: 1.0}}
"""
POSTERIOR = """
model:
  class_path: lightning_robust.PosteriorModule
  init_args:
    prior: prior/checkpoints/epoch=1-step=12.ckpt
    net: {class_path: torch.nn.Linear, init_args: {in_features: 4, out_features: 2}}
    objective: worst_case
"""


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:LightningCLI's args")
def test_both_stages_run_from_yaml():
    for stage, model, callbacks in [
        ("prior", PRIOR, "[]"),
        ("posterior", POSTERIOR, "[lightning_robust.BoundLogger]"),
    ]:
        Path(f"{stage}.yaml").write_text(model + COMMON.format(stage=stage, callbacks=callbacks))
        cli = LightningCLI(args=["fit", "--config", f"{stage}.yaml"], seed_everything_default=False)
    (saved,) = Path("posterior").rglob("*.ckpt")
    loaded = type(cli.model).load_from_checkpoint(saved, net=toys.nn.Linear(4, 2))
    certificate = certify(loaded, toys.split(), draws=100, progress=False)
    assert (certificate.priors, certificate.threat) == (4, Threat("linf", 0.1))
    assert certificate.empirical < 0.2
