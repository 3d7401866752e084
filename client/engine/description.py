"""What a client makes of a model's config, tokenizer and headers, before it reads any weight."""

import contextlib
from collections.abc import Collection, Iterator
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace
from typing import Any, cast

import mlx.core as mx

from deltafin.client.blocks.experts import check_experts
from deltafin.client.blocks.runtime import Runtime
from deltafin.client.engine.memory_needs import MemoryNeeds, resident_bytes
from deltafin.client.families import FAMILIES
from deltafin.client.families.family import Family
from deltafin.client.kernels.backend import Backend
from deltafin.client.kernels.choice import expected_backend
from deltafin.client.kernels.conversions import to_mlx
from deltafin.client.kernels.formats import stand_in
from deltafin.client.text.tokenizers.base import load_tokenizer
from deltafin.client.text.tokenizers.files import special_tokens
from deltafin.client.weights.matrices import formats_of, matrices_of
from deltafin.tiers.catalog.packing import Packing
from deltafin.tiers.catalog.units import Catalog, Kind, Tensor
from deltafin.tiers.errors import ModelError, remedy_for
from deltafin.tiers.installed.registry import CONFIG, parse_config


class ModelFiles:
    def __init__(self, folder: Path, is_generic: bool = False) -> None:
        """With `is_generic`, also a model that has a tuned family gets the generic one."""
        self.config = config = _read_config(folder / CONFIG)
        tuned = None if is_generic else FAMILIES.get(config["model_type"])
        self.family = tuned or _generic(folder, config)
        self.path = "tuned" if tuned else "generic"
        stop_ids = _stop_ids(folder, config)
        self.tokenizer = load_tokenizer(folder)
        self.chat = self.family.chat(folder, self.tokenizer)
        # A fine-tune often changes only the tokenizer's, and leaves its base's in the config.
        end = _end_token(folder)
        own = self.tokenizer.id_of(end) if end else None
        self.stop_ids = stop_ids | self.chat.stop_ids | frozenset([] if own is None else [own])

    def stock(self) -> Any:
        """A new one of the family's `stock`."""
        with refusing_config():
            return self.family.stock(self.config)

    def needs(
        self, stock: Any, catalog: Catalog, formats: Collection[str], backend: Backend
    ) -> MemoryNeeds:
        """`stock` has no tensors yet, and `formats` are those of the catalog's units."""
        with refusing_config():
            footprint = self.family.footprint(stock, backend)
        return MemoryNeeds(
            replace(footprint, spare=backend.kv_steps.spare),
            resident_bytes(catalog, self.config),
            backend.temporaries(formats, int(catalog.sizes.max())),
        )

    def expected_needs(self, catalog: Catalog, asked: str, packs: bool) -> MemoryNeeds:
        """For a dry run, on the back end that the setting `asked` would give."""
        matrices = matrices_of(catalog, catalog.is_of(*Kind))
        formats = formats_of(catalog, matrices, packs and bool(Packing(catalog).sizes.any()))
        with mx.stream(mx.cpu):
            return self.needs(self.stock(), catalog, formats, expected_backend(asked))

    def check(self, catalog: Catalog) -> None:
        """Raises what loading would, if the config is unsupported or does not fit the tensors."""
        every = catalog.is_of(*Kind)
        # No product is made, so nothing but the matrices is asked of it.
        weights = SimpleNamespace(matrices=matrices_of(catalog, every))
        runtime = cast(Runtime, SimpleNamespace(weights=weights))
        pieces = (p for unit in catalog.of_kind(Kind.RESIDENT) for p in catalog.pieces_of(unit))
        with mx.stream(mx.cpu):
            stock = self.stock()
            resident = {piece.tensor.name: _zeros(piece.tensor) for piece in pieces}
            for layer, experts, split in self.family.fit(stock, resident, runtime):
                check_experts(catalog, layer, experts, split)


@contextlib.contextmanager
def refusing_config(subject: str = "The model's config.json") -> Iterator[None]:
    try:
        yield
    except (ArithmeticError, AttributeError, LookupError, TypeError, ValueError) as error:
        raise ModelError(
            f"{subject} is incomplete or unsupported ({error}): use the original checkpoint."
        ) from error


def _generic(folder: Path, config: dict[str, Any]) -> Family:
    from deltafin.client.generic.family import generic_family  # A tuned family starts sooner.

    return generic_family(folder, config)


def _end_token(folder: Path) -> str | None:
    try:
        return special_tokens(folder).get("eos_token")
    except ModelError as error:
        if isinstance(error.__cause__, OSError):
            raise
    return None  # A raw prompt does without the tokenizer's config, and a chat says what is wrong.


def _zeros(tensor: Tensor) -> mx.array:
    """They take the memory of one number."""
    return mx.broadcast_to(to_mlx(stand_in(tensor._replace(shape=(1,))))[0], tensor.shape)


def _read_config(path: Path) -> dict[str, Any]:
    try:
        return parse_config(path.read_bytes(), str(path))
    except OSError as error:
        raise ModelError(f"Cannot read {path} ({error.strerror}): {remedy_for(error)}") from error


def _stop_ids(folder: Path, config: dict[str, Any]) -> frozenset[int]:
    """The first that any of the configs gives. mlx-lm passes over a malformed generation config."""
    path, generation = folder / "generation_config.json", dict[str, Any]()
    if path.exists():
        data = path.read_bytes()
        with contextlib.suppress(ModelError):
            generation = parse_config(data, str(path))
    tables = (table for table in (config, config.get("text_config")) if isinstance(table, dict))
    stated = (table.get("eos_token_id") for table in tables)
    ids = generation.get("eos_token_id")
    # There 0 and [] count as not given.
    ids = ids or next((each for each in stated if each is not None), ids)
    ids = [] if ids is None else ids if isinstance(ids, list) else [ids]
    if not all(type(token) is int for token in ids):
        raise ModelError(f"The model's eos_token_id is {ids}: download it again.")
    return frozenset(ids)
