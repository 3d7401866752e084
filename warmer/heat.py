"""Each expert's heat: how often it was used, with older uses counting less."""

import io
import logging
import zipfile
from pathlib import Path

import numpy as np
import numpy.typing as npt

from deltafin.tiers.catalog import Catalog
from deltafin.tiers.files import atomic_file, check_version

log = logging.getLogger(__name__)

VERSION = 1
HEAT = "heat.npz"
HALF_LIFE = 8192
"""In tokens, so that a machine that is switched off forgets nothing."""

Scores = npt.NDArray[np.float32]


class Heat:
    """One thread adds. Any may read `values`, and sees at worst a layer half updated."""

    def __init__(self, catalog: Catalog, model_folder: Path) -> None:
        ranges = catalog.expert_ranges
        self._rows = {layer: row for row, layer in enumerate(ranges)}
        self._path = model_folder / HEAT
        self.values: Scores = np.zeros((len(ranges), len(ranges[min(ranges)])), np.float32)
        """[layers with experts, experts]. Flattened, it is in the order of their units."""
        self.is_changed = False
        self._load()

    def add(self, layer: int, ids: npt.NDArray[np.integer]) -> None:
        """`ids` is [tokens, top_k]."""
        row = self.values[self._rows[layer]]
        row *= 0.5 ** (len(ids) / HALF_LIFE)
        row += np.bincount(ids.ravel(), minlength=len(row))
        self.is_changed = True

    def save(self) -> None:
        """Raises OSError, also where the model has been removed."""
        self.is_changed = False
        with atomic_file(self._path) as file:
            np.savez(file, version=VERSION, values=self.values.copy())

    def _load(self) -> None:
        try:
            with zipfile.ZipFile(self._path) as archive:
                version = int(np.load(io.BytesIO(archive.read("version.npy"))))
                if version <= VERSION:
                    self.values[:] = np.load(io.BytesIO(archive.read("values.npy")))
        except FileNotFoundError:
            return
        except Exception as error:  # A damaged archive fails in many ways, and heat is only a hint.
            log.warning("%s cannot be read (%s), so the heat starts anew.", self._path, error)
            return
        check_version(self._path, version, VERSION)
