"""Turns the text of a setting into its value, or raises a sentence on what is wrong with it."""

import contextlib
import ipaddress
import os
import re
from collections.abc import Callable
from urllib.parse import urlsplit

from deltafin.tiers.errors import InputError
from deltafin.tiers.names.addresses import parse_address
from deltafin.tiers.sizes import parse_size

BACKENDS = ("auto", "mlx", "native")
EFFORTS = ("low", "medium", "high", "max", "off")
_SWITCHES = {"1": "on", "true": "on", "yes": "on", "0": "off", "false": "off", "no": "off"}


def one_of(*choices: str, **synonyms: str) -> Callable[[str], str]:
    def parse(text: str) -> str:
        word = synonyms.get(text.lower(), text.lower())
        if word not in choices:
            raise InputError(f"{text!r} is not one of {', '.join((*choices, *synonyms))}.")
        return word

    return parse


def switch(text: str) -> bool:
    return one_of("on", "off", **_SWITCHES)(text) == "on"


def trace(text: str) -> str:
    word = one_of("off", "buffered", "sync", "on", **_SWITCHES)(text)
    return "buffered" if word == "on" else word


def endpoint(text: str) -> str:
    url = text if "://" in text else f"https://{text}"
    try:
        parts = urlsplit(url)
        valid = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
    except ValueError:
        valid = False
    if not valid or " " in url:
        raise InputError(f"{text!r} is not an address like https://huggingface.co.")
    return url.rstrip("/")


def mirror_path(text: str) -> str:
    if "://" in text or re.search(r"[\s?#]", text):
        raise InputError(f"{text!r} is not a path like /moonshotai/Kimi-K3/resolve/main/.")
    return text.strip("/")


def trace_file(text: str) -> str:
    if not text or "\0" in text:
        raise InputError(f"{text!r} is not the name of a file.")
    if text.lower().endswith(".gz"):
        raise InputError("a trace is appended as plain text, which would damage a .gz file.")
    return os.path.abspath(os.path.expanduser(text))  # noqa: PTH100, PTH111


def draft(text: str) -> str:
    if not text:
        raise InputError("name a model, or one of auto, off, ngram.")
    return text.lower() if text.lower() in ("auto", "off", "ngram") else text


def size(text: str) -> int | None:
    return None if text.lower() == "auto" else parse_size(text)


def size_or_off(text: str) -> int | None:
    return 0 if _is_off(text) else size(text)


def api_key(text: str) -> str:
    if not re.fullmatch(r"[!-~]+", text):
        raise InputError("a key is one word of printable ASCII, since it travels in a header.")
    return text


def limit(text: str) -> int | None:
    if not re.fullmatch(r"[0-9]{1,18}", text):
        raise InputError(f"{text!r} is not a whole number, or 0 for no limit.")
    return int(text) or None


def count(most: int) -> Callable[[str], int | None]:
    def parse(text: str) -> int | None:
        if text.lower() == "auto":
            return None
        if not (re.fullmatch(r"[0-9]{1,18}", text) and 1 <= int(text) <= most):
            raise InputError(f"{text!r} is neither auto nor a whole number from 1 to {most}.")
        return int(text)

    return parse


def whole_number(most: int) -> Callable[[str], int]:
    def parse(text: str) -> int:
        if not (re.fullmatch(r"[0-9]{1,18}", text) and int(text) <= most):
            raise InputError(f"{text!r} is not a whole number from 0 to {most}.")
        return int(text)

    return parse


def number(least: float, most: float) -> Callable[[str], float]:
    def parse(text: str) -> float:
        with contextlib.suppress(ValueError):
            if least <= (value := float(text)) <= most:
                return value
        raise InputError(f"{text!r} is not a number from {least} to {most}, written like 0.9.")

    return parse


def host(text: str) -> str:
    with contextlib.suppress(ValueError):
        return str(ipaddress.ip_address(text.removeprefix("[").removesuffix("]")))
    if not re.fullmatch(r"\w[\w.-]{0,252}", text):
        raise InputError(
            f"{text!r} is not a host like 127.0.0.1, 0.0.0.0 or studio.local, without a port."
        )
    return text


def message(text: str) -> str | None:
    if text != text.encode(errors="replace").decode():
        raise InputError("the text is not valid UTF-8: convert it.")
    return text or None


def gigabytes(text: str) -> str:
    return "auto" if re.fullmatch(r"0+\.?0*", text) else f"{text}GB"


def device(text: str) -> str:
    if number := re.fullmatch(r"cuda:([0-9]+)", text.lower()):
        if number[1].strip("0"):
            raise InputError(f"set it to cuda, and CUDA_VISIBLE_DEVICES to {number[1]}.")
        return "mlx"
    return one_of(*BACKENDS, cpu="native", mps="mlx", metal="mlx", cuda="mlx")(text)


def store(text: str) -> str | None:
    return None if text.lower() == "local" or _is_off(text) else parse_address(text)


def listen(text: str) -> str | None:
    return None if _is_off(text) else parse_address(text, to_listen=True)


def _is_off(text: str) -> bool:
    return _SWITCHES.get(text.lower(), text.lower()) == "off"
