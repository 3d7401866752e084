"""Serves HTTP/1.1 on a loopback port, records each request, and stops dead when told."""

import socket
import socketserver
import threading
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler


@dataclass
class Request:
    """A request as it arrived, and how much of an answer it has had so far."""

    method: str
    path: str
    query: str
    range: str | None
    authorization: str | None
    host: str | None
    status: int | None = None
    bytes_sent: int = 0


@dataclass
class Answer:
    """`length` is what the headers promise. A body that falls short ends the connection."""

    status: int
    headers: dict[str, str] = field(default_factory=dict)
    length: int = 0
    body: Iterable[bytes] = ()
    stall: bool = False  # After the body, keep silent until either side hangs up.


class LoopbackServer(socketserver.ThreadingTCPServer):
    """Answers with `respond`, on a thread for each connection, from the moment it is made."""

    daemon_threads = True
    request_queue_size = 128

    def __init__(self, respond: Callable[[Request], Answer]):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.respond = respond
        self.url = f"http://127.0.0.1:{self.server_address[1]}"
        self._connections: set[socket.socket] = set()
        threading.Thread(target=self.serve_forever, args=(0.02,), daemon=True).start()

    def process_request(self, request, client_address):
        self._connections.add(request)
        super().process_request(request, client_address)

    def close_request(self, request):
        self._connections.discard(request)
        super().close_request(request)

    def stop(self) -> None:
        self.shutdown()
        self.server_close()
        # A kept-alive connection would go on being answered.
        for connection in self._connections.copy():
            with suppress(OSError):
                connection.shutdown(socket.SHUT_RDWR)


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True  # Or each small answer waits 40 ms for an ACK.

    def handle(self):
        with suppress(ConnectionError):
            super().handle()

    def log_message(self, *_):
        pass

    def do_GET(self):
        path, _, query = self.path.partition("?")
        headers = (self.headers[name] for name in ("Range", "Authorization", "Host"))
        request = Request(self.command, path, query, *headers)
        answer = self.server.respond(request)
        request.status = answer.status
        self.send_response(answer.status)
        for name, value in {**answer.headers, "Content-Length": str(answer.length)}.items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            self._send_body(request, answer)

    do_HEAD = do_GET

    def _send_body(self, request: Request, answer: Answer) -> None:
        for chunk in answer.body:
            # Counted first, so that a client which has the bytes finds them in the record.
            request.bytes_sent += len(chunk)
            self.wfile.write(chunk)
        if answer.stall:
            self.rfile.read()
        if request.bytes_sent < answer.length:
            self.close_connection = True
