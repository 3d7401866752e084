"""Anthropic's routes and key header."""

from starlette.datastructures import Headers

from deltafin.client.requests.spec import ContextError
from deltafin.client.server.anthropic.messages_input import MessagesBody
from deltafin.client.server.anthropic.messages_output import MessagesOutput, error_json
from deltafin.client.server.dialect import Dialect, bearer_of
from deltafin.client.server.errors import ApiError
from deltafin.client.server.output import Json
from deltafin.client.server.served_model import ServedModel


def _key_of(headers: Headers) -> str:
    return headers.get("x-api-key", "").strip() or bearer_of(headers)


def _wrong_key() -> ApiError:
    message = "The API key is missing or wrong: send the server's as x-api-key."
    return ApiError(message, None, "invalid_api_key", 401)


def _count_tokens(body: MessagesBody, served: ServedModel) -> Json:
    try:
        return {"input_tokens": len(served.chat_prompt(body, *body.specs()))}
    except ApiError as error:
        # A chat that is too large to tokenize gets a lower bound.
        if isinstance(error.__cause__, ContextError):
            return {"input_tokens": error.__cause__.tokens}
        raise


ANTHROPIC = Dialect(
    {"/v1/messages": (MessagesBody, MessagesOutput)},
    error_json,
    _key_of,
    _wrong_key,
    queries={"/v1/messages/count_tokens": (MessagesBody, _count_tokens)},
    header="anthropic-version",
)
