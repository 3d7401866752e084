"""A GPU with memory of its own: the real one under CUDA, and else a stand-in that reads late."""

import itertools
import os
import signal
import weakref

import mlx.core as mx
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from deltafin.client import DeltafinError, load
from deltafin.client.arrays import MappedSlot
from deltafin.client.engine.memory_plan import TRANSFERS
from deltafin.client.engine.sweep import SequenceStep
from deltafin.client.kernels import choice, cuda
from deltafin.client.kernels.gpu_queue import GpuQueue
from deltafin.client.kernels.mlx_backend import MlxBackend
from deltafin.client.kernels.upload import Upload
from deltafin.client.profile import Profile
from deltafin.client.store.client import StoreClient
from deltafin.client.store.connection import BATCH
from deltafin.client.store.leases import Lease
from deltafin.client.weights.device_cache import DeviceCache
from deltafin.client.weights.gpu_access import DeviceCopyAccess
from deltafin.daemon.protocol import find_daemon
from deltafin.tiers.catalog.units import Kind
from deltafin.tiers.sizes import GIB
from support.checkpoints import make_granite
from support.converting import Fp8, Int4, convert
from support.draft_models import eager
from support.gpus import lazy_product, lazy_upload, read_late
from support.internals import engine_of, forward
from support.prompts import in_short_chunks, random_ids
from support.running import Notes, catalog_of, slots, trace
from support.stock import stock_greedy

PROMPT = [5, 80, 113, 7, 42, 200, 9]


@pytest.fixture
def card(home, monkeypatch):
    """Call it to load a model, with that `gpu_memory` and that much free on the GPU."""
    real, is_real = choice._gpu, mx.cuda.is_available()
    if not is_real:
        read_late(monkeypatch)
        monkeypatch.setattr(mx.cuda, "is_available", lambda: True)
        monkeypatch.setattr(mx, "enable_compile", lambda: None)

    def loaded(folder, gpu_memory="auto", free=8 * GIB, **options):
        def gpu(observer):
            if is_real:
                found = real(observer)
                return choice.replace(found, card=choice.Card(free, found.card.upload))
            pending = GpuQueue(1 << 20)
            backend = MlxBackend(mx.Device(mx.cpu), "", None, lazy_product(pytest.fail), pending)
            return choice.Choice(backend, "", pending=pending, card=choice.Card(free, lazy_upload))

        monkeypatch.setattr(choice, "_gpu", gpu)
        monkeypatch.setenv("DELTAFIN_GPU_MEMORY", str(gpu_memory))
        return load(folder, **options)

    return loaded


@pytest.fixture
def copies(monkeypatch):
    """A weak reference to each array that any engine has put on the GPU."""
    found, copy = [], DeviceCopyAccess._copy

    def recording(access, lease):
        made = copy(access, lease)
        found.extend(map(weakref.ref, made.slot.wrapped))
        return made

    monkeypatch.setattr(DeviceCopyAccess, "_copy", recording)
    return found


def held(model):
    """The bytes of the arrays that are kept on the GPU."""
    copies = engine_of(model).weights.access.keep.copies.values()
    return sum(array.nbytes for copy in copies for array in copy.slot.wrapped)


@pytest.mark.slow
@pytest.mark.parametrize("fixture", ["tiny_k3", "tiny_granite"])
def test_what_is_kept_stays_within_the_setting_and_changes_no_bit(card, request, fixture):
    folder, traces = request.getfixturevalue(fixture), []
    catalog, (ids, logits) = catalog_of(folder), stock_greedy(folder, PROMPT, 4)
    spine, experts = catalog.bytes_of(Kind.MATRIX), catalog.bytes_of(Kind.EXPERT)
    for size in (0, spine // 2, spine + experts // 3):
        with card(folder, f"{size}B" if size else "off", memory=slots(folder, 2)) as model:
            traces.append(trace(model, PROMPT, 4))
            assert size // 2 <= held(model) <= size
        assert not held(model)
        np.testing.assert_array_equal(traces[-1].logits, traces[0].logits)
    assert traces[0].ids == ids
    np.testing.assert_allclose(traces[0].logits, logits, atol=1e-3)


@pytest.mark.slow
def test_closing_a_model_frees_the_copies_of_its_draft_model(card, tiny_k3, tiny_granite, copies):
    with card(tiny_k3, draft=tiny_granite) as model:
        assert eager(model).complete(PROMPT, max_new=6).finish().stats.drafted
        assert sum(each().nbytes for each in copies if each() is not None) > held(model)
    assert not any(each() is not None for each in copies)


@pytest.mark.slow
def test_copies_are_freed_even_if_closing_the_store_fails(card, tiny_k3, copies, monkeypatch):
    close = StoreClient.close

    def failing(store):
        close(store)
        raise KeyboardInterrupt

    monkeypatch.setattr(StoreClient, "close", failing)
    with pytest.raises(KeyboardInterrupt), card(tiny_k3) as model:
        model.complete(PROMPT, max_new=2).finish()
    assert copies and not any(each() is not None for each in copies)


@pytest.mark.slow
def test_a_kept_unit_is_not_asked_for_again(card, tiny_k3, monkeypatch):
    notes = Notes()
    with card(tiny_k3, memory=slots(tiny_k3, 12), observer=notes) as model:
        first, store, asked = trace(model, PROMPT, 3), engine_of(model).store, set()
        want = store._leases.want

        def noting(units, urgency):
            asked.update(units := list(units))
            return want(units, urgency)

        monkeypatch.setattr(store._leases, "want", noting)
        np.testing.assert_array_equal(trace(model, PROMPT, 3).logits, first.logits)
        assert {store.catalog.kinds[unit] for unit in asked} == {Kind.LOOKUP}
    assert notes.said("Memory").endswith("free) holds all of the spine and all of the experts.")
    assert not notes.warned


@pytest.mark.slow
def test_few_copies_are_alive_at_once_even_if_the_host_holds_every_expert(card, tmp_path):
    folder = make_granite(tmp_path / "many", num_local_experts=64, num_experts_per_tok=48)
    with card(folder, "off") as model:
        first, access, alive = trace(model, PROMPT, 1), engine_of(model).weights.access, []
        copy, counts = access._copy, []

        def counting(lease):
            made = copy(lease)
            alive.append(weakref.ref(next(iter(made.slot.wrapped))))
            counts.append(sum(each() is not None for each in alive))
            return made

        access._copy = counting
        np.testing.assert_array_equal(trace(model, PROMPT, 1).logits, first.logits)
    assert BATCH <= max(counts) <= TRANSFERS


def test_a_small_spine_is_still_read_ahead(card, tiny_granite):
    """Its next use is announced while the GPU still holds the lease of the last."""
    with card(tiny_granite, "off", memory=slots(tiny_granite, 8)) as model:
        engine = engine_of(model)
        forward(engine, PROMPT, engine.network.make_cache())
        leases, spine = engine.store._leases, engine.store.catalog.of_kind(Kind.MATRIX)
        with engine.store._lock:
            head = list(engine.weights.matrices.values())[-1].units
            assert {*leases._wanted, *leases.held} >= set(spine.tolist()) - set(head) != set()
            assert not any(lease.users for lease in leases.held.values())


@pytest.mark.slow
def test_a_pass_that_fails_or_loses_its_daemon_anywhere_keeps_nothing_wrong(card, home, tiny_k3):
    with card(tiny_k3, memory=slots(tiny_k3, 12)) as model:
        engine, access = engine_of(model), engine_of(model).weights.access
        expected, upload = trace(model, PROMPT, 1).logits, access._upload
        for at in (0, 7, 30, 61):
            access.keep.resize(0)
            access.keep.resize(GIB)
            calls, step = itertools.count(), SequenceStep(PROMPT, engine.network.make_cache())

            def failing(view, slot, at=at, calls=calls):
                call = next(calls)
                if call == at:
                    raise KeyboardInterrupt
                if call == at + 5 == 35:
                    os.kill(find_daemon(home).pid, signal.SIGKILL)
                return upload(view, slot)

            access._upload = failing
            with pytest.raises(KeyboardInterrupt):
                engine.run([step], Profile())
            engine.run([step], Profile())
            np.testing.assert_array_equal(step.logits, expected)
        np.testing.assert_array_equal(trace(model, PROMPT, 1).logits, expected)


@pytest.mark.slow
def test_a_prompt_takes_its_room_from_what_is_kept_and_gives_it_back(card, tiny_k3):
    with card(tiny_k3) as model:
        state = engine_of(model).store._reserve.state
    with card(tiny_k3, free=GIB + state + slots(tiny_k3, 32 + 20)) as model:
        trace(model, PROMPT, 1)
        memory_plan, before = engine_of(model).memory_plan, held(model)
        assert slots(tiny_k3, 10) < before <= slots(tiny_k3, 20)
        memory_plan.chunk_rows(4096, 100_000, 4096)
        assert not held(model)
        memory_plan.settle(7)
        trace(model, PROMPT, 1)
        assert held(model) == before
    with pytest.raises(DeltafinError, match=r"The GPU has .* free.*--backend native"):
        card(tiny_k3, free=state // 2)


def test_the_setting_is_not_ignored_in_silence(home, tiny_granite, monkeypatch):
    monkeypatch.setenv("DELTAFIN_GPU_MEMORY", "1GB")
    with load(tiny_granite, backend="native", observer=(notes := Notes())):
        assert notes.warned == ["The gpu_memory setting has no effect, since CUDA is not in use."]


def test_memory_that_cannot_be_pinned_is_copied_and_the_user_is_told(monkeypatch):
    def refusing(data, is_read_only):
        raise RuntimeError("error 801 from cuMemHostRegister_v2")

    monkeypatch.setattr(cuda, "pin", refusing)
    monkeypatch.setattr(mx, "new_stream", mx.default_stream if mx.cuda.is_available() else id)
    warned, data = [], np.arange(64, dtype=np.uint16)
    upload = Upload(warned.append)
    assert bytes(upload(data[3:], MappedSlot(data.view(np.uint8)))) == data[3:].tobytes()
    assert len(warned) == 1 and "error 801" in warned[0]


def use(keep, units, pinned=(), sizes=None):
    for unit in units:
        keep.use(unit)
        size = sizes[unit] if sizes else 10
        keep.offer(Lease(unit, None, [], "memory", True, False, size), unit in pinned)


def test_the_kept_spine_is_spread_evenly_over_what_the_daemon_does_not_pin():
    keep = DeviceCache(0, [10] * 400, range(400), [])
    keep.resize(1000)
    use(keep, range(400), pinned=range(0, 400, 2))
    kept = sorted(keep.copies)
    assert len(kept) == 100 and all(unit % 2 for unit in kept)
    assert np.diff([0, *kept, 400]).max() <= 12
    use(keep, range(400), pinned=range(0, 400, 2))
    assert sorted(keep.copies) == kept


def test_each_layer_keeps_the_experts_that_it_has_used_most_of_late():
    keep = DeviceCache(0, [10] * 17, [16], [list(range(8)), list(range(8, 16))])
    keep.resize(50)
    use(keep, [16, 8, 9, *[0, 1] * 20, *range(2, 8)])
    assert set(keep.copies) == {16, 8, 9, 0, 1}
    use(keep, [4, 5] * 20)
    assert set(keep.copies) == {16, 8, 9, 4, 5}


@given(st.lists(st.tuples(st.integers(0, 120), st.lists(st.integers(0, 11), max_size=30))))
def test_it_never_holds_more_than_its_budget(steps):
    sizes = [3, 17, 9, 12, *[8] * 8]
    expected = [3, 13, 7, *sizes[3:]]  # Two are taken for packed, and come plain.
    keep = DeviceCache(0, expected, range(4), [[4, 5, 6, 7], [8, 9, 10], []])
    for budget, units in steps:
        keep.resize(budget)
        for unit in [11, *units]:
            use(keep, [unit], sizes=sizes)
            assert sum(sizes[unit] for unit in keep.copies) <= sum(keep.rooms) <= budget


@pytest.mark.slow
@pytest.mark.parametrize("kept", ["off", "300KB"])
def test_a_long_prompt_copies_each_unit_once(card, copies, tiny_k3, kept):
    prompt, notes = random_ids(30), Notes()
    with card(tiny_k3, kept, memory=slots(tiny_k3, 4), observer=notes, draft="off") as model:
        reply = in_short_chunks(model, 14).complete(prompt, max_new=1).finish()
    assert "layer by layer" in notes.said("Prompt")
    assert reply.output_ids == stock_greedy(tiny_k3, prompt, 1)[0]
    catalog = catalog_of(tiny_k3)
    assert len(copies) <= sum(len(catalog.extents_of(unit)) for unit in range(len(catalog)))


@pytest.mark.slow
@pytest.mark.parametrize("format", [Fp8((16, 32)), Int4()], ids=["FP8", "INT4"])
def test_a_published_format_has_the_same_bits_whether_it_is_kept_or_not(card, tmp_path, format):
    original, prompt, found = make_granite(tmp_path / "original"), random_ids(20), []
    folder = convert(original, tmp_path / "converted", format, ".*", tmp_path / "expanded")
    for gpu_memory in ("auto", "off"):
        with card(
            folder, gpu_memory, memory=slots(folder, 5), observer=(notes := Notes())
        ) as model:
            found.append(trace(model, prompt, 3).logits)
        assert notes.said("Back end").startswith("mlx") and not notes.warned
    np.testing.assert_array_equal(*found)
    np.testing.assert_allclose(
        found[0], stock_greedy(tmp_path / "expanded", prompt, 3)[1], atol=1e-4
    )
