"""Requests to the Hugging Face hub, with bounded retries and errors that name the cause."""

import contextlib
import errno
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from http import HTTPStatus

lazy from huggingface_hub import (
    constants,
    errors,
    get_hf_file_metadata,
    get_session,
    hf_hub_download,
    hf_hub_url,
    model_info,
)
lazy from huggingface_hub.utils import (
    build_hf_headers,
    hf_raise_for_status,
    parse_ratelimit_headers,
)

from hedgelens.errors import HedgelensError, InputError
from hedgelens.progress import log_message

type Listing = dict[str, int]  # size in bytes of each file of a commit, by its relative path

MAX_RETRIES = 5
MAX_TOTAL_RETRY_SECONDS = 330  # the hub's rate limit windows last 300 seconds
_FIRST_BACKOFF_SECONDS = 0.5
_TIMEOUT_SECONDS = 15
_RETRYABLE_STATUS_CODES = (408, 429, 500, 502, 503, 504)
_STORAGE_ERRNOS = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EROFS, errno.EACCES)
_LOGIN_ADVICE = "log in with `hf auth login`, or set HF_TOKEN"


class HubUnavailableError(InputError):
    """The hub did not serve a request, and did not say that the model is absent or private."""


@dataclass(frozen=True)
class HubClient:
    repo_id: str

    def fetch_listing(self, revision: str | None) -> tuple[str, Listing]:
        """Return the commit that `revision` resolves to, and that commit's listing."""
        with self._translate_errors("the file listing", revision):
            info = _call_with_retries(
                lambda: model_info(
                    self.repo_id, revision=revision, files_metadata=True, timeout=_TIMEOUT_SECONDS
                )
            )
            if not info.siblings:
                raise ValueError("the hub listed no files")
        return str(info.sha), {file.rfilename: file.size or 0 for file in info.siblings}

    def download_file(self, commit: str, filename: str) -> None:
        """Download `filename` into the Hugging Face cache's snapshot of `commit`."""
        with self._translate_errors(filename, commit):
            # `hf_hub_download` waits out a rate limit of any length, so probe for one first.
            url = hf_hub_url(self.repo_id, filename, revision=commit)
            _call_with_retries(lambda: get_hf_file_metadata(url))
            hf_hub_download(self.repo_id, filename, revision=commit)

    def fetch_file_prefix(self, commit: str, filename: str, byte_count: int) -> bytes:
        """Return the first `byte_count` bytes of `filename`, without storing them."""

        def send_request() -> bytes:
            url = hf_hub_url(self.repo_id, filename, revision=commit)
            headers = build_hf_headers() | {"Range": f"bytes=0-{byte_count - 1}"}
            response = get_session().get(url, headers=headers, timeout=_TIMEOUT_SECONDS)
            hf_raise_for_status(response)
            return response.content

        with self._translate_errors(filename, commit):
            return _call_with_retries(send_request)

    @contextlib.contextmanager
    def _translate_errors(self, resource: str, revision: str | None) -> Iterator[None]:
        try:
            yield
        except errors.GatedRepoError:
            raise InputError(
                f"{self.repo_id} is gated. Accept its terms at huggingface.co/{self.repo_id}, "
                f"then {_LOGIN_ADVICE}."
            ) from None
        except errors.RepositoryNotFoundError:
            raise InputError(
                f"Model not found: {self.repo_id} is not a local path or a public repository on "
                f"the Hugging Face hub. If the repository is private, {_LOGIN_ADVICE}."
            ) from None
        except errors.RevisionNotFoundError:
            raise InputError(f"{self.repo_id} has no revision {revision}.") from None
        except Exception as error:  # the client and its transports share no base class
            if isinstance(error, OSError) and error.errno in _STORAGE_ERRNOS:
                raise HedgelensError(
                    f"Cannot write {resource} of {self.repo_id} to {constants.HF_HUB_CACHE}: "
                    f"{error.strerror}. Set HF_HUB_CACHE to a writable directory with free space."
                ) from None
            raise HubUnavailableError(
                f"{self.repo_id} is not a local path, and downloading {resource} from the Hugging "
                f"Face hub failed: {_describe_failure(error)}."
            ) from None


def _call_with_retries[T](send_request: Callable[[], T]) -> T:
    """Retry a rate-limited or transiently failing request, within both retry limits."""
    total_delay = 0.0
    for retry_index in range(MAX_RETRIES):
        try:
            return send_request()
        except errors.HfHubHTTPError as error:
            status_code = error.response.status_code
            delay = _get_requested_delay(error) or _FIRST_BACKOFF_SECONDS * 2**retry_index
            total_delay += delay
            if status_code not in _RETRYABLE_STATUS_CODES or total_delay > MAX_TOTAL_RETRY_SECONDS:
                raise
        log_message(f"The Hugging Face hub returned HTTP {status_code}. Retrying in {delay:g} s.")
        time.sleep(delay)
    return send_request()


def _get_requested_delay(error: errors.HfHubHTTPError) -> int | None:
    """Return the seconds to wait according to the RateLimit or Retry-After header, if any."""
    rate_limit = parse_ratelimit_headers(error.response.headers)
    if rate_limit and rate_limit.remaining == 0:
        return rate_limit.reset_in_seconds + 1  # the header's value is rounded down
    retry_after = error.response.headers.get("Retry-After", "")
    return int(retry_after) if retry_after.isdecimal() else None


def _describe_failure(error: BaseException) -> str:
    if isinstance(error, errors.LocalEntryNotFoundError) and error.__cause__:
        error = error.__cause__
    if not isinstance(error, errors.HfHubHTTPError):
        return str(error).strip().partition("\n")[0].removesuffix(".") or type(error).__name__
    if error.response.status_code != HTTPStatus.TOO_MANY_REQUESTS:
        return f"HTTP {error.response.status_code} {error.response.reason_phrase}"
    delay = _get_requested_delay(error)
    retry_time = f"in {delay} s" if delay else "later"
    return f"rate limit exceeded (HTTP 429). Try again {retry_time}, or {_LOGIN_ADVICE}"
