"""The errors and warnings that a user may want to catch."""


class ContradictionError(RuntimeError):
    """A witness lies inside a region that was proved to hold none."""

    def __init__(self, detail: str) -> None:
        super().__init__(
            f"{detail}. This is a bug in lightning_robust, and no figure of this call can be "
            "trusted. Please report it, with the model, the inputs and the threat."
        )


class NoProofError(ValueError):
    """We cannot prove anything about this model, for the reason given. It can still be attacked."""


class UnsupportedOperation(NoProofError):
    """A network does something that we cannot bound."""


class CopyMismatchError(NoProofError):
    """Our copy of a model does not answer as the model does, so no proof about it stands."""


class NoProofWarning(UserWarning):
    """A model was only attacked, so the lower end of its bracket is 0. The text says why."""


class FallbackWarning(UserWarning):
    """A verifier could not be used in full, so fewer examples may be proved."""


class RoundingWarning(UserWarning):
    """The model's own rounding changes an answer that is right in exact arithmetic."""


class MaskedGradientWarning(UserWarning):
    """The network's gradients mislead the attack, so its figure is likely to be too high."""
