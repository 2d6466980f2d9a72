"""An HTTP client for one server: concurrent requests, retries, and an API key only for the key's own host."""

import itertools
import json
import os
import re
import threading
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from pathlib import PurePath
from typing import Any
from urllib.parse import urlsplit

import openai

from ... import escape
from ...errors import InputError, ModelError, PromptError

MAX_CONCURRENCY, TIMEOUT_SECONDS = 8, 300
MAX_RETRIES, MAX_PROBE_RETRIES = 6, 3
INVALID_TEXT_MESSAGE = "Failed to parse input|output that does not match the expected"  # by llama-server's version


class UnsupportedRequestError(ModelError):
    """The server does not support the request, or its response is malformed."""


class RejectedRequestError(UnsupportedRequestError, PromptError):
    """The server rejects the request's body: one of its fields, or its prompt."""


class InvalidTextError(PromptError):
    """llama-server cannot parse the generated text. On the completions route, the text is not valid UTF-8."""


def _get_api_key(base_url: str) -> str:
    """Return the API key that the environment assigns to the host of `base_url`, or ""."""
    url = urlsplit(base_url)
    if os.environ.get("UQNB_API_HOST") in (url.hostname, url.netloc):
        return os.environ.get("UQNB_API_KEY", "").strip()
    return os.environ.get("OPENAI_API_KEY", "").strip() if _is_openai_host(base_url) else ""


def _is_openai_host(base_url: str) -> bool:
    return urlsplit(base_url)[:2] == urlsplit(os.environ.get("OPENAI_BASE_URL") or "https://api.openai.com")[:2]


def _mark_permanent_error(response: Any) -> None:
    """Set the header that stops the library's retries, on the errors that only have a temporary error's status."""
    if response.is_error and re.search(f"{INVALID_TEXT_MESSAGE}|insufficient_quota".encode(), response.read()):
        response.headers["x-should-retry"] = "false"


class Client:
    def __init__(self, model: str, base_url: str) -> None:
        try:
            url = urlsplit(base_url := base_url.strip().rstrip("/"))
            may_hold_key = "@" in url.netloc or url.query
            if url.scheme not in ("http", "https") or not url.hostname or url.port == 0 or may_hold_key:
                raise ValueError
        except ValueError:  # The value is not shown, since it may hold a key.
            raise InputError(
                "base_url must look like http://localhost:8000/v1. Put an API key in UQNB_API_KEY."
            ) from None
        self.model, self.host, self.root_url = model, url.netloc, base_url.removesuffix("/v1")
        self.label = PurePath(model).name if PurePath(model).is_absolute() else model  # for records and cards
        self.concurrency, self._thread_state = MAX_CONCURRENCY, threading.local()
        self._api_key = _get_api_key(base_url)
        # The library would add these headers from the environment, whatever the host.
        custom_names = re.findall(r"(?m)^\s*([^:\s]+)", os.environ.get("OPENAI_CUSTOM_HEADERS", ""))
        omitted_names = [] if _is_openai_host(base_url) else ["OpenAI-Organization", "OpenAI-Project", *custom_names]
        self._headers: dict[str, Any] = {
            name: openai.Omit() for name in omitted_names if name.lower() != "authorization"
        }
        self._headers["Authorization"] = f"Bearer {self._api_key}" if self._api_key else openai.Omit()
        self._openai = openai.OpenAI(
            api_key=self._api_key or "none",
            base_url=base_url if url.path else f"{base_url}/v1",
            timeout=TIMEOUT_SECONDS,
            http_client=openai.DefaultHttpxClient(
                follow_redirects=False, event_hooks={"response": [_mark_permanent_error]}
            ),
        )

    def send_request[Result](
        self, path: str, body: dict[str, Any] | None, parse: Callable[[Any], Result], is_probe: bool = False
    ) -> Result:
        """POST `body`, or GET without one, and return `parse` of the JSON response.

        A `path` that starts with / is relative to the server's root. `parse` must read every field that is used, so
        that a malformed response is reported here. With `is_probe`, 500 and 501 mean that `path` is unsupported.
        """
        url = self.root_url + path if path.startswith("/") else path
        options: Any = {"headers": self._headers, "max_retries": MAX_PROBE_RETRIES if is_probe else MAX_RETRIES}
        try:
            if body is None:
                content = self._openai.get(url, cast_to=bytes, options=options)
            else:
                content = self._openai.post(url, cast_to=bytes, body={"model": self.model, **body}, options=options)
        except openai.APIConnectionError:
            raise ModelError(
                f"The server at {self.host} does not respond. Start it, and run this again: the saved rows are kept."
            ) from None
        except openai.APIStatusError as error:
            raise self._translate_error(error.status_code, error.response.text, is_probe) from None
        try:
            return parse(json.loads(content))
        except LookupError, TypeError, ValueError, AttributeError:
            raise UnsupportedRequestError(
                f"{self.host} returned a malformed response to {path}: "
                f"{self._quote(content.decode(errors='replace'))}. Check its log, and that base_url ends in /v1."
            ) from None

    def _translate_error(self, status: int, text: str, is_probe: bool) -> ModelError:
        if status == 401:
            hostname = urlsplit(self.root_url).hostname
            return ModelError(f"{self.host} needs a valid API key. Set UQNB_API_KEY, and UQNB_API_HOST to {hostname}.")
        message = f"{self.host} returned {status} for {self.model}: {self._quote(text)}"
        if status == 500 and re.search(INVALID_TEXT_MESSAGE, text):
            return InvalidTextError(message)
        if status in (400, 413, 422):
            return RejectedRequestError(message)
        is_temporary = status in (408, 409, 429) or status >= (502 if is_probe else 500)
        return ModelError(message) if is_temporary else UnsupportedRequestError(message)

    def _quote(self, text: str) -> str:
        """Return one line of a response, without the API key, which a server may repeat in it."""
        return escape.excerpt(" ".join((text.replace(self._api_key, "…") if self._api_key else text).split()), 300)

    @property
    def worker_index(self) -> int:
        """The index of the current thread among those of `map_concurrently`."""
        return getattr(self._thread_state, "index", 0)

    def map_concurrently[Job, Result](
        self, function: Callable[[Job], Result], jobs: Iterable[Job], concurrency: int | None = None
    ) -> list[Result]:
        """Apply `function` to `jobs` round-robin, so that the job at an index always has the same `worker_index`."""
        executors = [
            ThreadPoolExecutor(1, initializer=setattr, initargs=(self._thread_state, "index", index))
            for index in range(concurrency or self.concurrency)
        ]
        try:
            futures = [executor.submit(function, job) for executor, job in zip(itertools.cycle(executors), jobs)]
            return [future.result() for future in futures]
        finally:
            for executor in executors:
                executor.shutdown(wait=False, cancel_futures=True)
