"""Opening the resume file of a long run."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from lightning_robust import __version__
from lightning_robust.core.content import content_fingerprint
from lightning_robust.core.ranks import Ranks
from lightning_robust.search.journal import Journal


@contextmanager
def open_journal(
    path: str | Path | None, ranks: Ranks, **question: Any
) -> Iterator[Journal | None]:
    """The journal for `Search`, or None without a path. It is saved however the block ends.

    Args:
        ranks: Those that share the work. All of them must make this call.
        **question: All that the answer depends on, under the names that a refusal should use:
            `model=`, `data=`, `threat=` and so on.
    """
    if path is None:
        yield None
        return
    prints = {name.replace("_", " "): content_fingerprint(each) for name, each in question.items()}
    # A later version may have corrected a proof.
    journal = Journal(path, prints | {"version of lightning_robust": __version__}, ranks)
    try:
        yield journal
    except BaseException:
        journal.save()  # The other ranks may be gone, so they are not waited for.
        raise
    journal.close()
