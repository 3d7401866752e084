"""A failure with the HTTP status and code from which clients decide whether to try again."""

from collections.abc import Mapping

from deltafin.client.text.json_objects import ParameterError
from deltafin.tiers.errors import BudgetError, DeltafinError, InputError

RETRY_AFTER_S = 30


class ApiError(Exception):
    def __init__(
        self,
        message: str,
        param: str | None = None,
        code: str | None = None,
        status: int = 400,
        headers: Mapping[str, str] | None = None,
    ) -> None:
        super().__init__(message)
        self.param, self.code, self.status = param, code, status
        self.headers = dict(headers or {})
        if status in (429, 503):
            self.headers["Retry-After"] = str(RETRY_AFTER_S)


def stopping_error() -> ApiError:
    message = "The server is stopping: send the request again when it is back."
    return ApiError(message, code="server_stopping", status=503)


def full_queue_error(count: int) -> ApiError:
    message = f"The queue is full, with {count} answers under way: try again later."
    return ApiError(message, code="rate_limit_exceeded", status=429)


def api_error(error: BaseException) -> ApiError:
    if isinstance(error, ApiError):
        return error
    if isinstance(error, ParameterError):
        return ApiError(str(error), error.param, error.code)
    if isinstance(error, InputError):
        return ApiError(str(error))
    if isinstance(error, DeltafinError):
        code = "out_of_memory" if isinstance(error, BudgetError) else "model_unavailable"
        return ApiError(str(error), code=code, status=503)
    return ApiError(
        f"Deltafin has a bug ({type(error).__name__}): please report it, with the server's log.",
        code="server_error",
        status=500,
    )
