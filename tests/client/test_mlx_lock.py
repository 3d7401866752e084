"""Threads take turns at MLX, and none sees another's default device."""

from concurrent.futures import ThreadPoolExecutor

import mlx.core as mx

from deltafin.client.mlx_lock import MlxLock, computing, give_way
from support.running import wait_until


def test_threads_alternate_and_each_keeps_its_device(monkeypatch):
    device, seen = ["usual"], []
    monkeypatch.setattr(mx, "default_device", lambda: device[-1])
    monkeypatch.setattr(mx, "set_default_device", device.append)
    lock = MlxLock()

    def work(name):
        lock.join(lambda: None)
        with computing():
            assert mx.default_device() == "usual"
            mx.set_default_device(name)
            wait_until(lambda: lock.is_wanted)
            for _ in range(3):
                seen.append((name, mx.default_device()))
                give_way()
            mx.set_default_device("usual")

    with ThreadPoolExecutor(2) as pool:
        list(pool.map(work, "ab"))
    assert seen in ([("a", "a"), ("b", "b")] * 3, [("b", "b"), ("a", "a")] * 3)
