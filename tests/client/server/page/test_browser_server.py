"""The page in a real browser, with servers that restart, refuse it, or keep nothing."""

import contextlib
import functools
import http.server
import os
import re
import signal
import sys
import threading

import pytest
from playwright.sync_api import expect

from deltafin.client import load
from deltafin.client.control.server_records import find_servers
from deltafin.client.conversations.history import History
from support import slowed_server
from support.browser import LAN_NAME, store
from support.running import run, started, wait_until
from support.serving import serving, user

pytestmark = pytest.mark.slow

TOKENS = 200
HAS_COLOUR = """(canvas, name) => {
    const hex = getComputedStyle(canvas).getPropertyValue(name).slice(1);
    const { data } = canvas.getContext("2d").getImageData(0, 0, canvas.width, canvas.height);
    const pixels = new DataView(data.buffer);
    for (let at = 0; at < data.length; at += 4) {
        if (pixels.getUint32(at) === parseInt(`${hex}ff`, 16)) return true;
    }
    return false;
}"""


@contextlib.contextmanager
def server_process(home, model, brake, port):
    line = [sys.executable, "-P", slowed_server.__file__, brake, "serve", "--model", model]
    with started([*line, "--port", str(port), "--draft", "off"]) as child:
        records = functools.partial(find_servers, home)
        own = wait_until(lambda: [r for r in records() if r.pid == child.pid and r.serving], 120)
        yield child, own[0].serving


def test_an_answer_outlasts_a_stopped_and_a_killed_server(visit, home, tiny_granite, tmp_path):
    with load(tiny_granite, draft="off", saved_state="off") as model:
        whole = model.chat(user("Hi"), max_new=TOKENS).finish()
    assert whole.finish_reason == "length"
    (brake := tmp_path / "brake").touch()
    tab, port = None, 0

    def stored():
        return History(home).read(tab.chat_id)[1][0]

    for ending in signal.SIGTERM, signal.SIGKILL:
        before = stored().tokens if tab else 0
        with server_process(home, tiny_granite, brake, port) as (child, told):
            if not tab:
                tab, port = visit(f"{told.urls()[0]}/#token={told.token}"), told.port
                tab.set_options({"Max tokens": TOKENS})
                tab.send("Hi")
            banner = tab.page.get_by_text("The server does not answer.").first
            expect(banner).to_be_hidden()
            wait_until(lambda before=before: stored().tokens > before, 120)
            expect(tab.turns.locator(".activity")).to_contain_text("Writing")
            child.send_signal(ending)
            child.wait()
        expect(banner).to_be_visible()
        assert stored().tokens < TOKENS

    brake.unlink()
    with server_process(home, tiny_granite, brake, port):
        tab.expect_state("length")
        expect(banner).to_be_hidden()
        assert (stored().text, stored().output_ids) == (whole.text, tuple(whole.output_ids))
        shown = tab.answers.inner_html()
        tab.page.reload()
        tab.expect_state("length")
        assert tab.answers.inner_html() == shown


def test_a_question_for_a_server_that_is_gone_stays_in_its_box(enter, reply):
    tab = enter()
    reply("Here.")
    tab.page.context.set_offline(True)
    tab.box.fill("Anyone?")
    tab.box.press("Enter")
    expect(tab.problem).to_contain_text("Try again when it is back.")
    expect(tab.page.locator("#gone")).to_be_visible()
    tab.page.context.set_offline(False)
    expect(tab.page.locator("#gone")).to_be_hidden()
    tab.box.press("Enter")
    expect(tab.answers).to_have_text(["Here."])


def test_without_the_token_the_page_shows_nothing_and_asks_once(visit, site, site_home):
    store(site_home, site.name, [("A secret", "Kept.")])
    tab = visit(site.url)
    field = tab.page.get_by_label("Address, token or API key")
    expect(field).to_be_focused()
    for wrong in "wrong", "世界":
        field.fill(wrong)
        field.press("Enter")
        expect(tab.page.get_by_text("does not take that token")).to_be_visible()
    assert "A secret" not in tab.page.content()
    field.fill(f"{site.url}/#token={site.server.token}")
    field.press("Enter")
    expect(tab.listed).to_have_text(["A secret"])
    tab.page.reload()
    expect(tab.listed).to_have_text(["A secret"])

    other = visit(f"{site.url}/#token=wrong", beside=tab)
    expect(other.listed).to_have_text(["A secret"])
    other.box.fill("Unsent")
    other.button("Lock this browser").click()
    other.button("Lock").click()
    expect(field).to_be_visible()
    assert tab.page.evaluate("Object.keys(localStorage)") == []


def test_a_wrong_token_in_the_address_is_named_as_such(visit, site):
    tab = visit(f"{site.url}/#token=wrong")
    expect(tab.page.get_by_text("does not take that token")).to_be_visible()
    tab.page.goto(f"{site.url}/#token={site.server.token}")
    expect(tab.box).to_be_visible()
    assert "token" not in tab.page.url


def test_another_origin_cannot_read_change_or_frame_conversations(enter, site, site_home, tmp_path):
    tab = enter(chat_id := store(site_home, site.name, [("A secret", "Kept.")]))
    before = History(site_home).read(chat_id)
    files = functools.partial(http.server.SimpleHTTPRequestHandler, directory=tmp_path)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), files) as neighbour:
        threading.Thread(target=neighbour.serve_forever, daemon=True).start()
        with tab.page.context.browser.new_context() as context:
            page = context.new_page()
            page.goto(f"{site.url}/#token={site.server.token}")
            expect(page.locator("#chats a")).to_have_count(1)
            page.goto(f"http://127.0.0.1:{neighbour.server_port}/")
            outcomes = page.evaluate(
                """async ([url, id, token]) => {
                    const chats = `${url}/page/api/chats`;
                    const headers = {Authorization: `Bearer ${token}`};
                    const body = JSON.stringify({question: "Hi", revision: 1, position: 0});
                    const frame = Object.assign(document.createElement("iframe"), {src: url});
                    await new Promise((onload) => {
                        document.body.append(Object.assign(frame, {onload}));
                    });
                    return Promise.all([
                        fetch(chats, {credentials: "include"}),
                        fetch(chats, {headers}),
                        fetch(`${chats}/${id}`, {method: "DELETE", headers}),
                        fetch(chats, {method: "POST", mode: "no-cors", body}),
                        fetch(`${chats}/${id}/turns`, {method: "POST", mode: "no-cors", body}),
                    ].map((sent) => sent.then((it) => it.type, () => "refused")));
                }""",
                [site.url, chat_id, site.server.token],
            )
            assert page.frames[1].locator("#app").count() == 0
        neighbour.shutdown()
    assert outcomes == ["refused"] * 5
    assert History(site_home).read(chat_id) == before and len(History(site_home).all()) == 1


def test_on_a_lan_the_api_key_opens_the_page_and_copy_works(visit, home, tiny_granite):
    with serving(tiny_granite, home, api_key="a-long-enough-key") as server:
        chat_id = store(home, server.name, [("Code?", "```\nls -l\n```")])
        tab = visit(f"{server.url.replace('127.0.0.1', LAN_NAME)}/#/chat/{chat_id}")
        assert tab.page.evaluate("[isSecureContext, 'clipboard' in navigator]") == [False, False]
        tab.page.get_by_label("Address, token or API key").fill("a-long-enough-key")
        tab.button("Unlock").click()
        tab.button("Copy the code").click()
        assert tab.pasted() == "ls -l"
        tab.set_options({"Max tokens": 2})
        tab.ask("More", state="length")


def test_with_saved_state_off_the_page_says_that_nothing_is_kept(visit, home, tiny_granite):
    with serving(tiny_granite, home, saved_state="off") as server:
        tab = visit(f"{server.url}/#token={server.server.token}")
        expect(tab.page.get_by_text("Nothing is kept")).to_be_visible()
        tab.set_options({"Max tokens": 2})
        tab.ask("A secret", state="length")
        tab.box.fill("Unsent")
        tab.page.reload()
        expect(tab.questions).to_have_text(["A secret"])
        expect(tab.box).to_have_value("Unsent")
        assert tab.page.evaluate("Object.keys(localStorage)") == ["deltafin.token"]
    assert not home.conversations.exists()


def test_a_conversation_from_a_terminal_goes_on_in_the_page(enter, reply, site_home, tiny_k3):
    tab = enter()
    flags = "--name", "shared", "--model", tiny_k3, "--system", "Be brief.", "--max-new", 2
    variables = os.environ | {"DELTAFIN_HOME": str(site_home.root)}
    result = run("deltafin", "chat", "From a terminal", *flags, env=variables)
    assert result.returncode == 0, result.stderr
    tab.page.get_by_role("link", name="shared").click()
    tab.expect_state("length")
    reply("Here.")
    tab.ask("From the page")
    conversation, turns = History(site_home).read("shared")
    assert [turn.question for turn in turns] == ["From a terminal", "From the page"]
    assert conversation.terms.system == "Be brief."


def test_the_picker_loads_another_model(visit, home, tiny_granite, tiny_k3):
    assert run("deltafin", "import", tiny_granite).returncode == 0
    with serving(tiny_k3, home) as server:
        tab = visit(f"{server.url}/#token={server.server.token}")
        picker = tab.page.get_by_role("combobox", name="Model")
        expect(picker.locator("option")).to_have_text([tiny_k3.name, re.compile("not loaded")])
        (other,) = picker.select_option(index=1)
        tab.set_options({"Max tokens": 2})
        tab.ask("Hi", state="length")
        assert server.loaded(other)
        expect(tab.turns.locator(".after")).to_contain_text(f"{tiny_granite.name} · 2 tokens")
        tab.page.reload()
        expect(picker).to_have_value(other)
        tab.button("Options").click()
        expect(tab.page.get_by_label("Temperature")).to_be_visible()
        expect(tab.page.get_by_label("Thinking effort")).to_be_hidden()


def test_the_store_shows_a_running_answer_and_lights_its_experts(enter, reply):
    tab = enter()
    reply("word " * 300, is_slow=True)
    tab.send("Go on at length")
    chat_id = tab.chat_id
    tab.page.get_by_role("link", name="Store").click()
    view = tab.page.get_by_role("region", name="Store")
    expect(view).to_contain_text(f"conversation {chat_id}")
    expect(view.locator(".activity")).to_contain_text("Writing")
    expect(view.locator(".limit")).to_contain_text(re.compile("limits? it|of the time"))
    expect(view.locator(".badge")).to_have_text(["ok"])
    view = view.locator(".model")
    expect(view.locator(".hits")).to_contain_text(re.compile(r"Experts so farMemory\d+%"))

    canvas = view.get_by_role("img", name=re.compile(r"Map of 32 experts in 4 layers: \d+ in mem"))
    for colour in "--routed", "--memory":
        wait_until(functools.partial(canvas.evaluate, HAS_COLOUR, colour))
    canvas.hover(position={"x": 30, "y": 4})
    expect(view.locator(".readout")).to_contain_text("Layer 1, expert 0: ")
    view.get_by_text("The map as a table").click()
    expect(view.get_by_role("rowheader")).to_have_text(["1", "2", "3", "4"])
