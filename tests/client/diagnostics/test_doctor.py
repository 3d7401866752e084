"""The doctor, on a sound machine and on ones that are spoiled on purpose."""

import json
import os
import sys
import tempfile
from dataclasses import replace

import mlx.core as mx
import numpy as np
import psutil
import pytest

from deltafin.client import load
from deltafin.client.control.launch import ask_daemon, start_daemon, stop_daemon
from deltafin.client.diagnostics import tiny_model
from deltafin.client.diagnostics.checks import run_check
from deltafin.client.diagnostics.doctor import CHECKS, examine
from deltafin.client.diagnostics.finding import from_sentence, without_secrets
from deltafin.tiers.home import Home
from deltafin.tiers.names.origin import ALIASES
from deltafin.tiers.remote import retries
from deltafin.tiers.system import direct_io
from support.internals import engine_of
from support.running import run


def _only(name, scratch):
    (finding,) = run_check(name, scratch)
    return finding


@pytest.mark.slow
def test_a_sound_machine_passes_and_nothing_is_left_or_given_away(
    home, hub, tiny_granite, tmp_path
):
    hub.publish(ALIASES["granite"], tiny_granite)
    hub.token = "hf_" + "k" * 30
    (temporary := tmp_path / "temporary").mkdir()
    changes = {"HF_TOKEN": hub.token, "TMPDIR": str(temporary), "HOME": str(tmp_path)}
    # A draft model would be a download, if the tiny model took the user's settings.
    changes |= {"DELTAFIN_DRAFT": f"test/{hub.token}"}
    result = run("deltafin", "doctor", "--json", env=os.environ | changes)
    report = json.loads(result.stdout)
    assert (result.returncode, report["ok"]) == (0, True)
    found = {finding["check"]: finding for finding in reversed(report["checks"])}
    assert set(found) == {check.name for check in CHECKS}
    assert "stock mlx-lm's 24 tokens" in found["model"]["detail"]
    assert "with a token" in found["hub"]["detail"]
    assert "The home is ~/home, " in found["settings"]["detail"]
    assert "mlx-lm 0." in report["machine"]["software"]
    assert hub.token not in result.stdout + result.stderr
    size = (tiny_granite / "model.safetensors").stat().st_size
    ranges = [request.range for request in hub.requests if request.method == "GET"]
    assert ranges == [f"bytes={size - 8}-{size - 1}"]
    assert not home.root.exists() and not list(temporary.glob("deltafin*"))


def test_a_failure_has_a_remedy_and_does_not_stop_the_other_checks(home):
    home.prepare()
    home.config.write_text("memory = 'much'")
    result = run("deltafin", "doctor", "daemon", "settings")
    words = " ".join(result.stdout.split())
    assert result.returncode == 1
    assert "'much' is not a size" in words and "remedy Correct it." in words
    assert words.endswith("A client starts it. 1 ok, 0 warning, 1 failed")
    assert "no check 'deamon': choose from settings" in run("deltafin", "doctor", "deamon").stderr


@pytest.mark.parametrize(
    ("program", "words"),
    [
        ("print('Metal gave up', flush=True); os.abort()", ("(Abort", "Metal gave up", "line 1")),
        ("1 / 0", ("exit code 1", "ZeroDivisionError", "line 1")),
        ("pass", ("exit code 0",)),
    ],
)
def test_a_crash_is_a_finding_with_its_last_words(home, program, words):
    program = f"import os, resource; resource.setrlimit(resource.RLIMIT_CORE, (0, 0)); {program}"
    (finding,) = examine(CHECKS[1], [sys.executable, "-X", "faulthandler", "-c", program])
    assert (finding.state, finding.remedy) == ("failed", CHECKS[1].remedy)
    assert [word for word in words if word not in finding.detail] == []


def test_a_check_that_hangs_is_ended_and_so_is_its_daemon(home, tmp_path, monkeypatch):
    # The daemon is there before the check, so that nothing depends on how soon it starts.
    (scratch := tmp_path / "scratch").mkdir()
    monkeypatch.setattr(tempfile, "mkdtemp", lambda *_: str(scratch))
    address, _ = start_daemon(Home(scratch / "home"), None, on_demand=True)
    before = set(psutil.Process().children())
    (finding,) = examine(replace(CHECKS[-1], limit_s=0.2), ["sh", "-c", "sleep 600"])
    assert (finding.state, finding.detail) == ("failed", "It did not end within 0.2 s.")
    assert not scratch.exists()
    assert set(psutil.Process().children()) <= before
    assert not psutil.pid_exists(address.pid) or psutil.Process(address.pid).status() == "zombie"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("check", "config"), [("model", tiny_model.GRANITE), ("k3", tiny_model.K3)]
)
def test_the_tiny_model_is_a_real_test(home, tmp_path, monkeypatch, check, config):
    with mx.stream(mx.cpu):
        stock = tiny_model.write_model(tmp_path / "sound", config)
    with load(tmp_path / "sound", memory=tiny_model.MEMORY) as model:
        answer = model.complete(tiny_model.PROMPT, max_new=tiny_model.TOKENS).finish().output_ids
        assert ask_daemon(home).units_read["drive"] > 2 * len(engine_of(model).store.catalog)
    assert len(set(answer)) > 8
    # Far from any tie, so that another machine's rounding cannot fail it.
    with mx.stream(mx.cpu):
        second, best = np.sort(tiny_model.stock_logits(stock, answer))[:, -2:].T
    assert (best - second).min() > 2e-3

    def spoiled(folder, config):
        write(folder, config)
        experts = next(
            m
            for name, m in stock.named_modules()
            if name.endswith("mlp.down_proj") and "switch" in name
        )
        experts.weight *= 0
        return stock

    write = tiny_model.write_model
    monkeypatch.setattr(tiny_model, "write_model", spoiled)
    (scratch := tmp_path / "scratch").mkdir()
    try:
        finding = _only(check, scratch)
    finally:
        stop_daemon(Home(scratch / "home"))
    assert finding.state == "failed" and "where stock mlx-lm picks" in finding.detail


def test_each_fault_of_the_hub_is_named(home, hub, tiny_granite, tmp_path, monkeypatch):
    monkeypatch.setattr(retries, "PAUSES", (0.0,))
    assert "was not found" in _only("hub", tmp_path).detail
    hub.publish(ALIASES["granite"], tiny_granite)
    hub.fail_next("ignore-range", 2)
    assert "it ignores Range requests" in _only("hub", tmp_path).detail
    assert _only("hub", tmp_path).state == "ok"
    hub.token = "wanted"
    assert "hf auth login" in _only("hub", tmp_path).remedy
    hub.stop()
    finding = _only("hub", tmp_path)
    assert finding.state == "failed" and finding.remedy.startswith("Check the network")


def test_a_drive_that_returns_zeros_or_refuses_direct_reads_is_named(home, tmp_path, monkeypatch):
    if sys.platform == "linux":
        monkeypatch.setattr(direct_io, "_O_DIRECT", 0)
        assert "refuses direct reads" in _only("direct-io", tmp_path).detail
    monkeypatch.setattr(direct_io.DirectFile, "read_into", lambda *_: None)
    finding = _only("direct-io", tmp_path)
    assert finding.state == "failed" and f"{home.root} gave back other bytes" in finding.detail
    assert list(tmp_path.iterdir()) == []


def test_a_sentence_parts_into_cause_and_remedy():
    finding = from_sentence("failed", "It failed (why: this): do that (see: there).")
    assert (finding.detail, finding.remedy) == ("It failed (why: this).", "Do that (see: there).")
    assert "report it" in from_sentence("failed", "It failed (why: this).").remedy


def test_secrets_are_taken_out():
    text = "tok3n at https://me:p@ss@host/a?Signature=x in /Users/ann/x, /Users/anna or /Users/ann."
    assert without_secrets(text, ["tok3n", ""], "/Users/ann") == (
        "*** at https://***@host/a?*** in ~/x, /Users/anna or ~."
    )
    assert without_secrets("/a/b", [], "/") == "/a/b"


def test_the_servers_key_stays_out_of_the_report(home, tmp_path, monkeypatch):
    monkeypatch.setenv("DELTAFIN_API_KEY", "s3cret")
    (finding,) = run_check("settings", tmp_path)
    assert "api_key = ***" in finding.detail and "s3cret" not in finding.detail
