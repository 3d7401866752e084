"""The sentences with which the generic family refuses a model."""

import contextlib
from collections.abc import Iterator
from typing import Any

from deltafin.tiers.errors import ModelError

CONVERT = "`mlx_lm.convert`"
FAULTS = (ArithmeticError, AssertionError, AttributeError, LookupError, TypeError, ValueError)
"""What mlx-lm's code raises on a config or on tensors that it does not expect."""


class UnsupportedError(Exception):
    """Its text follows "since"."""


class NeedsConversionError(UnsupportedError):
    """The same model would run under mlx-lm's own tensor names."""


@contextlib.contextmanager
def refusing(config: dict[str, Any]) -> Iterator[None]:
    kind = f"{config.get('model_type')!s:.60}"
    try:
        yield
    except UnsupportedError as error:
        is_near = isinstance(error, NeedsConversionError)
        remedy = f"use one that {CONVERT} wrote" if is_near else "choose another model"
        raise ModelError(
            f"This {kind} checkpoint is unsupported, since {error}: {remedy}."
        ) from error
    except (*FAULTS, RuntimeError) as error:
        raise ModelError(
            f"mlx-lm cannot make a {kind} model of this config.json ({error!s:.200}): "
            "use the original checkpoint."
        ) from error
