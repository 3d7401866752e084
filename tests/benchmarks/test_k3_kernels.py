"""The kernels' limit, as the K3 benchmark replays it."""

import numpy as np

from benchmarks import k3_kernels
from deltafin.client.kernels import _native
from support.native import in_slot


def test_a_replay_does_the_same_products_on_weights_of_its_own(monkeypatch):
    monkeypatch.setattr(k3_kernels, "POOL_BYTES", 1 << 20)
    x, out = np.ones((3, 64), np.float32), np.ones((3, 8), np.float32)
    stored, slot, starts = in_slot([("bf16", np.zeros((8, 64), np.uint16))], [64])
    with k3_kernels.recorded() as calls:
        _native.matmul(x, _native.Table([(_native.Stored(*stored), 0, slot, starts)]), out)
    assert not out.any()
    assert [kernel for kernel, _ in calls] == [_native.matmul]
    k3_kernels.replay(calls)
    assert (out > 0).all()
