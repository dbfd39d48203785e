"""Keep the vote that is certified apart from all that shapes the posterior."""

from dataclasses import dataclass
from typing import Any

_NEW_POSTERIOR = (
    "Use vote='exact'. Or train a new PosteriorModule with another seed and a budget that no "
    "figure from S prompted, and count both in tried=."
)


@dataclass
class VoteRecord:
    """What was declared of the drawn vote before training, and when it was first seen.

    Attributes:
        declared: Its seed, size, kind of voters and budget. The first release recorded none.
        stream: The name of the random stream that draws it.
        revealed_at: A fingerprint of the posterior at the time it was first drawn.
        spoiled: Whether it was drawn at another posterior too.
    """

    declared: dict[str, Any] | None = None
    stream: str = "vote"
    revealed_at: str | None = None
    spoiled: bool = False

    def reveal(self, posterior: str | None) -> None:
        """Note that the vote is drawn at the posterior of this fingerprint."""
        self.spoiled |= None not in (posterior, self.revealed_at) and posterior != self.revealed_at
        self.revealed_at = self.revealed_at or posterior

    def inherit(self, earlier: "VoteRecord") -> None:
        """Loading a checkpoint does not undo what the module has already shown."""
        if earlier.stream == self.stream:
            self.reveal(earlier.revealed_at)
            self.spoiled |= earlier.spoiled

    def check_loaded(self, settings: dict[str, Any]) -> None:
        """Without a budget the settings may change, for the exact vote's sake. With one, none."""
        declared = self.declared or {"kl_budget": None}
        if (declared["kl_budget"], settings["kl_budget"]) != (None, None):
            _check_unchanged(declared, settings, "Load it with its own settings.")

    def check_declared(self, settings: dict[str, Any]) -> None:
        if self.declared is None:
            raise ValueError(
                "this posterior is from an earlier release, in which validation could show its "
                "vote to S. Call posterior.redraw() once, which gives it other voters, or "
                "pass vote='exact'."
            )
        _check_unchanged(self.declared, settings, _NEW_POSTERIOR)

    def check_unspoiled(self) -> None:
        if self.spoiled:
            raise ValueError(
                "the posterior was trained further, or replaced, after its vote was revealed by "
                f"calling, testing or certifying it. That voids the bound. {_NEW_POSTERIOR}"
            )


def _check_unchanged(declared: dict[str, Any], settings: dict[str, Any], advice: str) -> None:
    for name, value in declared.items():
        if settings[name] != value:
            raise ValueError(
                f"{name} was {value} when the posterior was built, and cannot become "
                f"{settings[name]}: the drawn vote is fixed before S is seen. {advice}"
            )
