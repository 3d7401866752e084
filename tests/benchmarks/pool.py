"""A pool's messages and bytes for each token, and from them a projection for several Macs.

python -m benchmarks.pool measure FOLDER [--hosts 2 4]   real hosts on loopback
python -m benchmarks.pool project [--routes FILE.npz]    counted in the real K3's catalog
"""

import argparse
import json
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from benchmarks.measuring import fresh_home
from benchmarks.projection import DRIVE, MULTIPLYING, cache_of, overhead_s
from deltafin.client import load
from deltafin.client.pooling.joining import joined
from deltafin.client.pooling.rank import HostRank
from deltafin.tiers.catalog import int8
from deltafin.tiers.catalog.cutting import cut
from deltafin.tiers.catalog.layouts import layout_for
from deltafin.tiers.catalog.owners import owners
from deltafin.tiers.catalog.packing import Packing
from deltafin.tiers.catalog.safetensors import Stored
from deltafin.tiers.catalog.units import Catalog, Kind
from deltafin.tiers.names.host_share import HostShare
from support import k3_plan
from support.internals import engine_of, forward
from support.pool_tracer import by_host
from support.pools import Hosts
from support.running import catalog_of

PROMPT = [101, 102, 103, 104]
FLOAT = 4
_JOINED = [f"self_attn.{name}" for name in ("k", "v", "f_a", "g")]
_JOINED += ["shared_experts.gate", "shared_experts.up"]
JOINED = tuple(f"{name}_proj.weight" for name in _JOINED)
"""K3's matrices that make one product with the matrix before them."""

# Assumed, beside those of one Mac's projection. None was measured on a Mac.
CACHES = {f"{size} GB": cache_of(size) for size in (64, 128)}
LINK = 2e9
ROUND_TRIP_S = 1e-3  # About what `measure` finds on loopback.


@dataclass
class Count:
    """Of one token. Messages and their arrays are those on the first host's connections."""

    weights: np.ndarray
    """Bytes by host."""
    messages: float = 0
    arrays: float = 0
    round_trips: float = 0
    """One after the other, with each relay on the way."""
    spine_path: float = 0
    expert_path: float = 0
    """The bytes of the busiest host of each product, which all the others wait for."""


def spine_products(catalog: Catalog, hosts: int) -> list[tuple[int, np.ndarray, np.ndarray]]:
    """Each product's inputs, and by host its outputs and weights' bytes."""
    owner, products, latest = owners(catalog, hosts) - 1, [], None
    for unit in catalog.of_kind(Kind.MATRIX).tolist():
        for (name, dtype, shape), _, rows, _, _ in catalog.pieces_of(unit):
            if len(shape) == 2:
                if name != latest and not name.endswith(JOINED):
                    products.append((shape[1], np.zeros(hosts), np.zeros(hosts)))
                latest, (_, outputs, sizes) = name, products[-1]
                outputs[owner[unit]] += rows
                sizes[owner[unit]] += rows * shape[1] * {"I8": 1, "F32": 4}.get(dtype, 2)
    return products


def count(catalog: Catalog, hosts: int, routes: np.ndarray, width: int) -> Count:
    """The mean over `routes` [tokens, layers, top_k], without the embedding's one small row.

    `width` is that of an expert's input.
    """
    total, owner = Count(np.zeros(hosts)), owners(catalog, hosts) - 1
    sides = [np.array(side) - 1 for side in HostRank(HostShare(1, hosts), []).branches]

    def add(inputs, outputs, sizes, part) -> float:
        asked = [side for side in sides if outputs[side].any()]
        total.weights += part * sizes
        total.messages += part * 2 * len(asked)
        total.arrays += part * FLOAT * (inputs * len(asked) + outputs[1:].sum())
        hops = [np.flatnonzero(outputs[side])[-1] + 1 for side in asked]
        total.round_trips += part * max(hops, default=0)
        return part * sizes.max()

    total.spine_path = sum(add(*product, 1) for product in spine_products(catalog, hosts))
    for token in routes:
        for units, ids in zip(catalog.expert_ranges.values(), token, strict=True):
            chosen = np.bincount(owner[units.start + ids.astype(int)], minlength=hosts)
            sizes = chosen * catalog.sizes[units.start]
            total.expert_path += add(width, chosen * width, sizes, 1 / len(routes))
    return total


def seconds_per_token(one: Count, spine: float, cache: float) -> tuple[float, float]:
    """In all, and on the network. Nothing overlaps, and no expert is found in memory."""
    network = one.round_trips * ROUND_TRIP_S + one.arrays / LINK
    read = max(0, spine / len(one.weights) - cache) + one.expert_path
    multiplying = (one.spine_path + one.expert_path) / MULTIPLYING
    return read / DRIVE + multiplying + overhead_s(read) + network, network


def real_k3() -> Catalog:
    """From the real tensor names and shapes, with no file written."""
    text = k3_plan.plan_config(k3_plan.REAL)
    shards, stored = k3_plan.plan_shards(text), []
    for file, shard in enumerate(shards):
        offset = 0
        for tensor in shard.tensors:
            shape = tuple(tensor.shape)
            stored.append(Stored(tensor.name, tensor.dtype, shape, file, offset, tensor.nbytes))
            offset += tensor.nbytes
    layout = layout_for({"model_type": "kimi_k3", "text_config": text}, "K3")
    return cut(layout, [shard.file for shard in shards], stored, "K3")


def project(routes_file: Path | None) -> None:
    real, original = k3_plan.REAL, real_k3()
    if routes_file:
        routes = np.load(routes_file)["experts"]
    else:
        shape = 12, len(original.expert_ranges), real["num_experts"]
        routes = np.random.default_rng(0).random(shape).argsort()
        routes = routes[..., : real["num_experts_per_token"]]
    print(f"Counted in K3's catalog, with {routes_file or 'random routes'}; speeds are PROJECTED.")
    print(
        f"Assumed: a drive of {DRIVE / 1e9:g} GB/s on each host, multiplying {MULTIPLYING / 1e9:g} "
        f"GB/s, link {LINK / 1e9:g} GB/s, {ROUND_TRIP_S * 1e3:g} ms a round trip, and caches "
        f"of {' and '.join(f'{size / 1e9:.0f} GB' for size in CACHES.values())}. "
        "Nothing overlaps, no expert is found in memory, "
        "and what the first host computes alone takes only the engine's measured overhead."
    )
    for name, catalog in ("packed", original), ("int8", int8.derive(original)):
        spine = int(Packing(catalog).sizes_if(True) @ catalog.is_of(Kind.MATRIX))
        for hosts in (1, 2, 4):
            one = count(catalog, hosts, routes, real["routed_expert_hidden_size"])
            one.spine_path *= spine / catalog.bytes_of(Kind.MATRIX)
            times = {mac: seconds_per_token(one, spine, cache) for mac, cache in CACHES.items()}
            print(
                f"{name} spine, {hosts} hosts: {one.messages:.0f} messages, "
                f"{one.arrays / 1e6:.1f} MB of arrays, {_evenness(one.weights)}, "
                f"busiest hosts' experts {one.expert_path / 1e9:.1f} GB; "
                + ", ".join(f"{mac} Macs {s:.2f} s a token" for mac, (s, _) in times.items())
                + f" (network {times['64 GB'][1]:.2f} s)"
            )


def decode(folder: str, tokens: int, memory: str | None) -> None:
    """What each host runs. The same tokens go twice, so that the second time reads nothing."""
    with load(folder, memory=memory, draft="off", saved_state=0) as model:
        engine, pool = engine_of(model), joined()

        def counters():
            hosts = by_host(engine.store) if pool else [engine.store.delivered]
            traffic = [pool.traffic.messages, pool.traffic.bytes] if pool else [0, 0]
            return np.array([time.perf_counter(), *traffic, *(each.total() for each in hosts)])

        for _ in range(2):
            state, routes = engine.network.make_cache(), []
            logits = forward(engine, PROMPT, state)
            before = counters()
            for _ in range(tokens):
                note = lambda _, ids: routes.append(ids[0].tolist())  # noqa: B023, E731
                logits = forward(engine, [int(logits.argmax())], state, on_routes=note)
            seconds, messages, size, *weights = ((counters() - before) / tokens).tolist()
    found = {"seconds": seconds, "messages": messages, "bytes": size, "weights": weights}
    print(json.dumps(found | {"routes": routes}))


def measured(folder: Path, hosts: int, tokens: int, memory: str) -> tuple[dict, Count]:
    """What a real pool does for each token, and what `count` makes of the same routes."""
    catalog, config = catalog_of(folder), json.loads((folder / "config.json").read_text())
    config = config.get("text_config", config)
    width = config.get("routed_expert_hidden_size") or config["hidden_size"]
    line = sys.executable, "-m", "benchmarks.pool", "decode", folder, "--tokens", tokens
    with fresh_home(), tempfile.TemporaryDirectory() as root, Hosts(Path(root), hosts) as pool:
        # Without `mlx.launch`, whose threads would take one of this machine's cores.
        first, *_ = pool.start_each(*[[*line, "--memory", memory]] * hosts)
        out, err = first.communicate()
        if first.returncode:
            raise SystemExit(err)
    found = json.loads(out)
    routes = np.array(found["routes"]).reshape(tokens, len(catalog.expert_ranges), -1)
    return found, count(catalog, hosts, routes, width)


def measure(folder: Path, counts: list[int], tokens: int, memory: str) -> None:
    for hosts in [1, *counts]:
        found, one = measured(folder, hosts, tokens, memory)
        print(
            f"{hosts} hosts on loopback, MEASURED for each token: {found['seconds'] * 1e3:.1f} ms, "
            f"{found['messages']:.1f} messages, {found['bytes'] / 1e3:.1f} kB, "
            f"{_evenness(np.array(found['weights']))}. Counted in the catalog: "
            f"{one.messages:.1f} messages, {one.arrays / 1e3:.1f} kB of arrays, "
            f"{one.round_trips:.0f} round trips."
        )


def _evenness(weights: np.ndarray) -> str:
    return "weights " + " ".join(f"{part:.1%}" for part in weights / weights.sum())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", choices=["measure", "project", "decode"])
    parser.add_argument("folder", type=Path, nargs="?")
    parser.add_argument("--hosts", type=int, nargs="+", default=[2, 4])
    parser.add_argument("--tokens", type=int, default=16)
    parser.add_argument("--memory", default="1500MB", help="Of each host's daemon.")
    parser.add_argument("--routes", type=Path, help="With `experts` [tokens, layers, top_k].")
    given = parser.parse_args()
    if given.what == "project":
        project(given.routes)
    elif not given.folder:
        parser.error("name a checkpoint's folder")
    elif given.what == "decode":
        decode(str(given.folder), given.tokens, given.memory)
    else:
        measure(given.folder.resolve(), given.hosts, given.tokens, given.memory)


if __name__ == "__main__":
    main()
