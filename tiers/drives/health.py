"""How a drive is doing. Every command imports this, so it must stay light."""

from dataclasses import dataclass

UNREADABLE = ("absent", "hung", "denied", "failing", "newer")


@dataclass(frozen=True)
class Health:
    path: str
    state: str
    """`ok`, or `absent`, `hung`, `denied`, `failing`, `newer`, `read-only`, `full`, `draining`."""
    problem: str | None
    """A sentence with the cause and the remedy."""
    speed: float | None
    """Bytes a second, when a drive was last added."""
    free: int
    is_home: bool
    is_shared: bool = False
    """Another home has it too, so it has no copies of this one's records."""
