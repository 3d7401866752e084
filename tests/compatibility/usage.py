"""Uses every command, flag, setting, route and library call that the release documents."""

import json
import re

import httpx

from compatibility.comparing import ANY, MEASURED, keys_of, without_values
from compatibility.released_home import K3, STREAMED, by_name
from compatibility.user import PATIENCE_S, User
from support.upstream import write_upstream

MESSAGES = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Hello"}]
SCHEMA = {"type": "object", "properties": {"ok": {"type": "boolean"}}, "required": ["ok"]}
SCHEMA |= {"additionalProperties": False}
FUNCTION = {"name": "check", "parameters": SCHEMA, "strict": True}

DECODING = "--max-new 12 --temperature 1.5 --top-p 0.9 --seed 3 --stop zz --stop t --logprobs 2"
SETUP_VARIES = ("seconds_per_token", "cap")
HTTP_VARIES = (
    *("id", "call_id", "item_id", "created", "created_at", "completed_at", "system_fingerprint"),
    *("cached_tokens", "sequence_number"),
)


def _model_flags(user: User) -> str:
    """For the laptop, which reads K3 from the studio."""
    return (
        f"--model kimi-k3 --store {user.address} --memory 100MB --backend native --spine original"
    )


def _listen(user: User) -> None:
    user.run(f"deltafind start --detach --memory 200MB --listen {user.address}")


def _write_trace(user: User) -> None:
    """In upstream's form, which names no model."""
    picks = ((step, layer, (step * step + layer) % 7) for step in range(30) for layer in range(3))
    lines = [{"step": step, "layer": layer, "ids": [n, n + 1]} for step, layer, n in picks]
    user.write_lines("given-trace.jsonl", lines)


def _read_trace(user: User, name: str) -> dict:
    """The first rows alone, since the prompt may be cut into passes in another way."""
    first = without_values(user.read_lines(name)[0], ["origin", "request"])
    return first | {"ids": first["ids"][:4], "w": first["w"][:4]}


def library(user: User) -> None:
    _listen(user)
    _write_trace(user)
    results = user.run_program("library.py", "studio", "laptop", user.address)
    user.record("status", by_name(results.pop("status")))
    user.record("results", without_values(results, MEASURED))
    user.record("trace", _read_trace(user, "library-trace.jsonl"))


def generating(user: User) -> None:
    _listen(user)
    shared = f"{_model_flags(user)} {DECODING} --draft off --trace --trace-path"
    thinking = "--effort low --think-budget 2"
    lines = {
        "chat": f"chat Hello --system Short {thinking} --profile {shared} chat.jsonl",
        "complete": f"complete Hello --profile {shared} complete.jsonl",
    }
    for name, line in lines.items():
        answer = user.json(f"deltafin {line}", home="laptop")
        user.record(name, without_values(answer, MEASURED))
        user.record(f"{name}'s trace", _read_trace(user, f"{name}.jsonl"))

    line = "deltafin chat --model granite --system Short --max-new 5 --backend mlx --draft ngram"
    user.record("piped, as text", user.run(line, typed="Hello\n").stdout)

    tools = [{"type": "function", "function": FUNCTION | {"strict": False}}]
    strict = {"tools": [{"type": "function", "function": FUNCTION}]}
    sampling = {"temperature": 1, "top_p": 0.5, "seed": 9, "stop": ["q"], "logprobs": 1}
    chat = {"tools": tools, "tool_choice": "auto", "effort": "high", "think_budget": 1}
    body = {"messages": MESSAGES, "max_completion_tokens": 5, "reasoning_effort": "low"}
    requests = [
        {"id": 1, "messages": MESSAGES},
        {"id": [2], "prompt": [40, 41], "max_new": 4} | sampling,
        {"id": "3", "messages": MESSAGES, "response_format": {"type": "text"}} | chat,
        {"custom_id": "4", "body": body | {"logprobs": True, "top_logprobs": 3}},
        {"id": "wrong", "prompt": "Hi", "max_new": -1},
        {"id": "strict", "messages": MESSAGES} | chat | strict,
    ]
    user.write_lines("in.jsonl", requests)
    line = f"deltafin batch in.jsonl out.jsonl --parallel 3 {thinking} {shared} batch.jsonl"
    user.record("batch", without_values(user.json(line, home="laptop", codes=[1]), MEASURED))
    *results, last = sorted(user.read_lines("out.jsonl"), key=lambda result: result["line"])
    # The release's batches ignored `strict`. Now they enforce it, as its server did.
    user.record("a strict tool's prompt", last["prompt_ids"])
    user.record("batch's results", without_values(results, [*MEASURED, "error"]))
    user.record("batch's trace", keys_of(_read_trace(user, "batch.jsonl")))
    user.record("forget", keys_of(user.json("deltafin forget", home="laptop")))
    user.run("deltafin chat --continue Hello", home="laptop", codes=[1])


def settings(user: User) -> None:
    """Each would get a warning if it were no longer known."""
    mirror = f"/{K3}/resolve/main/"
    config = {"model": str(user.folder / "k3-files"), "store": "local", "effort": "low"}
    config |= {"memory": "100MB", "backend": "native", "spine": "original", "draft": "off"}
    config |= {"profile": "on", "gpu_memory": "auto", "saved_state": "off", "prefetch": "off"}
    config |= {"trace": "sync", "trace_path": str(user.folder / "config.jsonl"), "listen": "off"}
    config |= {"mirror_path": mirror, "api_key": "secret", "server_max_tokens": 9}
    user.configure("other", **config)
    upstream = {"K3_RAM_GB": "0.1", "K3_DEV": "cpu", "K3_SPINE": "bf16", "K3_SPEC": "0"}
    upstream |= {"K3_PREFETCH": "1", "K3_PROFILE": "0", "K3_REASONING_EFFORT": "high"}
    upstream |= {"K3_TRACE": "buffered", "K3_TRACE_PATH": str(user.folder / "variables.jsonl")}
    upstream |= {"K3_HF_HOST": user.hub.url, "K3_HF_PATH": mirror, "K3_SERVER_MAX_TOKENS": "0"}
    try:
        for name, variables in ("config", {}), ("variables", upstream):
            line = "deltafin chat Hello --think-budget 1 --max-new 30 --json"
            result = user.run(line, home="other", **variables)
            answer = without_values(json.loads(result.stdout), MEASURED)
            assert "warning:" not in result.stderr, result.stderr
            user.record(name, answer | {"is profiled": "profile" in answer})
            user.record(f"{name}'s trace", _read_trace(user, f"{name}.jsonl") | {"config": ANY})
    finally:
        user.run("deltafind stop", home="other")


def server(user: User) -> None:
    _listen(user)
    own = "--host 127.0.0.1 --port 0 --api-key secret --parallel 2 --queue 4 --parked-memory 20MB"
    line = f"deltafin serve {own} {_model_flags(user)} --draft ngram --effort off"

    def address():
        return re.search(r"(http://127\.0\.0\.1:\d+)/v1", user.read("stderr"))

    with user.running(line, home="laptop") as wait_for:
        wait_for(address)
        options = {"headers": {"Authorization": "Bearer secret"}, "timeout": PATIENCE_S}
        with httpx.Client(base_url=address()[1], trust_env=False, **options) as client:
            _ask_the_server(user, client)


def _ask_the_server(user: User, client: httpx.Client) -> None:
    def send(route, body=None, **options):
        method, path = route.split()
        user.used += [["route", route], *(["field", name] for name in body or ())]
        return client.request(method, path, json=body, **options)

    def record(name, route, body=None, status=200, **options):
        answer = send(route, body, **options)
        assert answer.status_code == status, answer.text
        varying = HTTP_VARIES if status == 200 else ["message"]
        user.record(name, without_values(answer.json(), varying))

    def events(route, body):
        lines = send(route, body | {"stream": True}).text.splitlines()
        data = [line.removeprefix("data: ") for line in lines if line.startswith("data: ")]
        return without_values([json.loads(d) if d != "[DONE]" else d for d in data], HTTP_VARIES)

    chat, text, responses = (
        f"POST /v1/{p}" for p in ("chat/completions", "completions", "responses")
    )
    asked = {"model": "deltafin-kimi-k3", "messages": MESSAGES, "max_tokens": 8}
    sampled = {"temperature": 1.5, "top_p": 0.9, "seed": 4, "n": 2, "stop": ["t"]}
    biased = {"logit_bias": {"70": 9}, "presence_penalty": 1.0, "frequency_penalty": 2.0}
    formatted = {"type": "json_schema", "json_schema": {"name": "ok", "schema": SCHEMA}}
    tools = {"tools": [{"type": "function", "function": FUNCTION}], "tool_choice": "required"}
    tools |= {"parallel_tool_calls": False, "max_tokens": 120}
    record("health", "GET /health", headers={"Authorization": ""})
    record("models", "GET /v1/models")
    record("chat", chat, asked | {"logprobs": True, "top_logprobs": 3})
    record("sampled", chat, asked | sampled)
    record("biased", chat, asked | biased)
    record("thinking", chat, asked | {"reasoning_effort": "low"})
    record("a schema", chat, asked | {"response_format": formatted, "max_tokens": 40})
    record("a call", chat, asked | tools)
    record("text", text, {"prompt": ["Hello", "Bye"], "max_tokens": 5, "logprobs": 2})
    record("ids", text, {"prompt": [40, 41], "max_tokens": 5})
    question = {"input": "Hello", "max_output_tokens": 8}
    record("response", responses, question)
    plain = {"text": {"format": {"type": "json_schema", "name": "ok", "schema": SCHEMA}}}
    record("a response's schema", responses, question | plain | {"max_output_tokens": 40})
    called = {"tools": [{"type": "function"} | FUNCTION], "tool_choice": "required"}
    record("a response's call", responses, question | called | {"max_output_tokens": 120})

    record("no key", "GET /v1/models", status=401, headers={"Authorization": ""})
    record("another model", chat, asked | {"model": "other"}, status=404)
    record("a wrong value", chat, asked | {"temperature": -1}, status=400)

    # How a stream is cut into events depends on timing.
    *chunks, usage, end = events(chat, asked | {"stream_options": {"include_usage": True}})
    deltas = [chunk["choices"][0]["delta"].get("content") or "" for chunk in chunks]
    user.record("chat stream", [keys_of(chunks[0]), "".join(deltas), usage, end])
    *chunks, end = events(text, {"prompt": "Hello", "max_tokens": 6})
    joined = "".join(chunk["choices"][0]["text"] for chunk in chunks)
    user.record("text stream", [keys_of(chunks[0]), joined, end])
    stream = events(responses, question | {"input": "Bye"})
    user.record("response stream", [{e["type"]: keys_of(e) for e in stream}, stream[-1]])

    paths = send("GET /openapi.json").json()["paths"]
    user.record("openapi", {path: dict.fromkeys(methods, ANY) for path, methods in paths.items()})


def measuring(user: User) -> None:
    _listen(user)
    _write_trace(user)
    bench = user.json(f"deltafin bench --tokens 2 {_model_flags(user)}", home="laptop")
    user.record("bench", keys_of(bench))
    line = "deltafin bench replay given-trace.jsonl --slots 6 --size 200kB --model granite"
    user.record("replay", user.json(line))
    # Its findings are about the machine, which may have a fault.
    doctor = user.json("deltafin doctor settings drives service daemon", codes=[0, 1])
    checks = {check["check"]: keys_of(check) for check in doctor["checks"]}
    user.record("doctor", keys_of(doctor) | {"checks": checks})
    with user.running("deltafin status --watch --json") as wait_for:
        wait_for(lambda: "\n" in user.read("stdout"))
    user.record("watch", by_name(json.loads(user.read("stdout").splitlines()[0])))
    for program in "deltafin", "deltafind":
        assert user.run(f"{program} --version").stdout and user.run(f"{program} --help").stdout
        user.run(f"{program} status --no-such-flag", codes=[2])


def storing(user: User) -> None:
    def change(line, **options):
        user.run(f"deltafin {line}", **options)
        user.record(f"after {line}", by_name(user.json("deltafin status")))

    def set_up(flags):
        plan = user.json(f"deltafin setup {STREAMED} {flags}")
        user.record(f"setup {flags}", without_values(plan, SETUP_VARIES))

    user.run("deltafin verify")
    _write_trace(user)
    warm = f"deltafin warm --model {STREAMED}"
    user.record("warm by heat", user.json(f"{warm} --fetch --budget 40kB"))
    user.record("warm by a trace", user.json(f"{warm} --plan --trace given-trace.jsonl"))
    user.record("idle", [user.json(f"deltafin warm --idle {word}") for word in ("on", "off")])
    set_up("--full --dry-run")
    set_up("--stream --cap 1GB --drive second")
    set_up("--layers 0-1 --rate-limit 50MB")
    set_up("--share 1/2 --prune --yes")
    set_up("--share 2/2 --prune -y")
    user.run(f"deltafin verify {STREAMED} --repair --refetch")
    change(f"remove {STREAMED} --yes")

    (user.folder / "third").mkdir()
    user.run("deltafin drives add third")
    user.run("deltafin drives rebalance")
    change("drives remove third")
    change("remove granite -y")
    change("drives remove second --forget")

    change("setup kimi-k3 --spine original")
    change("import --forget k3-files")
    for name in "upstream", "upstream2":
        write_upstream(user.folder / "k3-files", user.folder / name, lambda layer, n: "npz")
    change("import --convert", DELTAFIN_ROOT=str(user.folder / "upstream"))
    user.run("deltafin import upstream2 --model kimi-k3")
    user.run("deltafin warm --model kimi-k3 --convert")
    converted = sorted(path.name for path in user.folder.glob("upstream*/k3-experts/L*"))
    user.record("converted", converted)


def daemon(user: User) -> None:
    for manager in "launchd", "systemd":
        text = user.run(f"deltafind install --print {manager}").stdout
        user.record(f"{manager}'s file names the home", str(user.folder / "studio") in text)
    for line in "install", "uninstall":
        user.run(f"deltafind {line}")
        user.record(line, [user.json("deltafind status")["service"], len(user.manager.jobs())])
    with user.running("deltafind start") as wait_for:
        wait_for(lambda: user.json("deltafind status")["daemon"])
    key = "ab" * 32
    for line in f"allow {key} --name guest", f"trust tcp://127.0.0.1:1 {key}", "revoke laptop":
        user.run(f"deltafind {line}")
    user.record("keys", user.json("deltafind keys") | {"key": ANY})
    assert list(user.json("deltafind keys")["allowed"]) == ["guest"]


# The last two take the home apart.
USES = (library, generating, settings, server, measuring, storing, daemon)
