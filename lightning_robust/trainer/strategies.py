"""The strategies of Lightning under which our figures hold."""

from typing import Any

# By name, so that both of Lightning's namespaces match.
_WHOLE = {"SingleDeviceStrategy", "DDPStrategy"}
# These derive from the two above, but shard the weights or bring their own collectives.
_REFUSED = {"DeepSpeedStrategy", "XLAStrategy", "SingleDeviceXLAStrategy"}


def check_strategy(trainer: Any, user: object) -> None:
    """Refuse a strategy under which a process does not hold the whole model. Call it in `setup`."""
    names = {kind.__name__ for kind in type(trainer.strategy).__mro__}
    if names & _REFUSED or not names & _WHOLE:
        raise ValueError(
            f"{type(user).__name__} does not support {type(trainer.strategy).__name__}: it calls "
            "the whole model a different number of times in each process. Use one device, or "
            "strategy='ddp'."
        )
