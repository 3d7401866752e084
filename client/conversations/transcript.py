"""A conversation as a model's messages, as Markdown, and as JSON."""

import re
import textwrap
from collections.abc import Callable, Sequence
from typing import Any

from deltafin.client.conversations.attachments import content_of, described, image_of, images_in
from deltafin.client.conversations.records import Attachment, Conversation, State, Turn
from deltafin.client.images.files import Image, data_url
from deltafin.tiers.names.origin import short_name

ENDINGS: dict[State, str] = {
    "running": "The answer is still being made.",
    "length": "The answer stopped at its limit of tokens.",
    "stopped": "The answer was stopped.",
    "interrupted": "The answer was interrupted.",
    "failed": "The answer failed.",
}


Message = dict[str, Any]
Source = Callable[[Image], object]
"""Gives what stands for an image in its part."""


def messages_of(
    system: str | None, turns: Sequence[Turn], source: Source = data_url
) -> list[Message]:
    messages: list[Message] = [] if system is None else [{"role": "system", "content": system}]
    for turn in filter(is_in_prompts, turns):
        reasoning = {"reasoning_content": turn.reasoning} if turn.reasoning else {}
        messages.append(question_of(turn, source))
        messages.append({"role": "assistant", "content": turn.text} | reasoning)
    return messages


def is_in_prompts(turn: Turn) -> bool:
    """A turn that gave nothing leaves no trace in later ones."""
    return bool(turn.text or turn.reasoning) and not turn.is_damaged


def question_of(turn: Turn, source: Source = data_url) -> Message:
    """Its images come first."""
    text = content_of(turn)
    parts: list[Message] = [
        {"type": "image_url", "image_url": {"url": source(image)}}
        for image in images_in(turn.files)
    ]
    if parts and text:
        parts.append({"type": "text", "text": text})
    return {"role": "user", "content": parts or text}


def markdown_of(conversation: Conversation, turns: Sequence[Turn], is_whole: bool = True) -> str:
    """Unless it `is_whole`, files are only named, and the reasoning is left out."""
    parts = [f"# {conversation.given_name or conversation.title}"]
    if conversation.terms.system:
        parts += "## System", conversation.terms.system
    for turn in turns:
        parts.append("## You")
        if is_whole:
            parts += *map(_embedded, turn.files), content_of(turn)
        else:
            parts += *map(_named, turn.files), turn.question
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


def _named(file: Attachment) -> str:
    lost = ", which was damaged on the disk" if file.image and not file.data else ""
    return f"Attached: {described(file) if file.image else file.name}{lost}"


def _embedded(file: Attachment) -> str:
    """An image goes into the document, which is the conversation's only backup."""
    if not (image := image_of(file)):
        return ""
    name = re.sub(r"[][\\`<&*]", r"\\\g<0>", file.name)
    return f"![{name}]({data_url(image)})"
