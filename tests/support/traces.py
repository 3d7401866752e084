"""Random router traces in upstream's format."""

import json

import numpy as np


def draw_routes(routing, tokens, seed=0):
    """[tokens, layers with experts, top_k], with the low ids far more often than the high."""
    shape = tokens, len(routing.layers), routing.experts
    noise = np.random.default_rng(seed).gumbel(size=shape)
    return np.argsort(np.log(np.arange(routing.experts) + 1) - noise)[..., : routing.top_k]


def lines_of(routing, routes, rows=1, **fields) -> list[bytes]:
    """A pass for each `rows` tokens."""
    lines = []
    for step, first in enumerate(range(0, len(routes), rows)):
        for place, layer in enumerate(routing.layers):
            ids = routes[first : first + rows, place].ravel().tolist()
            record = {"step": step, "layer": layer, "ids": ids, "w": [0.06251] * len(ids)}
            lines.append(json.dumps(record | fields, separators=(",", ":")).encode() + b"\n")
    return lines


def uses_of(routing, routes):
    """[layers with experts, experts]"""
    layers = routes.swapaxes(0, 1)
    return np.array([np.bincount(ids.ravel(), minlength=routing.experts) for ids in layers])
