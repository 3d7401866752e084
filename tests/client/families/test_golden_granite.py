"""The real Granite against the outputs of transformers in float32."""

import json
import re
import shutil
from pathlib import Path

import numpy as np
import pytest

from deltafin.client import load
from deltafin.client.control.launch import stop_daemon
from support.real_granite import IS_REQUIRED, REAL_ENDPOINT, REPO, REVISION
from support.running import run_json, slots, trace

pytestmark = [pytest.mark.shared, pytest.mark.granite, pytest.mark.slow, pytest.mark.timeout(900)]


@pytest.fixture(scope="module")
def golden(shared):
    cases = json.loads((shared / "granite/golden.json").read_text())["cases"]
    return {case["name"]: case for case in cases}, np.load(shared / "granite/golden.npz")


def _check(model, case, arrays, steps):
    got, name = trace(model, case["prompt_ids"], steps), case["name"]
    assert got.ids == case["output_ids"][:steps]
    top = np.take_along_axis(got.logits, arrays[f"{name}.top_ids"][:steps].astype(int), axis=1)
    np.testing.assert_allclose(top, arrays[f"{name}.top_logits"][:steps], rtol=0, atol=1e-3)
    routes = np.sort(arrays[f"{name}.routes"], axis=-1).swapaxes(0, 1)
    np.testing.assert_array_equal(got.routes, routes[:, : got.routes.shape[1]])


def test_every_case_gives_the_reference_ids_routes_and_logits(home, granite_files, golden):
    cases, arrays = golden
    with load(granite_files, backend="native") as model:
        for case in cases.values():
            _check(model, case, arrays, case["max_new"])
        reply = model.chat(cases["unicode"]["messages"], max_new=cases["unicode"]["max_new"])
        pieces = [piece.text for piece in reply]
        assert "".join(pieces) == cases["unicode"]["text"]
        assert "🙂" in "".join(pieces)
        reply = model.chat(cases["tool"]["messages"], tools=cases["tool"]["tools"]).finish()
        assert reply.output_ids == cases["tool"]["output_ids"]
        assert [call.name for call in reply.tool_calls] == ["get_weather"]


@pytest.mark.parametrize("backend", ["native", "mlx"])
def test_a_cache_of_four_units_gives_the_same(home, granite_files, golden, backend):
    cases, arrays = golden
    with load(granite_files, backend=backend, memory=slots(granite_files, 4)) as model:
        _check(model, cases["capital"], arrays, 4)


def test_the_main_job_runs_from_remote_then_drive_then_memory(
    home, hub, granite_files, golden, monkeypatch
):
    case = golden[0]["turns"]
    if IS_REQUIRED:
        monkeypatch.setenv("HF_ENDPOINT", REAL_ENDPOINT)
    else:
        hub.publish(REPO, granite_files, REVISION)

    def tiers():
        with load() as model:
            reply = model.chat(case["messages"]).finish()
        assert (reply.output_ids, reply.text) == (case["output_ids"], case["text"])
        return {tier for tier, size in reply.stats.bytes.items() if size}

    try:
        assert tiers() == {"remote", "memory"}
        stop_daemon(home)
        hub.stop()
        monkeypatch.setenv("HF_ENDPOINT", hub.url)
        assert tiers() == {"drive", "memory"}
        assert tiers() == {"memory"}
        (model,) = run_json("deltafin", "status")["models"]
        assert (model["name"], model["experts_total"]) == ("granite", 768)
        assert model["bytes_missing"] == (768 - model["experts_local"]) * 3_145_728
    finally:
        shutil.rmtree(home.drive, ignore_errors=True)


def test_the_librarys_examples_run(home, granite_files, capsys):
    page = (Path(__file__).parents[3] / "docs/library.md").read_text()
    examples = re.findall(r"```python\n(.*?)```", page, re.DOTALL)
    for example in examples:
        exec(example.replace('"granite"', repr(str(granite_files))), {})
    printed = capsys.readouterr().out
    assert "'input_linear.weight': (1024, 1024)" in printed
    assert "31 3145728" in printed
