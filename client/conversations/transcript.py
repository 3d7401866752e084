"""A conversation as a model's messages, as Markdown, and as JSON."""

import textwrap
from collections.abc import Sequence
from typing import Any

from deltafin.client.conversations.attachments import content_of
from deltafin.client.conversations.records import Conversation, State, Turn
from deltafin.tiers.names.origin import short_name

ENDINGS: dict[State, str] = {
    "running": "The answer is still being made.",
    "length": "The answer stopped at its limit of tokens.",
    "stopped": "The answer was stopped.",
    "interrupted": "The answer was interrupted.",
    "failed": "The answer failed.",
}


def messages_of(system: str | None, turns: Sequence[Turn]) -> list[dict[str, str]]:
    """A turn that gave nothing leaves no trace in them."""
    messages = [] if system is None else [{"role": "system", "content": system}]
    for turn in turns:
        if (turn.text or turn.reasoning) and not turn.is_damaged:
            reasoning = {"reasoning_content": turn.reasoning} if turn.reasoning else {}
            messages.append(question_of(turn))
            messages.append({"role": "assistant", "content": turn.text} | reasoning)
    return messages


def question_of(turn: Turn) -> dict[str, str]:
    return {"role": "user", "content": content_of(turn)}


def markdown_of(conversation: Conversation, turns: Sequence[Turn], is_whole: bool = True) -> str:
    """Unless it `is_whole`, files are only named, and the reasoning is left out."""
    parts = [f"# {conversation.given_name or conversation.title}"]
    if conversation.terms.system:
        parts += "## System", conversation.terms.system
    for turn in turns:
        names = [f"Attached: {file.name}" for file in turn.files]
        parts += "## You", *([content_of(turn)] if is_whole else [*names, turn.question])
        parts.append(f"## {short_name(turn.model).rpartition('/')[2] or 'Answer'}")
        if is_whole and turn.reasoning.strip():
            parts.append(textwrap.indent(turn.reasoning.strip(), "> ", lambda _: True))
        parts.append(turn.text)
        if turn.state in ENDINGS:
            parts.append(f"*{ENDINGS[turn.state]}* {turn.error or ''}".strip())
    return "\n\n".join(filter(None, parts)) + "\n"


def json_of(conversation: Conversation, turns: Sequence[Turn]) -> dict[str, Any]:
    """Its `messages` are OpenAI's, and end with a question that has no answer yet."""
    terms = conversation.terms
    messages = messages_of(terms.system, turns)
    messages += [question_of(last) for last in turns[-1:] if not (last.text or last.reasoning)]
    return conversation.summary() | {
        "effort": terms.effort,
        "options": terms.options,
        "messages": messages,
    }
