"""Has the release make a home with all that it can store, and opens that home again."""

import json
import shutil
from pathlib import Path

import psutil

from compatibility.comparing import ANY, MEASURED, keys_of, without_values
from compatibility.user import User
from support.released import imported_from

GRANITE, K3 = "ibm-granite/granite-3.1-1b-a400m-instruct", "moonshotai/Kimi-K3"
STREAMED = "test/streamed"
K3_REVISION = "c5d1dd4c428bd1ce8b88c5044f3b6ccde9e3b721"

BATCH = [
    {"id": "done", "prompt": "One", "max_new": 1},
    # So small a top_p gives the same ids with any seed, and the seed shows that it went on.
    {"id": "begun", "prompt": "Two", "max_new": 600, "temperature": 0.7, "top_p": 1e-6},
    {"custom_id": "waiting", "body": {"prompt": "Three", "max_tokens": 3}},
]
BATCH_COMMAND = "deltafin batch half.jsonl half-out.jsonl --model granite --backend native"

# These follow the machine, the speed of its drives, or what the daemon has done since it started.
STATUS_VARIES = (
    *("daemon", "speed", "free", "rate", "bytes_on_drives", "bytes_in_memory", "experts_in_memory"),
    *("expert_uses", "bytes_used", "guesses_read", "guesses_used", "map", "id"),
)


def make_home(user: User, granite: Path, k3: Path) -> None:
    user.hub.publish(GRANITE, granite, "1" * 40)
    user.hub.publish(STREAMED, granite, "2" * 40)
    user.hub.publish(K3, k3, K3_REVISION)
    shutil.copytree(granite, user.folder / "granite-files")
    shutil.copytree(k3, user.folder / "k3-files")
    (user.folder / "second").mkdir()
    user.configure("studio", memory="200MB")
    user.configure("laptop", memory="100MB")

    _make_heat(user)
    user.run("deltafin setup granite --full --drive second")
    user.run("deltafin import k3-files --model kimi-k3")
    user.run("deltafin setup kimi-k3 --spine int8")
    user.notes["state"] = user.run_program("saved_state.py", "save")
    _make_last_chat(user)
    _make_half_a_batch(user)
    _exchange_keys(user)
    user.run("deltafind install")
    user.notes["imports"] = _imports(user)
    user.stop_daemons()
    user.notes["stored"] = _stored(user)


def _make_heat(user: User) -> None:
    """Under a cap that lets no expert stay, so that `warm` can name the hot ones afterwards."""
    spine = user.json(f"deltafin setup {STREAMED} --stream --dry-run")["bytes_to_fetch"]
    user.run(f"deltafin setup {STREAMED} --stream --cap {spine + 1}B")
    user.run(f"deltafin complete Hello --model {STREAMED} --max-new 4 --draft off")
    user.run(f"deltafin setup {STREAMED} --stream --cap 1GB")


def _make_last_chat(user: User) -> None:
    options = "--model kimi-k3 --spine original --effort low --temperature 0.8 --seed 5"
    user.run(f"deltafin chat 'Où est la gare?' --system 'Be brief.' --max-new 3 {options}")
    user.notes["chat"] = user.json("deltafin chat --continue 'And the port?' --max-new 4")


def _make_half_a_batch(user: User) -> None:
    user.write_lines("half.jsonl", BATCH)
    with user.running(f"{BATCH_COMMAND} --parallel 2 --draft off") as wait_for:
        wait_for((user.folder / "half-out.jsonl.unfinished").exists)
    (begun, *_) = json.loads(user.read("half-out.jsonl.unfinished"))["begun"].values()
    user.notes["batch"] = {"begun": begun, "done": user.read_lines("half-out.jsonl")}


def _exchange_keys(user: User) -> None:
    studio, laptop = (user.json("deltafind keys", home=h)["key"] for h in ("studio", "laptop"))
    user.run(f"deltafind trust {user.address} {studio}", home="laptop")
    user.run(f"deltafind allow {laptop} --name laptop")


def _imports(user: User) -> dict[str, list[str]]:
    """Where the commands, and the daemon that runs, find their code."""
    daemon = psutil.Process(user.json("deltafind status")["daemon"]["pid"])
    found = {
        "commands": imported_from(user.installation.python, user.variables()),
        "daemon": imported_from(daemon.cmdline()[0], daemon.environ()),
    }
    return {name: list(map(str, paths)) for name, paths in found.items()}


def _stored(user: User) -> dict:
    """All that the commands tell of the home's files, while no daemon runs."""
    return {
        "status": without_values(user.json("deltafin status"), ["free"]),
        "drives": without_values(user.json("deltafin drives list"), ["free"]),
        "heat": user.json(f"deltafin warm --plan --model {STREAMED}"),
        "keys": [user.json("deltafind keys", home=home) for home in ("studio", "laptop")],
    }


def by_name(status: dict) -> dict:
    """A status that can be compared between two homes."""
    models = {model["name"]: model | {"precision": ANY} for model in status["models"]}
    return without_values(status | {"models": models}, STATUS_VARIES)


# Each of the following opens one thing that the release has stored.


def stored_files(user: User) -> None:
    user.notes["stored now"] = _stored(user)
    user.record("status", by_name(user.notes["stored now"]["status"]))


def service(user: User) -> None:
    user.run("deltafind start --detach")
    status = user.json("deltafind status")
    user.record("started", [status["service"], status["daemon"]["is_service"]])
    user.notes["imports now"] = _imports(user)


def last_chat(user: User) -> None:
    for name, prompt in ("the rest", ""), ("a further turn", "Thanks"):
        answer = user.json(f"deltafin chat --continue {prompt} --max-new 3 --logprobs 2")
        user.record(name, without_values(answer, MEASURED))


def saved_state(user: User) -> None:
    user.notes["state now"] = cases = user.run_program("saved_state.py", "reuse")
    user.record("answers", without_values(cases, ["cached_tokens"]))


def models(user: User) -> None:
    """The first is the default model, with the spine that `auto` finds."""
    for flags in "", "--model granite":
        answer = user.json(f"deltafin complete 'A new text' --max-new 6 --logprobs 3 {flags}")
        user.record(f"complete {flags}", without_values(answer, MEASURED))


def half_a_batch(user: User) -> None:
    user.record("counts", without_values(user.json(BATCH_COMMAND), ["seconds", "tokens"]))
    user.notes["batch now"] = results = user.read_lines("half-out.jsonl")
    by_id = {result["id"]: result for result in results}
    user.record("results", without_values(by_id, [*MEASURED, "seed"]))


def keys(user: User) -> None:
    user.run(f"deltafind start --detach --listen {user.address}")
    line = f"deltafin complete Hello --store {user.address} --model granite --max-new 4"
    user.record("from the other host", without_values(user.json(line, home="laptop"), MEASURED))
    user.record("daemon", keys_of(user.json("deltafind status")))


def stored_files_after_use(user: User) -> None:
    """A new daemon has now had the home, and must have lost nothing of it."""
    user.stop_daemons()
    copies = (user.folder / "second").glob("*/*/records/model.json")
    user.notes["copies"] = [json.loads(path.read_text()) for path in copies]
    user.notes["stored after use"] = stored = _stored(user)
    user.record("status", by_name(stored["status"]))


OPENINGS = (
    *(stored_files, service, last_chat, saved_state, models, half_a_batch, keys),
    stored_files_after_use,
)
