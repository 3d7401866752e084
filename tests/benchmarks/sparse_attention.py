"""An MLA layer's decode step at K3's real width: K3.1's as a share of K3's, within one run.

Each is the first layer of a loaded model with random weights, on a random cache. The whole
attention has its projections, which come from the store; the core is all that lies between them.
Every back end must choose the positions, and a tiny K3.1's tokens, that the first one does.
"""

import argparse
import contextlib
import statistics
import sys
import tempfile
from pathlib import Path
from unittest import mock

import mlx.core as mx
import numpy as np

from benchmarks.k3_shaped import write_filled
from benchmarks.measuring import alternating, fresh_home, seconds_of, spread
from deltafin.client import load
from deltafin.client.blocks.sequence_rows import SequenceRows
from deltafin.client.profile import Profile
from support import k3_plan
from support.internals import attention_of, engine_of
from support.k31 import make_k31, selections
from support.prompts import random_ids
from support.running import Notes, run, trace

# All but the MLA layer is small. The experts keep their size, since it is that of every unit.
AROUND = {
    "vocab_size": 1024,
    "num_hidden_layers": 2,
    "intermediate_size": 64,
    "linear_attn_config": {"num_heads": 1, "full_attn_layers": [1]},
    "num_experts": 2,
    "num_experts_per_token": 1,
    "num_shared_experts": 0,
}
MODELS = {"K3": {}, "K3.1": {"dsa_config": k3_plan.REAL_INDEXER}}
SPINES = {"packed": ["--pack"], "plain": [], "int8": ["--spine", "int8"]}
"""What `setup` is given. An install from the hub is packed."""
TARGET = 1 / 3


class AttentionSteps:
    """Steps of one layer's attention, each from the same context."""

    def __init__(self, model, context: int):
        self.engine, self._attention = engine_of(model), attention_of(model, 0)
        self._core, rng = self._attention._core, np.random.default_rng(0)
        with self.engine.on_device():
            x = rng.standard_normal((1, 1, k3_plan.REAL["hidden_size"]), np.float32)
            self._x, self._cache = self.engine.network.place(x), self._attention.make_cache()
        with mock.patch.object(self._attention, "_core", wraps=self._core) as core:
            self.run("whole")
        self._inputs = core.call_args.args
        # The back ends cut the same values into different arrays.
        ends = np.cumsum([array.shape[2] for array in self._inputs[2].export(0, 1)])
        values = rng.standard_normal((1, context, ends[-1]), np.float32)
        with self.engine.on_device():
            self._cache.restore(np.split(values, ends[:-1], -1), context + 1)

    def run(self, part: str, steps: int = 1) -> np.ndarray:
        """As in a pass, a GPU is given the steps one after another, and waited for at the end."""
        with self.engine.reading(Profile()):
            for _ in range(steps):
                if part == "whole":
                    out = self._attention(self._x, [SequenceRows(slice(0, 1), self._cache)])
                else:
                    queries, latent, _, index = self._inputs
                    out = self._core(queries, latent, self._cache.cut(self._cache.offset), index)
                if isinstance(out, mx.array):
                    mx.async_eval(out)
            return np.array(out)


def measure(root: Path, backend: str, context: int, rounds: int) -> dict:
    """Prints the times, and gives what must be equal on every back end."""
    with contextlib.ExitStack() as stack:
        decoders = {
            name: AttentionSteps(stack.enter_context(opened(root / name, backend)), context)
            for name in MODELS
        }
        engine = decoders["K3"].engine
        print(f"{engine.backend.name}, {engine.backend.description}, {context:,} tokens:")
        steps = 24 if engine.is_on_gpu else 4 if engine.backend.host else 1
        for part in ("whole", "core"):
            times = {name: [] for name in decoders}
            for name in alternating(decoders, 1 + rounds):
                took = seconds_of(lambda: decoders[name].run(part, steps))  # noqa: B023
                times[name].append(1000 * took / steps)
            dense, sparse = (each[1:] for each in times.values())
            ratios = [ours / theirs for ours, theirs in zip(sparse, dense, strict=True)]
            verdict = "within" if statistics.median(ratios) <= TARGET else "above"
            print(f"  {part}: K3 {spread(dense)} ms, K3.1 {spread(sparse)} ms")
            print(f"    ratio {spread(ratios, 3)}, {verdict} a third")
        with selections() as chosen:
            out = decoders["K3.1"].run("whole")
    with opened(root / "tiny", backend) as model, selections() as tiny:
        ids = trace(model, random_ids(150), 24, 50).ids
    return {"out": out, "selection": chosen, "tiny selections": tiny, "tiny tokens": ids}


def opened(folder: Path, backend: str):
    model = load(folder, backend=backend, observer=Notes())
    if "as asked" not in model.observer.said("Back end"):  # It might be compared with itself.
        model.close()
        sys.exit("\n".join(model.observer.warned))
    return model


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("backends", nargs="*", default=["native", "mlx"])
    parser.add_argument("--context", type=int, default=32_000)
    parser.add_argument("--rounds", type=int, default=9)
    parser.add_argument("--spine", choices=SPINES, default="packed")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory(prefix="sparse-attention-") as folder, fresh_home():
        root = Path(folder)
        for name, more in MODELS.items():
            write_filled(root / name, k3_plan.plan_config(k3_plan.REAL, **AROUND, **more))
            run("deltafin", "setup", root / name, *SPINES[arguments.spine], timeout=900, check=True)
        make_k31(root / "tiny")
        first, *others = (
            measure(root, backend, arguments.context, arguments.rounds)
            for backend in arguments.backends
        )
    for backend, found in zip(arguments.backends[1:], others, strict=True):
        error = abs(found.pop("out") - first["out"]).max() / abs(first["out"]).max()
        wrong = [name for name in found if found[name] != first[name]]
        if wrong or not error < 1e-4:
            sys.exit(f"{backend} differs: its output by {error:.1e}, and in {wrong}.")
        print(
            f"{backend} has the same selections and tokens, and its output is within {error:.1e}."
        )


if __name__ == "__main__":
    main()
