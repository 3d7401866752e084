"""OpenAI's routes and key header."""

from deltafin.client.server.dialect import Dialect, bearer_of
from deltafin.client.server.errors import ApiError
from deltafin.client.server.openai.chat_input import ChatBody, TextBody
from deltafin.client.server.openai.chat_output import ChatOutput, TextOutput
from deltafin.client.server.openai.json_parts import error_json
from deltafin.client.server.openai.responses_input import ResponsesBody
from deltafin.client.server.openai.responses_output import ResponsesOutput
from deltafin.client.server.openai.tokens import DetokenizeBody, TokenizeBody, detokenize, tokenize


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
    bearer_of,
    _wrong_key,
    queries={"/tokenize": (TokenizeBody, tokenize), "/detokenize": (DetokenizeBody, detokenize)},
)
