"""A client in a process of its own, which walks a tiny K3's layers and checks every byte."""

import multiprocessing
import os
import random
import signal

import numpy as np

from deltafin.client import ExpertStore
from deltafin.client.store.routes import Routes
from deltafin.daemon.protocol.leases import Step
from support.tensors import as_bytes, k3_expert, raw_tensors

# A fork of a process that has done the imports starts in milliseconds.
_CONTEXT = multiprocessing.get_context("forkserver")
_CONTEXT.set_forkserver_preload(["deltafin.client.store.expert_store", "psutil", "pytest"])


def _walk(folder, home, seed, rounds):
    """Its lookahead is mostly right. It never returns."""
    rng, tensors = random.Random(seed), raw_tensors(folder)
    with ExpertStore.connect(folder, home=home) as store:
        client, layers = store._store, store.layers
        while True:
            chosen = [rng.sample(range(store.experts_per_layer), 4) for _ in layers]
            for place, layer in enumerate(layers):
                stream = store.stream(layer, chosen[place])
                ahead = [
                    *chosen[(place + 1) % len(layers)][:3],
                    rng.randrange(store.experts_per_layer),
                ]
                client._leases._news.steps[:] = [Step(layer, [chosen[place]], [ahead])]
                for number, views in stream:
                    assert as_bytes(views) == k3_expert(tensors, layer, number), (layer, number)
            ids = np.array([chosen])
            client.report(Routes(layers, ids, np.ones(ids.shape)), [0], [rounds.value])
            rounds.value += 1


class Walker:
    def __init__(self, folder, home, seed):
        self.rounds, self.is_stopped = _CONTEXT.RawValue("q"), False
        arguments = folder, home.root, seed, self.rounds
        self.process = _CONTEXT.Process(target=_walk, args=arguments, daemon=True)
        self.process.start()

    def toggle(self):
        self.is_stopped = not self.is_stopped
        os.kill(self.process.pid, signal.SIGSTOP if self.is_stopped else signal.SIGCONT)

    def has_passed(self, rounds):
        assert self.process.is_alive(), "It died, of a wrong byte or a refusal."
        return self.is_stopped or self.rounds.value > rounds

    def kill(self):
        self.process.kill()
        self.process.join()
        self.process.close()
