"""How long the page takes to open a list of 1,000 conversations, and one of 500 turns."""

import os
import random
import subprocess
import time

from benchmarks.measuring import fresh_home, spread
from deltafin.client.control.server_records import find_servers
from deltafin.client.conversations.records import Turn
from support.browser import DESKTOP, chromium, store
from support.checkpoints import make_granite
from support.running import command, started, wait_until

CONVERSATIONS, TURNS, ROUNDS = 1000, 500, 5
TARGET_MS = 1000
WORDS = "the a model reads each expert from its drive while memory keeps what was routed"

# Notes when each selector first matches, after the frame that shows it has been painted.
WATCH = """(selectors) => {
    window.seen = {};
    const pending = new Set(selectors);
    const look = () => {
        for (const selector of pending) {
            if (!document.querySelector(selector)) continue;
            pending.delete(selector);
            setTimeout(() => { seen[selector] = performance.now(); });
        }
        if (pending.size) requestAnimationFrame(look);
    };
    requestAnimationFrame(look);
}"""


def prose(rng: random.Random, words: int) -> str:
    return " ".join(rng.choices(WORDS.split(), k=words)).capitalize() + "."


def turn(rng: random.Random, model: str) -> Turn:
    """About 2 KB of Markdown, with reasoning. Every other has code, and every tenth a table."""
    parts = [prose(rng, 70), f"## {prose(rng, 4)}"]
    parts.append("\n".join(f"- **{prose(rng, 2)}** {prose(rng, 20)} `code`" for _ in range(4)))
    if rng.random() < 0.5:
        parts.append(
            "\n".join(["```python", *(f"x = {prose(rng, 6)!r}" for _ in range(15)), "```"])
        )
    if rng.random() < 0.1:
        parts.append("| A | B | C |\n|---|---|--:|\n" + f"| {prose(rng, 3)} | b | 1 |\n" * 6)
    text = "\n\n".join([*parts, prose(rng, 80)])
    made = {"state": "done", "model": model, "tokens": 700, "seconds": 90.0}
    return Turn(prose(rng, 25), asked_at=time.time(), text=text, reasoning=prose(rng, 200), **made)


def opening(browser, address: str, token: str, selectors: list[str]) -> list[float]:
    """Milliseconds from the start of the navigation, in a browser with an empty cache."""
    with browser.new_context(**DESKTOP) as context:
        context.add_init_script(f"localStorage['deltafin.token'] = JSON.stringify({token!r})")
        context.add_init_script(f"({WATCH})({selectors!r})")
        page = context.new_page()
        page.goto(address)
        while len(seen := page.evaluate("seen")) < len(selectors):
            page.wait_for_timeout(250)
        counts = page.locator("#chats a").count(), page.locator("article").count()
    if counts not in ((CONVERSATIONS, 0), (CONVERSATIONS, TURNS)):
        raise SystemExit(f"The page shows {counts[0]} conversations and {counts[1]} turns.")
    return [seen[selector] for selector in selectors]


def main() -> None:
    rng = random.Random(0)
    with fresh_home() as home:
        model = str(make_granite(home.root / "granite"))
        for age in range(1, CONVERSATIONS):
            store(home, model, [turn(rng, model)], asked_at=time.time() - 30_000 * age)
        long = store(home, model, [turn(rng, model) for _ in range(TURNS)])
        line = command("deltafin", "serve", "--model", model, "--port", 0)
        variables = {name: v for name, v in os.environ.items() if name != "DELTAFIN_SAVED_STATE"}
        with started(line, env=variables, stderr=subprocess.DEVNULL), chromium() as browser:
            (told,) = wait_until(lambda: [r.serving for r in find_servers(home) if r.serving], 120)
            url, shown = told.urls()[0], ["article", f"article:nth-child({TURNS})", "#chats a"]
            lists = [opening(browser, url, told.token, ["#chats a"]) for _ in range(ROUNDS)]
            chats = [
                opening(browser, f"{url}/#/chat/{long}", told.token, shown) for _ in range(ROUNDS)
            ]
    print(f"Milliseconds, the median of {ROUNDS} and the range. The target is {TARGET_MS}.")
    for title, times in (
        (f"A list of {CONVERSATIONS:,} conversations", [each[0] for each in lists]),
        (f"One of {TURNS} turns, until its end can be read", [each[0] for each in chats]),
        ("The same, until all its turns are there (no target)", [each[1] for each in chats]),
    ):
        print(f"{title}: {spread(times, 0)}")


if __name__ == "__main__":
    main()
