"""What one of the doctor's checks found."""

import re
from collections.abc import Sequence
from typing import Literal

import msgspec

from deltafin.client.observer import Observer

REPORT_IT = "Please report it, with this output."
NETWORK = (
    "Check the network connection, HF_ENDPOINT, and the proxy and certificate variables "
    "(HTTPS_PROXY, SSL_CERT_FILE). A model that is all on a drive works without them."
)


class Finding(msgspec.Struct, frozen=True):
    state: Literal["ok", "warning", "failed"]
    detail: str
    remedy: str | None = None
    check: str = ""
    seconds: float = 0.0


class Warnings(Observer):
    def __init__(self) -> None:
        self.findings: list[Finding] = []

    def warn(self, text: str) -> None:
        self.findings.append(from_sentence("warning", text))


def from_sentence(state: Literal["warning", "failed"], sentence: str) -> Finding:
    """Deltafin's errors and warnings are a cause, a colon and a remedy."""
    depth = 0
    for mark in reversed(list(re.finditer(r"[()]|: ", sentence))):
        depth += {")": 1, "(": -1}.get(mark[0], 0)
        if mark[0] == ": " and depth == 0 and (remedy := sentence[mark.end() :]):
            return Finding(state, f"{sentence[: mark.start()]}.", remedy[0].upper() + remedy[1:])
    return Finding(state, sentence, REPORT_IT)


def without_secrets(text: str, secrets: Sequence[str], user_folder: str) -> str:
    """For a public report: no token, no password or signature in an address, no user's folder."""
    for secret in filter(None, secrets):
        text = text.replace(secret, "***")
    text = re.sub(r"(?<=://)[^\s/]*@", "***@", text)
    text = re.sub(r"(://[^\s?]*)\?[^\s'\")]+", r"\1?***", text)
    if user_folder.strip("/"):
        text = re.sub(rf"(?<![\w/]){re.escape(user_folder)}(?![\w-]|\.\w)", "~", text)
    return text
