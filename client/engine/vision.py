"""A model's sight: what an image costs, loading the tower when one first comes, and encoding."""

import functools
import math
from collections.abc import Generator, Sequence
from typing import Any

import mlx.core as mx

from deltafin.client.arrays import DTYPES, Array
from deltafin.client.blocks.parameters import first_misfit
from deltafin.client.blocks.vision import VisionTower, tensor_shapes, working_memory
from deltafin.client.images.files import Image
from deltafin.client.images.patches import Processor
from deltafin.client.images.settings import REMEDY, TowerSettings
from deltafin.client.kernels.backend import Backend
from deltafin.client.observer import Observer
from deltafin.client.store.client import StoreClient
from deltafin.client.store.tower import Tower
from deltafin.tiers.catalog.units import Tensor
from deltafin.tiers.errors import ModelError

_FLOATS = "BF16", "F16", "F32"


class Vision:
    """Costs nothing until it is used. Only `load`, `encode` and `release` need the model's thread.

    For a model that cannot see, whatever takes an image raises the sentence that says why.
    """

    def __init__(
        self, store: StoreClient, backend: Backend, config: dict[str, Any], observer: Observer
    ) -> None:
        self._stored = Tower(store, observer)
        self._backend, self._config = backend, config
        self._tower: VisionTower | None = None

    @property
    def edition(self) -> str:
        """Belongs in every key of an image, since it changes when the tower does."""
        return self._stored.edition

    @property
    def is_loaded(self) -> bool:
        return self._tower is not None

    @property
    def size(self) -> int:
        """The memory that the tower keeps from `load` to `release`."""
        return sum(self._tensor_sizes)

    def rows(self, image: Image) -> int:
        """How many of the prompt's rows it becomes. No weights are fetched for this."""
        return self._processor.rows(image)

    def memory(self, image: Image) -> int:
        """The most that loading and encoding take beside `size`, from decoding to the result."""
        processor = self._processor
        working = working_memory(processor.tower, self._backend, math.prod(processor.grid(image)))
        loading = 2 * max(self._tensor_sizes)
        # Not the larger of the two: the C library may keep what Pillow has freed.
        return max(loading, processor.memory(image) + working)

    def fetch(self) -> None:
        """Downloads what is absent of a tower that can be used. `load` does so too."""
        _ = self._processor
        self._stored.fetch()

    def load(self) -> VisionTower:
        if self._tower is None:
            settings = self._processor.tower
            with mx.stream(self._backend.device):
                tensors = {tensor.name: data for tensor, data in self._stored.tensors()}
                self._tower = VisionTower(settings, tensors, self._backend)
        return self._tower

    def encode(self, image: Image) -> Generator[float, None, Array]:
        """Returns float32 [rows, hidden], after short steps that each give the part that is done.

        Between steps the caller may run passes or other images, or close the generator.
        """
        steps = self.load().encode(self._processor.patches(image))
        while True:
            try:
                with mx.stream(self._backend.device):  # The default must not change for others.
                    done = next(steps)
            except StopIteration as end:
                embeddings: Array = end.value
                return embeddings
            yield done

    def release(self) -> None:
        """Frees the tower, once the images that have begun are done. The next loads it again."""
        if self._tower is not None:
            self._tower = None
            mx.clear_cache()

    @functools.cached_property
    def _processor(self) -> Processor:
        listed = self._stored.listed()
        processor = Processor(self._config, self._stored.preprocessor_config())
        check_tensors(listed, processor.tower)
        return processor

    @functools.cached_property
    def _tensor_sizes(self) -> list[int]:
        _ = self._processor
        return [
            math.prod(each.shape) * DTYPES[each.dtype].itemsize for each in self._stored.listed()
        ]


def check_tensors(listed: Sequence[Tensor], settings: TowerSettings) -> None:
    """They must be exactly those that the settings describe."""
    if any(tensor.dtype not in _FLOATS for tensor in listed):
        raise ModelError(
            f"This model's vision tower is quantized, which Deltafin does not compute: {REMEDY}"
        )
    found = {tensor.name: tuple(tensor.shape) for tensor in listed}
    if fault := first_misfit(found, tensor_shapes(settings)):
        raise ModelError(
            f"This model's vision tower does not match its config.json ({fault}): {REMEDY}"
        )
