"""Routes on their way from a client's routers to the heat on the disk."""

import numpy as np
import pytest

from deltafin.client import DeltafinError, ExpertStore, load
from deltafin.client.control.launch import stop_daemon
from deltafin.client.store.routes import Outbox, Routes
from deltafin.daemon import protocol
from deltafin.daemon.clients.routes import checked
from deltafin.daemon.protocol.routes import Routed
from deltafin.daemon.settings import Settings
from deltafin.warmer.heat import Heat
from support.internals import engine_of
from support.running import catalog_of, wait_until


def _saved_heat(store):
    return Heat(store.catalog, store.folder).values


def test_each_token_heats_its_experts_and_the_last_client_saves_them(home, tiny_k3, monkeypatch):
    monkeypatch.setenv("DELTAFIN_DRAFT", "off")
    with load(tiny_k3) as model:
        model.complete([1, 2, 3, 4, 5], max_new=4).finish()
        store = engine_of(model).store
    wait_until(lambda: _saved_heat(store).any())
    heat = _saved_heat(store)
    assert heat.sum(axis=1) == pytest.approx([8 * 2] * len(heat), rel=0.01)


def test_a_stores_wants_are_heat_a_rejected_draft_is_not_and_a_stop_saves(home, tiny_k3):
    with ExpertStore.connect(tiny_k3) as stays:
        with ExpertStore.connect(tiny_k3) as store:
            list(store.stream(store.layers[1], [7]))
            ids = np.array([[[1, 2]], [[3, 4]]]).repeat(len(store.layers), axis=1)
            routes = Routes(store.layers, ids, np.ones(ids.shape))
            store._store.report(routes, [0, 0], [5, 6], kept=[True, False])
        stop_daemon(home)
    expected = np.zeros((len(store.layers), 8))
    expected[:, [1, 2]] = expected[1, 7] = 1
    assert _saved_heat(stays._store) == pytest.approx(expected, rel=0.01)


@pytest.mark.parametrize(
    "routed",
    [
        Routed([], 2, bytes(4)),
        Routed([1], 0, bytes(4)),
        Routed([1], 2, b""),
        Routed([1], 2, bytes(5)),
        Routed([0], 2, bytes(4)),
        Routed([1, 1], 1, bytes(4)),
        Routed([1], 9, bytes(18)),
        Routed([1], 1, b"\x08\x00"),
        Routed([1], 2, bytes(4), weights=bytes(4)),
        Routed([1], 2, bytes(4), requests=[0]),
        Routed([1], 2, bytes(4), requests=[0], positions=[0], rejected=[1]),
    ],
)
def test_routes_that_do_not_fit_the_model_are_refused(tiny_k3, routed):
    with pytest.raises(DeltafinError):
        checked(routed, catalog_of(tiny_k3))


def test_a_long_k3_prompt_goes_in_messages_that_the_daemon_takes(home):
    ids = np.random.default_rng(0).integers(0, 896, (2000, 92, 16))
    outbox, sent = Outbox(Settings(home, trace="buffered")), []
    outbox.add(Routes(list(range(1, 93)), ids, ids / 896), [1 << 62] * 2000, range(2000), None)
    outbox.send(lambda record: sent.append(protocol.encode("epoch", record)))
    assert max(map(len, sent)) <= protocol.LARGEST_REQUEST
    passes = [routed for data in sent for routed in protocol.decode_request(data)[1].passes]
    assert b"".join(routed.ids for routed in passes) == ids.astype("<u2").tobytes()
    assert [position for routed in passes for position in routed.positions] == list(range(2000))
