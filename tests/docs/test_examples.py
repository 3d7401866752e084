"""Runs each page's examples in order, as they stand, with tiny models under the real names."""

import json
import re
import shutil
import tomllib
from pathlib import Path

import httpx
import pytest

from deltafin.client import replay
from deltafin.client.drafts import download
from deltafin.daemon.settings import load_settings
from deltafin.tiers.names.origin import ALIASES, REVISIONS
from support import manual
from support.checkpoints import make_family, make_granite
from support.draft_models import make_dense, make_dspark
from support.hub import LocalHub
from support.k31 import make_k31
from support.manual import PAGES, ROOT, Step, nodes
from support.reader import Reader
from support.vision import make_seeing_k3

# Their flags are still parsed, by test_reference.py, and make's targets below.
CANNOT_RUN = {
    r"uv tool install ": "It downloads packages. tests/test_packaging.py runs both lines.",
    r"make ": "It installs packages, and runs these tests or the benchmarks.",
    r"\.venv/bin/pytest ": "It is a part of this suite.",
    r"mlx\.launch .*--hosts ": "It logs in to other machines.",
    r"open-webui ": "It is another project's program, and no dependency.",
    r'import OpenAI from "openai"': "Node's SDK is no dependency. Python's makes the same call.",
}
SHOWN_ONLY = ("text", "mermaid")

# What a page takes for granted.
GIVEN = {
    "docs/mac.md": ["deltafin setup owner/name"],
    "docs/performance.md": ["deltafin setup owner/name"],
    "docs/storage.md": ["deltafin setup granite"],
    "docs/warming.md": [
        "deltafin complete Hello --model kimi-k3 --trace-path router_trace.jsonl",
        "deltafin setup kimi-k3 --stream",
    ],
}


def blocks(page):
    return [block for block in nodes(page, "fence", "code_block") if block.info not in SHOWN_ONLY]


def examples(block):
    is_shell = block.info in ("sh", "console")
    return manual.steps(block) if is_shell else [Step(block.content)]


def all_examples():
    return [step.command for page in PAGES for block in blocks(page) for step in examples(block)]


def runnable(page):
    found = ((block, step) for block in blocks(page) for step in examples(block))
    return [(b, s) for b, s in found if not any(re.match(p, s.command) for p in CANNOT_RUN)]


def terse(folder):
    """A random model never ends an answer, unless many of its tokens are stops."""
    stops = {"eos_token_id": list(range(0, 500, 5))}
    (folder / "generation_config.json").write_text(json.dumps(stops))
    return folder


@pytest.fixture(scope="module")
def k3(tmp_path_factory):
    return terse(make_seeing_k3(tmp_path_factory.mktemp("k3")))


@pytest.fixture(scope="module")
def stocked_hub(tmp_path_factory, k3):
    new = tmp_path_factory.mktemp
    repos = {
        ALIASES["granite"]: terse(make_granite(new("granite"), num_hidden_layers=4)),
        ALIASES["kimi-k3"]: k3,
        ALIASES["kimi-k3.1"]: make_k31(new("k31")),
        download.DSPARK: make_dspark(new("dspark"), k3),
        "openai/gpt-oss-20b": terse(make_family(new("gpt-oss"), "gpt_oss")),
        "owner/name": make_granite(new("wordy")),  # A benchmark needs long answers.
        "HuggingFaceTB/SmolLM2-135M-Instruct": make_dense(new("dense")),
    }
    with LocalHub() as hub:
        for repo, folder in repos.items():
            hub.publish(repo, folder, (REVISIONS | download.REVISIONS).get(repo))
        yield hub


@pytest.fixture
def reader(tmp_path, home, monkeypatch, stocked_hub, k3):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("HF_ENDPOINT", stocked_hub.url)
    monkeypatch.setenv("HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    shutil.copytree(k3, "Volumes/Fast/Kimi-K3")
    Path("Volumes/T7").mkdir()
    reader = Reader(tmp_path, home)
    yield reader
    reader.close()


def run_python(reader, step):
    exec(compile(reader.local(step.command), "the example", "exec"), {"__name__": "__main__"})


def find_in_the_source(reader, step):
    files = [*ROOT.glob("tiers/catalog/layouts/*.py"), *ROOT.glob("client/families/*.py")]
    assert any(step.command in path.read_text() for path in files), step.command


def apply_config(reader, step):
    reader.home.root.mkdir(exist_ok=True)
    reader.home.config.write_text(reader.local(step.command))
    settings = load_settings()
    assert settings.warnings == () and settings.origin()
    reader.home.config.unlink()


def connect_as_codex(reader, step):
    config = tomllib.loads(reader.local(step.command))
    provider = config["model_providers"][config["model_provider"]]
    route = f"{provider['base_url']}/{provider['wire_api']}"
    answer = httpx.post(route, json={"model": config["model"], "input": "Hello"}, timeout=60)
    assert answer.json()["status"] == "completed"


def save_as_batch(reader, step):
    Path("in.jsonl").write_text(step.command)


def compare_with_an_answer(reader, step):
    real = json.loads(reader.type(Step("deltafin complete Hello --json")))
    assert keys_of(json.loads(step.command)) == keys_of(real)


def compare_with_a_trace(reader, step):
    Path("line.jsonl").write_text(step.command)
    assert replay("line.jsonl", 8, "lru") == 0
    real = json.loads(Path("router_trace.jsonl").read_text().splitlines()[0])
    assert keys_of(json.loads(step.command)).keys() - {"rejected"} == real.keys() - {"rejected"}


def compare_with_the_daemons_address(reader, step):
    reader.type(Step("deltafind start --detach"))
    assert keys_of(json.loads(step.command)) == keys_of(json.loads(reader.home.address.read_text()))


def keys_of(value):
    return {key: keys_of(v) for key, v in value.items()} if isinstance(value, dict) else None


# By language, or by page and language. A block that has no entry fails.
WAYS = {
    "sh": Reader.type,
    "console": Reader.type,
    "python": run_python,
    "toml": apply_config,
    ("docs/server.md", "toml"): connect_as_codex,
    ("docs/commands.md", "json"): compare_with_an_answer,
    ("docs/decoding.md", "json"): save_as_batch,
    ("docs/families.md", "python"): find_in_the_source,
    ("docs/protocol.md", "json"): compare_with_the_daemons_address,
    ("docs/warming.md", "json"): compare_with_a_trace,
}


def way_of(page, block):
    return WAYS.get((page, block.info)) or WAYS.get(block.info)


@pytest.mark.slow
@pytest.mark.parametrize("page", [page for page in PAGES if runnable(page)])
def test_the_examples_run(page, reader):
    for command in GIVEN.get(page, ()):
        reader.type(Step(command))
    for block, step in runnable(page):
        way_of(page, block)(reader, step)


def test_every_example_has_a_way_to_run_or_a_reason_why_not():
    assert [(p, s.command) for p in PAGES for b, s in runnable(p) if not way_of(p, b)] == []
    assert [p for p in CANNOT_RUN if not any(re.match(p, text) for text in all_examples())] == []


def test_the_targets_that_the_manual_names_are_in_the_makefile():
    texts = [*all_examples(), *(span for page in PAGES for span in manual.spans(page))]
    named = " ".join(m[1] for text in texts if (m := re.match(r"make((?: [a-z][\w-]*)+)", text)))
    targets = re.findall(r"^([\w-]+):", (ROOT / "Makefile").read_text(), re.MULTILINE)
    assert named and set(named.split()) <= set(targets)
