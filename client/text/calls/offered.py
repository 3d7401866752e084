"""The tools that a reply may call, and a call fitted to the one that it means."""

import contextlib
import re

from deltafin.client.text import json_text
from deltafin.client.text.calls.schema_types import ValueSchema
from deltafin.client.text.chat import ChatRequest, ToolCall

_DECORATION = re.compile(r"^(?:functions?|tools?|default_api)[.:/]|(?::\d+|\(\))$")


class OfferedTools:
    """It never changes, so all the replies to a request share one."""

    def __init__(self, request: ChatRequest) -> None:
        tools = [*request.unlisted, *(request.tools or ())] * (request.tool_choice != "none")
        functions = [tool.get("function", tool) for tool in tools]
        self._has_tools, self._recovers = bool(tools), not request.is_guided
        self._schemas = {
            function["name"]: function.get("parameters")
            for function in functions
            if isinstance(function, dict) and isinstance(function.get("name"), str)
        }

    def __bool__(self) -> bool:
        return self._has_tools

    def schema(self, name: str) -> ValueSchema:
        root = self._schemas.get(self._meant(name))
        return ValueSchema(root, [root])

    def fitted(self, call: ToolCall) -> ToolCall:
        """Its arguments stay as they were written, unless a type is wrong."""
        arguments = call.arguments
        with contextlib.suppress(ValueError):
            given = json_text.parse(arguments)
            fitted = json_text.spaced(self.schema(call.name).fitted(given))
            arguments = arguments if fitted == json_text.spaced(given) else fitted
        return ToolCall(self._meant(call.name), arguments)

    def is_meant(self, call: ToolCall) -> bool:
        """Whether one with faulty markup is clearly a whole call of an offered tool."""
        if not self._recovers or self._meant(call.name) not in self._schemas:
            return False
        try:
            given = json_text.parse(call.arguments)
        except ValueError:
            return False
        schema = self.schema(call.name)
        if not isinstance(given, dict) or not schema.required <= given.keys():
            return False
        # Or it may be the tool's own declaration, which also has a name and parameters.
        is_declaration = given.get("type") == "object" and "properties" in given
        return not is_declaration or "properties" in schema.keys

    def _meant(self, name: str) -> str:
        if name in self._schemas:
            return name
        bare = _DECORATION.sub("", name.strip().strip("\"'"))
        alike = [each for each in self._schemas if each.lower() == bare.lower()]
        return bare if bare in alike else alike[0] if len(alike) == 1 else name
