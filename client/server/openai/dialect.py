"""OpenAI's routes and key header."""

from starlette.datastructures import Headers

from deltafin.client.server.dialect import Dialect
from deltafin.client.server.errors import ApiError
from deltafin.client.server.openai.chat_input import ChatBody, TextBody
from deltafin.client.server.openai.chat_output import ChatOutput, TextOutput
from deltafin.client.server.openai.json_parts import error_json
from deltafin.client.server.openai.responses_input import ResponsesBody
from deltafin.client.server.openai.responses_output import ResponsesOutput


def _key_of(headers: Headers) -> str:
    scheme, _, key = headers.get("authorization", "").partition(" ")
    return key.strip() if scheme.lower() == "bearer" else ""


def _wrong_key() -> ApiError:
    message = "The API key is missing or wrong: send the server's as a Bearer token."
    return ApiError(message, None, "invalid_api_key", 401, {"WWW-Authenticate": "Bearer"})


OPENAI = Dialect(
    {
        "/v1/chat/completions": (ChatBody, ChatOutput),
        "/v1/completions": (TextBody, TextOutput),
        "/v1/responses": (ResponsesBody, ResponsesOutput),
    },
    error_json,
    _key_of,
    _wrong_key,
)
