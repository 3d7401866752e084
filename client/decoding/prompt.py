"""One request's prompt while it is read: its plan, its steps, and their checkpoints."""

from collections.abc import Callable, Sequence
from dataclasses import replace

from deltafin.client.engine.engine import Engine
from deltafin.client.engine.long_step import LongStep
from deltafin.client.engine.prompt_plan import PromptPlan
from deltafin.client.engine.rows import RowFileError
from deltafin.client.engine.sweep import SequenceStep
from deltafin.client.footprint import Claim
from deltafin.client.kernels.kv_cache import Cache
from deltafin.client.saved import prompts
from deltafin.client.saved.states import SavedStates
from deltafin.tiers.sizes import format_size


class Prompt:
    def __init__(
        self,
        engine: Engine,
        saved: SavedStates | None,
        ids: list[int],
        given: int,
        marks: Sequence[int],
        taps: Sequence[int],
    ) -> None:
        """Those of `ids` beyond the `given` ones were forced at once."""
        self.plan = PromptPlan(0)
        self.found: prompts.CheckpointRecord | None = None
        """A checkpoint that is yet to be gone on from."""
        self._engine, self._saved = engine, saved
        self._ids, self._given, self._marks, self._taps = ids, given, marks, taps
        self._checkpoint = prompts.PromptCheckpoint(
            engine.store.settings.home, None, engine.observer.warn
        )
        self._start, self._has_files = 0, True
        self._announced: PromptPlan | None = None

    @property
    def has_checkpoint(self) -> bool:
        return self._checkpoint.is_written

    def is_long(self, start: int) -> bool:
        return bool(self.plan.rows) or len(self._ids) - max(start, self._start) > self.plan.chunk

    def look_for_checkpoint(self, keys: Sequence[int], known: Callable[[], int]) -> int:
        """Gives the most ids to restore, where so many are `known` to the saved state."""
        engine = self._engine
        if self._saved and engine.network.halves:  # Only a long step goes on from one.
            name = prompts.prompt_name(self._saved.key, keys, self._marks, self._taps)
            self._checkpoint = prompts.PromptCheckpoint(
                engine.store.settings.home, name, engine.observer.warn
            )
            self.found = self._checkpoint.find()
        if found := self.found:
            # Another request may have saved more of the prompt than the checkpoint is worth.
            if known() < found.start + found.rows * len(found.layers) // engine.network.layers:
                return found.start
            self._drop_found()
        return len(self._ids) - 1

    def make_room(self, start: int, positions: int, beside: Claim) -> None:
        """For the rows from `start` on. Raises before any work is done."""
        engine, found, self._start = self._engine, self.found, start
        if found and found.start != start:
            self._drop_found()
        self.plan = engine.memory_plan.for_prompt(
            len(self._ids),
            self.found.rows if self.found else len(self._ids) - start,
            positions,
            engine.backend.most_rows,
            beside,
            taps=len(self._taps),
            has_halves=bool(engine.network.halves),
            has_files=self._has_files,
            is_begun=bool(self.found),
        )
        if self.found and self.plan.rows < self.found.rows:
            engine.observer.warn(
                "Memory is too short to go on from the prompt's checkpoint, so it starts again."
            )
            self._drop_found()
            self.make_room(start, positions, beside)

    def step(self, start: int, caches: list[Cache], taps: Sequence[int]) -> SequenceStep:
        ids, plan, checkpoint = self._ids, self.plan, self._checkpoint
        end = start + (plan.rows or plan.chunk)
        if end >= self._given:  # Forced ids ride along, and need no chunk of their own.
            end = len(ids)
        marks = [mark - start for mark in self._marks if start < mark <= end]
        fields = ids[start:end], caches, int(end == len(ids)), marks, taps
        if not plan.rows or (end - start <= plan.chunk and not self.found):
            return SequenceStep(*fields)
        if plan.in_memory == plan.rows:
            plan = replace(plan, rows=end - start, in_memory=end - start)
        step = LongStep(
            *fields, plan=plan, new_file=checkpoint.new_file, new_scratch=checkpoint.new_scratch
        )
        self._announce(step)
        found, self.found = self.found, None
        if found and checkpoint.restore(found, step):
            self._engine.observer.inform(
                f"Prompt: going on after layer {step.layer} of {len(caches)}, where it was cut off."
            )
        return step

    def is_due(self, step: SequenceStep, seconds: float) -> bool:
        """Notes a layer's work, and says whether a checkpoint is to follow it."""
        checkpoint = self._checkpoint
        checkpoint.unsaved_s += seconds
        # Rows that wait in a file have been written anyway.
        is_in_file = isinstance(step, LongStep) and step.in_memory < len(step.ids)
        is_worth_it = is_in_file or checkpoint.unsaved_s >= prompts.EVERY_S
        return checkpoint.is_kept and is_worth_it and step.layer < len(step.state)

    def save(self, step: SequenceStep, start: int) -> None:
        self._engine.weights.settle()
        self._checkpoint.write(step, start)

    def end_step(self) -> None:
        self._checkpoint.discard()

    def do_without_files(self, error: RowFileError) -> None:
        """Its step is lost, and `make_room` is due."""
        self._engine.observer.warn(
            f"The prompt's file in {self._engine.store.settings.home.root} has failed ({error}), "
            "so the prompt starts again without one."
        )
        self._has_files = False
        self._checkpoint.discard()

    def close(self) -> None:
        self._checkpoint.close()

    def _drop_found(self) -> None:
        self.found = None
        self._checkpoint.discard()

    def _announce(self, step: LongStep) -> None:
        plan = step.plan
        if self._announced == self.plan:
            return
        self._announced = self.plan
        memory = f"{format_size(plan.in_memory * plan.waiting)} of memory"
        file = f"a file of {format_size(plan.file_size)}"
        places = [memory] * bool(plan.in_memory) + [file] * bool(plan.file_size)
        self._engine.observer.inform(
            f"Prompt: {len(step.ids):,} tokens{'' if step.scored else ' at a time'} go layer by "
            f"layer, and wait in {' and '.join(places)}."
        )
