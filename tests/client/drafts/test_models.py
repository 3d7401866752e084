import itertools

import mlx.core as mx
import numpy as np
import pytest

from deltafin.client import load
from deltafin.client.control.launch import ask_daemon
from deltafin.client.drafts import small_model
from deltafin.client.drafts.dense import DenseModel, dense_frame
from deltafin.client.drafts.small_model import ModelDrafter, Reader
from deltafin.client.kernels.mlx_backend import MlxBackend
from deltafin.client.kernels.native_backend import NativeBackend
from deltafin.client.text.tokenizers.files import read_object
from deltafin.tiers.home import Home
from support.draft_models import eager, make_dense, make_dspark
from support.internals import shared_of
from support.running import Notes, wait_until
from support.stock import load_stock

PROMPT = "the rain in Spain, 雨 🌧 é"
LLAMA3 = {
    "rope_type": "llama3",
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}


def dense_model(folder, backend="native"):
    chosen = NativeBackend(1) if backend == "native" else MlxBackend(mx.Device(mx.cpu), "")
    return DenseModel(dense_frame(read_object(folder / "config.json")), folder, chosen)


@pytest.mark.parametrize("backend", ["native", "mlx"])
@pytest.mark.parametrize(
    ("kind", "changes"),
    [
        ("llama", {"rope_scaling": LLAMA3}),
        ("llama", {"rope_traditional": True}),  # Which the kernels on the host do not turn.
        ("mistral", {"tie_word_embeddings": False, "dtype": "F16"}),
        ("qwen2", {"dtype": "F32"}),
        ("qwen3", {}),
        ("granite", {}),
    ],
)
def test_a_dense_model_gives_mlx_lms_logits_wherever_its_text_is_changed(
    tmp_path, backend, kind, changes
):
    folder = make_dense(tmp_path, kind, **changes)
    reader, stock = Reader(dense_model(folder, backend)), load_stock(folder)
    text = np.random.default_rng(0).integers(600, size=140).tolist()
    for ids in (text, [*text, 5], [*text[:130], 7, 8, 9], text[:20], [3, 4]):
        expected = np.array(stock(mx.array([ids])))[0, -2:]
        np.testing.assert_allclose(reader.logits(ids, 2), expected, atol=2e-4)


def test_a_long_text_costs_a_draft_model_each_token_about_twice(dense, monkeypatch):
    monkeypatch.setattr(small_model, "WINDOW", 32)
    model, rows = dense_model(dense), []
    run, drafting = model.run, ModelDrafter(model).start()

    def counting(ids, caches, scored):
        rows.append(len(ids))
        assert caches[0].offset + len(ids) <= 32
        return run(ids, caches, scored)

    model.run = counting
    for length in range(500, 600):
        next(drafting.draft_tokens(range(length)))
    assert 100 < sum(rows) <= 16 + 2 * 100


@pytest.fixture(scope="module", params=["tiny_k3", "tiny_granite"])
def main(request, common_home):
    folder = request.getfixturevalue(request.param)
    with load(folder, draft="off", home=common_home, saved_state=0) as model:
        sampled = model.complete(PROMPT, max_new=20, temperature=1.0, seed=3).finish()
        return folder, model.complete(PROMPT, max_new=20).finish().output_ids, sampled.output_ids


@pytest.mark.parametrize("kind", ["itself", "other family", "dense", "same tokenizer", "dspark"])
def test_no_drafter_changes_an_id(common_home, main, kind, dense, tiny_k3, tiny_granite, tmp_path):
    (folder, greedy, sampled), notes = main, Notes()
    draft = {
        "itself": lambda: folder,
        "other family": lambda: tiny_k3 if folder == tiny_granite else tiny_granite,
        "dense": lambda: dense,
        "same tokenizer": lambda: with_tokenizer_of(folder, tmp_path),
        "dspark": lambda: make_dspark(tmp_path, folder),
    }[kind]()
    with load(folder, draft=draft, home=common_home, saved_state=0, observer=notes) as model:
        eager(model)
        replies = [
            model.complete(PROMPT, max_new=20),
            model.complete(PROMPT, max_new=20, temperature=1.0, seed=3),
        ]
        list(itertools.zip_longest(*replies))
    assert [reply.output_ids for reply in replies] == [greedy, sampled]
    assert not notes.warned
    assert sum(reply.stats.drafted for reply in replies) > 0
    assert ("through text" in notes.said("Drafts")) == (kind in ("other family", "dense"))
    if kind == "itself":
        assert replies[0].stats.accepted == replies[0].stats.drafted
        assert replies[0].stats.passes == 4
    wait_until(lambda: ask_daemon(Home(common_home)).leases == 0)


def with_tokenizer_of(main, folder):
    config = read_object(main / "config.json")
    make_dense(folder, vocab_size=config.get("text_config", config)["vocab_size"])
    for path in main.glob("t[io]k*"):
        (folder / path.name).write_bytes(path.read_bytes())
    return folder


def test_a_recurrent_draft_model_goes_back_only_a_little(common_home, tiny_k3):
    with load(tiny_k3, draft=tiny_k3, home=common_home) as model:
        small, rows = shared_of(model).drafter.model, []
        run, reader = small.run, Reader(small)
        small.run = lambda ids, *rest: rows.append(len(ids)) or run(ids, *rest)
        for length in range(40, 52):
            logits = reader.logits([*range(length), 99], 2)
        assert sum(rows) < 41 + 12 * 2 * small_model.UNSETTLED
        np.testing.assert_allclose(logits, Reader(small).logits([*range(51), 99], 2), atol=1e-4)
