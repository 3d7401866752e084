"""How the client tells its user what it chose and how far it is."""

import logging

log = logging.getLogger("deltafin")


class Observer:
    """Logs to the `deltafin` logger. Subclass it to show things in another way."""

    def inform(self, text: str) -> None:
        """A choice that was made, and why."""
        log.info(text)

    def warn(self, text: str) -> None:
        """Something is not as asked, or went wrong and was worked around."""
        log.warning(text)

    def progress(self, label: str, done: float, total: float) -> None:
        """A long step has come this far. It is over when `done` reaches `total`."""
