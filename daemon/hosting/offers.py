"""Which installed model another host means, and what it is told of it. Runs on worker threads."""

import contextlib

import xxhash

from deltafin.daemon.models.describing import NO_HUB
from deltafin.daemon.models.open_model import OpenModel
from deltafin.daemon.models.opener import Opener
from deltafin.daemon.peers.source import FILES
from deltafin.daemon.protocol import Open
from deltafin.daemon.protocol.remote import Look, Offer
from deltafin.tiers.errors import ModelError, StoreError
from deltafin.tiers.folders.folder import Folder
from deltafin.tiers.home import Home
from deltafin.tiers.installed.default_model import default_name
from deltafin.tiers.installed.install import Install
from deltafin.tiers.installed.manifest import Manifest
from deltafin.tiers.installed.registry import Registry
from deltafin.tiers.names.addresses import answers_to, plain_name
from deltafin.tiers.names.origin import ALIASES, short_name
from deltafin.tiers.sources.forms import FORMS


class Declined(ModelError):
    """Worded for another host. No other error's text is sent there, since it may have a path."""


def choose(installed: list[Manifest], asked: str, default: str | None) -> Manifest:
    names = sorted({plain_name(manifest.name) for manifest in installed})
    if not asked:
        if chosen := next((m for m in installed if m.name == default), None):
            return chosen
        asked = names[0] if len(names) == 1 else ALIASES["granite"]
    found = [m for m in installed if plain_name(m.name) == asked]
    found = found or [m for m in installed if answers_to(plain_name(m.name), asked)]
    # The default first, since whoever was given it asks for it again by its name.
    found = [m for m in found if m.name == default] or [m for m in found if m.revision] or found
    if len(found) > 1:
        raise Declined(f"Several folders are called {asked}: `deltafin remove` all but one there.")
    if not found:
        has = f", or name one of {', '.join(map(short_name, names))}" if names else ""
        raise Declined(f"{short_name(asked)} is not installed: run `deltafin setup` there{has}.")
    return found[0]


def make_offer(home: Home, opener: Opener, look: Look) -> tuple[OpenModel, Offer]:
    registry = Registry(home.models)
    installed = [m for m in opener.keeper.manifests() if Folder.is_unchanged(m.name, m.stamps)]
    manifest = choose(installed, look.model, default_name(home))
    name, folder = plain_name(manifest.name), registry.folder(manifest)
    built = (form.name for form in FORMS if form.is_built(folder))
    if look.spine not in ("auto", "original") and look.spine not in built:
        raise Declined(
            f"{short_name(name)} has no {look.spine} spine: run `deltafin setup --spine "
            f"{look.spine}` there, or use --spine original."
        )
    model = opener.open(Open(manifest.name, NO_HUB, spine=look.spine), lambda *_: None, "known")
    record = Install(folder).record
    if record.wrong:
        raise Declined(
            f"{short_name(name)} differs from the hub's: run `deltafin verify --repair` there."
        )
    edition = f"{manifest.id}.{record.edition}"
    if look.is_tower:
        tower = _tower(opener, manifest)
        return tower, Offer(name, tower.edition, tower.spine, _files(tower), tower_of=edition)
    absent = int((~model.source.local()).sum())
    return model, Offer(name, edition, model.spine, _files(model), absent)


def _tower(opener: Opener, model: Manifest) -> OpenModel:
    """Only a whole one, since other hosts cause no downloads."""
    with contextlib.suppress(ModelError, StoreError):
        tower = opener.open(Open(model.name, NO_HUB, is_tower=True), lambda *_: None, "known")
        if tower.source.local().all() and not (tower.repo and tower.repo.install.record.wrong):
            return tower
    raise Declined(
        f"Images need the vision tower of {short_name(plain_name(model.name))}, which is not "
        "ready: run `deltafin setup --images` for this model there."
    )


def _files(model: OpenModel) -> dict[str, int]:
    paths = (model.folder / file for file in FILES)
    return {p.name: xxhash.xxh3_64_intdigest(p.read_bytes()) for p in paths if p.exists()}
