"""The drafter that the `draft` setting names.

A name that can never work is refused. Whatever fails later costs a warning, and n-grams take over.
"""

import contextlib
import functools
import math
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import mlx.core as mx
import msgspec

from deltafin.client.drafts import download, dspark
from deltafin.client.drafts.cross_tokenizer import TextDrafter, spell_alike
from deltafin.client.drafts.dense import MODULES, DenseModel, dense_frame
from deltafin.client.drafts.download import DraftFiles
from deltafin.client.drafts.drafter import Drafter
from deltafin.client.drafts.moe import MixtureModel
from deltafin.client.drafts.ngram import NgramDrafter, RepeatsFirst
from deltafin.client.drafts.small_model import ModelDrafter, SmallModel
from deltafin.client.engine.description import refusing_config
from deltafin.client.engine.engine import Engine
from deltafin.tiers.catalog.layouts import check_config
from deltafin.tiers.errors import InputError, ModelError, StoreError
from deltafin.tiers.installed.install import Install
from deltafin.tiers.installed.names import find_model
from deltafin.tiers.installed.registry import Registry
from deltafin.tiers.names.origin import ALIASES, Origin, short_name
from deltafin.tiers.sizes import format_size

LARGEST = 10_000_000_000
UPSTREAM_DSPARK = "k3-draft-dspark"

Loader = Callable[[], Drafter]


class _Refused(InputError):
    pass


def choose_drafter(engine: Engine) -> Drafter | None:
    draft = engine.store.settings.draft
    if draft == "off":
        return None
    try:
        with engine.on_device():
            if draft not in ("auto", "ngram"):
                return _named(draft, engine)()
            if draft == "auto" and (folder := _imported_dspark(engine)):
                draft = str(folder)
                found = download.find(Origin(draft), engine.store.settings)
                return RepeatsFirst(_dspark_loader(found, engine)())
    except _Refused:
        raise
    except Exception as error:
        mx.clear_cache()
        why = " ".join(str(error).split()).rstrip(".") or type(error).__name__
        engine.observer.warn(f"Drafts are n-grams, since {draft} cannot be used. {why}.")
    return NgramDrafter()


def _imported_dspark(engine: Engine) -> Path | None:
    imports = Install(engine.store.folder).record.imports
    folders = (Path(each.path, UPSTREAM_DSPARK) for each in imports if each.kind == "upstream")
    return next((folder for folder in reversed([*folders]) if folder.is_dir()), None)


def _named(draft: str, engine: Engine) -> Loader:
    settings = engine.store.settings
    try:
        if draft.lower() == "dspark":
            origin = Origin(str(_imported_dspark(engine) or download.DSPARK))
        else:
            origin = find_model(settings.home, draft)
        if (alias := short_name(origin.name)) in ("kimi-k3", "kimi-k3.1"):
            raise ModelError(f"{alias} is far too large to draft: name a small model.")
        # One that the store has needs no network.
        registry = Registry(settings.home.models)
        if manifest := not origin.is_folder and registry.find(origin.name):
            with contextlib.suppress(StoreError):  # Opening the model mends its catalog.
                _check_size(origin.name, registry.catalog(manifest).total_bytes)
        if manifest or origin.name in ALIASES.values():
            return functools.partial(_load_mixture, origin, engine)
        return _loader(download.find(origin, settings), engine)
    except ModelError as error:
        raise _Refused(f"--draft: {error}") from error


def _loader(found: DraftFiles, engine: Engine) -> Loader:
    """Checks everything that can be checked before a download."""
    kind = str(found.config.get("model_type"))
    is_mixture = kind not in (*MODULES, dspark.MODEL_TYPE)
    if is_mixture:
        _check_mixture(found, kind)
    _check_size(found.name, size := sum(found.shards().values()))
    if kind == dspark.MODEL_TYPE:
        return _dspark_loader(found, engine)
    if is_mixture:
        return functools.partial(_load_mixture, Origin(found.name), engine)
    with refusing_config(f"The config.json of {found.name}"):
        frame = dense_frame(found.config)
    return functools.partial(_load_dense, found, frame, size, engine)


def _check_mixture(found: DraftFiles, kind: str) -> None:
    try:
        check_config(found.config, found.name)
    except ModelError as error:
        raise ModelError(
            f"{found.name} of the type {kind} cannot draft: name DSpark, a mixture of experts that "
            "`deltafin setup --dry-run` accepts, or a dense model of one of the types "
            f"{', '.join(sorted(MODULES))}."
        ) from error


def _check_size(name: str, size: int) -> None:
    if size > LARGEST:
        raise ModelError(
            f"{name} has {format_size(size)} of weights, which would crowd out the main model's: "
            f"name one of at most {format_size(LARGEST)}."
        )


def _dspark_loader(found: DraftFiles, engine: Engine) -> Loader:
    with refusing_config(f"The config.json of {found.name}"):
        config = msgspec.convert(found.config, dspark.Config)
    network = engine.network
    width = engine.memory_plan.footprint.residual // 4  # A row of float32.
    wanted = config.target_num_hidden_layers, config.hidden_size, config.vocab_size
    if wanted != (actual := (network.layers, width, network.vocabulary)):
        shape = "{} layers, a width of {} and {:,} tokens".format
        raise ModelError(
            f"{found.name} drafts for a model of {shape(*wanted)}, and this one has "
            f"{shape(*actual)}: name another draft model."
        )
    return functools.partial(_load_dspark, found, config, engine)


def _load_dspark(found: DraftFiles, config: dspark.Config, engine: Engine) -> Drafter:
    # Its embedding stays in the file, if that has one.
    unread = 2 * config.vocab_size * config.hidden_size
    in_bf16 = sum(2 * math.prod(shape) for shape in config.shapes().values())
    size = max(in_bf16, sum(found.shards().values()) - unread)
    with _holding(found, size, engine) as folder:
        drafter = dspark.DSpark(config, folder, engine)
        engine.observer.inform(
            f"Drafts: DSpark from {found.name} ({format_size(size)} in memory). How much it gains "
            "is unmeasured; --draft ngram leaves it out."
        )
    return drafter


def _load_dense(found: DraftFiles, frame: Any, size: int, engine: Engine) -> Drafter:
    with _holding(found, size, engine) as folder:
        return _drafter(DenseModel(frame, folder, engine.backend), found.name, size, engine)


def _load_mixture(origin: Origin, engine: Engine) -> Drafter:
    model = MixtureModel(origin, engine)
    try:
        return _drafter(model, short_name(origin.name), model.size, engine)
    except BaseException:
        model.close()
        raise


def _drafter(model: SmallModel, name: str, size: int, engine: Engine) -> Drafter:
    is_same = spell_alike(model.tokenizer, engine.tokenizer, engine.network.vocabulary)
    drafter: Drafter = ModelDrafter(model) if is_same else TextDrafter(model, engine.tokenizer)
    how = "with the same tokenizer" if is_same else "through text, since its tokenizer differs"
    engine.observer.inform(f"Drafts: {name} ({format_size(size)}), {how}.")
    return drafter


@contextlib.contextmanager
def _holding(found: DraftFiles, size: int, engine: Engine) -> Iterator[Path]:
    """Memory comes first, so that what cannot fit is not downloaded."""
    with engine.memory_plan.holding(size):
        yield download.fetch(found, engine.store.settings, engine.observer)
