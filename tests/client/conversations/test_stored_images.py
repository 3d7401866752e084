"""Images in the stored conversations: once each, deleted with their turns, and damage."""

import contextlib
import sqlite3
from pathlib import Path

import pytest
from markdown_it import MarkdownIt
from msgspec.structs import replace

from deltafin.client.conversations import rows
from deltafin.client.conversations.attachments import attached
from deltafin.client.conversations.history import History
from deltafin.client.conversations.records import Conversation, Turn
from deltafin.client.conversations.transcript import markdown_of, messages_of
from deltafin.tiers.errors import StoreError
from support.vision import image_file, image_part, url_of

ONE, TWO = (image_file((200, 150), seed) for seed in (1, 2))
FIRST_VERSION = Path(__file__).with_name("first_version.sql")


@pytest.fixture
def history(home):
    home.prepare()
    return History(home)


def turn(*images, name="a.png"):
    files = ()
    for image in images:
        files = attached(files, name, image)
    return Turn("Why?", files, text="So.", state="done")


def put(history, *turns, start=0, id_="a"):
    history.save(Conversation(id_, turns=start + len(turns), revision=1), turns)


def images(history, id_="a"):
    return [[file.data for file in each.files] for each in history.read(id_)[1]]


def query(home, text):
    with contextlib.closing(sqlite3.connect(home.conversations)) as connection:
        return connection.execute(text).fetchall()


def copies(home, image):
    """By a stretch of it that lies within one page."""
    return home.conversations.read_bytes().count(image[-100:-68])


def test_an_image_is_stored_once_and_stays_for_as_long_as_a_turn_has_it(history, home):
    put(history, turn(ONE), turn(TWO, ONE), turn(TWO))
    assert images(history) == [[ONE], [TWO, ONE], [TWO]]
    assert (copies(home, ONE), copies(home, TWO)) == (1, 1)
    put(history, turn(), start=2)
    assert images(history) == [[ONE], [TWO, ONE], []]
    put(history, turn(TWO), turn(ONE))
    put(history, turn(), start=1)
    assert images(history) == [[TWO], []]
    assert (copies(home, ONE), copies(home, TWO)) == (0, 1)


def test_a_deleted_conversation_takes_its_images_and_spares_anothers(history, home):
    put(history, turn(ONE, TWO)), put(history, turn(TWO), id_="b")
    history.delete(lambda each: each.id == "a")
    assert (copies(home, ONE), images(history, "b")) == (0, [[TWO]])


def test_listing_polling_and_a_growing_answer_touch_no_image(history, home, monkeypatch):
    put(history, turn(ONE))
    monkeypatch.setattr(rows, "select_image", lambda *_: pytest.fail("An image was read."))
    history.update("a", replace(turn(ONE), text="More."))
    history.listed(), history.latest_questions(9)
    ((file,),) = [each.files for each in history.read("a", with_files=False)[1]]
    assert (file.data, file.image.width, file.image.height) == (b"", 200, 150)
    assert query(home, "SELECT max(length(record)) < 1000 FROM turns") == [(1,)]


@pytest.mark.parametrize("harm", ["bit", "page"])
def test_a_damaged_image_loses_only_itself(history, home, harm):
    put(history, turn(ONE, TWO), turn())
    data = bytearray(home.conversations.read_bytes())
    place = data.index(ONE[6000:6032])
    if harm == "bit":
        data[place] ^= 1
    else:
        data[place - place % 4096 : place - place % 4096 + 4096] = bytes(4096)
    home.conversations.write_bytes(data)
    found, turns = history.read("a")
    assert images(history) == [[b"", TWO], []]
    text = {"type": "text", "text": "[The image a.png is left out.]\n\nWhy?"}
    said = [each["content"] for each in messages_of(None, turns)]
    assert said == [[image_part(TWO), text], "So.", "Why?", "So."]
    assert "which was damaged" in markdown_of(found, turns, is_whole=False)
    put(history, turn(), start=2)
    assert len(images(history)) == 3


def test_attaching_a_damaged_image_again_mends_the_earlier_turn(history, home):
    put(history, turn(ONE))
    home.conversations.write_bytes(home.conversations.read_bytes().replace(b"IEND", b"IENE"))
    assert images(history) == [[b""]]
    put(history, turn(ONE), start=1), put(history, turn(), start=1)
    assert images(history) == [[ONE], []]


def test_the_first_version_opens_whole_and_only_a_stored_image_raises_it(
    history, home, monkeypatch
):
    home.states.mkdir()
    with contextlib.closing(sqlite3.connect(home.conversations)) as connection:
        connection.executescript(FIRST_VERSION.read_text())
    old = history.read("work")
    said = [each["content"] for each in messages_of(None, old[1])]
    assert said == ["a.txt:\n```\nA\n```\n\nWhy?", "So."]
    put(history, turn())
    with monkeypatch.context() as patch, pytest.raises(StoreError):
        patch.setattr(rows, "select_image", lambda db, *_: db.execute("a failure midway"))
        put(history, turn(ONE))
    assert query(home, "PRAGMA user_version") == [(1,)] and images(history) == [[]]
    put(history, turn(ONE))
    assert query(home, "PRAGMA user_version") == [(2,)]
    assert (history.read("work"), images(history)) == (old, [[ONE]])


def test_a_flipped_bit_of_the_version_hides_no_image(history, home):
    put(history, turn(ONE))
    sound = home.conversations.read_bytes()
    for bit in range(32):
        home.conversations.write_bytes(sound[:60] + (2 ^ 1 << bit).to_bytes(4) + sound[64:])
        assert images(history) == [[ONE]]


def test_an_export_holds_the_file_itself_whatever_its_name():
    name = "a](x) *[`<b>&amp;\\.png"
    tokens = MarkdownIt().parse(markdown_of(Conversation(), [turn(ONE, name=name)]))
    (shown,) = [part for each in tokens for part in each.children or () if part.type == "image"]
    assert shown.attrs["src"] == url_of(ONE)
    assert "".join(part.content for part in shown.children) == name
