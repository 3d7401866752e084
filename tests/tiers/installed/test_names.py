import re

import pytest

from deltafin.daemon.hosting.offers import choose
from deltafin.tiers.errors import ModelError
from deltafin.tiers.installed.names import find_model, installed_models, names_a_model
from deltafin.tiers.installed.registry import Registry
from deltafin.tiers.names.origin import ALIASES
from deltafin.tiers.names.short_names import folder_called, short_names
from support.installing import install_copy, install_folder


@pytest.fixture
def install(home, tiny_granite, tmp_path):
    return lambda path: install_copy(home, tiny_granite, tmp_path / path)


def names(home):
    return {model.source: model.name for model in installed_models(home)}


@pytest.mark.parametrize(
    ("source", "pattern"),
    [
        ("/m/My Qwen3 (old)", "my-qwen3-old"),
        ("/m/--rf $HOME; x", "rf-home-x"),
        ("/m/模型", "模型"),
        ("/m/...", "model"),
        (f"/hub/models--Qwen--Qwen3-30B-A3B/snapshots/{'0' * 40}", "qwen3-30b-a3b"),
        ("/m/Kimi-K3", "kimi-k3-[0-9a-f]{6}"),
        ("/m/ngram", "ngram-[0-9a-f]{6}"),
    ],
)
def test_a_folders_short_name_is_one_word_that_means_nothing_else(source, pattern):
    name = short_names({source: False})[source]
    assert re.fullmatch(pattern, name)
    assert folder_called(name.upper(), {source: False}) == source


def test_a_repo_goes_by_its_alias_or_its_own_name():
    found = short_names({ALIASES["granite"]: False, "a/b": False, "/m/b": False})
    assert list(found.values()) == ["granite", "a/b", "b"]


def test_a_name_stays_with_its_folder_as_others_come_and_go(home, install, tmp_path):
    first, second = install("z/tiny"), install("a/Tiny")
    before = names(home)
    assert before[first.name] == "tiny" != before[second.name]
    assert [find_model(home, name).name for name in before.values()] == list(before)
    install_folder(home, tmp_path / "z/tiny")  # As a repair does.
    assert names(home) == before

    Registry(home.models).remove(first.id)
    install_folder(home, tmp_path / "a/Tiny")
    assert names(home) == {second.name: before[second.name]}
    with pytest.raises(ModelError, match=f"Did you mean {before[second.name]}"):
        find_model(home, "tiny")


def test_folders_of_one_name_from_an_earlier_release_are_not_guessed_between():
    installed = {"/a/tiny": False, "/b/tiny": False}
    first, second = short_names(installed).values()
    assert [folder_called(name, installed) for name in (first, second)] == list(installed)
    with pytest.raises(ModelError, match=rf"name {first} \(/a/tiny\) or {second} \(/b/tiny\)"):
        folder_called("tiny", installed)


def test_an_alias_and_an_existing_path_win(home, install, tmp_path, monkeypatch):
    install("m/granite")
    tiny = install("m/tiny")
    monkeypatch.chdir(tmp_path)
    assert find_model(home, "granite").name == ALIASES["granite"]
    assert find_model(home, "tiny").name == tiny.name
    (tmp_path / "tiny").mkdir()
    assert find_model(home, "tiny").name == str(tmp_path.resolve() / "tiny")


def test_another_host_may_use_the_short_name(install):
    installed = [install("m/My Tiny"), install("m/other")]
    assert choose(installed, "my-tiny", None) is installed[0]


def test_only_aliases_and_installed_models_count_as_names(home, install, tmp_path):
    assert names_a_model(home, "Granite") and not names_a_model(home, "tiny")
    tiny = install("tiny")
    assert names_a_model(home, "tiny") and names_a_model(home, tiny.name)
    assert not any(names_a_model(home, word) for word in ("", "and/or", str(tmp_path), "\0"))
