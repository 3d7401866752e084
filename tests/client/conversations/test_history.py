"""The stored conversations: sharing, deleting, damage, and the first release's file."""

import json
import random
import sqlite3
import stat
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
from msgspec.structs import replace

from deltafin.client.conversations.answering import Answering
from deltafin.client.conversations.history import ConflictError, History, open_history
from deltafin.client.conversations.records import Attachment, Conversation, Terms, Turn
from deltafin.client.conversations.transcript import messages_of
from deltafin.tiers.errors import InputError, StoreError
from deltafin.tiers.system.files import NewerFormatError
from support.running import started

RELEASED = {
    "version": 1,
    "model": "a/b",
    "model_id": "id",
    "system": "Be brief.",
    "messages": [
        {"role": "user", "content": "Où?"},
        {"role": "assistant", "content": "Là.", "reasoning_content": "Hm."},
        {"role": "user", "content": "And?"},
        {"role": "assistant", "content": "So"},
    ],
    "options": {"temperature": 0.8},
    "effort": "low",
    "spine": "original",
    "unfinished": {"output_ids": [4, 5], "max_new": 9, "seed": 7},
}


def add(history, name=None, *questions):
    turns = [Turn(question, text=f"On {question}", state="done") for question in questions]
    conversation = Conversation(given_name=name, turns=len(turns), revision=1)
    history.save(conversation, turns)
    return conversation


def asking(history, conversation, question="Why?", **options):
    return Answering(history, conversation, pytest.fail, **options).ask(Terms(), question, (), None)


def test_looking_makes_no_file_and_writing_a_private_one(home):
    history = open_history(home, pytest.fail)
    assert (history.all(), history.find("x"), history.delete(bool)) == ([], None, [])
    assert not home.root.exists()
    home.prepare()
    add(history, "work", "One")
    modes = [stat.S_IMODE(path.stat().st_mode) for path in (home.states, home.conversations)]
    assert modes == [0o700, 0o600]


@pytest.fixture
def history(home):
    home.prepare()
    return History(home)


@pytest.mark.parametrize("name", ["'; DROP TABLE turns; --", "../../x", "日本 語", "-h", "%"])
def test_a_name_stays_text(history, name):
    add(history, "other", "Two"), add(history, name, "One")
    assert history.read(name)[1][0].question == "One"
    assert history.find(f" {name} ").name == name


@pytest.mark.parametrize("name", ["", " ", "a\x1b[2J", "x" * 101, "\udcff"])
def test_a_name_that_cannot_be_shown_is_refused(history, name):
    with pytest.raises(InputError, match="cannot name"):
        history.find(name)


def test_no_two_conversations_answer_to_one_name(history):
    first, second = add(history, "work", "One"), add(history, None, "Two")
    for taken in ("work", first.id):
        with pytest.raises(ConflictError):
            history.rename(second.id, taken)
    with pytest.raises(ConflictError):
        add(history, "work", "Three")
    history.rename(second.id, "play")
    assert {each.name for each in history.all()} == {"work", "play"}


def test_a_deleted_conversation_leaves_no_text_in_the_file(history, home):
    add(history, "work", "One")
    secret = add(history, None, "hunter2 " * 2000)
    history.save(secret, [Turn("hunter2", (Attachment("a", 7, "hunter2"),), state="done")])
    history.delete(lambda each: not each.given_name)
    assert b"hunter2" not in home.conversations.read_bytes()
    assert [each.name for each in history.all()] == ["work"]
    history.delete(bool)
    assert list(home.states.iterdir()) == []


@pytest.mark.parametrize("is_kept", [True, False])
def test_one_answer_is_made_at_a_time_and_is_interrupted_with_its_maker(history, is_kept):
    history = history if is_kept else History(None)
    with asking(history, Conversation(given_name="work")) as answering:
        answering.keep()
        assert history.find("work").state == "running"
        with pytest.raises(ConflictError, match="chats stop work"):
            asking(history, history.find("work"))
        assert not answering.lock.is_stop_asked
        history.locks.ask_to_stop(answering.conversation.id)
        assert answering.lock.is_stop_asked
    assert history.find("work").state == "interrupted"
    with asking(history, history.find("work"), "Next") as answering:
        answering.keep()
        assert not answering.lock.is_stop_asked
        assert [turn.state for turn in history.read("work")[1]] == ["interrupted", "running"]


def test_a_question_that_is_refused_leaves_the_lock_free(history):
    answering = Answering(history, work := add(history, "work", "One"), pytest.fail)
    with pytest.raises(InputError, match="is empty"):
        answering.begun(lambda it: it.ask(Terms(), " ", (), None))
    assert not history.locks.is_taken(work.id)


def test_a_name_given_during_an_answer_stays(history):
    with asking(history, Conversation()) as answering:
        answering.keep()
        history.rename(answering.conversation.id, "work")
        answering.keep(), answering.end()
    assert [(each.name, each.state) for each in history.all()] == [("work", "stopped")]


def test_processes_and_threads_that_write_and_forget_at_once_lose_nothing(history, home):
    program = (
        "from deltafin.client.conversations.history import *\n"
        "from deltafin.daemon.settings import find_home\n"
        "history = History(find_home())\n"
        "print(flush=True)\n"
        "while True: history.delete(lambda each: not each.given_name); time.sleep(0.002)"
    )
    with started([sys.executable, "-c", program], stdout=subprocess.PIPE) as forgetting:
        forgetting.stdout.readline()
        for _ in range(20):  # Each time the file is new, and so about to be deleted.
            add(history, "alone", "One")
            assert [each.name for each in history.delete(bool)] == ["alone"]
        with ThreadPoolExecutor(4) as threads:
            list(threads.map(lambda n: add(history, f"c{n}", f"Q{n}"), range(20)))
        assert forgetting.poll() is None
    assert [history.read(f"c{n}")[1][0].question for n in range(20)] == [f"Q{n}" for n in range(20)]


def test_a_flipped_bit_never_passes_for_a_sound_turn(history, home):
    conversation = add(history, "work", "One", "Two", "Three")
    sound, right = home.conversations.read_bytes(), history.read("work")[1]
    used, outcomes = [n for n, byte in enumerate(sound) if byte or n < 100], set()
    rng = random.Random(0)
    for place in rng.sample(used, 600):
        data = bytearray(sound)
        data[place] ^= 1 << rng.randrange(8)
        home.conversations.write_bytes(data)
        try:
            history.all(), history.latest_questions(9)
            _, turns = history.read(conversation.id)
        except (StoreError, InputError) as error:
            outcomes.add("refused")
            assert not isinstance(error, NewerFormatError)
        else:
            assert all(turn.is_damaged or turn == right[n] for n, turn in enumerate(turns))
            outcomes.add(sum(turn.is_damaged for turn in turns))
        assert home.conversations.read_bytes() == data
    assert {"refused", 0, 1} <= outcomes


def test_a_damaged_turn_is_left_out_of_prompts_and_spares_the_others(history, home):
    add(history, "work", "One", "Two")
    home.conversations.write_bytes(home.conversations.read_bytes().replace(b"On One", b"On Onf"))
    _, turns = history.read("work")
    assert [each["content"] for each in messages_of(None, turns)] == ["Two", "On Two"]
    assert (turns[0].text, turns[0].state) == ("On Onf", "failed")


def test_a_later_releases_file_is_left_alone_and_a_watched_chat_goes_on_without_it(history, home):
    add(history, "work", "One")
    with sqlite3.connect(home.conversations) as connection:
        connection.execute("PRAGMA user_version = 4")
    connection.close()
    before, warnings = home.conversations.read_bytes(), []
    with asking(history, Conversation()) as answering, pytest.raises(NewerFormatError):
        answering.keep()
    with Answering(history, Conversation(), warnings.append, may_go_unkept=True) as answering:
        answering.ask(Terms(), "Why?", (), None).keep()
    assert "upgrade Deltafin" in warnings[0]
    assert answering.history.read(answering.conversation.id)[1][0].question == "Why?"
    assert home.conversations.read_bytes() == before


def test_the_released_last_chat_is_taken_over_whole_and_once(history, home):
    home.states.mkdir()
    path = home.states / "last-chat.json"
    path.write_text(json.dumps(RELEASED))
    spare = path.with_name("spare")
    spare.hardlink_to(path)
    open_history(home, pytest.fail)
    assert not path.exists()
    spare.rename(path)  # As after a kill between the commit and the deletion.
    (found,) = open_history(home, pytest.fail).all()
    _, turns = history.read(found.id)
    assert found.terms == Terms("a/b", "Be brief.", "low", "original", {"temperature": 0.8})
    assert messages_of(None, turns) == RELEASED["messages"]
    rest = {"output_ids": (4, 5), "max_new": 9, "seed": 7, "model_id": "id", "state": "stopped"}
    assert turns[-1] == replace(turns[-1], effort="low", **rest)


@pytest.mark.parametrize("text", ["{", json.dumps(RELEASED | {"version": 2})])
def test_a_last_chat_that_cannot_be_read_stays_where_it_is(history, home, text):
    home.states.mkdir()
    (path := home.states / "last-chat.json").write_text(text)
    warnings = []
    assert open_history(home, warnings.append).all() == []
    assert str(path) in warnings[0] and path.read_text() == text


@pytest.mark.parametrize("questions", [(), ("One",)], ids=["new", "continued"])
def test_a_conversation_that_is_deleted_while_its_model_loads_stays_deleted(
    history, home, questions
):
    conversation = add(history, "work", *questions) if questions else Conversation()
    with asking(history, conversation) as answering:
        if not questions:
            answering.keep()
        history.delete(bool)
        answering.keep(), answering.end()
    assert list(home.states.iterdir()) == []


def test_an_empty_conversation_that_is_tidied_away_still_takes_its_question(history):
    with asking(history, history.add_empty(Terms())) as answering:
        add(history, "other", "One")
        answering.keep()
        assert history.read(answering.conversation.id)[1][0].question == "Why?"
