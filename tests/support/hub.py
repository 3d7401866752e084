"""Stands in for the model hub on loopback, with its redirects, errors and faults."""

import contextlib
import json
import re
import secrets
import threading
from collections import deque
from collections.abc import Iterator
from pathlib import Path
from typing import Self
from urllib.parse import quote, unquote

from support.hub_files import PublishedFile, snapshot
from support.loopback import Answer, LoopbackServer, Request

FAULTS = ("ignore-range", "short", "wrong-range", "429", "500", "stall")

_RESOLVE = re.compile(r"/(?P<repo>[^/]+(?:/[^/]+)?)/resolve/(?P<revision>[^/]+)/(?P<file>.+)")
_INFO = re.compile(r"/api/models/(?P<repo>[^/]+(?:/[^/]+)?)(?:/revision/(?P<revision>[^/]+))?")
_COMMITS = re.compile(r"/api/models/(?P<repo>[^/]+/[^/]+)/commits/(?P<revision>[^/]+)")
WITHHOLD_S = 8  # At most, so that a test which waits for the answer fails and does not hang.
_RANGE = re.compile(r"bytes=(\d+)-(\d*)|bytes=-(\d+)")


class LocalHub:
    """A hub at `url`, which redirects safetensors to signed addresses at `signed_url`.

    `requests` lists what both ports were asked. Set `token` to require one, `delay` to wait that
    many seconds before each Range answer, and `retry_after` for the seconds that a 429 asks for.
    `lacks` makes it a poorer mirror: any of "commit" (the header), "api" and "range".
    """

    def __init__(self):
        self.requests: list[Request] = []
        self.token: str | None = None
        self.delay = 0.0
        self.lacks: set[str] = set()
        self.retry_after = 1
        self._revisions: dict[str, dict[str, dict[str, PublishedFile]]] = {}
        self._main: dict[str, str] = {}
        self._signed: dict[str, PublishedFile] = {}
        self._faults: deque[str] = deque()
        self._withheld: dict[int, threading.Event] = {}
        self._stopped = threading.Event()
        self._servers = LoopbackServer(self._answer_hub), LoopbackServer(self._answer_signed)
        self.url, self.signed_url = (server.url for server in self._servers)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_) -> None:
        self.stop()

    def publish(self, repo: str, folder: Path | str, revision: str | None = None) -> str:
        """Makes the files now in `folder` a revision of `repo`, and moves `main` to it."""
        revision = revision or secrets.token_hex(20)
        self._revisions.setdefault(repo, {})[revision] = snapshot(Path(folder))
        self._main[repo] = revision
        return revision

    def expire(self) -> None:
        """Makes every signed address given so far answer 403."""
        self._signed.clear()

    def fail_next(self, kind: str, count: int = 1) -> None:
        """Spoils the next `count` Range answers, after any faults that are already waiting."""
        if kind not in FAULTS:
            raise ValueError(f"The fault {kind!r} is not one of {', '.join(FAULTS)}.")
        self._faults.extend([kind] * count)

    @contextlib.contextmanager
    def spoiling(self, name: str, offset: int) -> Iterator[None]:
        """For the block, one bit of the small file `name` is served wrong, under the right hash."""
        files = [self._revisions[repo][main][name] for repo, main in self._main.items()]
        for file in files:
            file.flip(offset)
        try:
            yield
        finally:
            for file in files:
                file.flip(offset)

    @contextlib.contextmanager
    def withholding(self, offset: int) -> Iterator[None]:
        """Range answers with that byte of any file wait for the end of the block."""
        self._withheld[offset] = released = threading.Event()
        try:
            yield
        finally:
            released.set()

    def stop(self) -> None:
        """Refuses new connections and cuts the open ones, as a lost network does."""
        for server in self._servers:
            server.stop()
        self._stopped.set()

    def _answer_hub(self, request: Request) -> Answer:
        self.requests.append(request)
        if self.token is not None and request.authorization != f"Bearer {self.token}":
            return _error(401, "Access to this model is restricted.", "GatedRepo")
        pages = (_RESOLVE,) if "api" in self.lacks else (_COMMITS, _INFO, _RESOLVE)
        match = next(filter(None, (page.fullmatch(request.path) for page in pages)), None)
        if match is None:
            return _error(404, "There is no such page.")
        repo, revision = unquote(match["repo"]), unquote(match["revision"] or "main")
        if repo not in self._main:
            return _error(404, "Repository not found", "RepoNotFound")
        commit = self._main[repo] if revision == "main" else revision
        files = self._revisions[repo].get(commit)
        if files is None:
            return _error(404, "Revision not found", "RevisionNotFound")
        if match.re is _COMMITS:
            return _json(200, [{"id": each} for each in reversed(self._revisions[repo])])
        if match.re is _INFO:
            siblings = [{"rfilename": name, "size": file.size} for name, file in files.items()]
            return _json(200, {"id": repo, "sha": commit, "siblings": siblings})
        answer = self._resolve(request, files, unquote(match["file"]))
        if "commit" not in self.lacks:
            answer.headers["X-Repo-Commit"] = commit
        return answer

    def _resolve(self, request: Request, files: dict[str, PublishedFile], name: str) -> Answer:
        file = files.get(name)
        if file is None:
            return _error(404, "Entry not found", "EntryNotFound")
        if not file.redirected:
            return self._serve(request, file)
        query = f"Signature={secrets.token_hex(16)}"
        self._signed[query] = file
        headers = {
            "Location": f"{self.signed_url}/signed/{quote(name)}?{query}",
            "X-Linked-Size": str(file.size),
            "X-Linked-Etag": f'"{file.etag}"',
        }
        return Answer(302, headers)

    def _answer_signed(self, request: Request) -> Answer:
        self.requests.append(request)
        file = self._signed.get(request.query)
        return self._serve(request, file) if file else _error(403, "The address has expired.")

    def _serve(self, request: Request, file: PublishedFile) -> Answer:
        headers = {"Accept-Ranges": "bytes", "ETag": f'"{file.etag}"'}
        whole = Answer(200, headers, file.size, file.read(0, file.size))
        span = _parse_range(request.range, file.size)
        if span is None or "range" in self.lacks:
            return whole
        self._stopped.wait(self.delay)
        start, stop = span
        for offset, released in list(self._withheld.items()):
            if start <= offset < stop:
                released.wait(WITHHOLD_S)
        if start >= stop:
            return Answer(416, {"Content-Range": f"bytes */{file.size}"})
        fault = self._next_fault()
        match fault:
            case "ignore-range":
                return whole
            case "429":
                return Answer(429, {"Retry-After": str(self.retry_after)})
            case "500":
                return _error(500, "Internal error")
            case "wrong-range":
                # The same length where the file allows, so that only Content-Range tells.
                shift = -1 if start else 1
                start, stop = start + shift, min(stop + shift, file.size)
        sent = (stop - start) // 2 if fault in ("short", "stall") else stop - start
        headers["Content-Range"] = f"bytes {start}-{stop - 1}/{file.size}"
        return Answer(206, headers, stop - start, file.read(start, start + sent), fault == "stall")

    def _next_fault(self) -> str | None:
        try:
            return self._faults.popleft()
        except IndexError:
            return None


def _parse_range(header: str | None, size: int) -> tuple[int, int] | None:
    """The half-open span that a header asks for, or None when HTTP says to ignore it."""
    match = _RANGE.fullmatch(header or "")
    if match is None:
        return None
    first, last, tail = match.groups()
    if tail:
        return max(size - int(tail), 0), size
    return int(first), min(int(last) + 1, size) if last else size


def _json(status: int, value: object) -> Answer:
    body = json.dumps(value).encode()
    return Answer(status, {"Content-Type": "application/json"}, len(body), [body])


def _error(status: int, message: str, code: str | None = None) -> Answer:
    answer = _json(status, {"error": message})
    if code:
        answer.headers |= {"X-Error-Code": code, "X-Error-Message": message}
    return answer
