"""What all messages have in common, and the refusals."""

from typing import Annotated

import msgspec

from deltafin.tiers import errors

Count = Annotated[int, msgspec.Meta(ge=0, le=1 << 62)]


class Message(msgspec.Struct, frozen=True, tag_field="type", tag=str.lower, omit_defaults=True):
    pass


class Refused(Message, frozen=True):
    kind: str
    """The name of a class in `deltafin.tiers.errors`."""
    message: str

    @classmethod
    def of(cls, error: errors.DeltafinError) -> "Refused":
        kind = next(c for c in type(error).__mro__ if errors.DeltafinError in (c, *c.__bases__))
        return cls(kind.__name__, str(error))

    def error(self) -> errors.DeltafinError:
        kinds = {kind.__name__: kind for kind in errors.DeltafinError.__subclasses__()}
        return kinds.get(self.kind, errors.DaemonError)(self.message)


class Unknown(Message, frozen=True):
    """The request was meant for another daemon, or names a client that this one does not know."""
