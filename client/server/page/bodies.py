"""What the page sends."""

from typing import Any, Literal

from pydantic import Base64Bytes, Field

from deltafin.client.conversations.attachments import MOST_FILES, attached
from deltafin.client.conversations.records import Attachment, Terms
from deltafin.client.requests.openai_fields import Factor
from deltafin.client.server.bodies import Query
from deltafin.client.text.json_objects import BodyObject
from deltafin.daemon.settings import Settings


class SentFile(BodyObject):
    name: str
    data: Base64Bytes


class PageOptions(BodyObject):
    temperature: float | None = Field(default=None, ge=0, le=1000)
    top_p: float | None = Field(default=None, ge=0, le=1)
    top_k: int | None = Field(default=None, ge=0, lt=2**31)
    min_p: float | None = Field(default=None, ge=0, le=1)
    repetition_penalty: Factor | None = None
    seed: int | None = Field(default=None, ge=-(2**63), lt=2**63)
    max_new: int | None = Field(default=None, ge=1, lt=2**31)
    think_budget: int | None = Field(default=None, ge=0, lt=2**31)


class AskBody(Query):
    question: str | None = None
    files: list[SentFile] | None = None
    """With the one above: if absent, that of the turn which is replaced."""
    dropped: list[int] = Field(default_factory=list, max_length=MOST_FILES)
    """The numbers of that turn's files which an edit leaves out."""
    system: str | None = None
    effort: Literal["low", "medium", "high", "max", "off"] | None = None
    options: PageOptions = PageOptions()
    revision: int | None = None
    position: int | None = Field(default=None, ge=0)

    def attachments(self) -> tuple[Attachment, ...] | None:
        if self.files is None:
            return None
        files: tuple[Attachment, ...] = ()
        for file in self.files:
            files = attached(files, file.name, file.data)
        return files

    def terms(self, past: Terms, model: str, settings: Settings) -> Terms:
        """What only the command can set stays as it was."""
        own = set(PageOptions.model_fields)
        options: dict[str, Any] = {k: v for k, v in past.options.items() if k not in own}
        options |= settings.with_sampling(self.options.model_dump(include=own, exclude_none=True))
        effort = self.effort or settings.effort
        return Terms(model, self.system or None, effort, past.spine, options)


class CheckBody(Query):
    file: SentFile


class ImageSize(BodyObject):
    width: int = Field(ge=1, lt=2**31)
    height: int = Field(ge=1, lt=2**31)


class RowsBody(Query):
    images: list[ImageSize] = Field(max_length=MOST_FILES)


class RenameBody(Query):
    name: str
