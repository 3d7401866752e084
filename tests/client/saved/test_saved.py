import dataclasses
import itertools
import stat
import struct
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from deltafin.client.kernels.kv_cache import KVCache, RecurrentState
from deltafin.client.saved.files import StateFiles
from deltafin.client.saved.prefix_index import SavedPiece, piece_of
from deltafin.client.saved.states import SavedStates, open_saved
from deltafin.tiers.drives import volumes
from deltafin.tiers.home import Home
from deltafin.tiers.installed.install import Install
from support.drafting import Eager, knowing
from support.internals import engine_of, shared_of
from support.running import flip_bit

SYSTEM = {"role": "system", "content": "Answer as briefly as you can. " * 3}


def user(text):
    return {"role": "user", "content": text}


@pytest.fixture
def restart(tmp_path, monkeypatch):
    """Call it to give a model saved state as a new process would find it. Gives the folder."""
    home = Home(tmp_path)

    def start(model, cap=None):
        shared, store = shared_of(model), engine_of(model).store
        if shared.saved:
            shared.saved.close()
        with monkeypatch.context() as patch:
            settings = dataclasses.replace(store.settings, home=home, saved_state=cap)
            patch.setattr(store, "settings", settings)
            shared.saved = open_saved(engine_of(model), shared.drafter)
        return home.states

    return start


def ask(model, messages, **options):
    """A reply, after checking its ids and log-probabilities against a cold run's."""
    shared, options = shared_of(model), {"max_new": 3, "logprobs": 0} | options
    warm = model.chat(messages, **options).finish()
    saved, shared.saved = shared.saved, None
    cold = model.chat(messages, **options).finish()
    shared.saved = saved
    assert (warm.output_ids, warm.logprobs) == (cold.output_ids, cold.logprobs)
    assert (cold.stats.cached_tokens, warm.stats.passes) == (0, cold.stats.passes)
    return warm


def common(one, other):
    pairs = zip(one.prompt_ids, other.prompt_ids, strict=False)
    return next(place for place, (a, b) in enumerate(pairs) if a != b)


@pytest.mark.parametrize("is_restarted", [False, True], ids=["in memory", "on the disk"])
def test_k3_reuses_the_shared_part_at_each_branch(plain, restart, is_restarted, monkeypatch):
    model, passes = plain(), []
    folder = restart(model, cap=None if is_restarted else 1)

    def again(messages):
        if is_restarted:
            restart(model)
        return ask(model, messages, effort="low")

    history = [SYSTEM, user("One?"), {"role": "assistant", "content": "1"}]
    with monkeypatch.context() as patch:
        run = engine_of(model).run
        patch.setattr(engine_of(model), "run", lambda *args: passes.append(1) or run(*args))
        first = again([*history, user("Two?")])
    assert (first.stats.cached_tokens, len(passes)) == (0, 2 * 3)
    new = again([SYSTEM, user("Another?")])
    assert new.stats.cached_tokens == common(first, new) > 100
    edited = again([*history, user("Six?")])
    assert edited.stats.cached_tokens == common(first, edited) > new.stats.cached_tokens
    assert first.reasoning
    bare = again([*history, user("Two?"), {"role": "assistant", "content": "2"}, user("Why?")])
    assert bare.stats.cached_tokens == len(first.prompt_ids) - 1
    longer = model.complete([*first.prompt_ids, *first.output_ids, 7], max_new=1).finish()
    assert longer.stats.cached_tokens == len(first.prompt_ids) + 2
    assert any(folder.iterdir()) == is_restarted


@pytest.mark.parametrize("backend", ["native", "mlx"])
@pytest.mark.parametrize("fixture", ["tiny_k3", "tiny_granite"])
def test_the_state_after_drafts_goes_on_after_a_restart(plain, restart, fixture, backend):
    model, prompt = plain(fixture, backend), [*range(40, 52)]
    whole = prompt + model.complete(prompt, max_new=9).finish().output_ids
    shared = shared_of(model)
    shared.drafter, shared.lengths = knowing(whole, lambda place: place % 3 == 0), Eager()
    restart(model)
    model.complete(prompt, max_new=6).finish()
    restart(model)
    reply = model.complete(whole[:-3], max_new=3).finish()
    assert (reply.output_ids, reply.stats.cached_tokens) == (whole[-3:], len(whole) - 4)


def test_granite_reuses_any_beginning_but_not_that_of_another_back_end(plain, restart):
    model, other = plain("tiny_granite"), plain("tiny_granite", "mlx")
    restart(model)
    first, second = (ask(model, [SYSTEM, user(f"The number {n}?")]) for n in (1, 2))
    assert second.stats.cached_tokens == common(first, second)
    restart(model), restart(other)
    assert other.complete(first.prompt_ids[:9], max_new=1).finish().stats.cached_tokens == 0
    assert model.complete(first.prompt_ids[:9], max_new=1).finish().stats.cached_tokens == 8


def test_requests_that_come_together_compute_their_system_prompt_once(plain, restart):
    model = plain()
    restart(model)
    replies = [model.chat([SYSTEM, user(text)], max_new=1, effort="off") for text in "abc"]
    reused = [reply.finish().stats.cached_tokens for reply in replies]
    assert reused == [0, *[common(*replies[:2])] * 2]


@pytest.mark.parametrize(
    "notice",
    [
        {"tool_choice": "required"},
        {"tool_choice": "none"},
        {"response_format": {"type": "json_object"}},
    ],
)
def test_a_tool_loop_computes_only_its_new_messages_whatever_notice_follows_them(
    plain, restart, notice
):
    model, messages, replies = plain(), [SYSTEM, user("Find the mill.")], []
    restart(model)
    function = {"name": "look", "parameters": {"type": "object", "properties": {}}}
    tools = [{"type": "function", "function": function}]
    for turn in range(3):
        replies.append(ask(model, messages, tools=tools, effort="off", max_new=1, **notice))
        call = {"id": f"c{turn}", "function": {"name": "look", "arguments": "{}"}}
        messages += [{"role": "assistant", "tool_calls": [call | {"type": "function"}]}]
        messages += [{"role": "tool", "tool_call_id": call["id"], "content": "Not here. " * 9}]
    for before, after in itertools.pairwise(replies):
        assert after.stats.cached_tokens == common(before, after) < len(before.prompt_ids) - 1


def test_a_damaged_file_is_computed_again_and_mended(plain, restart):
    model, prompt = plain(), [*range(40, 52)]
    folder = restart(model)
    expected = model.complete(prompt, max_new=1, logprobs=0).finish().logprobs
    restart(model)
    assert stat.S_IMODE(folder.stat().st_mode) == 0o700
    assert {stat.S_IMODE(path.stat().st_mode) for path in folder.iterdir()} == {0o600}
    for damage in (
        lambda path: flip_bit(path, path.stat().st_size - 9),
        lambda path: flip_bit(path, 40),
        lambda path: path.write_bytes(path.read_bytes()[:-4]),
        lambda path: path.write_bytes(bytes(path.stat().st_size)),
    ):
        for path in folder.iterdir():
            damage(path)
        for cached in (0, 11):
            model.observer.warned.clear()
            reply = model.complete(prompt, max_new=1, logprobs=0).finish()
            assert (reply.logprobs, reply.stats.cached_tokens) == (expected, cached)
            assert any("is damaged" in text for text in model.observer.warned) != cached
            restart(model)


def cached(model, prompt=range(40, 52)):
    return model.complete(prompt, max_new=1).finish().stats.cached_tokens


def test_state_from_before_a_repair_is_not_used(plain, restart):
    model, seen = plain("tiny_granite"), []
    for mends in (0, 0, 1, 1):
        Install(engine_of(model).store.folder).change(mends=mends)
        restart(model)
        seen.append(cached(model))
    assert seen == [0, 11, 0, 11]


def test_a_small_model_does_not_push_out_a_large_ones_state(plain, restart, monkeypatch):
    monkeypatch.setattr("deltafin.client.saved.states.DISK_BASE", 30_000)
    large, small = plain(), plain("tiny_granite")
    folder = restart(large)
    cached(large), restart(large), restart(small)
    for first in range(20):
        cached(small, range(first, first + 12))
    restart(small)
    own = folder.glob(f"{small.info.folder_id}-*")
    assert 15_000 < sum(path.stat().st_size for path in own) <= 30_000
    assert cached(large) == 11


def test_off_saves_nothing(plain, restart):
    model = plain("tiny_granite")
    folder = restart(model, cap=0)
    assert (cached(model), cached(model), folder.exists()) == (0, 0, False)


def state_of(ids):
    """A make-believe model's, in which every value depends on all the ids before it."""
    history, sums = KVCache(), np.cumsum(np.multiply(ids, np.arange(len(ids)) + 1), dtype="f4")
    history.extend(np.repeat(sums[:, None, None], 64, axis=2))
    return [history, RecurrentState((np.full(256, sums[-1]),))]


def restored(states, ids):
    history, recurrent = KVCache(), RecurrentState()
    if length := states.restore(ids, [history, recurrent]):
        expected = state_of(ids[:length])
        np.testing.assert_array_equal(history.export(0, length), expected[0].export(0, length))
        np.testing.assert_array_equal(recurrent.arrays, expected[1].arrays)
    assert history.offset == length
    return length


def opened(folder, cap=10**9, memory=0, warn=pytest.fail):
    return SavedStates(StateFiles(folder, "key", cap, warn), memory, warn)


def test_the_least_recently_used_conversation_goes_first(tmp_path):
    states, talks = opened(tmp_path, cap=14_000), [[n] * 20 for n in (1, 2, 3)]
    for ids in talks[:2]:
        states.save(ids, state_of(ids))
    assert restored(states, talks[0]) == 20
    states.save(talks[2], state_of(talks[2]))
    assert [restored(states, ids) for ids in talks] == [20, 0, 20]


@pytest.mark.slow
def test_clients_that_share_a_small_folder_get_right_states_or_none(tmp_path, monkeypatch):
    monkeypatch.setattr("deltafin.client.saved.states.PIECE_POSITIONS", 4)

    def client(seed):
        random, states, total = (
            np.random.default_rng(seed),
            opened(tmp_path, 40_000, seed * 4000),
            0,
        )
        for _ in range(40):
            ids = random.choice([1, 2], random.integers(1, 14), p=[0.85, 0.15]).tolist()
            total += restored(states, ids)
            states.save(ids, state_of(ids))
            assert states.size <= seed * 4000
        states.close()
        return total

    with ThreadPoolExecutor(3) as clients:
        assert min(clients.map(client, range(3))) > 0
    assert 0 < sum(path.stat().st_size for path in tmp_path.iterdir()) <= 40_000


def test_a_newer_file_is_named_and_left_alone(tmp_path):
    opened(tmp_path).save([1, 2], state_of([1, 2])[:1])
    (path,), warnings = tmp_path.iterdir(), []
    path.write_bytes(newer := path.read_bytes()[:8] + struct.pack("<I", 2) + bytes(2000))
    states = opened(tmp_path, cap=3000, warn=warnings.append)
    assert states.restore([1, 2], [KVCache()]) == 0
    for ids in ([1, 2], [3] * 6):
        states.save(ids, state_of(ids)[:1])
    assert (path.read_bytes(), len(warnings)) == (newer, 1)
    assert f"{path} has format 2" in warnings[0]


def test_a_folder_that_cannot_be_written_costs_one_warning(tmp_path):
    (tmp_path / "file").touch()
    states = opened(tmp_path / "file/states", memory=10**6, warn=(warnings := []).append)
    for ids in ([1], [1, 2]):
        states.save(ids, state_of(ids))
    assert restored(states, [1, 2, 3]) == 2
    states.close()
    assert len(warnings) == 1


def test_a_file_may_be_written_while_the_pieces_are_listed(tmp_path, monkeypatch):
    files = StateFiles(tmp_path, "key", 10**9, pytest.fail)
    chain = [(piece_of([1, 2], n, n + 1), [[np.zeros(1, "f4")]]) for n in range(2)]
    files.keep(chain, is_new=True)
    # As the writing thread may, at the moment when each piece is looked at.
    meanwhile = lambda _: files.keep(chain, is_new=True) or True  # noqa: E731
    monkeypatch.setattr(SavedPiece, "__bool__", meanwhile, raising=False)
    assert set(files.pieces()) == {piece for piece, _ in chain}


def test_the_folder_is_kept_out_of_backups_once(tmp_path, monkeypatch):
    monkeypatch.setattr(volumes, "keep_out_of_backups", (excluded := []).append)
    opened(tmp_path / "states").save([1, 2], state_of([1, 2]))
    assert excluded == [tmp_path / "states"]
