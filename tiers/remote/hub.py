"""The remote tier: one revision of a hub repo, read by Range requests."""

import contextlib
import re
import threading
from collections.abc import Callable, Iterator
from typing import NamedTuple, TypeVar
from urllib.parse import quote, urljoin, urlsplit

import msgspec

from deltafin.tiers.catalog import payload
from deltafin.tiers.catalog.payload import Starts
from deltafin.tiers.catalog.safetensors import LARGEST_HEADER, LARGEST_SMALL_FILE, other_format
from deltafin.tiers.catalog.units import Catalog
from deltafin.tiers.errors import DeltafinError, ModelError, StoreError
from deltafin.tiers.names.origin import Hub, is_commit
from deltafin.tiers.remote.http import HttpClient, Response, finishing
from deltafin.tiers.remote.retries import Retries, TransientError, asked_pause

CHUNK = 512 * 1024
MOST_COMMITS = 1000

Told = TypeVar("Told")


class _File(msgspec.Struct):
    rfilename: str


class _Info(msgspec.Struct):
    sha: str = ""
    siblings: list[_File] = []


class _Commit(msgspec.Struct):
    id: str


class _Address(NamedTuple):
    url: str
    size: int
    sha256: str | None


class _Answer(NamedTuple):
    response: Response
    url: str
    onward: str | None
    """The signed address that it redirects to."""
    before: list[Response]


class HubRepo:
    """A hub repo as a `Checkpoint`. Any thread may use it."""

    def __init__(self, name: str, revision: str, hub: Hub) -> None:
        endpoint, self._token = hub.endpoint, hub.token
        self.name = name
        self.revision = revision
        self.endpoint = endpoint.rstrip("/")
        # A mirror's `resolve/main` would follow the hub to a later revision.
        path = re.sub(r"resolve/[^/]+$", f"resolve/{revision}", hub.path or "")
        self._path = path or f"{name}/resolve/{revision}"
        self._addresses: dict[str, _Address] = {}
        self._resolving = threading.Lock()
        self._retries = Retries(name, self.endpoint)
        self._web = HttpClient()

    def commit(self) -> str:
        """The commit that a branch names now. Fetching at it never mixes two revisions."""

        def ask() -> str:
            answer = self._head("config.json")
            if self._is_absent(answer.response, "config.json"):
                lack = ModelError(f"{self.name} has no config.json, so it is not a checkpoint.")
                raise other_format(self) or lack
            hops = (*answer.before, answer.response)
            return next(filter(None, (hop.headers.get("X-Repo-Commit") for hop in hops)), "")

        commit = self._retries.run(ask) or self._info().sha
        if not is_commit(commit):
            raise StoreError(
                f"{self.endpoint} does not name the revision of {self.name}: {self._way_out}"
            )
        return commit

    def history(self) -> list[str]:
        """The commits up to this revision, the latest first. A mirror may not tell."""
        commits = self._ask_api(f"commits/{self.revision}?limit={MOST_COMMITS}", list[_Commit])
        return [commit.id for commit in commits or () if is_commit(commit.id)]

    def names(self) -> list[str]:
        return [file.rfilename for file in self._info().siblings if "/" not in file.rfilename]

    def url(self, file: str) -> str:
        return f"{self.endpoint}/{self._path}/{quote(file)}"

    def headers_for(self, url: str) -> dict[str, str]:
        headers = {"Accept-Encoding": "identity"}
        if self._token and urlsplit(url)[:2] == urlsplit(self.endpoint)[:2]:
            headers["Authorization"] = f"Bearer {self._token}"
        return headers

    def small_file(self, file: str) -> bytes | None:
        def fetch() -> bytes | None:
            with finishing(self._send("GET", self.url(file)).response) as response:
                return None if self._is_absent(response, file) else self._whole(response, file)

        return self._retries.run(fetch)

    def size(self, file: str) -> int | None:
        address = self._retries.run(lambda: self._resolve(file))
        return address.size if address else None

    def sha256(self, file: str) -> str | None:
        """The hub's hash of a whole shard, if it gives one."""
        address = self._retries.run(lambda: self._resolve(file))
        return address.sha256 if address else None

    def read(self, file: str, offset: int, length: int) -> bytes:
        data = bytearray(length)
        self.read_into(memoryview(data), file, offset)
        return bytes(data)

    def read_into(
        self,
        target: memoryview,
        file: str,
        offset: int,
        on_chunk: Callable[[int], None] | None = None,
    ) -> None:
        def fetch() -> None:
            done = 0
            for chunk in self._range(file, offset, len(target)):
                if done + len(chunk) > len(target):
                    raise TransientError("it sent more than was asked for")
                target[done : done + len(chunk)] = chunk
                done += len(chunk)
                if on_chunk:
                    on_chunk(len(chunk))
            if done < len(target):
                raise TransientError("it sent less than was asked for")

        self._retries.run(fetch)

    def read_unit(self, catalog: Catalog, unit: int, slot: memoryview) -> Starts:
        extents = catalog.extents_of(unit)
        starts, _ = payload.laid_out(extents)
        for start, (file, offset, length) in zip(starts, extents, strict=True):
            self.read_into(slot[start : start + length], catalog.files[file], offset)
        return starts

    @property
    def _way_out(self) -> str:
        return (
            f"use another endpoint, or get the model with `hf download {self.name}` and give its "
            "folder to `deltafin import`."
        )

    def _info(self) -> _Info:
        return self._ask_api(f"revision/{self.revision}", _Info) or _Info()

    def _ask_api(self, question: str, kind: type[Told]) -> Told | None:
        """None from a mirror that has only the files."""

        def ask() -> bytes:
            url = f"{self.endpoint}/api/models/{self.name}/{question}"
            with finishing(self._send("GET", url).response) as response:
                return self._whole(response, question) if response.status == 200 else b""

        with contextlib.suppress(DeltafinError, msgspec.DecodeError, UnicodeDecodeError):
            return msgspec.json.decode(self._retries.run(ask), type=kind)
        return None

    def _whole(self, response: Response, file: str) -> bytes:
        data = bytearray()
        for chunk in response.stream(CHUNK):
            data += chunk
            if len(data) > LARGEST_SMALL_FILE:
                raise ModelError(f"{file} in {self.name} is absurdly large.")
        return bytes(data)

    def _range(self, file: str, offset: int, length: int) -> Iterator[bytes]:
        address = self._resolve(file)
        if address is None:
            raise StoreError(f"{self.endpoint} no longer has {file} of {self.name}.")
        span = f"{offset}-{offset + length - 1}"
        with finishing(self._send("GET", address.url, f"bytes={span}").response) as response:
            if response.status in (401, 403, 404, 410):
                if self._addresses.get(file) is address:
                    self._addresses.pop(file, None)
                raise TransientError(f"it answered {response.status}")
            # A server that ignores Range sends the whole shard, of which only the start is cheap.
            if response.status == 200:
                is_whole = response.headers.get("Content-Length") == str(address.size)
                if not (is_whole and offset <= 8 and length <= LARGEST_HEADER):
                    raise TransientError("it ignores Range requests", remedy=self._way_out)
                yield response.read(offset + length, decode_content=False)[offset:]
                return
            if response.status != 206:
                raise TransientError(f"it answered a Range request with {response.status}")
            if response.headers.get("Content-Range") != f"bytes {span}/{address.size}":
                raise TransientError("it sent another range than was asked for")
            yield from response.stream(CHUNK, decode_content=False)

    def _resolve(self, file: str) -> _Address | None:
        """The hub limits resolving, so a shard's signed address is kept until it expires."""
        with _briefly(self._resolving):
            if address := self._addresses.get(file):
                return address
            answer = self._head(file)
            headers = answer.response.headers
            if self._is_absent(answer.response, file):
                return None
            url = answer.onward or answer.url
            size = headers.get("X-Linked-Size" if answer.onward else "Content-Length", "")
            if not size.isdecimal():
                with finishing(self._send("GET", url, "bytes=0-0").response) as probe:
                    size = probe.headers.get("Content-Range", "").rpartition("/")[2]
            if not size.isdecimal():
                raise TransientError(f"it did not give the size of {file}")
            address = self._addresses[file] = _Address(url, int(size), _sha256(answer))
            return address

    def _head(self, file: str) -> _Answer:
        answer = self._send("HEAD", self.url(file))
        with finishing(answer.response):
            return answer

    def _send(self, method: str, url: str, span: str | None = None) -> _Answer:
        """Follows redirects itself, so that the token goes to the hub and nowhere else."""
        before: list[Response] = []
        for _ in range(10):
            headers = self.headers_for(url) | ({"Range": span} if span else {})
            response = self._web.send(method, url, headers)
            self._retries.is_reached = True
            location = response.get_redirect_location()
            onward = urljoin(url, location) if location else None
            commit = response.headers.get("X-Repo-Commit", self.revision)
            is_other = commit != self.revision and is_commit(self.revision)
            is_passing = response.status in (408, 429) or response.status >= 500
            # The hub's own redirect to a signed address is the one that gives the size.
            is_signed = method == "HEAD" and "X-Linked-Size" in response.headers
            if not (is_other or is_passing) and (is_signed or not onward):
                return _Answer(response, url, onward, before)
            with finishing(response):
                if is_passing:
                    raise TransientError(f"it answered {response.status}", asked_pause(response))
                if is_other or not onward:
                    raise StoreError(
                        f"{self.endpoint} serves revision {commit[:40]} of {self.name} in place "
                        f"of {self.revision}: use another mirror."
                    )
            before.append(response)
            url = onward
        raise TransientError("it redirects in a loop")

    def _is_absent(self, response: Response, file: str) -> bool:
        """Whether the repo is there and lacks the file. Any other refusal raises."""
        if response.status < 400:
            return False
        code = response.headers.get("X-Error-Code")
        if code == "GatedRepo":
            raise ModelError(
                f"{self.name} is gated: accept its terms on the hub, then run `hf auth login`."
            )
        if code == "RevisionNotFound":
            raise ModelError(f"{self.endpoint} lacks revision {self.revision} of {self.name}.")
        # A mirror sends no code, and a repo is known by its config.json.
        known = code == "EntryNotFound" or (code is None and file != "config.json")
        if response.status == 404 and known:
            return True
        raise ModelError(
            f"The model {self.name} was not found as a folder or at {self.endpoint} "
            f"(HTTP {response.status}): check the name, or run `hf auth login` if it is "
            "private."
        )


@contextlib.contextmanager
def _briefly(lock: threading.Lock) -> Iterator[None]:
    """Goes on without the lock if its holder hangs, or all would time out one after another."""
    is_held = lock.acquire(timeout=2.0)
    try:
        yield
    finally:
        if is_held:
            lock.release()


def _sha256(answer: _Answer) -> str | None:
    """Past a redirect, an ETag is the storage service's own, and may be another kind of hash."""
    tag = answer.response.headers.get("X-Linked-Etag")
    if tag is None and not answer.before:
        tag = answer.response.headers.get("ETag")
    match = re.fullmatch(r'(?:W/)?"?([0-9a-f]{64})"?', tag or "")
    return match[1] if match else None
