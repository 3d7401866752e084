"""Opens the page in a real Chromium, and stores conversations for it to show."""

import contextlib
import shutil
import time

from playwright.sync_api import expect, sync_playwright

from deltafin.client.conversations.history import History
from deltafin.client.conversations.records import Conversation, Terms, Turn, title_of

PATIENCE_MS = 60_000
"""It guards against a hang, and times nothing."""
LAN_NAME = "lan.test"
"""It leads to loopback, but to the browser it is no secure context."""
DESKTOP = {"viewport": {"width": 1200, "height": 760}}
PHONE = {"viewport": {"width": 390, "height": 780}, "is_mobile": True, "has_touch": True}


@contextlib.contextmanager
def chromium():
    """The one on the PATH, or else Playwright's own. It can reach only loopback."""
    rules = f"MAP {LAN_NAME} 127.0.0.1, MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"
    arguments = ["--no-proxy-server", f"--host-resolver-rules={rules}"]
    expect.set_options(timeout=PATIENCE_MS)
    with (
        sync_playwright() as playwright,
        playwright.chromium.launch(executable_path=shutil.which("chromium"), args=arguments) as it,
    ):
        yield it


class Tab:
    """The page, by the names that a screen reader would give its parts."""

    def __init__(self, page):
        self.page = page
        self.box = page.get_by_role("textbox", name="Question", exact=True)
        self.turns = page.locator("article")
        self.questions, self.answers = page.locator(".question"), page.locator(".answer")
        self.listed = page.locator("#chats a")
        self.problem = page.locator("#problem")

    def button(self, name, within=None):
        return (within or self.page).get_by_role("button", name=name, exact=True)

    def send(self, question):
        self.box.fill(question)
        self.button("Send").click()
        expect(self.questions.last).to_have_text(question)
        expect(self.box).to_have_value("")

    def ask(self, question, state="done"):
        self.send(question)
        self.expect_state(state)

    def expect_state(self, state):
        expect(self.turns.last).to_have_attribute("data-state", state)

    def set_options(self, values):
        self.button("Options").click()
        for label, value in values.items():
            self.page.get_by_role("dialog").get_by_label(label).fill(str(value))
        self.button("Save").click()
        expect(self.page.get_by_role("dialog")).to_be_hidden()

    def pasted(self):
        """What the clipboard holds."""
        self.box.fill("")
        self.box.press("ControlOrMeta+v")
        return self.box.input_value()

    def await_looks(self, count=2):
        """Until the page has asked for the open conversation so many more times."""
        for _ in range(count):
            self.page.wait_for_event("response", lambda response: "?start=" in response.url)

    @property
    def chat_id(self):
        return self.page.url.rpartition("/")[2]


def store(home, model, turns, name=None, asked_at=None):
    """`turns` are pairs of a question and its answer, or else whole ones. Gives the id."""
    asked_at = asked_at or time.time()
    made = {"asked_at": asked_at, "state": "done", "model": model}
    turns = [t if isinstance(t, Turn) else Turn(t[0], text=t[1], **made) for t in turns]
    conversation = Conversation(
        given_name=name,
        title=title_of(turns[0]),
        terms=Terms(model),
        turns=len(turns),
        asked_at=asked_at,
        revision=1,
        state=turns[-1].state,
    )
    History(home).save(conversation, turns)
    return conversation.id
