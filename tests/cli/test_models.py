"""`list`, `use` and `show`, short names, completion and the sampling defaults."""

import json
import os
import shutil
import subprocess

import pytest
from typer.testing import CliRunner

from deltafin.cli.deltafin import app
from deltafin.client import load
from deltafin.client.control.launch import ask_daemon
from deltafin.tiers.errors import ModelError
from deltafin.tiers.installed.default_model import FILE, default_name
from deltafin.tiers.names.origin import ALIASES
from support.installing import install_copy
from support.running import command, run, run_json


def deltafin(*arguments, **options):
    return CliRunner().invoke(
        app, arguments, catch_exceptions=False, prog_name="deltafin", **options
    )


def listed():
    return {
        model["name"]: model for model in json.loads(deltafin("list", "--json").stdout)["models"]
    }


def offered(line):
    words = {"COMP_WORDS": line, "COMP_CWORD": str(line.count(" "))}
    result = deltafin(env=words | {"_DELTAFIN_COMPLETE": "complete_bash"})
    assert (result.exit_code, result.stderr) == (0, "")
    return result.stdout.split()


@pytest.fixture
def two(home, tiny_granite, tiny_k3, tmp_path):
    small = install_copy(home, tiny_granite, tmp_path / "Small One")
    return small, install_copy(home, tiny_k3, tmp_path / "big")


def test_an_empty_list_says_how_to_get_a_model(home):
    result = deltafin("list")
    assert result.stdout == "" and "`deltafin setup granite`" in result.stderr
    assert (listed(), deltafin("use").stdout) == ({}, "granite\n")
    assert not home.root.exists()


def test_use_moves_the_star_and_show_follows_without_a_daemon(home, two):
    assert "The default, granite, is not installed" in deltafin("list").stderr
    assert deltafin("use", "small-one").stderr == "small-one is now the default model.\n"
    assert (deltafin("use").stdout, default_name(home)) == ("small-one\n", two[0].name)
    _, big, small = (line.split() for line in deltafin("list").stdout.splitlines())
    assert (big[0], big[-2:], small[:2]) == ("big", ["100%", "kimi_k3"], ["*", "small-one"])
    shown = json.loads(deltafin("show", "--json").stdout)
    assert shown.items() >= listed()["small-one"].items()
    assert (shown["folders"], shown["spine"]) == ([two[0].name], "original")
    assert "experts MXFP4" in deltafin("show", "big").stdout
    assert ask_daemon(home) is None


def test_use_says_which_setting_overrides_it(home, two):
    home.config.write_text('model = "big"')
    assert f"model in {home.config} overrides" in deltafin("use", "small-one").stderr
    assert deltafin("use").stdout == "big\n"
    home.config.write_text('model = "gone"')
    assert f"model in {home.config}: The model 'gone'" in deltafin("list").stderr
    assert list(listed()) == ["big", "small-one"]


def test_use_refuses_what_is_not_installed_and_keeps_the_default(home, two, tmp_path, monkeypatch):
    deltafin("use", "small-one")
    (tmp_path / "elsewhere/big").mkdir(parents=True)
    monkeypatch.chdir(tmp_path / "elsewhere")
    for name, sentence in (
        ("kimi-k3", "`deltafin setup kimi-k3` installs it"),
        ("small:latest", "Did you mean small-one"),
        ("big", f"by its path, {two[1].name}"),
        ("tcp://studio:1/big", "on another host"),
    ):
        with pytest.raises(ModelError, match=sentence):
            deltafin("use", name)
    assert default_name(home) == two[0].name


def test_use_replaces_a_damaged_record_of_the_default(home, two):
    (home.models / FILE).write_text("{")
    assert "damaged" in deltafin("list").stderr
    deltafin("use", "big")
    assert listed()["big"]["is_default"]


def test_a_folder_that_is_gone_is_shown_and_removed_by_its_short_name(home, two):
    shutil.rmtree(two[1].name)
    assert "big: The folder is absent" in deltafin("list").stderr
    assert "0%" in deltafin("show", "big").stdout
    deltafin("remove", "big", "--yes")
    assert list(listed()) == ["small-one"]


def test_every_place_for_a_model_is_completed(home, two):
    for words in "use", "show", "remove", "verify":
        assert offered(f"deltafin {words} ") == ["big", "small-one"]
    for words in "setup", "chat --model", "warm --model", "bench replay x --model":
        names = ["big", "granite", "kimi-k3", "kimi-k3.1", "small-one"]
        assert offered(f"deltafin {words} ") == names
    assert offered("deltafin serve --draft s") == ["small-one"]
    assert offered("deltafin import --model ") == sorted(ALIASES)
    assert offered("deltafin chat --effort m") == ["medium", "max"]
    assert offered("deltafin --version li") == ["list"]


def test_completion_is_silent_about_a_home_that_cannot_be_read(home, two):
    (home.models / two[0].id / "model.json").write_text('{"version": 99}')
    assert offered("deltafin chat --model ") == sorted(ALIASES)


@pytest.mark.slow
def test_bash_completes_both_programs_without_numpy(home, two):
    script = """
        eval "$(env "_${2}_COMPLETE=source_bash" "$1" 2>/dev/null)"
        COMP_WORDS=("${1##*/}" "${@:3}") COMP_CWORD=$(($# - 2))
        "_${1##*/}_completion" "$1" && echo "${COMPREPLY[@]}"
    """
    for name, *words, expected in (
        ("deltafin", "use", "s", "small-one"),
        ("deltafind", "sto", "stop"),
    ):
        arguments = ["bash", "-c", script, "bash", *command(name), name.upper(), *words]
        env = os.environ | {"PYTHONPROFILEIMPORTTIME": "1"}
        done = subprocess.run(arguments, env=env, capture_output=True, text=True, check=True)
        assert done.stdout.split() == [expected]
        assert "typer" in done.stderr and "numpy" not in done.stderr


@pytest.mark.slow
def test_a_streamed_repo_is_listed_with_its_local_part(home, hub, tiny_granite):
    hub.publish(ALIASES["granite"], tiny_granite)
    assert run("deltafin", "setup", "granite", "--stream").returncode == 0
    (status,), shown = run_json("deltafin", "status")["models"], run_json("deltafin", "show")
    assert (
        shown["bytes_missing"]
        == status["bytes_missing"]
        == shown["bytes_total"] - shown["spine_bytes"]
    )
    assert shown["bytes_on_drives"] == status["bytes_on_drives"]
    assert "100%" not in deltafin("list").stdout


@pytest.mark.slow
def test_sampling_defaults_reach_complete_and_batch_but_not_the_library(home, two, tmp_path):
    home.config.write_text('model = "small-one"\ntemperature = 50.0\ntop_k = 40')
    with load(draft="small-one") as model:
        greedy, sampled, narrow = (
            model.complete("Once", max_new=8, seed=1, **options).finish().output_ids
            for options in ({}, {"temperature": 50, "top_k": 40}, {"temperature": 50, "top_k": 3})
        )
    assert greedy != sampled != narrow
    asked = "--max-new", 8, "--seed", 1
    result = run("deltafin", "complete", "Once", "--json", *asked)
    assert json.loads(result.stdout)["output_ids"] == sampled
    assert f"Sampling with temperature 50, top_k 40, from {home.config};" in result.stderr
    result = run("deltafin", "complete", "Once", "--json", "--temperature", 0, *asked)
    assert json.loads(result.stdout)["output_ids"] == greedy
    assert "top_k" not in result.stderr

    source, target = tmp_path / "in.jsonl", tmp_path / "out.jsonl"
    lines = {}, {"temperature": 0}, {"top_k": 3}
    source.write_text("\n".join(json.dumps({"prompt": "Once"} | line) for line in lines))
    assert run("deltafin", "batch", source, target, *asked).stderr.count("Sampling with") == 1
    results = sorted(map(json.loads, target.read_text().splitlines()), key=lambda r: r["line"])
    assert [result["output_ids"] for result in results] == [sampled, greedy, narrow]
    assert run("deltafin", "verify", "big").returncode == 0
    assert {model["name"] for model in run_json("deltafin", "status")["models"]} == {
        manifest.name for manifest in two
    }
