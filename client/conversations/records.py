"""What is kept of a conversation. The fields' names are stored."""

import secrets
import unicodedata
from typing import Any, Literal

import msgspec

from deltafin.tiers.errors import InputError

LONGEST_NAME = 100
LONGEST_TITLE = 80

State = Literal["running", "done", "length", "stopped", "interrupted", "failed"]
"""Of an answer. `stopped` is the user's doing, and `interrupted` means that its process ended."""


class AttachedImage(msgspec.Struct, frozen=True):
    digest: str
    media_type: str
    width: int
    height: int
    rows: int | None = None
    """That it takes of the prompt, once its model has said."""


class Attachment(msgspec.Struct, frozen=True, omit_defaults=True):
    name: str
    size: int
    text: str = ""
    """Stored apart from its turn, and read only where it is needed."""
    image: AttachedImage | None = None
    data: bytes = b""
    """An image's file, likewise. It stays empty if that is damaged."""


class Terms(msgspec.Struct, frozen=True):
    """How the next question is answered."""

    model: str = ""
    system: str | None = None
    effort: str | None = None
    spine: str | None = None
    """Set where the exact weights were asked for."""
    options: dict[str, Any] = msgspec.field(default_factory=dict)
    """Those of `Model.chat` that were given, but for `max_new` and `logprobs`."""


class Turn(msgspec.Struct, frozen=True):
    """A question, and its answer as far as that has come."""

    question: str = ""
    files: tuple[Attachment, ...] = ()
    asked_at: float = 0.0
    text: str = ""
    reasoning: str = ""
    state: State = "running"
    error: str | None = None
    model: str = ""
    tokens: int = 0
    seconds: float = 0.0
    output_ids: tuple[int, ...] = ()
    """With the next five, what an unfinished answer goes on from."""
    max_new: int | None = None
    seed: int | None = None
    effort: str | None = None
    model_id: str = ""
    """It changes when another checkpoint takes the model's name."""
    weights: str = ""
    """Those that made it. The first release did not say."""
    notes: tuple[str, ...] = ()
    """What its process would have said on a terminal, if it had none."""
    is_damaged: bool = False
    think_budget: int | None = None
    """For this answer alone, in place of the conversation's."""


class Conversation(msgspec.Struct, frozen=True):
    id: str = msgspec.field(default_factory=lambda: secrets.token_hex(4))
    given_name: str | None = None
    title: str = ""
    terms: Terms = Terms()
    turns: int = 0
    asked_at: float = 0.0
    revision: int = 0
    """Counts the answers that were begun or resumed. At 0 it is not stored yet."""
    state: State = "done"
    """Of its last turn."""
    is_unseen: bool = False
    """Whether that was left to run with no terminal, and none has shown it since."""
    is_served: bool = False
    """Whether a server makes it, so that the next one takes it up."""
    is_damaged: bool = False

    @property
    def name(self) -> str:
        return self.given_name or self.id

    @property
    def is_to_be_followed(self) -> bool:
        """Whether a terminal that comes to it shows its answer, and makes none."""
        return self.state == "running" or (self.is_unseen and self.state != "interrupted")

    def summary(self) -> dict[str, Any]:
        """As the commands and the page's routes give it."""
        names = {"name": self.name, "id": self.id, "is_named": self.given_name is not None}
        last = {"turns": self.turns, "asked_at": self.asked_at, "state": self.state}
        return names | {"title": self.title, "model": self.terms.model} | last


def checked_name(text: str) -> str:
    name = unicodedata.normalize("NFC", " ".join(text.split()))
    is_plain = not any(unicodedata.category(letter) in ("Cc", "Cs") for letter in name)
    if not (0 < len(name) <= LONGEST_NAME and is_plain):
        raise InputError(
            f"{text!r:.120} cannot name a conversation: use 1 to {LONGEST_NAME} printable "
            "characters."
        )
    return name


def title_of(turn: Turn) -> str:
    source = turn.question.strip() or ", ".join(file.name for file in turn.files)
    words = " ".join(source[: 10 * LONGEST_TITLE].split())
    return words if len(words) <= LONGEST_TITLE else f"{words[: LONGEST_TITLE - 3]}..."
