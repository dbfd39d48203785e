import pytest
import torch
from torch import nn
from torch.nn.functional import cross_entropy

from lightning_robust import NoiseTraining
from lightning_robust.networks.calling.margins import margins_of
from lightning_robust.networks.training.losses import consistency_loss
from tests.callbacks.students import Student, fit, fragile_data, mlp, weights
from tests.callbacks.users import Classifier, loader


def test_noise_is_fresh_unclipped_and_in_raw_units(device):
    x, y = torch.zeros(1000, 2, 10), torch.zeros(1000, dtype=torch.long)
    module = Classifier(nn.Sequential(nn.Flatten(), mlp()))
    fit(
        module,
        NoiseTraining(0.5, normalized=(0, [1, 0.1])),
        loader(x, y, batch_size=500),
        max_epochs=2,
        accelerator=device.type,
        devices=1,
    )
    noise = torch.stack([batch[0] for batch in module.batches]).cpu()
    assert noise.std((0, 1, 3)).tolist() == pytest.approx([0.5, 5], rel=0.02)
    assert (noise.flatten(1).corrcoef() - torch.eye(4)).abs().max() < 0.05
    assert not x.any()


def test_with_consistency_the_step_descends_the_loss_of_two_noisy_copies():
    (x, y), inputs = fragile_data(64), []
    module = Student(mlp())
    module.net[0].register_forward_pre_hook(lambda layer, args: inputs.append(args[0]))
    fit(module, NoiseTraining(0.5, consistency=5), loader(x, y))
    copies = inputs[-2:]
    assert (copies[0] - copies[1]).std().item() == pytest.approx(0.5 * 2**0.5, rel=0.1)

    def loss(student, batch):
        margins = torch.stack([margins_of(student(copy), y) for copy in copies])
        return consistency_loss(margins, 5, 0.5).mean()

    fit(expected := Student(mlp(), loss), None, loader(x, y))
    torch.testing.assert_close(weights(module), weights(expected))


def test_plain_noise_works_with_any_step():
    module = Student(mlp(), lambda m, b: cross_entropy(m(b[0].sin()), b[1]))
    fit(module, NoiseTraining(0.5))
    fit(clean := Student(mlp(), module.loss), None)
    assert not torch.equal(weights(module), weights(clean))


@pytest.mark.parametrize("options", [{"sigma": 0}, {"sigma": "1"}, {"sigma": 1, "consistency": -1}])
def test_bad_settings_are_named(options):
    with pytest.raises(ValueError, match=[*options][-1]):
        NoiseTraining(**options)
