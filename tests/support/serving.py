"""Runs a real server on loopback, in this process, and reads what it sends."""

import contextlib
import http.client
import json
import ssl
import threading

import anthropic
import httpx
import openai

from deltafin.client.server.lifecycle import Server
from deltafin.client.server.limits import Limits
from deltafin.daemon.settings import load_settings
from support.internals import engine_of, scheduler_of
from support.running import Notes, wait_until

CHAT, TEXT, RESPONSES = "/v1/chat/completions", "/v1/completions", "/v1/responses"
MESSAGES = "/v1/messages"
# One context with no roots, since each client would load them all, and none speaks TLS.
_DIRECT = {"trust_env": False, "verify": ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)}


class Running:
    def __init__(self, server, notes):
        self.server, self.notes, self.url = server, notes, server.url
        self.name, self.models = server.default_name, server.models
        self.http = httpx.Client(base_url=self.url, timeout=60, **_DIRECT)
        sdk = {"api_key": "none", "max_retries": 0}
        self.sdk = openai.OpenAI(
            base_url=f"{self.url}/v1", http_client=openai.DefaultHttpxClient(**_DIRECT), **sdk
        )
        self.anthropic = anthropic.Anthropic(
            base_url=self.url, http_client=anthropic.DefaultHttpxClient(**_DIRECT), **sdk
        )

    def loaded(self, name=None):
        """None unless that model is loaded. It is looked up anew, so that it can be unloaded."""
        named = (each for each in self.models.loaded if each.served.name == (name or self.name))
        return next(named, None)

    @property
    def served(self):
        return self.loaded().served

    @property
    def tracker(self):
        return self.loaded().tracker

    @property
    def model(self):
        return self.served.model

    @property
    def scheduler(self):
        return scheduler_of(self.model)

    @property
    def engine(self):
        return engine_of(self.model)

    @property
    def loop(self):
        wait_until(lambda: self.server.started)
        return self.server.servers[0].get_loop()

    def last_prompt(self):
        ids = next(reversed(self.tracker._kept)).answers[0].prompt_ids
        return self.model.vocabulary.text_of(ids)

    def post(self, path, **body):
        return self.http.post(path, json=body)

    def ask(self, path, **body):
        result = self.post(path, **body).json()
        assert not result.get("error"), result
        return result

    def events(self, path, **body):
        return events_of(self.post(path, stream=True, **body).text)

    def health(self):
        return self.http.get("/health").json()

    @contextlib.contextmanager
    def held(self, name=None):
        """No pass of that model begins in this block."""
        with scheduler_of(self.loaded(name).served.model)._busy:
            yield


@contextlib.contextmanager
def serving(model, home, limits=None, **flags):
    notes, limits = Notes(), limits or Limits(keep_alive_s=0.05)
    settings = load_settings(model=model, home=home.root, **flags)
    with Server(settings, "127.0.0.1", 0, limits, notes) as server:
        thread = threading.Thread(target=server.answer)
        thread.start()
        running = Running(server, notes)
        try:
            yield running
        finally:
            running.http.close()
            running.sdk.close()
            running.anthropic.close()
            server.should_exit = True
            thread.join()


@contextlib.contextmanager
def asking(server, path=TEXT, **body):
    """Gives the reply once its headers have come, and hangs up after the block."""
    connection = http.client.HTTPConnection(server.url.removeprefix("http://"), timeout=30)
    connection.request("POST", path, json.dumps(body))
    with contextlib.closing(connection), connection.getresponse() as reply:
        yield reply


def events_of(text):
    lines = [line.removeprefix("data: ") for line in text.split("\n") if line.startswith("data: ")]
    return [json.loads(line) for line in lines if line != "[DONE]"]


def user(text):
    return [{"role": "user", "content": text}]


def joined(chunks, name="content", index=0):
    choices = (choice for chunk in chunks for choice in chunk["choices"])
    parts = (choice.get("delta", choice) for choice in choices if choice["index"] == index)
    return "".join(part.get(name, "") for part in parts)
