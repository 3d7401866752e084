"""A pool answers as one host does. Unless it is given faults, `mlx.launch` starts it."""

import contextlib
import json
import subprocess
import urllib.request

import numpy as np
import pytest

from deltafin.client import Observer, load
from deltafin.client.control.jobs import open_request, run_job
from deltafin.client.store.client import StoreClient
from deltafin.daemon.protocol import Setup
from deltafin.daemon.settings import load_settings
from deltafin.tiers.catalog.owners import owned_by
from deltafin.tiers.catalog.units import Kind
from deltafin.tiers.census import census
from deltafin.tiers.names.host_share import HostShare
from deltafin.tiers.names.origin import Origin
from support.checkpoints import make_family, make_granite
from support.family_plans import CONFIGS
from support.installing import install_copy
from support.k31 import overlay_k31
from support.pools import TESTS, TRACER, host_with
from support.prompts import CHUNK, random_ids
from support.quantizing import quantize
from support.running import catalog_of, command, slots, trace
from support.store import REPO, unit_files


def logits_alone(runs):
    for number, run in enumerate(runs):
        with load(**run["load"]) as model:
            for index, (prompt, steps) in enumerate(run["prompts"]):
                yield f"{number}-{index}", trace(model, prompt, steps).logits


def traced(pool, runs, faults=(), alone=logits_alone):
    """Each run's results, once its logits are seen to have the bits of one host's."""
    (pool.root / "runs.json").write_text(json.dumps(runs))
    if faults:
        leader, *_ = pool.start_each(*(host_with(each, "trace", pool.root) for each in faults))
        out, err = leader.communicate(timeout=240)
    else:
        out, err = pool.run(*TRACER, pool.root)
    assert not err
    np.testing.assert_equal(dict(np.load(pool.root / "logits.npz")), dict(alone(runs)))
    return json.loads(out)


def assert_even(used, tier=None):
    sizes = np.array([each.get(tier, 0) if tier else sum(each.values()) for each in used])
    assert sizes.min() > 0
    np.testing.assert_allclose(sizes, sizes.mean(), rtol=0.1)


def cases_of(path):
    return {case["name"]: case for case in json.loads(path.read_text())["cases"]}


@pytest.mark.slow
@pytest.mark.shared
@pytest.mark.parametrize("count", [2, 4])
def test_installed_shares_give_the_tiny_k3s_reference_ids_and_read_evenly(
    hosts, hub, shared, count
):
    folder, pool = shared / "k3/tiny", hosts(count)
    case, catalog = cases_of(shared / "k3/tiny-golden.json")["medium"], catalog_of(folder)
    hub.publish(REPO, folder)
    shares = [HostShare(host + 1, count) for host in range(count)]
    for home, share in zip(pool.homes, shares, strict=True):
        settings = load_settings(home=home.root, memory=slots(folder, 12))
        request = Setup(open_request(settings, Origin(REPO)), "full", host_share=share)
        run_job(settings, request, Observer())
    run = {"load": {"model": REPO, "backend": "native"}, "prompts": [(case["prompt_ids"], 8)]}
    # Four start without `mlx.launch`, which spins a thread for each.
    (result,) = traced(pool, [run], ["none"] * 4 if count == 4 else ())
    assert result["ids"] == [case["greedy_ids"][:8]]
    assert_even(result["bytes"], "drive")
    for home, share, used in zip(pool.homes, shares, result["bytes"], strict=True):
        assert "remote" not in used
        assert len(unit_files(home.root)) == owned_by(share, catalog).sum()


@pytest.mark.slow
@pytest.mark.shared
def test_the_tiny_k31_gives_its_reference_ids(hosts, shared, tmp_path):
    folder, cases = overlay_k31(tmp_path / "k31", shared), cases_of(shared / "k31/tiny-golden.json")
    prompts = [(case["prompt_ids"], 12) for case in cases.values()]
    run = {"load": {"model": str(folder), "backend": "native"}, "prompts": prompts}
    (result,) = traced(hosts(2), [run], ["none"] * 2)
    assert result["ids"] == [case["greedy_ids"][:12] for case in cases.values()]


@pytest.mark.slow
def test_a_long_prompt_has_one_hosts_bits_and_reads_each_expert_once(hosts, tmp_path):
    folder = make_granite(tmp_path / "model", num_local_experts=64, num_experts_per_tok=4)
    catalog, prompt = catalog_of(folder), random_ids(10 * CHUNK)
    options = {"model": str(folder), "backend": "native", "saved_state": "off", "draft": "off"}
    run = {"load": options | {"memory": slots(folder, 40)}, "prompts": [], "long": [prompt]}
    (result,) = traced(hosts(2), [run], ["none"] * 2, lambda runs: {})
    with load(**options) as model:
        assert result["long"] == repr(
            [model.complete(prompt, max_new=2, logprobs=2).finish().logprobs]
        )
    assert any("layer by layer" in line for line in result["said"])
    assert sum(used["drive"] for used in result["bytes"]) < 1.25 * catalog.total_bytes


@pytest.mark.slow
def test_no_answer_to_a_failed_pass_is_taken_for_the_next_ones(hosts, tiny_granite):
    pool, prompts = hosts(2), [([5, 6, 7], 2), ([8, 9, 10], 2), ([11], 3)]
    run = {"load": {"model": str(tiny_granite), "backend": "native"}, "prompts": prompts}
    (result,) = traced(pool, [run], ["often-interrupted", "often-unreadable,drowsy"])
    assert set(result["failures"]) == {
        "KeyboardInterrupt()",
        "StoreError('Host 2 of 2 (127.0.0.1): A drive fails.')",
    }
    # Only the leader has a scheduler to hold sleep off, and a host that sleeps is lost.
    assert (pool.root / "host1.awake").exists()


@pytest.mark.slow
def test_gpus_with_and_without_memory_of_their_own_survive_failed_passes(hosts, tiny_k3, tmp_path):
    def on_one_gpu(runs):
        """A GPU's kernel adds in another order than MLX on the CPU."""
        (tmp_path / "runs.json").write_text(json.dumps(runs))
        subprocess.run(host_with("metal", "trace", tmp_path), cwd=TESTS, check=True)
        return np.load(tmp_path / "logits.npz")

    options = {"model": str(tiny_k3), "backend": "mlx", "memory": slots(tiny_k3, 3)}
    faults = "cuda,often-interrupted", "metal,often-unreadable", "cuda"
    run = {"load": options, "prompts": [([5, 6, 7], 3)] * 2}
    (result,) = traced(hosts(3), [run], faults, on_one_gpu)
    assert sum("on a stand-in" in line for line in result["said"]) == 3
    assert sum("on the GPU" in line for line in result["said"]) >= 2
    assert len(set(result["failures"])) == 2 and all(result["bytes"])


@pytest.mark.shared
@pytest.mark.granite
@pytest.mark.parametrize(
    "count", [pytest.param(2, marks=pytest.mark.slow), pytest.param(4, marks=pytest.mark.stress)]
)
def test_granite_gives_its_reference_ids_and_each_host_reads_its_share(
    hosts, shared, granite_files, count
):
    cases = list(cases_of(shared / "granite/golden.json").values())[:2]
    prompts = [(case["prompt_ids"], 6) for case in cases]
    options = {"model": str(granite_files), "backend": "native", "memory": "600MB"}
    (result,) = traced(hosts(count), [{"load": options, "prompts": prompts}])
    assert result["ids"] == [case["output_ids"][:6] for case in cases]
    assert_even(result["bytes"])
    assert_even(result["bytes"], "drive")


@pytest.mark.stress
def test_other_models_back_ends_and_spines_follow_each_other_in_one_pool(
    hosts, home, hub, tiny_granite, tiny_k3
):
    pool, prompts = hosts(3), [([5, 6, 7, 8, 9], 4)]
    hub.publish(REPO, tiny_k3)
    for number, each in enumerate([home, *pool.homes]):
        settings, share = load_settings(home=each.root), HostShare(number, 3) if number else None
        request = Setup(open_request(settings, Origin(REPO)), spine="int8", host_share=share)
        run_job(settings, request, Observer())
    # The first `load` has the workers' settings too.
    options = [{"model": model, "backend": "mlx"} for model in (str(tiny_granite), REPO)]
    results = traced(pool, [{"load": each, "prompts": prompts} for each in options])
    assert any(line.startswith("Spine: int8") for line in results[1]["said"])
    assert sum("Back end: mlx" in line for line in results[1]["said"]) == 3


@pytest.mark.stress
def test_every_family_and_a_quantized_checkpoint_have_one_hosts_logits(hosts, tmp_path):
    folders = [make_family(tmp_path / family, family) for family in CONFIGS]
    wide = make_granite(tmp_path / "wide", hidden_size=128, intermediate_size=64)
    options = [{"model": str(each)} for each in (*folders, quantize(wide, tmp_path / "4bit"))]
    results = traced(hosts(2), [{"load": each, "prompts": [([5, 6, 7], 3)]} for each in options])
    assert all(all(result["bytes"]) for result in results)


@pytest.mark.stress
def test_a_streaming_host_fetches_pins_and_guesses_nothing_of_anothers(hosts, hub, tiny_k3):
    pool, catalog = hosts(2), catalog_of(tiny_k3)
    hub.publish(REPO, tiny_k3)
    # Room for half of the spine, but not for all.
    spine = catalog.of_kind(Kind.MATRIX)
    arguments = "--model", REPO, "--max-new", 24, "--memory", slots(tiny_k3, len(spine) * 9 // 10)
    pool.run(*command("deltafin", "complete", "Hello there", *arguments))
    for number, home in enumerate(pool.homes):
        share = HostShare(number + 1, 2)
        store = StoreClient(load_settings(home=home.root), Origin(REPO), Observer(), share)
        with contextlib.closing(store):
            assert store.reserve(2).pinned == catalog.sizes[spine] @ store.owned[spine]
        own = np.flatnonzero(store.owned)
        assert census(home)[0].experts_local
        assert set(unit_files(home.root)) <= {catalog.key(unit) for unit in own}


@pytest.mark.stress
def test_a_conversation_a_batch_and_a_server_sample_as_one_host_does(hosts, tiny_granite, tmp_path):
    pool, messages = hosts(2), [{"role": "user", "content": "Hello"}]
    with load(tiny_granite) as alone:
        expected = alone.chat(messages, max_new=8, temperature=1.0, seed=3).finish()
    flags = "--model", tiny_granite, "--max-new", 8, "--temperature", 1, "--seed", 3, "--json"

    chat = pool.launch(*command("deltafin", "chat", *flags))
    out, err = chat.communicate("Hello\n/exit\n", timeout=240)
    assert json.loads(out)["output_ids"] == expected.output_ids and "[WARN]" not in err

    source, target = tmp_path / "in.jsonl", tmp_path / "out.jsonl"
    source.write_text(json.dumps({"messages": messages}) + "\n" + json.dumps({"prompt": "Hi"}))
    pool.run(*command("deltafin", "batch", source, target, *flags))
    results = [json.loads(line) for line in target.read_text().splitlines()]
    assert len(results) == 2 and expected.output_ids in [each["output_ids"] for each in results]

    server = pool.launch(*command("deltafin", "serve", "--model", tiny_granite, "--port", 0))
    url = next(line for line in server.stderr if "Serving" in line).split(" at ")[1].split(",")[0]
    body = {
        "model": tiny_granite.name,
        "messages": messages,
        "max_tokens": 8,
        "temperature": 1,
        "seed": 3,
    }
    request = urllib.request.Request(
        f"{url}/chat/completions", json.dumps(body).encode(), {"Content-Type": "application/json"}
    )
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with direct.open(request) as reply:
        assert json.load(reply)["choices"][0]["message"]["content"] == expected.text
    install_copy(pool.homes[0], tiny_granite, tmp_path / "other")
    with direct.open(f"{url}/models") as reply:
        assert [card["id"] for card in json.load(reply)["data"]] == [tiny_granite.name]
    pool.kill(2)
    assert "error: Host 2 of 2 (127.0.0.1) is lost" in server.communicate(timeout=60)[1]
