"""MLA's core with an indexer, on both back ends."""

import tracemalloc
from unittest import mock

import mlx.core as mx
import numpy as np
import pytest

from deltafin.client import footprint
from deltafin.client.footprint import Footprint, SparseRow
from deltafin.client.kernels import native_cores
from deltafin.client.kernels.backend import Index, MlaWeights, row_slices
from deltafin.client.kernels.choice import choose_backend
from deltafin.client.kernels.kv_cache import KVSteps
from deltafin.client.kernels.mlx_backend import MlxBackend
from deltafin.client.kernels.native_backend import NativeBackend
from support.k31 import selections
from support.k31_reference import attended, best_positions
from support.running import Notes

HEADS, KEY, SHARED, RANK, VALUE, INDEX_HEADS, INDEX_WIDTH, TOP_K = 3, 5, 3, 9, 7, 3, 6, 13
BACKENDS = {
    "native": lambda: NativeBackend(2),
    "mlx": lambda: MlxBackend(mx.Device(mx.cpu), ""),
    "padded": lambda: MlxBackend(mx.Device(mx.cpu), "", kv_steps=KVSteps(64, 32)),
}


class Sequence:
    """The indexer's inputs are small whole numbers: its sums are exact, and many are tied."""

    def __init__(self, backend, rows, top_k=TOP_K):
        rng, self.top_k = np.random.default_rng(0), top_k
        self.backend = BACKENDS[backend]()
        shapes = (HEADS, RANK, KEY), (HEADS, VALUE, RANK)
        self.embed, self.unembed = (rng.standard_normal(shape, "f") for shape in shapes)
        widths = HEADS * (KEY + SHARED), RANK + SHARED
        self.inputs = [rng.standard_normal((1, rows, width), "f") for width in widths]
        widths = INDEX_HEADS * INDEX_WIDTH, INDEX_HEADS, INDEX_WIDTH
        self.inputs += [np.float32(rng.integers(-1, 2, (1, rows, width))) for width in widths]
        weights = MlaWeights(mx.array(self.embed), mx.array(self.unembed), 0.3)
        self.core, self.cache = self.backend.latent_attention(weights), self.backend.make_history()

    def feed(self, part):
        place = np.array if self.backend.host else mx.array
        queries, latent, *index = (place(each[:, part]) for each in self.inputs)
        return np.array(self.core(queries, latent, self.cache, Index(*index, self.top_k)))[0]

    def expected(self):
        queries, latent, index, weights, keys = (np.float64(each[0]) for each in self.inputs)
        rows = len(keys)
        chosen = best_positions(index.reshape(rows, INDEX_HEADS, -1), weights, keys, self.top_k)
        own = np.einsum("hlk,sl->shk", self.embed, latent[:, :RANK])
        keys = np.concatenate([own, latent[:, None, RANK:].repeat(HEADS, 1)], -1)
        values = np.einsum("hvl,sl->shv", self.unembed, latent[:, :RANK])
        return chosen, attended(queries.reshape(rows, HEADS, -1), keys, values, chosen, 0.3)


@pytest.mark.parametrize("chunk", [1, 9, 70])
@pytest.mark.parametrize("backend", BACKENDS)
def test_a_tie_goes_to_the_earlier_position_whatever_the_chunks(backend, chunk, monkeypatch):
    monkeypatch.setattr(footprint, "SPARSE_BLOCK", 30_000)
    sequence = Sequence(backend, 70)
    sequence.inputs[3][0, 40:45] = [[0], [-0.0], [-1], [1], [0]]
    with selections() as made:
        out = np.concatenate([sequence.feed(part) for part in row_slices(70, chunk)])
    chosen, expected = sequence.expected()
    assert chosen[40] == chosen[41] == list(range(TOP_K))
    assert made == list(enumerate(chosen))[TOP_K:]
    np.testing.assert_allclose(out, expected, rtol=0, atol=1e-4)


@pytest.mark.parametrize("backend", BACKENDS)
def test_positions_that_were_not_chosen_are_not_visited(backend):
    sequence = Sequence(backend, 50)
    chosen, expected = sequence.expected()
    sequence.inputs[1][0, sorted(set(range(50)) - set(chosen[-1]))] = np.nan
    np.testing.assert_allclose(sequence.feed(slice(50))[-1], expected[-1], rtol=0, atol=1e-4)


@pytest.mark.parametrize("backend", ["native", pytest.param("mlx", marks=pytest.mark.slow)])
def test_a_long_prompt_stays_within_its_footprint_far_below_a_square(backend, monkeypatch):
    monkeypatch.setattr(footprint, "SPARSE_BLOCK", 1 << 20)
    rows, latent = 2500, RANK + SHARED
    sequence, sparse = Sequence(backend, rows), SparseRow.of(INDEX_HEADS, TOP_K, HEADS, latent)
    # A row's inputs and its output, each twice.
    per_row = 8 * (sum(each.shape[-1] for each in sequence.inputs) + HEADS * VALUE)
    planned = Footprint(0, 4 * (latent + INDEX_WIDTH), per_row, sparse=sparse).working(rows, rows)
    mx.reset_peak_memory()
    before = mx.get_active_memory()
    tracemalloc.start()
    sequence.feed(slice(rows))
    peak = tracemalloc.get_traced_memory()[1] + mx.get_peak_memory() - before
    tracemalloc.stop()
    assert peak < planned < 4 * rows * rows / 5


def test_a_back_end_that_gives_ties_to_later_positions_is_not_used(monkeypatch):
    def pick(index, part, keys, past, real=native_cores.pick_positions):
        seen = keys[: past + part.stop]
        if part.stop - part.start > 1:
            return real(index, part, keys, past)
        return len(seen) - 1 - real(index, part, seen[::-1].copy(), past)

    monkeypatch.setattr(native_cores, "pick_positions", pick)
    assert choose_backend("native", notes := Notes(), []).backend.name == "mlx"
    assert "its sparse attention" in notes.warned[0]


def test_keys_that_are_not_needed_yet_keep_no_rows_alive():
    sequence, wide = Sequence("mlx", 8), 1 << 18
    before = mx.get_active_memory()
    for row in range(8):
        queries, latent, *index = (mx.array(each[:, row : row + 1]) for each in sequence.inputs)
        product = mx.ones((1, 1, wide)) + row
        mx.eval(product)
        index[-1] = product[..., :INDEX_WIDTH] * 2
        mx.eval(sequence.core(queries, latent, sequence.cache, Index(*index, TOP_K)))
    assert mx.get_active_memory() - before < 3 * 4 * wide


def test_with_padding_decode_steps_sort_arrays_of_one_size_and_never_wait():
    sequence = Sequence("padded", 64)
    sequence.feed(slice(33))
    with (
        mock.patch.object(mx, "argsort", wraps=mx.argsort) as sort,
        mock.patch.object(mx, "eval", wraps=mx.eval) as wait,
    ):
        for row in range(33, 64):
            sequence.feed(slice(row, row + 1))
    assert {call.args[0].shape for call in sort.call_args_list} == {(1, 64)}
    assert not wait.called


@pytest.mark.parametrize("positions", [10, 32_000, 1_000_000])
@pytest.mark.parametrize("room", [1 << 26, 1 << 28, 1 << 32])
def test_the_rows_that_fit_a_room_count_their_block(positions, room):
    plan = Footprint(0, 1, 100_000, sparse=SparseRow.of(32, 2048, 96, 576))
    rows = max(0, plan.rows_within(room, positions))
    assert plan.working(positions, rows) <= room < plan.working(positions, rows + 1)
