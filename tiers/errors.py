"""The failures that a user can act on. Each message is a sentence with the cause and the remedy."""


class DeltafinError(Exception):
    """An expected failure."""


class InputError(DeltafinError, ValueError):
    """A setting, prompt or request is not valid."""


class ModelError(DeltafinError):
    """A model is missing, unsupported or malformed."""


class StoreError(DeltafinError):
    """Bytes could not be read, fetched or kept."""


class BudgetError(DeltafinError):
    """The work does not fit in the memory allowed."""


class DaemonError(DeltafinError):
    """The daemon cannot be started or reached."""
