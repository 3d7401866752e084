"""What the bodies of chats and responses share: the fields that set their thinking."""

from abc import abstractmethod
from collections.abc import Iterator
from typing import Any

from pydantic import Field

from deltafin.client.requests.openai_fields import with_variables
from deltafin.client.requests.spec import RequestSpec
from deltafin.client.requests.thinking import Thinking
from deltafin.client.server.bodies import Body, Effort


class ThinkingBody(Body):
    chat_template_kwargs: dict[str, Any] = Field({})

    @abstractmethod
    def own_effort(self) -> Effort | None:
        """From OpenAI's field for it. Those of other servers are among the extra fields."""

    def without_effect(self) -> Iterator[str]:
        read = self._thinking().read
        return (name for name in super().without_effect() if name not in read)

    def with_thinking(self, spec: RequestSpec) -> RequestSpec:
        return with_variables(spec, self.chat_template_kwargs, self._thinking())

    def _thinking(self) -> Thinking:
        return Thinking().take({"reasoning_effort": self.own_effort()} | (self.model_extra or {}))
