"""The owner's token, which opens the stored conversations to the page."""

import contextlib
import secrets

import msgspec

from deltafin.tiers.errors import StoreError
from deltafin.tiers.home import Home
from deltafin.tiers.system.files import NewerFormatError, private_folder
from deltafin.tiers.system.records import read_record, write_record

VERSION = 1
NAME = "page.json"


class TokenRecord(msgspec.Struct):
    version: int
    token: str


def owner_token(home: Home) -> str:
    """It outlasts the server, so that an open page does too. One that is lost is replaced."""
    path, record = home.keys / NAME, TokenRecord(VERSION, secrets.token_urlsafe(18))
    try:
        return read_record(path, TokenRecord, VERSION).token
    except NewerFormatError:
        return record.token
    except (OSError, StoreError):
        pass
    # On a full disk the token still holds for as long as this server runs.
    with contextlib.suppress(OSError, StoreError):
        home.prepare()
        private_folder(home.keys)
        write_record(path, record)
    return record.token
