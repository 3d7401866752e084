"""`bench --tune`: which settings it tries, which win, and what it leaves behind."""

import contextlib
import json
import os
import sys
import tomllib
from dataclasses import replace

import psutil
import pytest

from deltafin.cli.actions import bench_tune
from deltafin.client import ExpertStore, load
from deltafin.client.control.launch import ask_daemon
from deltafin.client.diagnostics.trial import Trial
from deltafin.client.diagnostics.trials import _is_in_use, run_tuning
from deltafin.client.diagnostics.tuning import OutOfTime, tune
from deltafin.client.observer import Observer
from deltafin.daemon.settings import load_settings, save_settings
from deltafin.tiers.errors import DeltafinError, InputError
from deltafin.tiers.sizes import GIB
from support.hosts import Host, bytes_of, opened
from support.running import run, wait_until
from support.store import REPO

MAC = Trial(3, 1.0, [1, 2], 9, 40 * GIB, 900 * GIB, True, True, True, True, None, {"a": "b"}, [])


def machine(speeds, **odd):
    """Each of the settings in `speeds` multiplies the speed. Those in `odd` go wrong."""

    def run(changes):
        trial = MAC
        for name, value in changes.items():
            gain = speeds.get((name, value), 1.0)
            gain = gain.pop(0) if isinstance(gain, list) else gain
            trial = odd.get(name, lambda each: each)(trial)
            trial = replace(trial, tokens_per_s=trial.tokens_per_s * gain)
        is_native = changes.get("backend") == "native"
        return replace(trial, is_on_gpu=not is_native, is_on_metal=not is_native)

    return run


def tried(tuning):
    return [value for attempt in tuning.attempts for value in [*attempt.settings.items()][:1]]


def test_winners_add_up_and_a_gain_that_does_not_repeat_is_none():
    speeds = {("wire", "off"): [1.5, 1.0], ("memory", "32.2GB"): 2, ("readers", "8"): 1.04}
    tuning = tune(MAC, machine(speeds | {("ops_per_buffer", "200"): 1.1}))
    assert tuning.winners == {"memory": "32.2GB", "ops_per_buffer": "200", "mb_per_buffer": "200"}
    names = ["wire", "backend", *["memory"] * 3, *["ops_per_buffer"] * 2, *["readers"] * 2]
    assert [name for name, _ in tried(tuning)] == names


def test_what_cannot_matter_or_was_fixed_is_not_tried():
    tuning = tune(MAC, machine({("backend", "native"): 2}), fixed={"memory"})
    assert [name for name, _ in tried(tuning)] == ["wire", "backend", "readers", "readers"]
    small = replace(MAC, has_gpu=False, is_on_metal=False, model_bytes=GIB, drive_bytes=0)
    assert tune(small, pytest.fail).attempts == []


def raising(error):
    def odd(trial):
        raise error

    return odd


@pytest.mark.parametrize(
    ("odd", "result"),
    [
        (lambda trial: replace(trial, ids=[1, 3]), "failed: It gave other tokens"),
        (lambda trial: replace(trial, warnings=["Memory is short."]), "failed: Memory is short."),
        (raising(DeltafinError("It crashed.")), "failed: It crashed."),
        (raising(OutOfTime()), "not tried: out of time"),
    ],
)
def test_a_setting_that_goes_wrong_never_wins_and_the_others_go_on(odd, result):
    tuning = tune(MAC, machine({("wire", "off"): 9, ("readers", "2"): 2}, wire=odd))
    assert tuning.attempts[0].result.startswith(result)
    assert tuning.winners == {"readers": "2"}


@pytest.mark.parametrize("saves", [False, True])
def test_winners_are_saved_only_when_told_to(home, monkeypatch, capsys, saves):
    home.prepare()
    home.config.write_text(before := '# Mine.\nreaders = 3  # slow\nmodel = "a/b"\n')
    tuning = tune(MAC, machine({("readers", "8"): 2, ("wire", "off"): 2}))
    monkeypatch.setattr(bench_tune, "run_tuning", lambda *_: tuning)
    monkeypatch.setenv("DELTAFIN_WIRE", "on")
    bench_tune.show_tuning({}, None, 1, saves, as_json=False)
    out, err = capsys.readouterr()
    assert "| readers = 8 " in out and "2.00x, 2.00x" in out and 'wire = "off"' in out
    after = '# Mine.\nreaders = "8"  # slow\nmodel = "a/b"\nwire = "off"\n'
    assert home.config.read_text() == (after if saves else before)
    assert ("DELTAFIN_WIRE is set" in err) == saves


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_saving_keeps_a_config_as_users_have_it(home, tmp_path, encoding):
    home.prepare()
    (linked := tmp_path / "dotfile").write_text('model = "é"\r\n[other]\r\nx = 1', encoding)
    home.config.symlink_to(linked)
    save_settings(home, {"readers": "8"})
    assert tomllib.loads(linked.read_text()) == {"model": "é", "readers": "8", "other": {"x": 1}}
    linked.write_text("model = ")
    with pytest.raises(InputError, match="correct or remove"):
        save_settings(home, {"readers": "8"})
    assert linked.read_text() == "model = "


@pytest.mark.parametrize(
    ("program", "words"),
    [
        ("import time; time.sleep(600)", "give more --minutes"),
        ("import os; os.kill(os.getpid(), 9)", "crashed"),
    ],
)
def test_a_trial_that_hangs_or_crashes_leaves_no_daemon(home, tiny_granite, program, words):
    minutes, command = 0.02 if "sleep" in program else 5, [sys.executable, "-c", program]
    with pytest.raises(DeltafinError, match=words):
        run_tuning(load_settings(model=tiny_granite), {}, None, minutes, Observer(), command)
    assert ask_daemon(home) is None


@pytest.mark.slow
def test_it_refuses_a_daemon_in_use_a_model_that_is_not_local_and_stray_flags(home, tiny_granite):
    with ExpertStore.connect(tiny_granite):
        pid = ask_daemon(home).pid
        for arguments, words in (
            (["--tune", "--model", tiny_granite], "is in use"),
            (["--tune", "--model", REPO], "--full"),
            (["--tune", "--minutes", "nan"], "more than 0"),
            (["--save"], "belong to --tune"),
        ):
            result = run("deltafin", "bench", *arguments)
            assert result.returncode == 1 and words in result.stderr
        assert ask_daemon(home).pid == pid


def test_another_host_holds_it_up_only_while_that_host_reads(home, tiny_granite, tmp_path):
    with Host(tmp_path / "host") as host:
        host.admit(home)
        bytes_of(opened(home, f"{host.address}/{host.install(tiny_granite)}"), 0)
        assert _is_in_use(host.home)
        host.end_idle_loans()
        wait_until(lambda: not _is_in_use(host.home))
        assert host.report().clients[0].units_sent


def test_a_chat_that_begins_meanwhile_ends_it_and_keeps_its_daemon(home, tiny_granite, monkeypatch):
    with contextlib.ExitStack() as stack:

        def joined(*_):
            stack.enter_context(ExpertStore.connect(tiny_granite))
            return MAC

        monkeypatch.setattr("deltafin.client.diagnostics.trials._run_child", joined)
        with pytest.raises(DeltafinError, match="is in use"):
            run_tuning(load_settings(model=tiny_granite), {}, None, 5, Observer())
        assert ask_daemon(home).clients == 1


def test_the_settings_reach_mlx_and_the_daemon(home, tiny_granite, monkeypatch):
    threads = []
    for name in ("MLX_MAX_OPS_PER_BUFFER", "MLX_MAX_MB_PER_BUFFER"):
        monkeypatch.setenv(name, "1")
    monkeypatch.setenv("DELTAFIN_OPS_PER_BUFFER", "200")
    for readers in ("2", "40"):
        monkeypatch.setenv("DELTAFIN_READERS", readers)
        with load(tiny_granite) as model:
            model.complete(readers * 9, max_new=3).finish()
            threads.append(psutil.Process(ask_daemon(home).pid).num_threads())
    assert threads[1] - threads[0] >= 30
    assert (os.environ["MLX_MAX_OPS_PER_BUFFER"], os.environ["MLX_MAX_MB_PER_BUFFER"]) == (
        "200",
        "1",
    )


@pytest.mark.slow
def test_it_runs_real_trials_and_changes_nothing(home, tiny_k3):
    home.prepare()
    home.config.write_text(before := 'memory = "600KB"')
    result = run("deltafin", "bench", "--tune", "--model", tiny_k3, "--tokens", "4", "--json")
    report = json.loads(result.stdout)
    assert [[*each["settings"]] for each in report["attempts"]] == [["memory"]] * 3 + [
        ["readers"]
    ] * 2
    assert all(each["result"].startswith("same tokens") for each in report["attempts"])
    assert home.config.read_text() == before and ask_daemon(home) is None
