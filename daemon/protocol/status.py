"""The daemon's report on itself."""

from deltafin.daemon.protocol.base import Message


class Status(Message, frozen=True):
    pass


class Report(Message, frozen=True):
    pid: int
    uptime_s: float
    memory_setting: int | None
    memory_budget: int
    memory_used: int
    clients: int
    leases: int
    reads: int
    """Those under way."""
    units_read: dict[str, int]
    bytes_read: dict[str, int]
