"""Querying a live suspect, whether an endpoint or a function: rate limiting, retries and the transcript."""

import email.utils
import ssl
import time
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from datetime import UTC
from typing import Any
from urllib.error import HTTPError

from aowkit import console
from aowkit.api import Recommend
from aowkit.client.endpoint import NonRetryableError
from aowkit.client.id_map import IdMap
from aowkit.client.literals import Redactor
from aowkit.client.transcripts import Transcript
from aowkit.console import InputError
from aowkit.evidence import TOP_K, Responses
from aowkit.items import History, normalize_response

# Any other status is treated as its class (RFC 9110, section 15): 4xx refuses one query, and 5xx is retried.
RETRYABLE_CLIENT_STATUSES = {408, 425, 429}
ADVICE_BY_FATAL_STATUS = {
    **dict.fromkeys(range(300, 400), "redirects are not followed, so check --url"),
    **dict.fromkeys((401, 402, 403, 407, 511), "check your credentials and your quota"),
    **dict.fromkeys((405, 406, 415, 426, 501, 505), "check --url, --method and --body"),
}
INITIAL_BACKOFF = 0.25  # seconds
MAX_BACKOFF = 8
MAX_RETRY_AFTER = 120
MAX_INITIAL_FAILURES = 3  # consecutive, before the first response
MAX_CONSECUTIVE_FAILURES = 10
MAX_INITIAL_REFUSALS = 30  # so many queries without one list mean that the request is wrong


def parse_retry_after(header: str | None) -> float | None:
    """The seconds to wait. A date is in GMT, whether it says so or not."""
    text = (header or "").strip()
    try:
        if text.replace(".", "", 1).isdecimal():
            return float(text)
        date = email.utils.parsedate_to_datetime(text)
        return max(0, date.replace(tzinfo=date.tzinfo or UTC).timestamp() - time.time())
    except (ValueError, OverflowError):
        return None


@dataclass
class RetryingClient:
    """Sends each history once, and records each response in the transcript."""

    recommend: Recommend
    name: str = "the suspect"
    transcript: Transcript = field(default_factory=Transcript)
    top_k: int = TOP_K
    pause: float = 0.1
    retries: int = 3
    id_map: IdMap | None = None
    redactor: Redactor | None = None

    def __post_init__(self) -> None:
        self.next_request_time = 0.0
        self.has_connected = False
        self.consecutive_failure_count = 0
        self.query_count = 0
        self.reported_causes: set[str] = set()
        self.retry_queries: set[History] = set()  # they have no list, and are sent once more

    def __call__(self, histories: Sequence[History]) -> Responses:
        responses = self.transcript.responses
        pending = [each for each in dict.fromkeys(histories) if each not in responses or each in self.retry_queries]
        with console.create_progress_bar("querying", len(pending), "query") as progress_bar:
            for history in pending:
                self.retry_queries.discard(history)
                items = self.fetch_list(history)
                has_failed = self.consecutive_failure_count > 0
                self.transcript.add_response(history, items, has_failed)
                if has_failed:
                    self.retry_queries.add(history)
                self._check_initial_refusals()
                progress_bar.update()
        return responses

    def fetch_list(self, history: Sequence[str]) -> list[str]:
        """The suspect's list in the key's ids, or an empty one if it refuses or fails."""
        sent_history = self.id_map.to_suspect_ids(history) if self.id_map else list(history)
        items = normalize_response(self._send_with_retries(sent_history), self.top_k) if sent_history else []
        if self.id_map:
            items = self.id_map.to_key_ids(items)
        return list(map(self.redactor.redact, items)) if self.redactor else items

    def _check_initial_refusals(self) -> None:
        self.query_count += 1
        if self.query_count == MAX_INITIAL_REFUSALS and not any(self.transcript.responses.values()):
            causes = ", ".join(sorted(self.reported_causes)) or "empty lists"
            raise InputError(
                f"{self.name} had no list for any of {MAX_INITIAL_REFUSALS} queries ({causes}); check the URL and "
                "the request, that it uses the key's item ids, and whether it needs --max-history"
            )

    def _report_unanswered(self, cause: str) -> list[str]:
        if cause not in self.reported_causes:
            console.log_message(f"a query went unanswered ({cause})")
        self.reported_causes.add(cause)
        return []

    def _record_success(self) -> None:
        self.has_connected = True
        self.consecutive_failure_count = 0

    def _check_certificate(self, error: BaseException) -> None:
        for candidate in error, getattr(error, "reason", None):  # urllib wraps the error
            if isinstance(candidate, ssl.SSLCertVerificationError):
                raise InputError(
                    f"{self.name}'s certificate is not trusted: {candidate.verify_message}. "
                    "To trust a private authority, name its file in SSL_CERT_FILE"
                ) from None

    def _send_with_retries(self, history: list[str]) -> Iterable[Any] | None:
        """Messages name only an error's type or status, because its text may hold a credential."""
        for attempt in range(self.retries + 1):
            time.sleep(max(0, self.next_request_time - time.monotonic()))
            retry_after = None
            try:
                response = self.recommend(history)
                self._record_success()
                return response
            except NonRetryableError:
                raise
            except HTTPError as error:
                cause = f"HTTP {error.code}"
                if error.code in ADVICE_BY_FATAL_STATUS:
                    raise InputError(f"{self.name} sent {cause}; {ADVICE_BY_FATAL_STATUS[error.code]}") from None
                if error.code in range(400, 500) and error.code not in RETRYABLE_CLIENT_STATUSES:
                    self._record_success()
                    return self._report_unanswered(cause)
                retry_after = parse_retry_after(error.headers.get("Retry-After") if error.headers else None)
            except KeyError:
                self._record_success()
                return self._report_unanswered("the function raised KeyError")
            except (Exception, SystemExit) as error:
                self._check_certificate(error)
                cause = type(error).__name__
            finally:
                self.next_request_time = time.monotonic() + self.pause
            if retry_after is not None and retry_after > MAX_RETRY_AFTER:
                raise InputError(
                    f"{self.name} sent Retry-After: {retry_after:g}, above the maximum of {MAX_RETRY_AFTER} seconds; "
                    "continue later with --resume"
                )
            if retry_after is not None:
                self.next_request_time += retry_after
            elif attempt < self.retries:
                self.next_request_time += min(INITIAL_BACKOFF * 2**attempt, MAX_BACKOFF)

        self.consecutive_failure_count += 1
        max_failures = MAX_CONSECUTIVE_FAILURES if self.has_connected else MAX_INITIAL_FAILURES
        if self.consecutive_failure_count >= max_failures:
            raise InputError(
                f"{self.name} failed on {max_failures} queries in a row ({cause}); check it, its quota and --timeout"
            )
        return self._report_unanswered(f"{cause}; --resume sends it again")
