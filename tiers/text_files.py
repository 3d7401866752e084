"""Text as editors and shells save it."""

import codecs

from deltafin.tiers.errors import InputError


def decode_text(data: bytes, name: str) -> str:
    """UTF-8 with or without a byte-order mark, or UTF-16 as PowerShell writes; any line ends."""
    is_wide = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    try:
        text = data.decode("utf-16" if is_wide else "utf-8-sig")
    except UnicodeDecodeError as error:
        raise InputError(
            f"{name} is not UTF-8 text (see byte {error.start}): save it as UTF-8."
        ) from error
    if "\0" in text:
        raise InputError(f"{name} is not UTF-8 text (it has a NUL byte): save it as UTF-8.")
    return text.replace("\r\n", "\n").replace("\r", "\n")
