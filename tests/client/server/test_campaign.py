"""Fifty clients at once, some of whom hang up, while the daemon is killed among them."""

import gc
import json
import os
import random
import signal
import time
from concurrent.futures import ThreadPoolExecutor

import httpx
import mlx.core as mx
import psutil
import pytest

from deltafin.client.control.launch import ask_daemon
from deltafin.client.server.limits import Limits
from deltafin.daemon.protocol import find_daemon
from deltafin.tiers.sizes import MIB
from support.running import wait_until
from support.serving import CHAT, RESPONSES, TEXT, events_of, joined, serving, user

CLIENTS = 50


def body_of(path, text, length, options):
    if path == RESPONSES:
        fields = {"input": text, "max_output_tokens": length, "reasoning": {"effort": "none"}}
    elif path == CHAT:
        fields = {"messages": user(text), "max_tokens": length, "reasoning_effort": "none"}
    else:
        fields = {"prompt": text, "max_tokens": length}
    return fields | options


def text_of(path, is_streaming, sent):
    if path == RESPONSES:
        response = events_of(sent)[-1]["response"] if is_streaming else json.loads(sent)
        messages = (item for item in response["output"] if item["type"] == "message")
        return "".join(item["content"][0]["text"] for item in messages)
    if is_streaming:
        return joined(events_of(sent), "content" if path == CHAT else "text")
    (choice,) = json.loads(sent)["choices"]
    return choice["message"]["content"] if path == CHAT else choice["text"]


def client(http, path, body, rng, tally):
    """Its answer, or None if it leaves for good."""
    hang_ups, returns = rng.choice([0, 0, 1, 3]), rng.random() < 0.8
    while hang_ups or returns:
        is_streaming = rng.random() < 0.6
        with http.stream("POST", path, json=body | {"stream": is_streaming}) as reply:
            if reply.status_code == 429:
                assert json.loads(reply.read())["error"]["code"] == "rate_limit_exceeded"
                tally.append("refused")
                time.sleep(0.3)
            elif hang_ups:
                assert reply.status_code == 200
                hang_ups -= 1
                tally.append("hung up")
                time.sleep(rng.random() * 0.3)
            else:
                return text_of(path, is_streaming, reply.read().decode())
    return None


def one_round(server, library, home, rng, most_tokens):
    cases, right, tally = [], [], []
    for _ in range(CLIENTS):
        path, text = rng.choice([CHAT, TEXT, RESPONSES]), f"{rng.random():.5f}"[2:]
        length = rng.randint(2, most_tokens)
        options = rng.choice([{}, {"temperature": 1, "seed": rng.randrange(99)}])
        cases.append((path, body_of(path, text, length, options), random.Random(rng.random())))
        ask = library.complete if path == TEXT else library.chat
        rest = {} if path == TEXT else {"effort": "off"}
        right.append(ask(text if path == TEXT else user(text), max_new=length, **options, **rest))
    right = [reply.finish().text for reply in right]
    http = httpx.Client(base_url=server.url, timeout=120, trust_env=False)
    with http, ThreadPoolExecutor(CLIENTS) as pool:
        with server.held():
            futures = [pool.submit(client, http, *case, tally) for case in cases]
            wait_until(lambda: "refused" in tally)
        wait_until(lambda: server.health()["running"])
        killed = find_daemon(home).pid
        os.kill(killed, signal.SIGKILL)
        answers = [future.result() for future in futures]
    assert [a for a in answers if a is not None] == [
        text for text, answer in zip(right, answers, strict=True) if answer is not None
    ]
    assert answers.count(None) < CLIENTS / 2 and "hung up" in tally
    assert find_daemon(home).pid != killed


def settled(server):
    """MLX's memory and the process's, once all that was parked has grown old."""
    wait_until(lambda: not server.scheduler._generations)
    assert not any(figure for name, figure in server.health().items() if name != "status")
    gc.collect()
    return mx.get_active_memory(), psutil.Process().memory_info().rss


@pytest.mark.parametrize(
    ("rounds", "most_tokens"),
    [pytest.param(1, 4, marks=pytest.mark.slow), pytest.param(6, 16, marks=pytest.mark.stress)],
)
def test_each_of_fifty_clients_gets_its_own_answer_and_memory_returns(
    rounds, most_tokens, tiny_k3, library, home
):
    rng, sizes = random.Random(rounds), []
    limits = Limits(queue=16, parked_memory=8 * MIB, parked_s=0.5, kept_requests=20)
    # Saved state would rightly fill its own cap.
    with serving(tiny_k3, home, limits, saved_state="off") as server:
        server.ask(TEXT, prompt="Warm", max_tokens=2)
        library.complete("Warm", max_new=2).finish()
        before, _ = settled(server)
        for _ in range(rounds):
            one_round(server, library, home, rng, most_tokens)
            sizes.append(settled(server))
        assert ask_daemon(home).clients == 1
        assert not [text for text in server.notes.warned if "Traceback" in text]
    print(f"MLX's bytes were {before}; with the process's, after each round: {sizes}")
    assert all(active <= before + MIB // 16 for active, _ in sizes)
    if rounds > 2:  # The first rounds fill the allocators' pools.
        assert sizes[-1][1] <= sizes[1][1] * 1.1
