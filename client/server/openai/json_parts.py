"""The objects that all of OpenAI's replies have in common."""

from collections.abc import Sequence

from deltafin.client.decoding.answer import Candidate, Logprob
from deltafin.client.requests.guides import Vocabulary
from deltafin.client.server.errors import ApiError
from deltafin.client.server.output import Json

_TYPES = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}


def error_json(error: ApiError) -> Json:
    status = error.status
    kind = _TYPES.get(status, "server_error" if status >= 500 else "invalid_request_error")
    fields = {"message": str(error), "type": kind, "param": error.param, "code": error.code}
    return {"error": fields}


def logprobs_json(logprobs: Sequence[Logprob], vocabulary: Vocabulary) -> list[Json]:
    def entry(each: Logprob | Candidate) -> Json:
        spelling = list(vocabulary.bytes_of(each.id))
        return {"token": each.text, "logprob": each.logprob, "bytes": spelling}

    return [entry(each) | {"top_logprobs": list(map(entry, each.top))} for each in logprobs]
