"""The threat model, and the region that it makes around a batch."""

from lightning_robust.threat.model import (
    NORM_NAMES,
    NORM_ORDERS,
    Threat,
    check_inputs,
    l2_per_radius,
    require_ball,
    require_network_norm,
    threat_to_dict,
)

__all__ = [
    "NORM_NAMES",
    "NORM_ORDERS",
    "Threat",
    "check_inputs",
    "l2_per_radius",
    "require_ball",
    "require_network_norm",
    "threat_to_dict",
]
