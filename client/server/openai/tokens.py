"""/tokenize and /detokenize, in the words of both vLLM and llama.cpp."""

from dataclasses import replace
from typing import ClassVar

from pydantic import Field

from deltafin.client.server import limits
from deltafin.client.server.bodies import Query
from deltafin.client.server.openai.chat_input import ChatBody, Ids
from deltafin.client.server.output import Json
from deltafin.client.server.served_model import ServedModel
from deltafin.client.text.json_objects import ParameterError
from deltafin.client.text.messages import SentMessage


class TokenizeBody(Query):
    prompt: str | None = Field(None, max_length=limits.LONGEST_TOKENIZED, examples=["Once"])
    content: str | None = Field(None, max_length=limits.LONGEST_TOKENIZED)
    messages: list[SentMessage] | None = None
    add_generation_prompt: bool = True
    add_special_tokens: bool | None = None
    add_special: bool = False
    parse_special: bool = False
    with_pieces: bool = False
    return_token_strs: bool = False


class DetokenizeBody(Query):
    tokens: Ids = Field(max_length=limits.LONGEST_TOKENIZED)

    flat: ClassVar = frozenset({"tokens"})


def tokenize(body: TokenizeBody, served: ServedModel) -> Json:
    ids = _text_ids(body, served) if body.messages is None else _chat_ids(body, served)
    result: Json = {"tokens": ids, "count": len(ids), "max_model_len": served.model.info.context}
    if body.return_token_strs:
        result["token_strs"] = [served.vocabulary.text_of([token]) for token in ids]
    if body.with_pieces:
        result["tokens"] = [{"id": token, "piece": _piece(token, served)} for token in ids]
    return result


def detokenize(body: DetokenizeBody, served: ServedModel) -> Json:
    size = served.model.info.vocabulary
    if not all(0 <= token < size for token in body.tokens):
        raise ParameterError("tokens", f"the ids go from 0 to {size - 1}.")
    return dict.fromkeys(("prompt", "content"), served.vocabulary.text_of(body.tokens))


def _chat_ids(body: TokenizeBody, served: ServedModel) -> list[int]:
    chat = ChatBody.read(body.given())
    (spec,) = chat.specs()
    opens_reply = body.add_generation_prompt or spec.continues
    return served.chat_prompt(chat, replace(spec, opens_reply=opens_reply))


def _text_ids(body: TokenizeBody, served: ServedModel) -> list[int]:
    tokenizer, text = served.model.tokenizer, body.content if body.prompt is None else body.prompt
    if text is None:
        raise ParameterError("prompt", "it is missing; send prompt, content or messages.")
    if (is_whole := body.add_special_tokens) is None:
        is_whole = body.add_special or body.prompt is not None
    # Harnesses learn the id of the token that ends a text by sending its spelling alone.
    if body.parse_special or text in served.model.info.special_tokens.values():
        return (tokenizer.encode("") if is_whole else []) + tokenizer.encode_markup(text)
    return tokenizer.encode(text) if is_whole else tokenizer.encode_pieces([text])


def _piece(token: int, served: ServedModel) -> str | list[int]:
    """Part of a character is given as its bytes."""
    text = served.vocabulary.text_of([token])
    return list(served.vocabulary.bytes_of(token)) if "\ufffd" in text else text
