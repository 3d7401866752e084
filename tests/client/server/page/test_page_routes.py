"""The routes that the page calls, over a real socket."""

import base64
from html.parser import HTMLParser

import httpx
import pytest

from deltafin.client import load
from deltafin.client.conversations.history import History
from deltafin.client.server import models
from deltafin.client.server.page.markdown import html_of
from support.running import wait_until
from support.serving import CHAT, serving, user
from support.vision import image_file, make_seeing_k3

SAMPLE = {"temperature": 2, "seed": 5, "max_new": 12}


class Page:
    def __init__(self, running):
        self.http, self.key = running.http, {"Authorization": f"Bearer {running.server.token}"}

    def call(self, method, path, status=200, **body):
        reply = self.http.request(method, f"/page/api/{path}", headers=self.key, json=body or None)
        assert reply.status_code == status, reply.text
        return reply.json()

    def ask(self, question="Why?", **body):
        return self.call("POST", "chats", 201, question=question, options=SAMPLE, **body)

    def ended(self, chat):
        def look():
            found = self.call("GET", f"chats/{chat['id']}")
            return found["state"] != "running" and found

        return wait_until(look)


def through_the_api(running, messages):
    reply = running.ask(CHAT, messages=messages, temperature=2, seed=5, max_tokens=12)
    return reply["choices"][0]["message"]["content"]


@pytest.mark.slow
def test_turns_are_added_edited_and_retried_with_the_apis_tokens(home, tiny_granite):
    with serving(tiny_granite, home) as running:
        page = Page(running)
        file = {"name": "a.txt", "data": base64.b64encode("A\r\n".encode("utf-16")).decode()}
        first = page.ended(page.ask(files=[file]))
        turns, messages = f"chats/{first['id']}/turns", user("a.txt:\n```\nA\n```\n\nWhy?")
        assert first["items"][0]["text"] == through_the_api(running, messages)

        more = {"options": SAMPLE, "revision": first["revision"], "position": 1}
        second = page.ended(page.call("POST", turns, question="And?", **more))
        messages += [{"role": "assistant", "content": first["items"][0]["text"]}, *user("And?")]
        assert second["items"][1]["text"] == through_the_api(running, messages)
        page.call("POST", turns, 409, question="From a stale tab", **more)

        for body in ({"question": " "}, {"question": "x " * 2_000_000}, {"model": "/etc"}):
            page.call("POST", turns, 400, **{"question": "a"} | body)
        page.call("POST", turns, 400, files=[{"name": "a.png", "data": "iVBORwA="}])
        assert page.ended(first) == second

        edited = page.ended(page.call("POST", turns, question="How?", options=SAMPLE, position=0))
        (item,) = edited["items"]
        assert item["text"] == through_the_api(running, user("a.txt:\n```\nA\n```\n\nHow?"))
        assert (edited["title"], item["files"]) == ("How?", [{"name": "a.txt", "bytes": 8}])

        page.call("PATCH", f"chats/{first['id']}", name="work")
        assert History(home).read("work")[1][0].text == item["text"]
        assert "How?" in page.call("GET", f"chats/{first['id']}/export")["markdown"]
        page.call("DELETE", f"chats/{first['id']}")
        page.call("GET", f"chats/{first['id']}", 404)


@pytest.mark.slow
def test_an_image_is_served_as_what_it_is_and_costs_rows_before_its_model_loads(
    home, tiny_granite, tmp_path
):
    load(seeing := make_seeing_k3(tmp_path / "seeing")).close()
    data = image_file(format="GIF") + b"<script>alert(1)</script>"
    file = {"name": "a.html", "data": base64.b64encode(data).decode()}
    with serving(tiny_granite, home) as running:
        page, sizes = Page(running), [{"width": 1000, "height": 700}]
        assert page.call("POST", "files/rows", model=seeing.name, images=sizes) == {"rows": [900]}
        refusal = page.call("POST", "chats", 503, files=[file])["error"]["message"]
        assert "has no vision tower" in refusal and History(home).all() == []
        chat = page.ended(page.ask(files=[file], model=seeing.name))
        (item,) = chat["items"]
        image = item["files"][0]["image"]
        assert (item["tokens"] > 0, image["rows"]) == (True, 6)
        path = f"chats/{chat['id']}/images/{image['digest']}"
        reply = running.http.get(f"/page/api/{path}", headers=page.key)
        names = "content-type", "x-content-type-options", "cache-control"
        assert [reply.headers[name] for name in names] == ["image/gif", "nosniff", "no-store"]
        assert reply.content == data
        page.call("POST", f"chats/{chat['id']}/turns", 503, position=0)  # A retry with Granite.
        assert page.ended(chat) == chat
        page.call("DELETE", f"chats/{chat['id']}")
        page.call("GET", path, 404)


@pytest.mark.slow
def test_polling_reads_no_models_files(home, tiny_granite, monkeypatch):
    with serving(tiny_granite, home) as running:
        page = Page(running)
        chat = page.ended(page.ask())
        monkeypatch.setattr(models, "installed_models", lambda _: 1 / 0)
        assert page.ended(chat)["model"] == tiny_granite.name
        assert page.call("GET", "chats")["chats"][0]["model"] == tiny_granite.name


@pytest.mark.slow
def test_a_stopped_answer_waits_and_one_that_the_server_left_goes_on(home, tiny_granite):
    with serving(tiny_granite, home) as running:
        page, whole = Page(running), through_the_api(running, user("Why?"))
        with running.held():
            stopped, left = page.ask(), page.ask()
            page.call("POST", f"chats/{left['id']}/turns", 409, question="Too early")
            assert page.call("POST", f"chats/{stopped['id']}/stop")["state"] == "stopped"
            running.server.should_exit = True
            wait_until(lambda: History(home).find(left["id"]).state == "interrupted")
    with serving(tiny_granite, home) as running:
        page = Page(running)
        assert page.ended(left)["items"][0]["text"] == whole
        assert page.ended(stopped)["state"] == "stopped"
        page.call("POST", f"chats/{stopped['id']}/continue")
        assert page.ended(stopped)["items"][0]["text"] == whole
        assert running.health()["parked"] == 0


@pytest.mark.slow
def test_an_answer_goes_on_past_the_servers_limit_of_tokens(home, tiny_granite, monkeypatch):
    monkeypatch.setenv("DELTAFIN_SERVER_MAX_TOKENS", "3")
    with serving(tiny_granite, home) as running:
        page = Page(running)
        chat = page.ended(page.ask())
        more = page.ended(page.call("POST", f"chats/{chat['id']}/continue"))
    assert [each["items"][0]["tokens"] for each in (chat, more)] == [3, 6]


@pytest.mark.slow
def test_a_server_with_another_effort_does_not_build_on_an_answers_tokens(home, tiny_k3):
    with serving(tiny_k3, home) as running:
        chat = Page(running).ended(Page(running).ask())
    with serving(tiny_k3, home, effort="off") as running:
        page = Page(running)
        (item,) = page.ended(page.call("POST", f"chats/{chat['id']}/continue"))["items"]
        assert item["text"] == through_the_api(running, user("Why?"))
    assert "starts again" in item["notes"][0]


@pytest.mark.slow
def test_with_saved_state_off_conversations_never_reach_the_disk(home, tiny_granite):
    with serving(tiny_granite, home, saved_state="off") as running:
        page = Page(running)
        assert page.ended(page.ask())["items"][0]["tokens"]
        assert not page.call("GET", "info")["is_kept"]
    assert not list(home.states.glob("*")) and not home.answers.exists()


@pytest.mark.slow
@pytest.mark.parametrize("key", [None, "secret"])
def test_only_the_token_or_the_key_from_the_pages_own_origin_opens_a_route(home, tiny_granite, key):
    with serving(tiny_granite, home, api_key=key) as running:
        http, own = running.http, Page(running).key
        for route in running.server.page.routes():
            path, method = f"/page/api{route.path.format(id='a', digest='b')}", min(route.methods)
            for headers, status in [
                ({}, 401),
                ({"Authorization": "Bearer"}, 401),
                ({"Authorization": "Bearer none"}, 401),
                (own | {"Origin": "http://localhost:1"}, 403),
                (own | {"Sec-Fetch-Site": "same-site"}, 403),
            ]:
                reply = http.request(method, path, headers=headers)
                assert reply.status_code == status
                assert "access-control-allow-origin" not in reply.headers
        for word in filter(None, (running.server.token, key)):
            headers = {"Authorization": f"Bearer {word}", "Origin": running.url}
            reply = http.get("/page/api/chats", headers=headers)
            assert (reply.json(), reply.headers["cache-control"]) == ({"chats": []}, "no-store")
        index = http.get("/")
        assert "default-src 'none'" in index.headers["content-security-policy"]
        assert running.server.token not in index.text
        climbing = httpx.URL(running.url, raw_path=b"/page/static/../api/chats")
        assert http.get(climbing).status_code in (401, 404)
        assert http.get("/v1/models", headers=own).status_code == (401 if key else 200)


@pytest.mark.slow
def test_a_models_markdown_gives_only_harmless_tags_and_links():
    text = (
        "<script>a</script> <img src=x onerror=a> ![b](http://a.test/b) [c](javascript:a)\n"
        '[d](/page/api/chats) <data:text/html,a> [e](https://a.test/"onclick=a)\n\n'
        '```"><b\n</code><i>\n```\n\n|a|b|\n|-:|-|\n|**1**|2|'
    )
    found = []
    parser = HTMLParser()
    parser.handle_starttag = lambda tag, attributes: found.append((tag, dict(attributes)))
    parser.feed(html_of(text))
    tags = {"p", "a", "br", "pre", "code", "table", "thead", "tbody", "tr", "th", "td", "strong"}
    assert {tag for tag, _ in found} == tags
    assert {name for _, attributes in found for name in attributes} == {"href", "class"}
    links = [attributes["href"] for tag, attributes in found if tag == "a"]
    assert links == ["http://a.test/b", "https://a.test/%22onclick=a"]
