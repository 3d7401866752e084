"""What the user, the daemon and the system hear of the scheduler's work."""

import contextlib

from deltafin.client.awake import awake
from deltafin.client.decoding.generation import Generation
from deltafin.client.decoding.status_feed import StatusFeed
from deltafin.client.engine.engine import Engine
from deltafin.daemon.protocol.activity import describe_layer, describe_left
from deltafin.tiers.sizes import format_size


class WorkReporter:
    def __init__(self, engine: Engine) -> None:
        self.is_busy = False
        self._observer = engine.observer
        feed = StatusFeed(engine.store, lambda layer: engine.runtime.routing.chosen(layer))
        self.add, self.begin_pass, self.close = feed.add, feed.begin_pass, feed.close
        self._awake = contextlib.ExitStack()
        self._shown: tuple[Generation, str, int] | None = None
        self._image: tuple[Generation, str] | None = None

    def begin(self) -> None:
        if not self.is_busy:
            self._awake.enter_context(awake())
            self.is_busy = True

    def end(self) -> None:
        self.is_busy = False
        self._awake.close()

    def show_prompt(self, generation: Generation, fetched: int) -> None:
        """`fetched` is what the pass under way has downloaded so far."""
        if self._shown and self._shown[0] is not generation:
            return
        done, total = generation.progress
        label = f"Reading {total:,} token{'s' * (total > 1)}"
        if fetched := fetched + generation.answer.stats.bytes["remote"]:
            label += f", {format_size(fetched)} downloaded"
        activity = generation.activity
        label += f", {describe_layer(activity)}"
        if activity.seconds_left is not None:
            label += f", {describe_left(activity.seconds_left)}"
        self._shown = generation, label, total
        self._observer.progress(label, done, total)

    def show_image(self, generation: Generation) -> None:
        """After a step of the tower. Like prompts, one request's images are shown at a time."""
        if self._image and self._image[0] is not generation:
            return
        if not (current := generation.images.current):
            self._end_image()
            return
        placed, encoding = current
        label = f"Encoding {generation.images.name(placed)}"
        if self._image and self._image[1] != label:
            self._end_image()
        if 0 < encoding.done < 1:  # Before that, the tower shows how it loads.
            self._image = generation, label
            self._observer.progress(label, encoding.done, 1)

    def end_prompt(self) -> None:
        """Ends the progress of an image or a prompt that is read, or no longer wanted."""
        if self._image and not (self._image[0].is_wanted and self._image[0].images.current):
            self._end_image()
        if self._shown:
            generation, label, total = self._shown
            step = generation.step
            is_read = not generation.is_reading or (
                step and step.scored and step.logits is not None
            )
            if is_read or not generation.is_wanted:
                self._shown = None
                self._observer.progress(label, total, total)

    def _end_image(self) -> None:
        if self._image:
            (_, label), self._image = self._image, None
            self._observer.progress(label, 1, 1)
