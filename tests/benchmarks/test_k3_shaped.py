"""Checks the generator of K3-shaped checkpoints, at real width on paper and narrow on disk."""

import json
import shutil
from types import SimpleNamespace

import numpy as np
import pytest

from benchmarks import k3_shaped
from support import k3_plan
from support.stock import stock_greedy
from support.vocabularies import ORDINARY_RANKS


@pytest.fixture
def narrow(monkeypatch):
    """Shrinks the dimensions, and with them the limit of what counts as a small tensor."""
    dimensions = k3_plan.TINY | {"vocab_size": ORDINARY_RANKS + 512}
    monkeypatch.setattr(k3_plan, "REAL", dimensions)
    monkeypatch.setattr(k3_shaped, "_SMALL_BYTES", 2048)
    monkeypatch.setattr(k3_shaped, "_SPARSE_BYTES", 10**7)
    monkeypatch.setattr(k3_shaped, "_FILLED_BYTES", 2 * 10**6)
    monkeypatch.setattr(k3_shaped, "_HEADROOM_BYTES", 0)
    monkeypatch.setattr(k3_shaped._PooledWeights, "_PIECE_ITEMS", 10_000)


@pytest.mark.shared
@pytest.mark.slow
def test_the_planned_text_shards_have_the_real_sizes_and_headers(shared):
    real = json.loads((shared / "k3" / "shards.json").read_text())["shards"]
    planned = k3_plan.plan_shards(k3_plan.plan_config(k3_plan.REAL))
    assert [shard.file for shard in planned] == [shard["file"] for shard in real]
    assert [(shard.size, len(shard.header)) for shard in planned[:94]] == [
        (shard["size"], shard["header_len"]) for shard in real[:94]
    ]


@pytest.mark.parametrize("layers", [2, 4, 6])
def test_the_expert_count_brings_a_filled_checkpoint_to_about_20_gb(layers):
    text = k3_shaped.filled_config(layers)
    assert 19e9 < sum(shard.size for shard in k3_plan.plan_shards(text)) < 20.1e9
    assert text["linear_attn_config"]["kda_layers"]
    assert text["linear_attn_config"]["full_attn_layers"]


def test_a_sparse_checkpoint_answers_with_a_new_token_at_every_step(narrow, tmp_path):
    ids, logits = stock_greedy(k3_shaped.make_sparse(tmp_path), list(b"Hello"), 12)
    assert np.isfinite(logits).all()
    assert len(set(ids)) == 12


def test_a_filled_checkpoint_gives_finite_and_varied_logits(narrow, tmp_path):
    ids, logits = stock_greedy(k3_shaped.make_filled(tmp_path), list(b"Hello"), 12)
    assert 1 < logits.std() < 4
    assert len(set(ids)) > 6


def test_no_two_experts_of_a_filled_checkpoint_are_equal(narrow, tmp_path):
    k3_shaped.make_filled(tmp_path, layers=3, experts=8)
    matrices = []
    for shard in k3_plan.plan_shards(k3_shaped.filled_config(layers=3, experts=8)):
        with (tmp_path / shard.file).open("rb") as file:
            file.seek(len(shard.preamble))
            stored = {tensor.name: file.read(tensor.nbytes) for tensor in shard.tensors}
        matrices += [data for name, data in stored.items() if name.endswith("weight_packed")]
    assert len(set(matrices)) == 2 * 8 * 3


@pytest.mark.parametrize("make", k3_shaped.KINDS.values())
def test_a_folder_that_is_not_empty_is_refused_and_left_alone(make, tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    with pytest.raises(k3_shaped.CannotWrite, match="not an empty folder"):
        make(tmp_path)
    assert [path.name for path in tmp_path.iterdir()] == ["notes.txt"]


@pytest.mark.parametrize("make", k3_shaped.KINDS.values())
def test_too_little_free_space_is_reported_before_anything_is_written(make, tmp_path, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=10**9))
    with pytest.raises(k3_shaped.CannotWrite, match=r"needs [\d.]+ GB, but .* 1\.0 GB free"):
        make(tmp_path / "k3")
    assert not any(tmp_path.iterdir())


@pytest.mark.parametrize("make", k3_shaped.KINDS.values())
def test_ctrl_c_removes_what_was_written(make, narrow, tmp_path, monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    monkeypatch.setattr(k3_plan, "write_small_files", interrupt)
    with pytest.raises(KeyboardInterrupt):
        make(tmp_path / "k3")
    assert not any(tmp_path.iterdir())


def test_a_temporary_checkpoint_is_gone_afterwards(narrow, tmp_path):
    with k3_shaped.temporary("filled", tmp_path) as folder:
        assert (folder / "config.json").exists()
    assert not any(tmp_path.iterdir())
