"""The recipes that train an ordinary module, with their shipped configs, on generated images."""

from pathlib import Path

import _cifar
import _classifier
import bracket
import certified_training
import pytest
import smoothing
import torch
from _cli import run
from PIL import Image

from lightning_robust import load_results
from tests.tracking.stores import new_store

CONFIGS = Path(bracket.__file__).parent / "configs"
TINY = "--channels [4,8] --hidden 16 --epochs 3 --batch-size 32 --jitter 0 --split test"


def start(recipe, flags, config=None):
    return run(
        recipe.main,
        ["--config", str(config or CONFIGS / f"{recipe.__name__}.yaml"), *flags.split()],
    )


@pytest.mark.slow
def test_each_verifier_is_a_run_and_proves_at_least_as_much(bars):
    found = start(bracket, bars + "--epochs 2 --every 21 --points 2 --radius 0.1 --time-budget 20")
    runs = load_results("bracket").set_index("run_name")["test/astuteness_lower"]
    assert {method: runs[method] for method in found} == {m: v.lower for m, v in found.items()}
    assert runs["intervals"] < runs["linear"] <= runs["branch"]
    assert Path("outputs/bracket.png").exists()


@pytest.fixture
def colours():
    """CIFAR-10's folders, in which each class has a colour of its own."""
    for split, count in (("train", 20), ("test", 2)):
        for label, name in enumerate(_cifar.CLASSES):
            Path(split, name).mkdir(parents=True)
            colour = (255 * (label % 2), 127 * (label // 2 % 3), 255 * (label // 6))
            for number in range(count):
                Image.new("RGB", (32, 32), colour).save(Path(split, name, f"{number}.png"))
    return "--data-dir . "


@pytest.mark.slow
@pytest.mark.parametrize(
    "config", sorted(CONFIGS.glob("certified_training*")), ids=lambda p: p.stem
)
def test_certified_training(request, config):
    new_store()
    flags = request.getfixturevalue("colours" if "cifar" in config.stem else "bars")
    flags += f"{TINY} --radius 0.05 --verifier linear"
    if "mtl-ibp" in config.read_text():
        flags += " --network small --attack-steps 1 --averaged-epochs 1 --learning-rate 0.02"
        flags += (
            " --examples 20 --epochs 8" if "cifar" in config.stem else " --examples 20 --epochs 1"
        )
    found = start(certified_training, flags, config)
    assert load_results("certified-training")["test/astuteness_lower"].item() == found.lower > 0.8


def test_cnn7_has_the_literatures_size():
    net = _classifier.cnn7((3, 32, 32))
    convolutions = 9 * (3 * 64 + 64 * 64 + 64 * 128 + 2 * 128 * 128)
    assert sum(w.numel() for w in net.parameters() if w.ndim > 1) == convolutions + 512 * (
        2**15 + 10
    )
    assert net(torch.zeros(2, 3, 32, 32)).shape == (2, 10)


def test_cifar_is_shuffled_with_its_labels(colours):
    x, y = _cifar.load_cifar(".")[0].tensors
    assert torch.equal(x[:, 0, 5, 7], y % 2.0)
    assert not torch.equal(y, y.sort().values)
    with pytest.raises(FileNotFoundError, match="holds no PNG"):
        _cifar.load_cifar("test")


def test_cifar_images_are_shifted_by_two_pixels_at_most_and_mirrored():
    torch.manual_seed(0)
    places = torch.stack(torch.meshgrid(torch.arange(32.0), torch.arange(32.0), indexing="ij"))
    moved = _cifar.cropped_and_flipped(places.expand(200, 2, 32, 32))
    assert moved[:, 0, 10, 10].unique().tolist() == [8, 9, 10, 11, 12]
    assert moved[:, 1, 10, 10].unique().tolist() == [8, 9, 10, 11, 12, 19, 20, 21, 22, 23]


@pytest.mark.slow
def test_smoothing(bars):
    found = start(smoothing, f"{bars} {TINY} --every 10 --samples 1000")
    assert load_results("smoothing")["test/astuteness_lower"].item() == found.lower > 0.8


@pytest.mark.slow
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
