"""Single HTTP requests over kept connections, through the proxy that the system names."""

import contextlib
import ssl
import urllib.request
from collections.abc import Iterator
from functools import cached_property
from typing import Any
from urllib.parse import unquote

import certifi
import urllib3
from urllib3.util import parse_url

TIMEOUT = urllib3.Timeout(connect=10.0, read=30.0)
CONNECTIONS = 16

Response = urllib3.BaseHTTPResponse
Failure = urllib3.exceptions.HTTPError


class HttpClient:
    """On urllib3, which reads a body in large steps: httpx takes a core for 200 MB/s."""

    def __init__(self) -> None:
        self._proxies = urllib.request.getproxies()
        self._pools: dict[tuple[str | None, str | None], urllib3.PoolManager] = {}

    def send(self, method: str, url: str, headers: dict[str, str]) -> Response:
        """Follows no redirect, and leaves the body to be read. Raises Failure."""
        scheme, _, host, *_ = parse_url(url)
        if (scheme, host) not in self._pools:
            self._pools[scheme, host] = self._pool(scheme or "", host or "")
        return self._pools[scheme, host].request(
            method, url, headers=headers, redirect=False, retries=False, preload_content=False
        )

    def _pool(self, scheme: str, host: str) -> urllib3.PoolManager:
        proxy = self._proxies.get(scheme) or self._proxies.get("all")
        options: dict[str, Any] = {"maxsize": CONNECTIONS, "timeout": TIMEOUT}
        if scheme == "https":
            options["ssl_context"] = self._trust
        if not proxy or urllib.request.proxy_bypass(host):
            return urllib3.PoolManager(**options)
        address = parse_url(proxy if "://" in proxy else f"http://{proxy}")
        if address.scheme not in ("http", "https"):
            raise Failure(f"a {address.scheme} proxy is not supported, only an HTTP one")
        login = urllib3.make_headers(proxy_basic_auth=address.auth and unquote(address.auth))
        return urllib3.ProxyManager(address._replace(auth=None).url, proxy_headers=login, **options)

    @cached_property
    def _trust(self) -> ssl.SSLContext:
        """The system's roots or SSL_CERT_FILE, and certifi's: Python on a Mac may have none."""
        context = ssl.create_default_context()
        context.load_verify_locations(certifi.where())
        return context


@contextlib.contextmanager
def finishing(response: Response) -> Iterator[Response]:
    """A connection is kept only if nothing is left of its answer, which may be a whole shard."""
    try:
        yield response
    finally:
        if response.length_remaining == 0:
            response.drain_conn()
        else:
            response.close()
        response.release_conn()
