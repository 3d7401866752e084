"""How much the server takes on. docs/server.md states each figure."""

from dataclasses import dataclass

from deltafin.tiers.sizes import MIB

MOST_BODY = 256_000_000
"""A client sends every photo of a conversation again in each turn."""
MOST_BESIDE_IMAGES = 32_000_000
"""Of that. Parsed, such JSON can take many times its size, which base64 does not."""
MOST_UNREAD = 2 * MOST_BODY
"""Of all the bodies that wait to be parsed."""
LONGEST_UPLOAD_S = 300.0
"""Or a few clients that went silent in mid-body would use up `MOST_UNREAD` for good."""
MOST_VALUES = 500_000
"""In the whole body's JSON, but for a prompt's ids. Checking one takes up to a kilobyte."""
MOST_DEPTH = 64
"""Of the whole body's JSON, and so of any schema in it."""
MOST_MESSAGES = 10_000
MOST_TOOLS = 512
MOST_STOPS, LONGEST_STOP = 16, 1000
MOST_CHOICES = 16
LONGEST_TOKENIZED = 4_000_000
"""In characters or ids. Tokenizing takes a hundred times a text's size in memory."""


@dataclass(frozen=True)
class Limits:
    parallel: int = 8
    """The answers that share a pass."""
    queue: int = 64
    """Those that may wait beside them."""
    parked_memory: int | None = None
    """None is a quarter of what was free, or what the latest parked request takes."""
    parked_s: float = 3600.0
    """After this a parked request gives its memory back."""
    idle_s: float = 600.0
    """Without running or parked work, after which any model but the default is unloaded."""
    image_bytes: int = 1_000_000_000
    """Of the files in all running and queued requests."""
    kept_requests: int = 256
    kept_memory: int = 64 * MIB
    """For the ids and texts of finished and parked requests."""
    keep_alive_s: float = 2.0
    silent_s: float = 75.0
    """Before a connection that sends no request, or takes no reply, is closed.

    Longer than clients keep an idle one, or a request could meet one that is just closing.
    """
    think_budget: int | None = None
    """The most for any answer."""

    @property
    def most_answers(self) -> int:
        """Of one model, running or waiting for their turn or for its load."""
        return self.parallel + self.queue
