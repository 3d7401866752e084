"""Granite's rows of `make bench`: beside llama.cpp on the same weights, and beside stock mlx-lm."""

import json
import os
import time
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path
from pydoc_data.topics import topics

from benchmarks.llama import Llama, Setting
from benchmarks.measuring import GOLDEN, fresh_home, in_process, install, sample_both
from benchmarks.results import Row
from benchmarks.turns import Run, Work, disagreements, require_ids, run_model, take_turns
from benchmarks.wide_granite import leaving_free, make_wide, uncache
from deltafin.client import load
from deltafin.client.control.launch import stop_daemon
from deltafin.client.text.tokenizers.base import load_tokenizer
from support.real_granite import find_granite

OWN_QUESTIONS = {
    "prose": "Explain how a drive stores data.",
    "copy": "Return this text unchanged.\n\n" + " ".join(topics["truth"].split()[:70]),
}
"""For a checkout without the reference data."""
RATE = "tokens a second"
ALL_CACHED = "3GB"
SETTINGS = Setting(flash_attention=True), Setting(flash_attention=False)
DEPTH = 4000
REPO = "bench/granite"
"""The name under which it is installed, and so packed, as a first chat would."""


class Granite:
    """Each input is made when a case first needs it, and kept in `data`."""

    def __init__(self, data: Path, llama: Path, rounds: int):
        self._data, self._llama_folder, self._rounds = data, llama, rounds

    def decode(self) -> list[Row]:
        work, reference = self._case("prose", 64)
        return [self._in_memory("decode", "Granite in memory, decode", 1.25, work, reference)]

    def copy(self) -> list[Row]:
        work, reference = self._case("copy", 128)
        title = "Granite in memory, copying with drafts"
        return [self._in_memory("copy", title, 1.2, work, reference, draft="ngram")]

    def prompt(self) -> list[Row]:
        work = Work(self._text[:256], 1, self._warm_up)
        return [self._in_memory("prompt", "Granite in memory, 256-token prompt", 1.2, work)]

    def depth(self) -> list[Row]:
        """Each engine computes the context once, untimed, and restores it for its later turns."""
        work = Work(self._text[:DEPTH], 34, self._warm_up, closing=1)
        title = f"Granite, decode after {DEPTH:,} tokens"
        return [self._in_memory("depth", title, 1.0, work, saved_state="auto")]

    def oversized(self) -> list[Row]:
        """Every turn starts cold, and is timed once its cache has seen a prompt and some tokens."""
        work = replace(self._case("prose", 25)[0], warm_up=[], settling=8)
        folder = make_wide(self._folder, self._data / "wide")
        files = folder / "model.safetensors", self._llama.convert(folder, self._data / "wide.gguf")
        with fresh_home():
            expected, plans = self._ours(work, self._folder).ids, []

        def ours():
            uncache(*files)
            with load(REPO, backend="native") as model:
                plans.append(model.description["plan"])
                run = run_model(model, work)
            stop_daemon(home)
            return run

        def theirs():
            uncache(*files)
            return self._llama.run(files[1], SETTINGS[0], work, expected)

        with fresh_home() as home:
            install(folder, REPO)
            stop_daemon(home)
            uncache(*files)
            with leaving_free(files[0].stat().st_size // 2) as held:
                engines = {"Deltafin": ours, "llama.cpp, mmap": theirs}
                runs = take_turns(engines, min(self._rounds, 2))
        title = "Widened Granite, twice the free memory, decode"
        row = _row("oversized", title, 2.5, runs, expected, "those of the real Granite")
        row.details |= held | {"model_bytes": files[0].stat().st_size, "plans": plans}
        return [row]

    def stock(self) -> list[Row]:
        """Stock mlx-lm holds all weights in float32, and takes 6 GB."""
        work, peaks = replace(self._case("prose", 33)[0], warm_up=[]), {}

        def ours(memory):
            run, peak = in_process(_second_answer, self._folder, memory, work)
            peaks[memory] = max(peaks.get(memory, 0), peak)
            return run

        titles = {ALL_CACHED: "Granite in memory", "600MB": "Granite with `--memory 600MB`"}
        engines = {memory: partial(ours, memory) for memory in titles}
        engines["stock"] = partial(in_process, _stock, self._folder, work)
        runs = take_turns(engines, min(self._rounds, 2))
        for name in runs:
            require_ids(name, runs[name], runs["stock"][0].ids)
        return [
            Row(
                name=f"stock-{memory}",
                title=f"{title}, decode",
                unit=RATE,
                ours=[run.rate for run in runs[memory]],
                peers={"stock mlx-lm": [run.rate for run in runs["stock"]]},
                checked=f"All ids are stock mlx-lm's. Peak memory: {peaks[memory] / 1e9:.2f} GB.",
            )
            for memory, title in titles.items()
        ]

    def prepare(self, cases) -> None:
        """All that takes minutes, and needs no idle machine."""
        gguf = self._llama.convert(self._folder, self._data / "granite.gguf")
        if "oversized" in cases:
            wide = make_wide(self._folder, self._data / "wide")
            self._llama.convert(wide, self._data / "wide.gguf")
        if "depth" in cases:
            for setting in SETTINGS:
                work = Work(self._text[:DEPTH], 1, [])
                self._llama.run(gguf, setting, work, [0], self._state(setting))

    def _state(self, setting: Setting) -> Path:
        return self._data / f"depth-flash-{setting.flash_attention:d}.state"

    def _in_memory(self, name, title, target, work, reference=None, **options) -> Row:
        gguf = self._llama.convert(self._folder, self._data / "granite.gguf")
        with fresh_home():
            install(self._folder, REPO)
            # Without drafts. It also fills the daemon's cache.
            first = self._ours(work, **options | {"draft": "off"})
            expected = reference or first.ids
            require_ids("Deltafin", [first], expected)
            engines = {"Deltafin": partial(self._ours, work, **options)}
            for setting in SETTINGS:
                state = self._state(setting) if "saved_state" in options else None
                engines[setting.name] = partial(
                    self._llama.run, gguf, setting, work, expected, state
                )
            runs = take_turns(engines, self._rounds)
        source = "those of transformers in float32" if reference else "the same in every run"
        return _row(name, title, target, runs, expected, source)

    def _ours(self, work: Work, model: Path | str = REPO, **options) -> Run:
        """A new client each time, so that its drafts have learnt nothing of the text."""
        with load(model, memory=ALL_CACHED, backend="native", **options) as loaded:
            return run_model(loaded, work)

    def _case(self, name: str, most: int) -> tuple[Work, list[int] | None]:
        if GOLDEN.exists():
            case = next(c for c in json.loads(GOLDEN.read_text())["cases"] if c["name"] == name)
            ids = case["output_ids"][:most]
            return Work(case["prompt_ids"], len(ids), self._warm_up), ids
        system = {"role": "system", "content": "You are a helpful assistant."}
        with fresh_home(), load(self._folder, memory="600MB") as model:
            reply = model.chat([system, {"role": "user", "content": OWN_QUESTIONS[name]}])
            return Work(reply.prompt_ids, most, self._warm_up), None

    @cached_property
    def _folder(self) -> Path:
        return find_granite(download=True)

    @cached_property
    def _llama(self) -> Llama:
        return Llama(self._llama_folder)

    @cached_property
    def _text(self) -> list[int]:
        ids = prose(self._folder)
        assert len(ids) > DEPTH + 64
        return ids

    @property
    def _warm_up(self) -> list[int]:
        """Long enough to touch nearly every expert."""
        return self._text[-64:]


def prose(folder: Path) -> list[int]:
    """English that every Python has: its language reference."""
    words = " ".join(topics[name] for name in ("execmodel", "objects", "types")).split()
    return load_tokenizer(folder).encode(" ".join(words))


def _row(name, title, target, runs, expected, source) -> Row:
    ours = runs.pop("Deltafin")
    require_ids("Deltafin", ours, expected)
    others = {peer: disagreements(peer, runs[peer], expected) for peer in runs}
    row = Row(
        name=name,
        title=title,
        unit=RATE,
        ours=[run.rate for run in ours],
        peers={peer: [run.rate for run in runs[peer]] for peer in runs},
        target=target,
        checked="",
        details={"ids": expected, "peer_picks_others_at": others},
    )
    places = ", ".join(str(position + 1) for position in others[row.peer])
    picks = f"picks another at token {places}" if places else "picks the same"
    row.checked = f"Deltafin's ids ({len(expected)}) are {source}. llama.cpp {picks}."
    return row


def _second_answer(folder, memory, work) -> tuple[Run, int]:
    """The second, so that the cache is as warm as its size allows. With the peak of memory."""
    with fresh_home() as home, sample_both(home, os.getpid()) as sampler:
        with load(folder, memory=memory) as model:
            runs = [run_model(model, work) for _ in range(2)]
        return runs[-1], max(sampler.samples)


def _stock(folder, work) -> Run:
    import mlx.core as mx
    from mlx_lm.models.cache import make_prompt_cache

    from support.stock import load_stock

    model = load_stock(folder)
    cache, ids, times, started = make_prompt_cache(model), [], [], time.perf_counter()
    for _ in range(work.tokens):
        ids.append(int(model(mx.array([ids[-1:] or work.prompt]), cache=cache)[0, -1].argmax()))
        times.append(time.perf_counter())
    return work.timed(ids, started, times)
