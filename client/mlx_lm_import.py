"""Imports mlx-lm without what its front page does to a process. Call one of these first."""

import contextlib
import importlib
import importlib.util
import resource
import sys

PACKAGE = "mlx_lm"


def import_mlx_lm() -> None:
    """It sets the limit on open files to 4,096, which fails after a shell's `ulimit -n 1024`."""
    set_limit = resource.setrlimit
    resource.setrlimit = lambda *_: None
    try:
        with contextlib.suppress(ImportError):  # Whoever needs it says so.
            importlib.import_module(PACKAGE)
    finally:
        resource.setrlimit = set_limit


def import_only_its_models() -> None:
    """Skips the front page, which imports transformers and is half of a command's start.

    Only for our own commands: a user's program may want `mlx_lm.load` too.
    """
    if PACKAGE not in sys.modules and (spec := importlib.util.find_spec(PACKAGE)):
        sys.modules[PACKAGE] = importlib.util.module_from_spec(spec)
