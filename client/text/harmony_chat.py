"""gpt-oss's chat format, Harmony: its template, and what that would drop or refuse."""

from deltafin.client.text import json_text
from deltafin.client.text.chat import ChatRequest
from deltafin.client.text.harmony_parser import NO_THINKING, HarmonyParser
from deltafin.client.text.template import Template
from deltafin.client.text.template_chat import TemplateChat, offered
from deltafin.client.text.turns import Fields, answered, with_one_system

_LEVELS = {None: "medium", "off": "low", "max": "high"}


class HarmonyChat(TemplateChat):
    # Some releases name only the first, and a call would then not end its reply.
    _STOPS = ("<|return|>", "<|call|>")

    @property
    def thinks(self) -> bool:
        return True

    def nearest_effort(self, effort: str) -> str:
        return "high" if effort == "max" else effort

    def parser(self, request: ChatRequest) -> HarmonyParser:
        may_call, is_thinking = bool(offered(request)), request.effort != "off"
        return HarmonyParser(self._tokenizer, self.id_of, may_call, is_thinking)

    def _render(
        self, template: Template, messages: list[Fields], tools: list[Fields], effort: str | None
    ) -> str:
        for tool in tools:
            if isinstance(function := tool.get("function"), dict):
                _suit_template(function)
        turns = with_one_system(_one_call_a_turn(messages))
        text = template.render(turns, tools, reasoning_effort=_LEVELS.get(effort, effort))
        return text + NO_THINKING if effort == "off" else text

    @property
    def _takes_tools(self) -> bool:
        return True


def _suit_template(function: Fields) -> None:
    """It fails without a description, and on a choice's default that is not a string."""
    function["description"] = function.get("description") or ""
    schema = function.get("parameters")
    properties = schema.get("properties") if isinstance(schema, dict) else None
    for each in properties.values() if isinstance(properties, dict) else ():
        is_choice = isinstance(each, dict) and (each.get("enum") or each.get("oneOf"))
        if is_choice and not isinstance(each.get("default", ""), str):
            each["default"] = json_text.spaced(each["default"])


def _one_call_a_turn(messages: list[Fields]) -> list[Fields]:
    """The template writes only a message's first call, and gives each result to the latest."""
    results = {id(call): messages[place] for place, call in answered(messages).items()}
    turns = []
    for message in messages:
        calls = message.get("tool_calls", ())
        if not calls and message["role"] != "tool":
            turns.append({"role": message["role"], "content": message["content"]})
        # It has one place for what came before a call.
        thought = message.get("reasoning_content")
        before = "\n\n".join(filter(None, [thought, message["content"]])) if calls else ""
        for call in calls:
            turns.append({"role": "assistant", "thinking": before, "tool_calls": [call]})
            turns += [results[id(call)]] if id(call) in results else []
            before = ""
    return turns
