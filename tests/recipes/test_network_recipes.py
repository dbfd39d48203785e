"""The recipes that train an ordinary module, with their shipped configs, on generated images."""

from pathlib import Path

import bracket
import certified_training
import pytest
import smoothing
from _cli import run

from lightning_robust import load_results

CONFIGS = Path(bracket.__file__).parent / "configs"
TINY = "--channels [4,8] --hidden 16 --epochs 3 --batch-size 32 --jitter 0 --split test"


def start(recipe, flags, config=None):
    return run(
        recipe.main,
        ["--config", str(config or CONFIGS / f"{recipe.__name__}.yaml"), *flags.split()],
    )


def test_each_verifier_is_a_run_and_proves_at_least_as_much(bars):
    found = start(bracket, bars + "--epochs 2 --every 21 --points 2 --radius 0.1 --time-budget 20")
    runs = load_results("bracket").set_index("run_name")["test/astuteness_lower"]
    assert {method: runs[method] for method in found} == {m: v.lower for m, v in found.items()}
    assert runs["intervals"] < runs["linear"] <= runs["branch"]
    assert Path("outputs/bracket.png").exists()


@pytest.mark.parametrize(
    "config", sorted(CONFIGS.glob("certified_training*")), ids=lambda p: p.stem
)
def test_certified_training(bars, config):
    found = start(certified_training, f"{bars} {TINY} --radius 0.05 --verifier linear", config)
    assert load_results("certified-training")["test/astuteness_lower"].item() == found.lower > 0.8


def test_smoothing(bars):
    found = start(smoothing, f"{bars} {TINY} --every 10 --samples 1000")
    assert load_results("smoothing")["test/astuteness_lower"].item() == found.lower > 0.8


def test_a_tiny_backbone_ends_with_a_certificate(bars):
    transformers = pytest.importorskip("transformers")
    import backbone

    shape = {"embedding_size": 8, "hidden_sizes": [16, 32], "depths": [1, 1], "layer_type": "basic"}
    transformers.ResNetModel(transformers.ResNetConfig(**shape)).save_pretrained("tiny")
    flags = "--backbone tiny --train-size 1000 --held-out-size 40 --epochs 6 --batch-size 32 "
    certificate = start(
        backbone, bars + flags + "--learning-rate 0.01 --sigma 0.25 --radius 0.1 --samples 200"
    )
    assert (
        load_results("backbone")["certificate/worst_case/bound"].item() == certificate.bound < 0.9
    )
