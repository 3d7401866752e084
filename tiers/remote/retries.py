"""Tries a request again while its failure may pass, and then says why it gave up."""

import logging
import re
import time
from collections.abc import Callable
from typing import TypeVar

from deltafin.tiers.errors import StoreError
from deltafin.tiers.remote.http import Failure, Response

log = logging.getLogger(__name__)

PAUSES = (0.25, 0.5, 1.0, 2.0, 4.0)
"""Seconds before each new try."""
TRIES_WHILE_UNREACHED = 2  # With no answer so far there is probably no network: say so soon.
LONGEST_PAUSE = 300.0
REMEDY = "check the network connection and try again."

Result = TypeVar("Result")


class Unreachable(StoreError):
    """The network or the hub is down, which may pass."""


class TransientError(Exception):
    """A failure that another try may cure. One with a `pause` is the hub's own trouble."""

    def __init__(self, why: str, pause: float | None = None, remedy: str = REMEDY) -> None:
        super().__init__(why)
        self.pause, self.remedy = pause, remedy


class Retries:
    def __init__(self, name: str, endpoint: str) -> None:
        self.is_reached = False
        """Whether the endpoint has ever answered."""
        self._name = name
        self._endpoint = endpoint

    def run(self, attempt: Callable[[], Result]) -> Result:
        for tries, pause in enumerate((*PAUSES, None), start=1):
            try:
                return attempt()
            except (TransientError, Failure, ValueError) as error:
                asked = error.pause if isinstance(error, TransientError) else None
                if pause is None or (not self.is_reached and tries >= TRIES_WHILE_UNREACHED):
                    is_down = isinstance(error, Failure) or asked is not None
                    raise (Unreachable if is_down else StoreError)(
                        f"{self._name} cannot be downloaded from {self._endpoint} "
                        f"({_why(error)}): {getattr(error, 'remedy', REMEDY)}"
                    ) from error
                wait = max(pause, asked or 0)
                log.info("Trying %s again in %g s: %s", self._name, wait, _why(error))
                time.sleep(wait)
        raise AssertionError("The last try returns or raises.")


def asked_pause(response: Response) -> float:
    """The seconds that `Retry-After` asks for, or until a quota that is used up returns."""
    asked = re.fullmatch(r"(\d+)", response.headers.get("Retry-After", ""))
    # Every answer of the hub has this header, whatever went wrong.
    for quota in response.headers.get("RateLimit", "").split(","):
        if response.status == 429 and not re.search(r"\br=0*[1-9]", quota):
            asked = asked or re.search(r"\bt=(\d+)", quota)
    return min(float(asked[1]), LONGEST_PAUSE) if asked else 0.0


def _why(error: BaseException) -> str:
    """The innermost cause, without an address: a signed one is long, and a secret."""
    while cause := error.__cause__:
        error = cause
    text = getattr(error, "strerror", None) or str(error) or type(error).__name__
    return re.sub(r"\?\S{20,}", "", text)
