"""A suspect behind an HTTP endpoint: one request for each history, over one connection."""

import http.client
import json
import os
import re
import socket
import threading
import time
import urllib.parse
import zlib
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any
from urllib.error import HTTPError

from aowkit.client.literals import JSON_STRING
from aowkit.console import InputError
from aowkit.evidence import TOP_K
from aowkit.items import WHOLE_NUMBER

MAX_RESPONSE_BYTES = 4 * 2**20
GZIP_WINDOW_BITS = 16 + zlib.MAX_WBITS  # selects the gzip container
DEFAULT_BODY = '{"history": {history}, "k": {k}}'
DEFAULT_HEADERS = {"User-Agent": "aow-verify", "Accept": "application/json", "Accept-Encoding": "gzip"}
PLACEHOLDER = r"\{(?:history|numbers|last|k)\}"


class NonRetryableError(InputError):
    """A retry would fail too. The message holds nothing that the suspect or a credential supplied."""


def parse_header(text: str) -> tuple[str, str]:
    """Parse "Name: value", where ${VARIABLE} comes from the environment. No message may repeat the value."""

    def read_variable(match: re.Match[str]) -> str:
        if match[1] not in os.environ:
            raise InputError(f"a --header uses the environment variable {match[1]}, which is not set")
        return os.environ[match[1]]

    name, colon, value = text.partition(":")
    value = re.sub(r"\$\{(\w+)\}", read_variable, value).strip()
    if not colon or not re.fullmatch(r"[\w-]+", name, re.ASCII) or not re.fullmatch(r"[ -~]*", value):
        raise InputError("a --header must be one line of ASCII, in the form 'Name: value'")
    return name.title(), value


def resolve_placeholder(placeholder: str, history: Sequence[str], top_k: int) -> Any:
    if placeholder != "{numbers}":
        return {"{history}": list(history), "{last}": history[-1], "{k}": top_k}[placeholder]
    if not all(map(WHOLE_NUMBER.fullmatch, history)):
        raise NonRetryableError("{numbers} needs integer ids, and the key's are not; use {history} or --id-map")
    return [int(item.partition(".")[0]) for item in history]


def render_body(template: str, history: Sequence[str], top_k: int) -> bytes:
    """A placeholder may stand unquoted, or as a whole JSON string."""

    def substitute_match(match: re.Match[str]) -> str:
        name = match[0].strip('"')
        return json.dumps(resolve_placeholder(name, history, top_k)) if re.fullmatch(PLACEHOLDER, name) else match[0]

    body = re.sub(f"{JSON_STRING}|{PLACEHOLDER}", substitute_match, template)
    try:
        json.loads(body)
    except ValueError:
        raise NonRetryableError("--body must be JSON, with {history}, {numbers}, {last} or {k} as values") from None
    return body.encode()


def render_url(template: str, history: Sequence[str], top_k: int) -> str:
    """Ids are percent-encoded, and joined by commas."""

    def substitute_match(match: re.Match[str]) -> str:
        value = resolve_placeholder(match[0], history, top_k)
        parts = value if isinstance(value, list) else [value]
        return ",".join(urllib.parse.quote(str(part), safe="") for part in parts)

    return re.sub(PLACEHOLDER, substitute_match, template)


def select_json_path(value: Any, path: Sequence[str]) -> Any:
    """Descend into JSON by names and indices. A "*" selects every element of a list."""
    if not path or value is None or value == []:
        return value
    step, *remaining_path = path
    if step == "*" and isinstance(value, list):
        return [select_json_path(element, remaining_path) for element in value]
    return select_json_path(value[int(step)] if isinstance(value, list) else value[step], remaining_path)


@dataclass(repr=False)
class Endpoint:
    """Maps a history to a list of ids. It follows no redirect and uses no proxy, so headers reach only one host."""

    url: str
    method: str | None = None  # by default GET, if the URL holds the history and there is no body
    body: str | None = None
    path: str = "items"
    headers: dict[str, str] = field(default_factory=dict)
    top_k: int = TOP_K
    timeout: float = 10

    def __post_init__(self) -> None:
        if not re.fullmatch(r"(?i:https?)://[!-~]+", self.url):
            raise InputError("--url must start with http:// or https://, and be ASCII without spaces")
        if not re.match(r"\w+://([\w.-]+|\[[\da-fA-F:.]+\])(:\d+)?($|[/?#])", self.url):
            raise InputError("--url must name a host, with no credential or placeholder; put credentials in a --header")
        self.url_parts = urllib.parse.urlsplit(self.url)
        url_has_history = self._render_target(["1"]) != self._render_target(["2"])
        self.method = self.method or ("GET" if url_has_history and self.body is None else "POST")
        if self.method == "GET" and self.body is not None:
            raise InputError("a GET request has no --body; put the placeholders in --url")
        if self.method == "POST" and self.body is None:
            self.body = "{}" if url_has_history else DEFAULT_BODY
        if self._render_request(["1"]) == self._render_request(["2"]):
            raise InputError("--url or --body must contain {history}, {numbers} or {last}")
        is_tls = self.url_parts.scheme == "https"
        connection_class = http.client.HTTPSConnection if is_tls else http.client.HTTPConnection
        self.connection = connection_class(self.url_parts.netloc, timeout=self.timeout)

    @property
    def is_last_only(self) -> bool:
        return self._render_request(["1", "3"]) == self._render_request(["2", "3"])

    @property
    def literal_texts(self) -> list[str]:
        """All that the user wrote into the request, but for the host."""
        return [self.url_parts.path, self.url_parts.query, self.body or "", *self.headers, *self.headers.values()]

    def _render_target(self, history: Sequence[str]) -> str:
        target = urllib.parse.urlunsplit(("", "", self.url_parts.path or "/", self.url_parts.query, ""))
        return render_url(target, history, self.top_k)

    def _render_request(self, history: Sequence[str]) -> tuple[str, bytes | None]:
        body = None if self.body is None else render_body(self.body, history, self.top_k)
        return self._render_target(history), body

    def _read_response(self) -> tuple[http.client.HTTPResponse, bytes]:
        with self.connection.getresponse() as response:
            while response.status < http.HTTPStatus.OK:  # such as 103 Early Hints: the final response follows
                response.headers = None  # type: ignore[assignment]
                response.begin()
                response.will_close = True  # the connection has taken the interim response for the final one
            content = response.read(MAX_RESPONSE_BYTES + 1)
            if len(content) <= MAX_RESPONSE_BYTES and response.length:
                raise http.client.IncompleteRead(b"")
        if response.will_close or len(content) > MAX_RESPONSE_BYTES:
            self.connection.close()
        return response, content

    def _send_request(self, target: str, body: bytes | None) -> tuple[http.client.HTTPResponse, bytes]:
        is_reused = self.connection.sock is not None
        if not is_reused:
            self.connection.connect()
        # A socket's own timeout restarts with every byte, so a slow response needs a deadline.
        deadline = threading.Timer(self.timeout, self.connection.sock.shutdown, [socket.SHUT_RDWR])
        start_time = time.monotonic()
        deadline.start()
        try:
            content_type = {} if body is None else {"Content-Type": "application/json"}
            self.connection.request(str(self.method), target, body, DEFAULT_HEADERS | content_type | self.headers)
            result = self._read_response()
            if time.monotonic() - start_time >= self.timeout:
                raise TimeoutError
            return result
        except BaseException as error:
            self.connection.close()
            if not (is_reused and isinstance(error, OSError) and time.monotonic() - start_time < self.timeout):
                raise
        finally:
            deadline.cancel()
        return self._send_request(target, body)  # the server had closed the idle connection

    def __call__(self, history: Sequence[str]) -> list[Any] | None:
        response, content = self._send_request(*self._render_request(history))
        if response.status >= http.HTTPStatus.MULTIPLE_CHOICES:
            raise HTTPError("", response.status, "", response.headers, None)
        if len(content) <= MAX_RESPONSE_BYTES and "gzip" in response.getheader("Content-Encoding", "").lower():
            content = zlib.decompressobj(GZIP_WINDOW_BITS).decompress(content, MAX_RESPONSE_BYTES + 1)
        if len(content) > MAX_RESPONSE_BYTES:
            raise NonRetryableError(f"a response exceeds the limit of {MAX_RESPONSE_BYTES >> 20} MiB")
        try:
            items = select_json_path(json.loads(content or "null"), [step for step in self.path.split(".") if step])
            if not isinstance(items, list | None) or any(isinstance(item, list | dict) for item in items or ()):
                raise TypeError
        except (ValueError, LookupError, TypeError, RecursionError):
            raise NonRetryableError(f"the response is not JSON with a list of ids at --path {self.path!r}") from None
        return items
