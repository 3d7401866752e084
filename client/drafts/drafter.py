"""What a source of drafts does. The main model decides, so a drafter can only change the speed.

All calls come on the generating thread, between passes. A drafter is made with the `Engine`, and
may use `network.embed` and `network.head` there, since `draft_tokens` is read in `Engine.reading`.
If one raises, its request goes on without drafts.
"""

from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, NamedTuple, Protocol

from deltafin.client.footprint import Footprint
from deltafin.client.kernels.kv_cache import KVCache

if TYPE_CHECKING:
    import mlx.core as mx


class DraftToken(NamedTuple):
    token: int
    chance: float = 0.5
    """That it is right if those before it were. It is corrected by what is measured."""


class Drafting(Protocol):
    """A drafter's state for one request."""

    histories: Sequence[KVCache] = ()
    """Whatever `observe` extends by a position for each row. It is saved and restored with the
    main model's state, whose rows are then not observed again."""

    def observe(self, residuals: Sequence["mx.array"]) -> None:
        """Takes the next accepted rows: [rows, hidden] after each of the drafter's `taps`."""
        return

    def draft_tokens(self, ids: Sequence[int]) -> Iterator[DraftToken]:
        """The tokens that may follow `ids`, each computed only when it is asked for.

        `ids` is the prompt and the answer so far, and only ever grows. The main model has yet
        to see the last of them. Some passes do not ask at all.
        """


class Drafter(Protocol):
    name: str
    """It keys the saved `histories`, so it changes whenever their bits would."""
    taps: Sequence[int] = ()
    """The main model's layers, from 0, whose outputs it needs."""
    footprint: Footprint
    """Of one request."""

    def start(self) -> Drafting: ...

    def close(self) -> None:
        return
