"""Named conversations, files, and the commands that list and delete."""

import json

import pytest
from typer.testing import CliRunner

from deltafin.cli.actions.chatting import chats
from deltafin.cli.actions.chatting.chat import Chat
from deltafin.cli.commands.chat import read_files
from deltafin.cli.deltafin import app
from deltafin.cli.shell.progress import Terminal
from deltafin.client import DeltafinError, load
from support.internals import shared_of
from support.serving import user


def deltafin(*arguments, **options):
    result = CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False, **options)
    assert result.exit_code == 0, result.output
    return result


def as_json(*arguments, **options):
    return json.loads(deltafin(*arguments, "--json", **options).stdout)


@pytest.fixture
def ask(home, tiny_granite, monkeypatch):
    monkeypatch.setenv("DELTAFIN_MODEL", str(tiny_granite))
    return lambda *arguments, **options: as_json("chat", *arguments, "--max-new", 2, **options)


def names():
    return [
        each["name"] if each["is_named"] else each["title"] for each in as_json("chats")["chats"]
    ]


@pytest.mark.slow
def test_a_side_question_strands_no_conversation_and_forget_spares_the_named(ask, home):
    first = ask("One", "--name", "work", "--system", "Be brief.")
    ask("Aside")
    second = ask("Two", "--name", "work")
    assert second["prompt_ids"][: len(first["prompt_ids"])] == first["prompt_ids"]
    assert names() == ["work", "Aside"]
    said = [each["content"] for each in as_json("chats", "export", "work")["messages"]]
    assert said == ["Be brief.", "One", first["text"], "Two", second["text"]]
    aside = as_json("chats")["chats"][1]["name"]
    assert "## You\n\nAside\n" in deltafin("chats", "show", aside).stdout
    assert deltafin("chats").stdout.splitlines()[1].startswith("work ")

    deltafin("forget")
    assert names() == ["work"] and list(home.states.iterdir()) == [home.conversations]
    with pytest.raises(DeltafinError, match=r"1 named conversation.*--yes"):
        deltafin("forget", "--all")
    deltafin("forget", "--all", "--yes")
    assert names() == [] and list(home.states.iterdir()) == []


@pytest.mark.slow
def test_delete_takes_all_that_it_names_or_none_and_remove_spares_the_named(ask, tiny_granite):
    ask("One", "--name", "a"), ask("Two"), ask("Three")
    deltafin("chats", "rename", as_json("chats")["chats"][0]["name"], "b")
    with pytest.raises(DeltafinError, match="No conversation is named 'c'"):
        deltafin("chats", "delete", "a", "c")
    deltafin("chats", "delete", "a")
    assert names() == ["b", "Two"]
    deltafin("remove", tiny_granite, "--yes")
    assert names() == ["b"]


def test_files_and_standard_input_come_before_the_question(
    ask, tiny_granite, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "a.txt").write_text("A\n")
    reply = ask("Why?", "--file", "a.txt", "--file", "-", input="B\n")
    content = "a.txt:\n```\nA\n```\n\nStandard input:\n```\nB\n```\n\nWhy?"
    with load(tiny_granite) as model:
        assert reply["prompt_ids"] == model.chat(user(content)).prompt_ids
    assert content in deltafin("chats", "export").stdout
    assert "Attached: a.txt" in deltafin("chats", "show").stdout
    for flags, cause in [("--file b.txt", "Cannot read b.txt"), ("--file -", "input is empty")]:
        with pytest.raises(DeltafinError, match=cause):
            ask("Why?", *flags.split())
    assert names() == ["Why?"]


def test_a_refused_question_leaves_the_conversation_as_it_was(ask):
    ask("One", "--name", "work")
    before = as_json("chats", "show", "work")
    with pytest.raises(DeltafinError, match="maximum context length"):
        ask("x " * 2_000_000, "--name", "work")
    assert as_json("chats", "show", "work") == before


def test_bytes_that_are_not_text_in_an_argument_are_mended_and_kept(ask):
    ask("a\udcff", "--system", "b\udcff", "--stop", "c\udcff")
    said = [each["content"] for each in as_json("chats", "show")["messages"]]
    assert said[:2] == ["b\ufffd", "a\ufffd"]


@pytest.mark.slow
def test_settings_give_a_new_conversation_its_terms_and_leave_an_old_ones(ask, monkeypatch):
    ask("One", "--name", "old")
    monkeypatch.setenv("DELTAFIN_SYSTEM", "Be brief.")
    monkeypatch.setenv("DELTAFIN_TEMPERATURE", "0.5")
    assert "seed" in ask("One", "--name", "new") and "seed" not in ask("Two", "--name", "old")
    roles = [as_json("chats", "show", name)["messages"][0]["role"] for name in ("new", "old")]
    assert roles == ["system", "user"]


@pytest.mark.parametrize("flags", ["--name work", "--detach"])
def test_what_needs_keeping_is_refused_while_saved_state_is_off(ask, home, monkeypatch, flags):
    monkeypatch.setenv("DELTAFIN_SAVED_STATE", "off")
    with pytest.raises(DeltafinError, match=f"saved_state is off, and {flags.split()[0]} needs"):
        ask("One", *flags.split())
    assert not home.states.exists()


def test_a_models_name_is_answered_as_a_question_with_a_hint(ask):
    result = deltafin("chat", "granite", "--max-new", 1, "--json")
    assert "`deltafin chat --model granite`" in result.stderr
    assert json.loads(result.stdout)["output_ids"]
    assert "--model" not in deltafin("chat", "marble", "--max-new", 1).stderr


def test_a_damaged_file_stops_no_chat_and_only_forget_all_deletes_it(ask, home):
    ask("One", "--name", "work")
    home.conversations.write_bytes(damaged := home.conversations.read_bytes()[:5000])
    assert "is not kept" in deltafin("chat", "Two", "--max-new", 1).stderr
    with pytest.raises(DeltafinError, match=r"is damaged.*forget --all"):
        deltafin("forget")
    assert home.conversations.read_bytes() == damaged
    deltafin("forget", "--all", "--yes")
    assert list(home.states.iterdir()) == []


def test_an_answer_starts_again_only_for_another_prompt_and_says_why(ask):
    ask("One")
    assert len(ask("--continue", "--effort", "low")["output_ids"]) == 4  # It does not think.
    result = deltafin("chat", "--continue", "--system", "Be brief.", "--max-new", 1)
    assert "Another system message began the unfinished answer" in result.stderr


def test_a_question_whose_model_still_loads_is_stopped_too(ask, monkeypatch):
    monkeypatch.setattr(chats, "STOP_S", 0)
    ask("One", "--name", "work")
    with Chat("work", False, None, {}, {}).ask("Two", ()) as answering:
        deltafin("chats", "stop")
        assert answering.lock.is_stop_asked


@pytest.mark.parametrize("name", [None, "work"])
def test_an_answer_that_is_forgotten_while_it_runs_saves_no_state(ask, home, tiny_granite, name):
    chat = Chat(name, False, None, {}, {"max_new": 50})
    with load(tiny_granite, draft="off") as model, chat.ask("A secret", ()) as answering:
        reply = answering.start(model)
        next(reply)
        shared_of(model).saved.flush()
        deltafin("forget")
        reply.close(), reply.finish()
        answering.end()
    left = {path.suffix for path in home.states.iterdir()}
    assert left == ({".sqlite", ".state"} if name else set())


@pytest.mark.slow
def test_a_budget_that_resumes_an_answer_spares_later_turns(ask, tiny_k3):
    def stored():
        return as_json("chats", "show")["options"].get("think_budget")

    begun = ask("One", "--model", tiny_k3, "--effort", "low")
    cut = as_json("chat", "--continue", "--think-budget", 0, "--max-new", 30)
    assert cut["reasoning"] == begun["reasoning"] != "" and cut["text"]
    assert stored() is None and ask("Two", "--continue")["reasoning"]
    assert not ask("Three", "--continue", "--think-budget", 0)["reasoning"] and stored() == 0
    assert ask("Four", "--continue", "--think-budget", -1)["reasoning"] and stored() is None


@pytest.mark.slow
def test_a_resumed_answers_own_budget_can_be_removed(ask, tiny_k3):
    ask("One", "--model", tiny_k3, "--effort", "low")
    ask("--continue", "--think-budget", 5)
    resumed = as_json("chat", "--continue", "--think-budget", -1, "--max-new", 30)
    unlimited = as_json("chat", "One", "--model", tiny_k3, "--effort", "low", "--max-new", 34)
    assert resumed["output_ids"] == unlimited["output_ids"]


def test_only_an_empty_file_is_attached_with_a_warning(tmp_path, capsys):
    (empty := tmp_path / "empty.txt").touch()
    (full := tmp_path / "full.txt").write_text("Words")
    assert [file.text for file in read_files([str(empty), str(full)])] == ["", "Words"]
    assert capsys.readouterr().err == f"warning: {empty} is empty, and is attached as it is.\n"


def test_a_last_chat_that_cannot_be_read_fails_continue_with_one_sentence(ask, home, capsys):
    ask("One")
    (home.states / "last-chat.json").write_text("{")
    with pytest.raises(DeltafinError, match=r"last-chat\.json"):
        Chat(None, True, None, {}, {})
    assert capsys.readouterr().err == ""


def test_a_terminal_joins_the_conversation_that_took_its_name_meanwhile(ask):
    waiting = Chat("work", False, None, {}, {})
    ask("One", "--name", "work")
    waiting.refresh()
    with waiting.ask("Two", ()) as answering:
        answering.keep()
    assert as_json("chats", "show", "work")["turns"] == 2


@pytest.mark.slow
def test_clearing_needs_no_disk_and_no_other_chat_disturbs_it(ask, home, capsys):
    ask("One", "--name", "work")
    first, second = (Chat("work", False, None, {}, {}) for _ in range(2))
    first.clear(), ask("Aside"), first.refresh()
    assert capsys.readouterr().err == ""
    home.conversations.write_bytes(b"damaged" * 100)
    second.clear()
    assert second.conversation.turns == 0


def test_a_resumed_answer_is_printed_whole_after_its_prompts_progress(ask, monkeypatch):
    begun = ask("One", "--temperature", 2, "--seed", 5)
    monkeypatch.setattr(Terminal, "progress", lambda *_: print(end="<progress>"))
    shown = deltafin("chat", "--continue", "--max-new", 9).stdout
    text = as_json("chats", "show")["messages"][-1]["content"]
    assert begun["text"] and text.startswith(begun["text"][0])
    assert shown.startswith("<progress>") and text in shown


def test_ollamas_commands_lead_to_ours():
    result = CliRunner().invoke(app, ["rm", "granite"])
    assert result.exit_code == 2 and "`deltafin remove`" in result.stderr
