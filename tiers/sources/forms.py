"""The table of forms: the other ways in which a model's units can be stored beside the original."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from deltafin.tiers.catalog import int8
from deltafin.tiers.catalog.checksums import CHECKSUMS
from deltafin.tiers.catalog.derived import Fill
from deltafin.tiers.catalog.units import Catalog
from deltafin.tiers.errors import InputError, StoreError
from deltafin.tiers.system.files import NewerFormatError
from deltafin.tiers.system.records import Versioned, read_record, write_record

VERSION = 1


@dataclass(frozen=True)
class Form:
    name: str
    """The value of `spine` in messages, a key in `status`, and part of its files' names."""
    is_lossy: bool
    derive: Callable[[Catalog], Catalog]
    """Makes its catalog from the original's. Raises ModelError if the model cannot have it."""
    fill: Fill
    """Makes a unit from the original's rows, always to the same bytes."""
    upstream: str | None = None
    """Where an imported folder of upstream Deltafin may have the files that its catalog names."""

    def id(self, original: str) -> str:
        """The model's id in this form, which names its folder on each drive."""
        return f"{original}-{self.name}"

    def checksums(self, model_folder: Path) -> Path:
        return model_folder / f"{self.name}-{CHECKSUMS}"

    def mark(self, model_folder: Path) -> Path:
        return model_folder / f"{self.name}.json"

    def mark_built(self, model_folder: Path) -> None:
        """Raises OSError."""
        write_record(self.mark(model_folder), Versioned(VERSION))

    def is_built(self, model_folder: Path) -> bool:
        """Whether a build once finished. Units lost since do not turn the form off."""
        try:
            read_record(self.mark(model_folder), Versioned, VERSION)
        except FileNotFoundError:
            return False
        except NewerFormatError:
            raise
        except (OSError, StoreError):
            pass  # It says nothing but that it exists.
        return True


FORMS = [
    Form(
        "int8",
        is_lossy=True,
        derive=int8.derive,
        fill=int8.fill,
        upstream="k3-resident-int8/tensors",
    ),
]


def form_named(spine: str | None) -> Form | None:
    """None for the original, and where `spine` is not given."""
    form = next((form for form in FORMS if form.name == spine), None)
    if not form and spine not in (None, "original"):
        raise InputError(f"There is no {spine!r} spine: use --spine original.")
    return form


def choose_form(spine: str, model_folder: Path) -> Form | None:
    """`auto` is the first form that is built. None is the original."""
    built = (form for form in FORMS if form.is_built(model_folder))
    return next(built, None) if spine == "auto" else form_named(spine)


def begun_forms(model_folder: Path) -> list[Form]:
    """Those of which the drives may hold units."""
    return [f for f in FORMS if f.checksums(model_folder).exists() or f.mark(model_folder).exists()]
