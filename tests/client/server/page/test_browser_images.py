"""Images in the page, in a real browser."""

import base64
import re

import pytest
from playwright.sync_api import expect

from deltafin.client import load
from deltafin.client.conversations.attachments import attached
from deltafin.client.conversations.history import History
from deltafin.client.conversations.records import Turn
from support.browser import PHONE, store
from support.serving import serving
from support.vision import HEIC, image_file, make_seeing_k3, picture, saved

pytestmark = pytest.mark.slow

ONE, TWO, THREE = (image_file(seed=seed) for seed in (1, 2, 3))
HAND_OVER = """(target, [type, name, base64, text]) => {
    const data = new DataTransfer();
    const bytes = Uint8Array.from(atob(base64), (letter) => letter.charCodeAt(0));
    data.items.add(new File([bytes], name, {type: "image/png"}));
    if (text) data.setData("text/plain", text);
    const options = {bubbles: true, cancelable: true, dataTransfer: data, clipboardData: data};
    target.dispatchEvent(new (type === "paste" ? ClipboardEvent : DragEvent)(type, options));
}"""
STORED_FILES = """() => new Promise((resolve) => {
    indexedDB.open("deltafin").onsuccess = ({target}) => {
        const count = target.result.transaction("contents").objectStore("contents").count();
        count.onsuccess = () => resolve(count.result);
    };
})"""


@pytest.fixture(scope="module")
def tiny_k3(tmp_path_factory):
    return make_seeing_k3(tmp_path_factory.mktemp("models") / "seeing")


@pytest.fixture
def seen(site, monkeypatch):
    """The files of the images in each prompt."""
    found, prepare = [], site.model.prepare

    def noting(*arguments, **options):
        request = prepare(*arguments, **options)
        found.append([each.image.file.data for each in request.images])
        return request

    monkeypatch.setattr(site.model, "prepare", noting)
    return found


def pick(tab, name, data):
    with tab.page.expect_file_chooser() as chooser:
        tab.button("Attach images").press("Enter")
    chooser.value.set_files({"name": name, "mimeType": "text/html", "buffer": data})


def hand_over(tab, how, name, data, text=""):
    tab.box.evaluate(HAND_OVER, [how, name, base64.b64encode(data).decode(), text])


def expect_shown(tab, name, width=61, within=None):
    expect(tab.button(f"View {name}", within).locator("img")).to_have_js_property(
        "naturalWidth", width
    )


def test_images_are_picked_dropped_pasted_edited_and_retried(enter, reply, seen):
    tab = enter()
    pick(tab, "one.html", ONE), hand_over(tab, "drop", "two.png", TWO)
    hand_over(tab, "paste", "office.png", ONE, "The text that was copied")
    hand_over(tab, "paste", "three.png", THREE, "three.png"), pick(tab, "no.png", TWO)
    tab.button("Remove no.png").click()
    names = ["one.html", "two.png", "three.png"]
    expect(tab.page.locator("#attached bdi")).to_have_text(names)
    expect(tab.page.locator("#attached .muted")).to_have_text(["61 \u00d7 45 · 6 rows"] * 3)
    expect(tab.page.locator("#announcer")).to_contain_text("18 rows")
    expect_shown(tab, "one.html")
    reply("Seen.")
    tab.ask("What are these?")
    expect_shown(tab, "three.png", within=tab.turns)
    expect(tab.turns.locator(".caption .muted")).to_contain_text(["6 rows"] * 3)

    tab.button("View two.png").press("Enter")
    expect(tab.page.get_by_role("img", name="two.png")).to_have_js_property("naturalWidth", 61)
    tab.page.keyboard.press("Escape")
    expect(tab.button("View two.png")).to_be_focused()

    reply("Again.")
    tab.button("Retry").click()
    expect(tab.answers).to_have_text("Again.")
    tab.expect_state("done")
    tab.box.press("ArrowUp"), tab.button("Remove one.html").click(), tab.button("Cancel").click()
    reply("Fewer.")
    tab.box.press("ArrowUp"), tab.button("Remove two.png").click(), tab.button("Ask again").click()
    expect(tab.answers).to_have_text("Fewer.")
    expect(tab.turns.locator("bdi")).to_have_text(["one.html", "three.png"])
    tab.expect_state("done")
    reply("Yes.")
    tab.ask("And?")
    assert seen == [[ONE, TWO, THREE]] * 2 + [[ONE, THREE]] * 2


def test_a_photo_in_a_draft_outlasts_a_reload_until_it_is_sent_or_locked(enter, reply, seen):
    exif = picture().getexif()
    exif[0x0112] = 6
    photo = saved(picture(), "JPEG", exif=exif) + bytes(6_000_000)  # More than localStorage takes.
    tab = enter(device=PHONE)
    pick(tab, "photo.jpg", photo)
    expect_shown(tab, "photo.jpg", 45)
    tab.page.reload()
    expect_shown(tab, "photo.jpg", 45)
    expect(tab.page.locator("#attached")).to_contain_text("45 \u00d7 61 · 6 rows")
    reply("Seen.")
    tab.button("Send").click()
    tab.expect_state("done")
    assert seen == [[photo]]
    assert tab.page.evaluate("document.documentElement.scrollWidth") == PHONE["viewport"]["width"]

    pick(tab, "one.png", ONE)
    expect_shown(tab, "one.png")
    assert tab.page.evaluate(STORED_FILES) == 1
    tab.button("Conversations").click(), tab.button("Lock this browser").click()
    tab.button("Lock").click()
    expect(tab.button("Unlock")).to_be_visible()
    assert tab.page.evaluate(STORED_FILES) == 0


def test_what_cannot_be_seen_is_said_at_once_and_the_question_stays(enter, site_home, tiny_granite):
    load(tiny_granite, home=site_home.root).close()
    tab = enter()
    pick(tab, "photo.jpg", HEIC)
    expect(tab.problem).to_contain_text("photo.jpg is a HEIC image")
    tab.button("Remove photo.jpg").click(), pick(tab, "one.png", ONE)
    expect(tab.page.locator("#attached")).to_contain_text("6 rows")
    picker = tab.page.get_by_role("combobox", name="Model")
    picker.select_option(index=1)
    expect(tab.problem).to_contain_text("has no vision tower")
    tab.box.fill("Why?")
    with tab.page.expect_response(re.compile("/chats$")):
        tab.box.press("Enter")
    expect(tab.problem).to_contain_text("has no vision tower")
    expect(tab.box).to_have_value("Why?")
    expect(picker.locator("option").last).to_contain_text("not loaded")
    assert History(site_home).all() == []
    picker.select_option(index=0)
    expect(tab.problem).to_be_empty()


def test_only_images_near_the_screen_are_fetched_and_a_damaged_one_says_so(enter, site, site_home):
    files = [attached((), f"{n}.png", image_file(seed=n)) for n in range(25)]
    turns = [Turn("Why?", each, text="So.", state="done") for each in files]
    chat = store(site_home, site.model.info.name, turns)
    data = site_home.conversations.read_bytes()
    site_home.conversations.write_bytes(data.replace(files[23][0].data[50:70], bytes(20)))
    tab = enter(chat)
    expect_shown(tab, "24.png")
    files_picked = [{"name": f"{n}", "mimeType": "", "buffer": ONE} for n in "abcdef"]
    tab.page.locator("#image-picker").set_input_files(files_picked)
    expect(tab.page.locator("#attached .muted")).to_contain_text(["6 rows"] * 6)
    expect(tab.button("Scroll to the end")).to_be_hidden()
    expect(tab.turns.nth(23)).to_contain_text("This image was damaged")
    assert tab.button("View 0.png").locator("img").get_attribute("src") is None
    tab.turns.first.scroll_into_view_if_needed()
    expect_shown(tab, "0.png")


def test_with_saved_state_off_an_image_reaches_no_disk(visit, home, tiny_k3):
    with serving(tiny_k3, home, saved_state="off") as running:
        tab = visit(f"{running.url}/#token={running.server.token}")
        pick(tab, "one.png", ONE)
        expect_shown(tab, "one.png")
        assert tab.page.evaluate(STORED_FILES) == 0
        assert tab.page.evaluate("Object.keys(localStorage)") == ["deltafin.token"]
        tab.set_options({"Max tokens": 1})
        tab.send("Why?")
        expect_shown(tab, "one.png", within=tab.turns)
    assert not list(home.states.glob("*"))
