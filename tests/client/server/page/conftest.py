"""A browser and a server for the page's tests. Each test also fails on a fault in the page."""

import pytest

from deltafin.client.conversations.history import History
from deltafin.client.decoding import token_picker
from support.browser import DESKTOP, PATIENCE_MS, Tab, chromium
from support.homes import shared_home
from support.running import wait_until
from support.serving import serving
from support.slowed_server import slowed


# Not for the session: while Playwright runs, no other event loop can in this thread.
@pytest.fixture(scope="module")
def browser():
    with chromium() as browser:
        yield browser


@pytest.fixture(scope="module")
def site_home(tmp_path_factory):
    with shared_home(tmp_path_factory) as home:
        yield home


@pytest.fixture(scope="module")
def shared_site(tiny_k3, site_home):
    with serving(tiny_k3, site_home, draft="off") as running:
        yield running


@pytest.fixture
def site(shared_site, site_home):
    """A server with no conversations."""
    yield shared_site
    History(site_home).delete_all()
    wait_until(lambda: not shared_site.health()["running"])


@pytest.fixture
def visit(browser):
    """Opens an address in a new browser, or in a new tab `beside` another."""
    contexts, faults = [], []

    def watched(address, device):
        origin = "/".join(address.split("/")[:3])
        context = browser.new_context(**device)
        context.set_default_timeout(PATIENCE_MS)
        context.on("weberror", lambda error: faults.append(error.error))
        context.on("dialog", lambda dialog: (faults.append(dialog.message), dialog.dismiss()))
        context.on("console", lambda it: "Security Policy" in it.text and faults.append(it.text))
        own = f"{origin}/", f"blob:{origin}/"
        context.on("request", lambda it: it.url.startswith(own) or faults.append(it.url))
        contexts.append(context)
        return context

    def visit(address, device=DESKTOP, beside=None):
        page = (beside.page.context if beside else watched(address, device)).new_page()
        page.goto(address)
        return Tab(page)

    yield visit
    for context in contexts:
        context.close()
    assert faults == []


@pytest.fixture
def enter(visit, site):
    """Opens the address that the server prints, and then perhaps a conversation."""

    def enter(chat_id=None, device=DESKTOP):
        tab = visit(f"{site.url}/#token={site.server.token}", device)
        tab.box.wait_for()
        if chat_id:
            tab.page.goto(f"{site.url}/#/chat/{chat_id}")
            tab.turns.last.wait_for()
        return tab

    return enter


@pytest.fixture
def reply(site, script, monkeypatch, tmp_path):
    """Sets what the model says. A slow answer trickles until the file that this gives is gone."""

    def reply(text, reasoning="Hm.", is_slow=False):
        script(site, f"{reasoning}⟨/think⟩⟨response⟩{text}⟨/response⟩⟨/message⟩")
        brake = tmp_path / "brake"
        if is_slow:
            brake.touch()
            monkeypatch.setattr(token_picker, "sample", slowed(token_picker.sample, brake))
        return brake

    return reply
