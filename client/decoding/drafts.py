"""The drafter that the `draft` setting names."""

from typing import TYPE_CHECKING

from deltafin.client.decoding.drafter import Drafter
from deltafin.client.decoding.ngram import NgramDrafter
from deltafin.tiers.errors import InputError

if TYPE_CHECKING:
    from deltafin.client.engine import Engine


def choose_drafter(engine: "Engine") -> Drafter | None:
    draft = engine.session.settings.draft
    if draft == "off":
        return None
    if draft in ("auto", "ngram"):
        return NgramDrafter()
    raise InputError(f"--draft: {draft!r} is not one of auto, off, ngram.")
