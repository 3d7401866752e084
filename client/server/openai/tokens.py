"""/tokenize and /detokenize, in the words of both vLLM and llama.cpp."""

from typing import ClassVar

from pydantic import Field

from deltafin.client.requests.spec import RequestSpec
from deltafin.client.server import limits
from deltafin.client.server.bodies import Query
from deltafin.client.server.openai.chat_input import ChatBody, Ids
from deltafin.client.server.output import Json
from deltafin.client.server.served_model import ServedModel
from deltafin.client.text.conversation import ChatMessage
from deltafin.client.text.json_objects import ParameterError


class TokenizeBody(Query):
    prompt: str | None = Field(None, max_length=limits.LONGEST_TOKENIZED, examples=["Once"])
    content: str | None = Field(None, max_length=limits.LONGEST_TOKENIZED)
    messages: list[ChatMessage] | None = None
    add_special_tokens: bool | None = None
    add_special: bool = False
    parse_special: bool = False
    with_pieces: bool = False
    return_token_strs: bool = False

    def chat(self) -> tuple[ChatBody, list[RequestSpec]]:
        body = ChatBody.read(self.given())
        return body, body.specs()


class DetokenizeBody(Query):
    tokens: Ids = Field(max_length=limits.LONGEST_TOKENIZED)

    flat: ClassVar = frozenset({"tokens"})


def tokenize(body: TokenizeBody, served: ServedModel) -> Json:
    is_chat = body.messages is not None
    ids = served.prepare(*body.chat()).requests[0].prompt if is_chat else _encoded(body, served)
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


def _encoded(body: TokenizeBody, served: ServedModel) -> list[int]:
    tokenizer, text = served.model.tokenizer, body.content if body.prompt is None else body.prompt
    if text is None:
        raise ParameterError("prompt", "it is missing; send prompt, content or messages.")
    # Harnesses learn the id of the token that ends a text by sending its spelling alone.
    is_markup = body.parse_special or text in served.model.info.special_tokens.values()
    ids = tokenizer.encode_markup(text) if is_markup else tokenizer.encode_pieces([text])
    is_whole = body.add_special_tokens
    if is_whole or (is_whole is None and (body.add_special or body.prompt is not None)):
        return tokenizer.encode("") + ids if is_markup else tokenizer.encode(text)
    return ids


def _piece(token: int, served: ServedModel) -> str | list[int]:
    """Part of a character is given as its bytes."""
    text = served.vocabulary.text_of([token])
    return list(served.vocabulary.bytes_of(token)) if "\ufffd" in text else text
