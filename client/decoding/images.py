"""Encodes the images of one prompt whose rows are to be computed, and holds them until they are."""

import queue
import threading
from collections.abc import Callable, Generator, Iterator, MutableMapping, Sequence

from deltafin.client.arrays import Array
from deltafin.client.engine.engine import Engine
from deltafin.client.engine.sweep import SequenceStep
from deltafin.client.footprint import Claim
from deltafin.client.images.files import Image
from deltafin.client.mlx_lock import waiting
from deltafin.client.text.image_parts import PlacedImage

POLL_S = 0.05


class ImageEncoding:
    """One image on its way through the tower. Any prompt that has the image may take it on."""

    def __init__(self, engine: Engine, file: Image) -> None:
        self.rows: Array | None = None
        self.done = 0.0
        """The part of its work."""
        self._engine, self._file = engine, file
        self._steps: Generator[float, None, Array] | None = None

    def advance(self) -> None:
        """By a short step. After a failure, the next call starts again."""
        steps, self._steps = self._steps or _encoding(self._engine, self._file), None
        try:
            self.done, self._steps = next(steps), steps
        except StopIteration as end:
            self.rows = end.value


def _encoding(engine: Engine, file: Image) -> Generator[float, None, Array]:
    vision = engine.vision
    if not vision.is_loaded:
        yield from _aside(vision.fetch)
    if not vision.is_loaded:  # Another image's turn may have come between.
        vision.load()
        engine.memory_plan.keep(vision.size)
    return (yield from vision.encode(file))


def _aside(download: Callable[[], None]) -> Iterator[float]:
    """On a thread that no exit waits for, so that other requests go on and this one can end."""
    ended: queue.SimpleQueue[Exception | None] = queue.SimpleQueue()

    def run() -> None:
        try:
            download()
            ended.put(None)
        except Exception as error:
            ended.put(error)

    threading.Thread(None, run, "deltafin-tower", daemon=True).start()
    while True:
        try:
            with waiting():
                error = ended.get(timeout=POLL_S)
            break
        except queue.Empty:
            yield 0.0
    if error:
        raise error


class PromptImages:
    """Any thread may read `claim`."""

    def __init__(
        self,
        engine: Engine,
        images: Sequence[PlacedImage],
        known: MutableMapping[bytes, ImageEncoding],
    ) -> None:
        """`known` has the encodings that any prompt holds, by their images' keys."""
        self._engine, self._images, self._known = engine, images, known
        self._held: dict[bytes, ImageEncoding] = {}
        self._announced: set[int] = set()
        self._needed: list[PlacedImage] = []
        """By the step that is planned."""
        self._start = self._work = self._waiting = 0

    @property
    def claim(self) -> Claim:
        """The tower until it is loaded, its work on one image, and the rows that wait."""
        if not self._waiting:
            return Claim()
        vision, held = self._engine.vision, list(self._held.values())
        made = sum(each.rows.nbytes for each in held if each.rows is not None)
        tower = 0 if vision.is_loaded else vision.size
        return Claim(self._waiting + (tower + self._work) * (made < self._waiting), made)

    @property
    def current(self) -> tuple[PlacedImage, ImageEncoding] | None:
        """The first that the step still waits for."""
        pairs = ((each, self._held[each.image.key]) for each in self._needed)
        return next((pair for pair in pairs if pair[1].rows is None), None)

    def name(self, placed: PlacedImage) -> str:
        count = len(self._images)
        return f"image {self._images.index(placed) + 1} of {count}" if count > 1 else "the image"

    def go_on_from(self, start: int) -> None:
        """Lets go of those that end before that position, and says what the others cost."""
        engine, left = self._engine, [each for each in self._images if each.end > start]
        images = {each.image.key: each.image for each in left}
        self._needed = []
        self._held = {
            key: self._known.setdefault(key, ImageEncoding(engine, image.file))
            for key, image in images.items()
        }
        self._work = max((engine.vision.memory(it.file) for it in images.values()), default=0)
        rows = sum(image.rows for image in images.values())
        self._waiting = rows * engine.memory_plan.footprint.residual
        for each in (each for each in left if each.start not in self._announced):
            self._announced.add(each.start)
            file, rows = each.image.file, each.image.rows
            engine.observer.inform(
                f"Prompt: {self.name(each)}, of {file.width:,} by {file.height:,} pixels, "
                f"takes {rows:,} row{'s' * (rows > 1)}."
            )

    def plan(self, step: SequenceStep, start: int) -> None:
        """A step that goes on from a checkpoint has been given its rows long ago."""
        end, self._start = start + len(step.ids), start
        within = [each for each in self._images if each.start < end and start < each.end]
        self._needed = [] if step.layer else within

    def give(self, step: SequenceStep) -> None:
        """Once none is `current`."""
        found = ((each.start - self._start, self._held[each.image.key]) for each in self._needed)
        step.images = [(at, each.rows) for at, each in found if each.rows is not None]

    def close(self) -> None:
        self._needed, self._held, self._waiting = [], {}, 0
