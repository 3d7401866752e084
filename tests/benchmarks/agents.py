"""Runs other people's programs against the server, and checks what they get.

`python -m benchmarks.agents claude-code PROGRAM` or `lm-eval PROGRAM`. It needs Linux: all runs in
a network namespace that has only loopback, and the program gets a home and variables of its own.
"""

import argparse
import json
import os
import socket
import subprocess
import sys
import tempfile
from pathlib import Path
from unittest import mock

import numpy as np

from benchmarks.measuring import fresh_home
from deltafin.client.decoding.token_picker import TokenPicker
from deltafin.client.server.limits import Limits
from support import manual
from support.checkpoints import make_k3
from support.real_granite import find_granite
from support.serving import serving

SECRET = "The password is marmalade."
STORY = (
    "A baker named Ada keeps three ovens. The first is for bread and is lit at four in the "
    "morning. The second is for cakes and is lit at six. The third has been broken since the "
    "winter, and her cat sleeps in it. On Sundays the shop is closed, and Ada rows across the lake "
    "to see her brother, who keeps bees."
)
QUESTIONS = [
    ("What is baked in the first oven?", ["bread", "cakes", "fish", "nothing at all"]),
    ("Who sleeps in the third oven?", ["her cat", "her brother", "the bees", "a café owner"]),
    ("When is the shop closed?", ["on Sundays", "in winter", "at six", "never"]),
    ("How does Ada cross the lake?", ["she rows", "she swims", "by ferry", "on the ice"]),
]


def isolated(line, folder, **variables):
    (folder / "home").mkdir(exist_ok=True)
    variables |= {"PATH": "/usr/bin:/bin", "HOME": str(folder / "home")}
    ran = subprocess.run(
        list(map(str, line)),
        cwd=folder,
        env=variables,
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        timeout=1800,
    )
    assert ran.returncode == 0, ran.stdout + ran.stderr
    return ran.stdout


def documented_variables(server):
    (block,) = (b for b in manual.nodes("docs/anthropic.md", "fence") if "ANTHROPIC_" in b.content)
    words = block.content.replace("kimi-k3", server.name).split()
    variables = dict(word.split("=") for word in words if "=" in word)
    return variables | {"ANTHROPIC_BASE_URL": server.url}


def claude_code(program, folder):
    note, turns = folder / "note.txt", []
    note.write_text(SECRET)
    checkpoint = make_k3(folder / "tiny", max_position_embeddings=131_072)
    with fresh_home() as home, serving(checkpoint, home, Limits(), saved_state="auto") as server:
        markup, text_of = server.engine.chat.markup, server.model.vocabulary.text_of
        argument = markup.element(
            "argument", markup.text(str(note)), key="file_path", type="string"
        )
        call = markup.element("tools", markup.element("call", argument, tool="Read", index="1"))

        def choose(picker, logits, real=TokenPicker.choose):
            answer = picker.answer
            if not answer.output_ids:
                turns.append((answer, SECRET in text_of(answer.prompt_ids)))
            has_read = next(found for each, found in turns if each is answer)
            ids = markup.text("Hm.") + markup.closing("think")
            ids += markup.element("response", markup.text("It is marmalade." * has_read))
            ids += call * (not has_read) + markup.closing("message") + [markup.end_of_msg]
            return real(picker, np.eye(1, len(logits), ids[len(answer.output_ids)])[0])

        variables = documented_variables(server)
        with mock.patch.object(TokenPicker, "choose", choose):
            for words in ["What is the password in note.txt?"], ["--continue", "Say it again."]:
                assert "marmalade" in isolated([program, "-p", *words], folder, **variables)
        print(*(line for line in server.notes.informed if " in " in line), sep="\n")
        print(*server.notes.warned, sep="\n")
    shares = [answer.stats.cached_tokens / len(answer.prompt_ids) for answer, _ in turns]
    print("Reused of each turn's prompt:", ", ".join(f"{share:.1%}" for share in shares))
    assert len(shares) == 3 and min(shares[1:]) > 0.9


def lm_eval(program, folder):
    rows = [{"question": f"{STORY}\nQ: {q}\nA:", "choices": c, "right": 0} for q, c in QUESTIONS]
    (folder / "data.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    task = {
        "task": "bakery",
        "dataset_path": "json",
        "dataset_kwargs": {"data_files": {"test": str(folder / "data.jsonl")}},
        "test_split": "test",
        "output_type": "multiple_choice",
        "doc_to_text": "question",
        "doc_to_choice": "choices",
        "doc_to_target": "right",
        "metric_list": [{"metric": "acc"}],
    }
    (folder / "bakery.yaml").write_text(json.dumps(task))

    def likelihoods(kind, arguments):
        line = [program, "--model", kind, "--model_args", arguments, "--tasks", "bakery"]
        line += ["--include_path", folder, "--log_samples", "--output_path", folder / kind]
        isolated([*line, "--device", "cpu"], folder, HF_HUB_OFFLINE="1")
        (samples,) = (folder / kind).rglob("samples*.jsonl")
        found = [json.loads(each)["filtered_resps"] for each in samples.read_text().splitlines()]
        return np.array([[float(score) for score, _ in choices] for choices in found])

    granite = find_granite(download=False)
    with (
        fresh_home() as home,
        serving(granite, home, Limits(), saved_state="auto", memory="3GB") as server,
    ):
        address = f"base_url={server.url}/v1/completions"
        ours = likelihoods("local-completions", f"model={server.name},{address}")
        print(*(line for line in server.notes.informed if "/v1/" in line), sep="\n")
    theirs = likelihoods("hf", f"pretrained={granite},dtype=float32")
    print(f"{ours.size} log-likelihoods differ by at most {np.abs(ours - theirs).max():.1e}")
    assert np.abs(ours - theirs).max() < 1e-3


CASES = {"claude-code": claude_code, "lm-eval": lm_eval}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("case", choices=CASES)
    parser.add_argument("program", type=lambda text: Path(text).absolute())
    arguments = parser.parse_args()
    if [name for _, name in socket.if_nameindex()] != ["lo"]:
        if arguments.case == "lm-eval":
            find_granite(download=True)
        line = ["unshare", "--net", "--map-root-user", sys.executable, *sys.orig_argv[1:]]
        os.execvp(line[0], line)
    subprocess.run(["ip", "link", "set", "lo", "up"], check=True)
    with tempfile.TemporaryDirectory(prefix="deltafin-bench-") as folder:
        CASES[arguments.case](arguments.program, Path(folder))


if __name__ == "__main__":
    main()
