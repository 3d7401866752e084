"""How a daemon on another host, and a model there, are named."""

import ipaddress
import re
from pathlib import PurePath

from deltafin.tiers.errors import InputError
from deltafin.tiers.names.origin import ALIASES, is_repo

SCHEME = "tcp://"
PORT = 7433
LONGEST_NAME = 255

_ADDRESS = re.compile(r"(\*|\w[\w.-]{0,252}|\[[0-9a-f:.]+\])(?::([0-9]{1,5}))?/?", re.ASCII)


def parse_address(text: str, to_listen: bool = False) -> str:
    """As `tcp://host:port`. Only a listener may have `*` for all interfaces, or 0 for any port."""
    if match := _ADDRESS.fullmatch(text.lower().removeprefix(SCHEME)):
        host, port = _spelled(match[1]), int(match[2] or PORT)
        is_named = text.lower().startswith(SCHEME) or match[2]
        is_one_place = port and host not in ("*", "0.0.0.0", "[::]")
        if host and is_named and port < 1 << 16 and (to_listen or is_one_place):
            return f"{SCHEME}{host}:{port}"
    example = "*" if to_listen else "studio.local"
    raise InputError(f"{text!r} is not an address like {SCHEME}{example}:{PORT}.")


def is_hosted(name: str) -> bool:
    return name.startswith(SCHEME)


def hosted_name(address: str, model: str | None) -> str:
    """`tcp://host:port/model`. Without a model, it means that host's default."""
    name = ALIASES.get((model or "").lower(), model or "")
    if name.startswith(("/", "~", "./", "../")) or ("/" in name and not is_repo(name)):
        raise InputError(
            f"{name} is a path, and {address} takes only names: give an alias, a repo or the "
            "last part of a folder's path there, or use --store local."
        )
    if len(name) > LONGEST_NAME or not name.isprintable():
        raise InputError(f"{name[:40]!r} is not the name of a model.")
    return f"{address}/{name}"


def plain_name(name: str) -> str:
    """A model's name without its place. In the hub's cache, a folder's own is only a revision."""
    if is_hosted(name):
        return split_hosted(name)[1]
    if cached := re.search(r"/models--([^/]+?)--([^/]+)/snapshots/[^/]+$", name):
        return f"{cached[1]}/{cached[2]}"
    return PurePath(name).name if name.startswith("/") else name


def one_word(plain: str) -> str:
    """A name that needs no quotes, and is taken for neither a flag, a path nor a repo."""
    return re.sub(r"[^\w.-]+", "-", plain.rpartition("/")[2].lower()).strip("-.") or "model"


def answers_to(plain: str, asked: str) -> bool:
    """A folder called `Kimi-K3` answers to that alias, which a client sends as the repo's name."""
    return asked in (plain, ALIASES.get(plain.lower()), one_word(plain))


def split_hosted(name: str) -> tuple[str, str]:
    """The address, and the model there."""
    host, _, model = name.removeprefix(SCHEME).partition("/")
    return parse_address(SCHEME + host), model


def _spelled(host: str) -> str | None:
    """A trusted key is found by its address, so an IPv6 number gets its shortest form."""
    try:
        return f"[{ipaddress.IPv6Address(host[1:-1])}]" if host.startswith("[") else host
    except ValueError:
        return None
