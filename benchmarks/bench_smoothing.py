"""The sequential test of smoothing, beside the standard 100,000 samples for each image."""

import sys
from bisect import bisect_left
from pathlib import Path

import torch
from harness import Job, Outcome, Row, Target
from scipy.stats import beta, binom, norm

from lightning_robust import SmoothedModule, Threat
from lightning_robust.search.model import Search

SIGMA, RADIUS, ALPHA, SAMPLES = 0.5, 1.0, 0.001, 100_000
CHECKPOINT = Path("outputs/smoothing.ckpt")
BATCH, CERTAIN = 500, 1e-6


def trained_network(job: Job):
    """The recipe's network, which is trained only if its checkpoint is missing."""
    sys.path.append(str(Path(__file__).parents[1] / "recipes"))
    import smoothing
    from _classifier import Classifier, batch_norm_cnn, mnist_split

    folder = str(job.data_dir / "mnist")
    if not CHECKPOINT.exists():
        smoothing.main(folder, checkpoint=CHECKPOINT)
    module = Classifier.load_from_checkpoint(CHECKPOINT, net=batch_norm_cnn((24, 48, 96), 192))
    return module.eval(), *mnist_split(folder, "test", round(20 / job.scale))[1]


@torch.no_grad()
def standard_procedure(net, image, label) -> bool:
    """Cohen et al.'s answer. Sampling stops once the rest could hardly change it."""

    def too_many(errors):
        return beta.ppf(ALPHA, SAMPLES - errors, errors + 1) <= norm.cdf(RADIUS / SIGMA)

    limit, errors = bisect_left(range(SAMPLES), True, key=too_many), 0
    for seen in range(BATCH, SAMPLES + 1, BATCH):
        noisy = image + SIGMA * torch.randn(BATCH, *image.shape)
        errors += int((net(noisy).argmax(1) != label).sum())
        tails = (
            binom.cdf(errors, seen, limit / SAMPLES),
            binom.sf(errors - 1, seen, limit / SAMPLES),
        )
        if min(tails) < CERTAIN:
            break
    return errors / seen < limit / SAMPLES


def sequential(job: Job) -> Outcome:
    net, x, y = trained_network(job)
    sizes, smoothed = [], SmoothedModule(net, SIGMA, ALPHA, samples=SAMPLES).as_robust_model()
    with net.register_forward_pre_hook(lambda _, inputs: sizes.append(len(inputs[0]))):
        ours = job.ours(lambda: smoothed.proofs(x, y, Threat("l2", RADIUS), Search()))
    torch.manual_seed(0)
    theirs = sum(standard_procedure(net, *example) for example in zip(x, y, strict=True)) / len(y)
    passes = sum(sizes) / len(y)
    job.figures |= {"saving": SAMPLES / passes, "loss": 100 * (theirs - ours.lower)}
    note = f"{ours.lower:.1%} proved with {passes:,.0f} passes an image; {theirs:.1%} with 100,000"
    return Outcome(f"{len(y)} images", None, note)


TARGETS = [
    Target("50× fewer passes", "saving", at_least=50),
    Target("half a point lost", "loss", at_most=0.5),
]
ROWS = [Row("smoothing", "Smoothing's sequential test", sequential, TARGETS, ["mnist"])]
