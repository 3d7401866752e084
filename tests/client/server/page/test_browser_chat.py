"""Conversations in the page, in a real browser."""

import re
import threading

import pytest
from playwright.sync_api import expect

from deltafin.client.conversations.history import History
from deltafin.client.conversations.records import Attachment, Turn
from deltafin.client.decoding.pace import SharedPace
from support.browser import PHONE, store
from support.running import wait_until

pytestmark = pytest.mark.slow

LONG = "The first words. " + " ".join(f"w{count}" for count in range(40)) + " The end."
CODE = 'if a < b:\n    print("<b>")'
MARKDOWN = f"""# Title

Some **bold** text, and a [link](https://example.com/).

```python
{CODE}
```

| Left | Right |
|:--|--:|
| a | 1 |
"""
MARKUP = '<img src=x onerror=alert(1)><script>alert(2)</script><b style="color:red">'
HAND_OVER = """(target, [type, name]) => {
    const data = new DataTransfer();
    data.items.add(new File([`text of ${name}`], name));
    const options = {bubbles: true, cancelable: true, dataTransfer: data, clipboardData: data};
    target.dispatchEvent(new (type === "paste" ? ClipboardEvent : DragEvent)(type, options));
}"""


@pytest.fixture
def prompts(site, monkeypatch):
    """The text of each that the model is given."""
    seen, model, prepare = [], site.model, site.model.prepare

    def noting(*arguments, **options):
        request = prepare(*arguments, **options)
        seen.append(model.vocabulary.text_of(request.prompt))
        return request

    monkeypatch.setattr(model, "prepare", noting)
    return seen


def pairs(count):
    return [(f"Question {place}", f"Answer {place}") for place in range(count)]


def text_file(name, data):
    return {"name": name, "mimeType": "text/plain", "buffer": data}


def test_a_question_is_answered_listed_and_there_after_a_reload(enter, reply, site, prompts):
    tab = enter()
    assert tab.page.url == f"{site.url}/"
    expect(tab.page.get_by_text("Your conversations will be listed here.")).to_be_visible()
    reply("Hello **there**.", reasoning="A greeting.")
    tab.ask("Hi")
    expect(tab.page.locator("#announcer")).to_have_text("Answered: Hello there.")
    reply("Fine.")
    tab.ask("And you?")
    assert "Hello **there**." in prompts[-1]

    tab.page.reload()
    expect(tab.answers).to_have_text(["Hello there.", "Fine."])
    expect(tab.listed).to_have_text(["Hi"])
    expect(tab.page).to_have_title("Hi · Deltafin")
    expect(tab.page.get_by_text("A greeting.")).to_be_hidden()
    tab.page.get_by_text("Reasoning").first.click()
    expect(tab.page.get_by_text("A greeting.")).to_be_visible()


def test_markdown_is_rendered_and_its_code_and_source_can_be_copied(enter, site, site_home):
    tab = enter(store(site_home, site.name, [("Show me", MARKDOWN)]))
    expect(tab.answers.get_by_role("heading")).to_have_text("Title")
    expect(tab.answers.locator("strong")).to_have_text("bold")
    expect(tab.answers.get_by_role("link")).to_have_attribute("rel", "noopener noreferrer")
    expect(tab.answers.get_by_role("cell", name="1")).to_have_css("text-align", re.compile("right"))
    for name, copied in ("Copy the code", CODE), ("Copy the answer", MARKDOWN):
        tab.button(name).click()
        expect(tab.button(name).locator("use")).to_have_attribute("href", "#icon-check")
        assert tab.pasted() == copied


def test_files_that_are_picked_dropped_and_pasted_reach_the_model(enter, reply, prompts):
    tab, picked = enter(), [text_file("é.txt", "crème".encode()), text_file("no.txt", b"unwanted")]
    with tab.page.expect_file_chooser() as chooser:
        tab.button("Attach text files").click()
    chooser.value.set_files(picked)
    tab.box.evaluate(HAND_OVER, ["drop", "dropped.md"])
    tab.box.evaluate(HAND_OVER, ["paste", "pasted.py"])
    tab.button("Remove no.txt").click()
    names = ["é.txt", "dropped.md", "pasted.py"]
    expect(tab.page.locator("#attached bdi")).to_have_text(names)
    reply("Read.")
    tab.ask("What is in these?")
    expect(tab.turns.locator("bdi")).to_have_text(names)
    expect(tab.page.locator("#attached li")).to_have_count(0)
    prompt = prompts[-1]
    assert all(text in prompt for text in ("crème", "text of dropped.md", "text of pasted.py"))
    assert "unwanted" not in prompt


def test_a_draft_outlasts_a_refusal_and_a_reload(enter, site_home):
    tab = enter()
    tab.page.locator("#picker").set_input_files(text_file("a.png", b"\x89PNG\r\n\x1a\n\0\0\xff"))
    tab.set_options({"Temperature": 0.5})
    tab.box.fill("What is this?")
    tab.box.press("Enter")
    expect(tab.problem).to_contain_text("a.png")
    assert History(site_home).all() == []

    tab.page.reload()
    expect(tab.box).to_have_value("What is this?")
    expect(tab.page.locator("#attached bdi")).to_have_text(["a.png"])
    tab.button("Options").click()
    expect(tab.page.get_by_label("Temperature")).to_have_value("0.5")


def test_a_file_that_is_too_large_is_refused_before_it_is_sent(enter):
    tab = enter()
    tab.page.locator("#picker").evaluate(
        """picker => {
            const data = new DataTransfer();
            data.items.add(new File([new Uint8Array(16_000_001)], "big.log"));
            picker.files = data.files;
            picker.dispatchEvent(new Event("change"));
        }"""
    )
    expect(tab.problem).to_contain_text("big.log is too large")
    expect(tab.page.locator("#attached li")).to_have_count(0)


def test_a_stopped_answer_keeps_its_text_and_can_be_continued(enter, reply):
    tab, brake = enter(), reply(LONG, is_slow=True)
    tab.send("Go on at length")
    expect(tab.answers).to_contain_text("The first words.")
    expect(tab.turns.locator(".activity")).to_contain_text(re.compile(r"Writing\d+ tokens"))
    tab.box.fill("Too early")
    tab.box.press("Enter")
    expect(tab.problem).to_contain_text("Wait for the answer")
    tab.button("Stop").click()
    expect(tab.turns).to_contain_text("You stopped this answer.")
    part = tab.answers.inner_text().strip()
    assert LONG.startswith(part) and len("The first words") < len(part) < len(LONG)
    brake.unlink()
    tab.button("Continue").click()
    tab.expect_state("done")
    expect(tab.answers).to_have_text(LONG)
    expect(tab.box).to_have_value("Too early")


def test_a_prompt_shows_its_layer_while_it_is_read(enter, reply, monkeypatch):
    tab, passed, is_seen = enter(), SharedPace.passed, threading.Event()

    def pause_after_two_layers(pace, steps):
        passed(pace, steps)
        if steps[0].layer == 2:
            is_seen.wait()

    reply("Done.")
    monkeypatch.setattr(SharedPace, "passed", pause_after_two_layers)
    try:
        tab.send("Hi")
        expect(tab.turns.locator(".activity")).to_contain_text("Reading the promptlayer 3 of 5")
    finally:
        is_seen.set()
    tab.expect_state("done")


def test_retry_and_edit_replace_turns_and_ask_before_later_ones_go(
    enter, reply, site, site_home, prompts
):
    tab = enter(store(site_home, site.name, pairs(3)))
    reply("Anew.")
    tab.button("Retry").last.click()
    expect(tab.answers).to_have_text(["Answer 0", "Answer 1", "Anew."])
    tab.expect_state("done")

    tab.button("Edit the question").nth(1).click()
    editor, warning = tab.page.get_by_label("Edited question"), tab.page.get_by_role("alertdialog")
    editor.fill("Another")
    editor.press("Enter")
    expect(warning).to_contain_text("The turn after this one will be deleted.")
    tab.button("Cancel", warning).click()
    expect(editor).to_have_value("Another")
    assert History(site_home).find(tab.chat_id).turns == 3
    tab.button("Ask again").click()
    tab.button("Delete and ask").click()
    expect(tab.questions).to_have_text(["Question 0", "Another"])
    expect(tab.answers).to_have_text(["Answer 0", "Anew."])
    assert "Question 1" not in prompts[-1]


def test_a_damaged_turn_is_named_and_can_be_asked_again(enter, reply, site, site_home):
    tab = enter(store(site_home, site.name, [Turn(state="failed", is_damaged=True)]))
    expect(tab.turns).to_contain_text("This turn was damaged")
    reply("Anew.")
    tab.button("Edit the question").click()
    tab.page.get_by_label("Edited question").fill("Again")
    tab.button("Ask again").click()
    expect(tab.answers).to_have_text(["Anew."])


def test_options_reach_the_model_and_stay_with_the_conversation(enter, reply, site_home, prompts):
    tab = enter()
    reply(LONG)
    tab.set_options({"System prompt": "Be brief.", "Max tokens": 15, "Top-k": 3, "Seed": 7})
    tab.ask("Hi", state="length")
    expect(tab.turns).to_contain_text("15 tokens")
    assert "Be brief." in prompts[-1]
    assert History(site_home).find(tab.chat_id).terms.options.items() >= {"top_k": 3}.items()

    other = enter(tab.chat_id)
    other.button("Options").click()
    expect(other.page.get_by_label("System prompt")).to_have_value("Be brief.")
    expect(other.page.get_by_label("Seed")).to_have_value("7")
    expect(other.page.get_by_label("Max tokens")).to_have_value("15")


def test_a_reload_and_a_closed_tab_lose_nothing_of_an_answer(enter, reply):
    tab, brake = enter(), reply(LONG, is_slow=True)
    tab.send("Go on at length")
    expect(tab.answers).to_contain_text("The first words.")
    tab.page.reload()
    expect(tab.answers).to_contain_text("The first words.")
    tab.expect_state("running")
    chat_id = tab.chat_id
    tab.page.close()
    brake.unlink()
    expect(enter(chat_id).answers).to_have_text(LONG)


def test_selection_place_and_an_open_fold_outlast_polling(enter, reply, site, site_home):
    tab = enter(store(site_home, site.name, pairs(8)))
    brake, scroller = reply(LONG, is_slow=True), tab.page.get_by_role("region", name="Conversation")
    tab.send("Go on at length")
    expect(tab.answers.last).to_contain_text("The first words.")
    tab.page.get_by_text("Reasoning").last.click()
    tab.answers.last.locator("p").evaluate(
        "p => getSelection().setBaseAndExtent(p.firstChild, 4, p.firstChild, 15)"
    )
    scroller.evaluate("it => { it.scrollTop = 100 }")
    brake.unlink()
    tab.expect_state("done")
    tab.await_looks(1)
    assert tab.page.evaluate("getSelection().toString()") == "first words"
    assert scroller.evaluate("it => it.scrollTop") == 100
    expect(tab.page.get_by_text("Hm.")).to_be_visible()
    tab.button("Scroll to the end").click()
    expect(tab.button("Retry").last).to_be_in_viewport()


def test_a_hidden_tab_looks_rarely_and_catches_up_when_it_returns(enter, site, site_home):
    tab = enter(chat_id := store(site_home, site.name, pairs(1)))
    # From here on no timer fires, and the delays that the page asks for are noted.
    tab.page.evaluate(
        """() => {
            window.delays = [];
            window.setTimeout = (_, delay) => delays.push(delay);
            window.turnTo = (hidden) => {
                Object.defineProperty(document, "hidden", {value: hidden, configurable: true});
                document.dispatchEvent(new Event("visibilitychange"));
            };
            turnTo(false);
            turnTo(true);
        }"""
    )
    wait_until(lambda: tab.page.evaluate("delays") == [30_000] * 3)
    History(site_home).rename(chat_id, "Meanwhile")
    tab.page.evaluate("turnTo(false)")
    expect(tab.listed).to_have_text(["Meanwhile"])
    expect(tab.page).to_have_title("Meanwhile · Deltafin")


def test_two_tabs_follow_each_other(enter, visit, reply):
    first, brake = enter(), reply(LONG, is_slow=True)
    first.send("Go on at length")
    second = visit(first.page.url, beside=first)
    expect(second.answers).to_contain_text("The first words.")
    second.button("Stop").click()
    first.expect_state("stopped")

    brake.unlink()
    reply("Short.")
    second.expect_state("stopped")
    second.ask("And now?")
    expect(first.answers.last).to_have_text("Short.")

    first.box.fill("Half a thought")
    second.button("Delete this conversation").click()
    second.button("Delete").click()
    expect(first.problem).to_contain_text("no longer there")
    expect(first.box).to_have_value("Half a thought")
    expect(first.listed).to_have_count(0)


def test_markup_from_users_files_and_models_stays_text(enter, reply, site, site_home):
    tricks = '![a](http://127.0.0.1:9/a.png) [b](javascript:alert(3))\n\n```"><i>\nc\n```'
    failed = Turn(MARKUP, (Attachment(MARKUP, 1, "a"),), state="failed", error=MARKUP)
    tab = enter(store(site_home, site.name, [failed], name=MARKUP))
    for place in ".question", ".turn bdi", ".notice p", "#title", "#chats bdi":
        expect(tab.page.locator(place)).to_have_text(MARKUP)

    reply(f"{MARKUP}\n\n{tricks}", reasoning=MARKUP)
    tab.page.get_by_role("link", name="New chat").click()
    expect(tab.turns).to_have_count(0)
    tab.page.locator("#picker").set_input_files(text_file(MARKUP, MARKUP.encode()))
    expect(tab.page.locator("#attached bdi")).to_have_text(MARKUP)
    tab.ask(MARKUP)
    expect(tab.answers).to_contain_text(MARKUP)
    expect(tab.page.locator(".reasoning div")).to_have_text(MARKUP)
    expect(tab.listed).to_have_text([MARKUP, MARKUP])
    tab.button("Delete this conversation").click()
    expect(tab.page.get_by_role("alertdialog")).to_contain_text(MARKUP)
    made = "body script, img[src=x], .turn :is(img, b, i, [style], [href^=javascript])"
    expect(tab.page.locator(made)).to_have_count(0)


def test_a_conversation_is_named_found_exported_and_deleted(enter, site, site_home):
    store(site_home, site.name, [("Tides", "The moon.")], name="taken")
    tab = enter(store(site_home, site.name, pairs(2)))
    tab.button("Name this conversation").click()
    name = tab.page.get_by_role("textbox", name="Name")
    name.fill("taken")
    name.press("Enter")
    expect(tab.page.get_by_role("dialog")).to_contain_text("choose another name")
    name.fill("plans")
    name.press("Enter")
    expect(tab.listed).to_have_text(["plans", "taken"])
    tab.page.get_by_role("searchbox").fill("tide")
    expect(tab.listed).to_have_text(["taken"])

    with tab.page.expect_download() as download:
        tab.button("Export as Markdown").click()
    assert download.value.suggested_filename == "plans.md"
    assert "Answer 1" in download.value.path().read_text()

    tab.button("Delete this conversation").click()
    tab.button("Delete").click()
    expect(tab.page.get_by_text("What would you like to ask?")).to_be_visible()
    assert [each.name for each in History(site_home).all()] == ["taken"]


def test_a_long_conversation_opens_at_its_end_and_gets_all_its_turns(enter, site, site_home):
    tab = enter(store(site_home, site.name, pairs(150)))
    expect(tab.questions).to_have_count(150)
    assert tab.questions.all_text_contents() == [question for question, _ in pairs(150)]
    expect(tab.answers.last).to_be_in_viewport()


def test_the_keyboard_is_enough(enter, reply, site, site_home):
    store(site_home, site.name, [("Older", "Yes.")])
    tab = enter()
    keys = tab.page.keyboard
    reply("Seen.")
    expect(tab.box).to_be_focused()
    keys.type("One")
    tab.box.dispatch_event("keydown", {"key": "Enter", "isComposing": True})
    keys.press("Shift+Enter")
    keys.type("two")
    keys.press("Enter")
    tab.expect_state("done")
    assert tab.questions.text_content() == "One\ntwo"

    keys.press("ArrowUp")
    expect(tab.page.get_by_label("Edited question")).to_be_focused()
    keys.press("Escape")
    expect(tab.button("Edit the question")).to_be_focused()
    keys.press("Shift+Escape")
    for key in "Tab", "Tab", "Tab", "Enter":
        keys.press(key)
    expect(tab.page.get_by_label("System prompt")).to_be_focused()
    keys.press("Escape")
    expect(tab.button("Options")).to_be_focused()

    expect(tab.listed).to_have_count(2)
    for key in "ControlOrMeta+k", "ArrowDown", "ArrowDown", "Enter":
        keys.press(key)
    expect(tab.questions).to_have_text(["Older"])
    expect(tab.box).to_be_focused()
    keys.press("ControlOrMeta+Shift+o")
    expect(tab.turns).to_have_count(0)
    unnamed = r"- (button|link|textbox|searchbox|combobox|img)( \[.*)?:?$"
    assert not re.search(unnamed, tab.page.locator("body").aria_snapshot(), re.MULTILINE)


def test_a_phone_has_a_drawer_and_nothing_is_wider_than_its_screen(enter, site, site_home):
    wide = f"{'w' * 200}\n\n```\n{'x' * 200}\n```\n\n{'| cell ' * 30}|\n{'|-' * 30}|"
    store(site_home, site.name, [("q" * 200, wide)])
    tab = enter(device=PHONE)
    tab.button("Conversations").tap()
    tab.listed.tap()
    expect(tab.listed).to_be_hidden()
    expect(tab.answers.locator("table")).to_be_visible()
    for place in "html", "#scroller":
        assert tab.page.locator(place).evaluate("it => it.scrollWidth") == 390
    tab.box.fill("One")
    tab.box.press("Enter")
    expect(tab.box).to_have_value("One\n")
