"""Long prompts, wide drafts and the cache after them, beside the first release.

`python -m benchmarks.prompts CASE...`. A slowed drive is simulated, and needs Linux.
"""

import argparse
import contextlib
import json
import random
import statistics
import subprocess
import sys
import tempfile
import threading
import time
import urllib.request
from pathlib import Path
from pydoc_data.topics import topics

from tokenizers import Tokenizer

from benchmarks.measuring import GOLDEN, alternating, spread, timed
from deltafin.tiers.catalog.units import Kind
from deltafin.tiers.sizes import format_size
from support import released
from support.pools import free_ports
from support.real_granite import find_granite
from support.running import catalog_of, started, wait_until

HERE = Path(__file__).parent
SHARED = GOLDEN.parents[1]
OFF = {"draft": "off", "saved_state": "off"}
NOW, THEN = "this release", "the first"
PROSE = "Explain why the sky is blue.", "Write a story about a lighthouse keeper."


def sides():
    return {THEN: released.install(), NOW: released.CHECKOUT}


@contextlib.contextmanager
def home_of(installation, speed=None, **settings):
    """The variables of a new home, whose drive has that speed."""
    with tempfile.TemporaryDirectory(prefix="deltafin-bench-") as folder:
        variables = released.environment() | {"DELTAFIN_HOME": f"{folder}/home"}
        if installation is not released.CHECKOUT:
            settings.pop("pack", None)  # The first release packs nothing.
        variables |= {f"DELTAFIN_{name.upper()}": value for name, value in settings.items()}
        if speed:
            shim = f"{folder}/slow.so"
            subprocess.run(
                ["cc", "-shared", "-fPIC", "-o", shim, HERE / "slow_drive.c"], check=True
            )
            variables |= {"LD_PRELOAD": shim, "SLOW_DRIVE": str(speed)}
        try:
            yield variables
        finally:
            stop = installation.command("deltafind", "stop")
            subprocess.run(stop, env=variables, check=True, capture_output=True)


def answers(installation, variables, options, requests, watch=lambda child, line: None):
    line, found = [installation.python, "-P", HERE / "prompts_program.py"], []
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with started(line, env=variables, **pipes) as child:
        json.dump({"load": options, "requests": requests}, child.stdin, default=str)
        child.stdin.close()
        for said in map(json.loads, child.stdout):
            watch(child, said)
            found += [said] * ("ids" in said)
    return found


def random_prompt(count, end):
    rng = random.Random(count)
    return {"prompt": [rng.randrange(1, end) for _ in range(count)], "max_new": 4}


def text_ids(count, skip=0):
    """Of this project's manual, as the first release had it."""
    pages = sorted((released.install().source / "docs").glob("*.md"))
    tokenizer = Tokenizer.from_file(str(find_granite(download=True) / "tokenizer.json"))
    return tokenizer.encode("\n".join(page.read_text() for page in pages)).ids[skip : skip + count]


def tiny(_):
    folder, request, found = SHARED / "k3/tiny", random_prompt(13_000, 700) | {"max_new": 1}, {}
    size = catalog_of(folder).total_bytes
    for name, side in sides().items():
        with home_of(side) as variables:
            (found[name],) = answers(
                side, variables, OFF | {"model": folder, "memory": size // 4}, [request]
            )
        print(
            f"Tiny K3, 13,000 tokens, {name}: read {found[name]['read'] / size:.2f} times the model"
        )
    assert found[NOW]["ids"] == found[THEN]["ids"]


def thin(_):
    with tempfile.TemporaryDirectory(prefix="deltafin-bench-") as folder:
        subprocess.run([sys.executable, SHARED / "tools/thin_k3.py", folder], check=True)
        size, request, side = (
            catalog_of(folder).total_bytes,
            random_prompt(20_000, 700),
            sides()[NOW],
        )
        options, peaks = {"model": folder, "draft": "off", "memory": "600MB"}, [0]

        def watch(child, line):
            if line.get("said", "").startswith(("Prompt", "Memory")):
                print(" ", line["said"], flush=True)
            if "20,000 tokens" in line.get("label", ""):
                peaks.append(high_water(child.pid))
                if is_killed and line["done"] > 0.5:
                    child.kill()

        def run(variables, what, **more):
            found = answers(side, variables, options | more, [request], watch)
            for each in found:
                read = each["read"] / size
                print(f"{what}: {each['prefill_s']:.0f} s, read {read:.2f} times the model")
            return [each["ids"] for each in found]

        is_killed = False
        with home_of(side) as variables:
            expected = run(variables, "In chunks, with the model in memory", memory="3GB", **OFF)
        with home_of(side, prompt_memory="off") as variables:
            peaks[:] = [0]
            assert run(variables, "From a file") == expected
            print(f"  The client held at most {format_size(max(peaks))} beside the cache")
        with home_of(side, prompt_memory="off") as variables:
            is_killed = True
            assert run(variables, "Killed") == []
            is_killed = False
            assert run(variables, "After a kill halfway") == expected
            assert not list(Path(variables["DELTAFIN_HOME"]).rglob("*.prompt"))


def high_water(pid):
    """The most memory that it has held, less the daemon's that it maps now."""
    with contextlib.suppress(OSError):
        fields = dict(
            line.split(":") for line in Path(f"/proc/{pid}/status").read_text().splitlines()
        )
        if "VmHWM" in fields:
            return 1024 * (int(fields["VmHWM"].split()[0]) - int(fields["RssShmem"].split()[0]))
    return 0


def granite(arguments):
    options = OFF | {"model": find_granite(download=True), "memory": "600MB"}
    request, found = {"prompt": text_ids(8000), "max_new": 1}, {THEN: [], NOW: []}
    for name, side in alternating(sides().items(), arguments.rounds):
        with home_of(side, arguments.prompt_drive, pack="off") as variables:
            found[name] += answers(side, variables, options, [request])
        last = found[name][-1]
        print(f"  {name}: {last['prefill_s']:.0f} s, read {format_size(last['read'])}", flush=True)
    assert len({each["ids"][0] for runs in found.values() for each in runs}) == 1
    ratios = [a["prefill_s"] / b["prefill_s"] for a, b in zip(*found.values(), strict=True)]
    print(f"Granite, 8,000 tokens, simulated drive: {spread(ratios)} times the first release")


def waiting(_):
    def post(port, request):
        body = json.dumps({"prompt": request["prompt"], "max_tokens": 1, "temperature": 0})
        headers = {"Content-Type": "application/json"}
        url = f"http://127.0.0.1:{port}/v1/completions"
        return timed(
            lambda: urllib.request.urlopen(
                urllib.request.Request(url, body.encode(), headers)
            ).read()
        )[0]

    def is_up(port):
        with contextlib.suppress(OSError):
            return post(port, random_prompt(2, 700))

    for memory in ("auto", "1500KB"):
        for name, side in sides().items():
            port, long = free_ports(1), []
            line = side.command("deltafin", "serve", "--model", SHARED / "k3/tiny", "--port", port)
            with (
                home_of(side, memory=memory, saved_state="off") as variables,
                started(line, env=variables, stderr=subprocess.DEVNULL, stdout=subprocess.DEVNULL),
            ):
                wait_until(lambda port=port: is_up(port), 120)
                alone = post(port, random_prompt(5, 700))
                thread = threading.Thread(
                    target=lambda p=port, s=long: s.append(post(p, random_prompt(16_000, 700)))
                )
                thread.start()
                time.sleep(0.5)
                behind = post(port, random_prompt(6, 700))
                thread.join()
            print(
                f"Tiny K3, --memory {memory}, {name}: one token takes {alone:.2f} s alone, and "
                f"{behind:.2f} s behind a prompt of {long[0]:.1f} s: {behind / long[0]:.0%}"
            )


def chat(side, speed, draft, question, count):
    options = {"model": find_granite(download=True), "memory": "600MB", "saved_state": "off"}
    request = {"messages": [{"role": "user", "content": question}], "max_new": count}
    with home_of(side, speed) as variables:
        return answers(side, variables, options | {"draft": draft}, [request])[0]


def copying(arguments):
    folder = find_granite(download=True)
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    reference = tokenizer.encode(" ".join(topics["objects"].split())).ids
    texts = {"a manual's page": text_ids(600), "Python's reference": reference[:600]}
    for title, ids in texts.items():
        copy = f"Repeat the following text exactly, word for word.\n\n{tokenizer.decode(ids)}"
        copies = {
            name: chat(each, arguments.decode_drive, "ngram", copy, 500)
            for name, each in sides().items()
        }
        assert copies[NOW]["ids"] == copies[THEN]["ids"]
        for name, found in copies.items():
            tokens = len(found["ids"]) - 1
            print(
                f"Copying {tokens} tokens of {title}, {name}: {tokens / found['passes']:.1f} a "
                f"pass, {tokens / found['decode_s']:.2f} a second"
            )


def prose(arguments):
    for question in PROSE:
        found = {"off": [], "ngram": []}
        for draft in alternating(found, arguments.rounds):
            found[draft].append(
                chat(released.CHECKOUT, arguments.decode_drive, draft, question, 80)
            )
        assert len({tuple(each["ids"]) for runs in found.values() for each in runs}) == 1
        ratios = [a["decode_s"] / b["decode_s"] for a, b in zip(*found.values(), strict=True)]
        print(f"Prose, with drafts over without: {spread(ratios, 3)}", flush=True)


def hits(_):
    """Without prefetch, whatever decoding waits for is a miss."""
    folder = find_granite(download=True)
    catalog = catalog_of(folder)
    per_token = 8 * len(catalog.expert_ranges) * catalog.sizes[catalog.of_kind(Kind.EXPERT)[0]]
    options = {"model": folder, "memory": "1.5GB", "draft": "off", "prefetch": False}
    texts = [text_ids(400, skip) for skip in range(0, 24_000, 4000)]
    cases = {
        "a prompt of 400 tokens": [{"prompt": ids, "max_new": 4} for ids in texts],
        "a prompt of 4,500 tokens": [{"prompt": text_ids(4500, 10_000), "max_new": 4}],
    }
    for name, side in sides().items():
        with home_of(side, pack="off") as variables:
            found = {case: answers(side, variables, options, each) for case, each in cases.items()}
            # An answer, and then a block of 63 rows that goes on from its saved state.
            found["a block of 63 rows"] = []
            for ids in texts:
                first = {"prompt": ids[:300], "max_new": 24}
                (answer,) = answers(side, variables, options, [first])
                block = {"prompt": ids[:300] + answer["ids"] + ids[300:362], "max_new": 4}
                found["a block of 63 rows"] += answers(side, variables, options, [block])
        for case, runs in found.items():
            misses = [each["decode"]["waiting for experts"]["bytes"] / per_token for each in runs]
            print(
                f"Hits of 3 tokens after {case}, {name}: {1 - statistics.mean(misses):.0%}",
                flush=True,
            )


CASES = {case.__name__: case for case in (tiny, thin, granite, waiting, copying, prose, hits)}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="+", choices=CASES)
    parser.add_argument("--rounds", type=int, default=2)
    parser.add_argument("--prompt-drive", type=float, default=20e6, help="bytes a second")
    parser.add_argument("--decode-drive", type=float, default=1e9, help="bytes a second")
    arguments = parser.parse_args()
    for name in arguments.cases:
        CASES[name](arguments)


if __name__ == "__main__":
    main()
