"""The end of a pass: the logits of the rows that need them, a block at a time."""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from deltafin.client.arrays import Array
from deltafin.client.blocks.layer import Stream
from deltafin.client.families.family import Network
from deltafin.client.kernels.conversions import concatenated
from deltafin.tiers.errors import ModelError
from deltafin.tiers.sizes import MIB

BLOCK_BYTES = 64 * MIB
"""Of logits at once. The head is read again for each block, unless it is in memory."""
BLOCK_COPIES = 4
"""That a block has on its way to the host."""


class PromptReader(NamedTuple):
    """Takes the logits of a prompt's rows, which are too many to keep."""

    first: int
    """Of the step's rows. It gets all from here up to those that are scored."""
    take: Callable[[int, Array], None]
    """A row, and the logits from there on. After a failure they may come again."""


class HeadRows(NamedTuple):
    """One step's."""

    rows: int
    scored: int
    reader: PromptReader | None


Parts = list[tuple[int, slice]]
"""Some steps by their places, each with rows of its own."""


def apply_head(
    network: Network, steps: Sequence[HeadRows], stream_of: Callable[[Parts], Stream]
) -> list[Array]:
    """Gives the logits of each step's scored rows."""
    found = [[np.empty((0, network.vocabulary), np.float32)] for _ in steps]
    most = sum(step.scored for step in steps) + max(1, BLOCK_BYTES // (4 * network.vocabulary))
    for parts in _blocks(steps, most):
        logits = np.array(network.head(network.leave(stream_of(parts))))[0]
        for place, rows in parts:
            step, count = steps[place], rows.stop - rows.start
            read = min(count, max(0, step.rows - step.scored - rows.start))
            if read and step.reader:
                step.reader.take(rows.start, checked(logits[:read]))
            # A copy, where a view would keep the whole block.
            found[place].append(logits[read:count].copy() if step.reader else logits[:count])
            logits = logits[count:]
    return [concatenated(parts[1:] or parts, 0) for parts in found]


def checked(logits: Array) -> Array:
    if np.isnan(logits).any():
        raise ModelError("The model computed NaN, so its weights are damaged: replace them.")
    return logits


def _blocks(steps: Sequence[HeadRows], most: int) -> Iterator[Parts]:
    parts, room = Parts(), most
    for place, (count, scored, reader) in enumerate(steps):
        start = min(count - scored, reader.first if reader else count)
        while start < count:
            end = min(count, start + room)
            parts.append((place, slice(start, end)))
            start, room = end, room - (end - start)
            if not room:
                yield parts
                parts, room = [], most
    if parts:
        yield parts
