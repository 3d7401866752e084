"""A drive that hangs while it holds a slot."""

import os
import sys
from pathlib import Path

import pytest

from deltafin.client import ExpertStore
from deltafin.client.control.launch import ask_daemon
from deltafin.daemon.protocol import find_daemon
from support.running import slots, started, wait_until
from support.tensors import as_bytes, k3_expert, raw_tensors


@pytest.mark.parametrize("count", [2, 12])
def test_the_answer_goes_on_through_another_slot(home, tiny_k3, tmp_path, monkeypatch, count):
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parents[2]), prepend=os.pathsep)
    tensors, budget = raw_tensors(tiny_k3), slots(tiny_k3, count)

    def read_everything(store):
        for layer in store.layers:
            for first in range(0, store.experts_per_layer, 2):
                with store.experts(layer, [first, first + 1]) as experts:
                    for number, views in experts.items():
                        assert as_bytes(views) == k3_expert(tensors, layer, number)

    with started([sys.executable, "-m", "support.hanging_daemon", str(budget), str(tmp_path)]):
        wait_until(lambda: find_daemon(home))
        with ExpertStore.connect(tiny_k3) as store:
            (tmp_path / "hang").touch()
            read_everything(store)
            assert not (tmp_path / "hang").exists()
            assert (ask_daemon(home).memory_used > budget) == (count == 2)
            assert home.log.read_text().count("Memory is held") == (count == 2)
            (tmp_path / "return").touch()
            wait_until(lambda: ask_daemon(home).memory_used <= budget)
            read_everything(store)
