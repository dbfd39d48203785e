"""Parts of a region: for the ramp, and for the small box of SABR (Müller et al., 2023)."""

from torch import Tensor

from lightning_robust.threat.enclosure import Enclosure


def shrunk(enclosure: Enclosure, anchors: Tensor, share: float) -> Enclosure:
    """The set, scaled by `share` about one of its points in each row.

    It is convex, so the result stays inside it and holds the point, under any norm or budget.
    """
    anchors = anchors.reshape(enclosure.low.shape).to(enclosure.low)
    low, high, center, axes = enclosure
    low, high = anchors.lerp(low, share), anchors.lerp(high, share)
    if center is None or axes is None:
        return Enclosure(low, high)
    return Enclosure(low, high, anchors.lerp(center, share), share * axes)
