"""The message that asks for a warming."""

from deltafin.daemon.protocol.base import Count, Message
from deltafin.daemon.protocol.opening import Open


class Warm(Message, frozen=True):
    open: Open
    units: list[Count] = []
    """The experts to fetch, the best first."""
    uses: list[Count] = []
    """If traces ranked them: every expert's uses there, in the order of their units."""
    convert: bool = False
