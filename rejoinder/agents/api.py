"""A model behind a server that speaks OpenAI's chat protocol, named as api:NAME.

The address, the key and the limits come from the environment, so that no job ever records them and a run
can resume with others.
"""

import math
import os
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from importlib.util import find_spec
from typing import Any, TypeVar
from urllib.parse import urlsplit

from rejoinder.errors import RejoinderError, ServerError

T = TypeVar("T")
Messages = list[tuple[str, str]]
"""Pairs of a role ("system", "user" or "assistant") and its text."""

OPENAI = "https://api.openai.com/v1"
ATTEMPTS = 3
"""So many times a request is sent, if the server answers but its answers cannot be used."""


class UnusableAnswer(Exception):
    """Raised by whoever reads an answer. The message says what was wanted."""


def spoken(answer: str) -> str:
    if not answer.strip():
        raise UnusableAnswer("some text")
    return answer.strip()


class ChatServer:
    def __init__(self, model: str) -> None:
        """Checks the environment, but sends nothing."""
        if not model.strip():
            raise RejoinderError("api: needs the name that the server gives its model, as in api:NAME.")
        if not find_spec("openai"):
            raise RejoinderError(f"api:{model} needs the openai package: pip install 'rejoinder[api]'.")
        self.model, self.place = model, _place(_address()[0])
        self.concurrency = int(_limit("CONCURRENCY", 8, least=1))
        self.timeout, self.retries = _limit("TIMEOUT", 60, least=0.01), int(_limit("RETRIES", 4, least=0))

    def answers(
        self,
        chats: Sequence[Messages],
        seeds: Sequence[int],
        read: Callable[[str], T],
        at_once: int | None = None,
        **sampling: float,
    ) -> list[T]:
        """What `read` makes of each chat's answer, or `ServerError`. `sampling` goes into each request."""
        import openai

        (url, key), failed = _address(), threading.Event()
        errors: list[BaseException] = []

        def answer(chat: Messages, seed: int) -> Any:
            try:
                return None if failed.is_set() else self._answer(client, chat, seed, read, sampling)
            except Exception as error:
                errors.append(error)
                failed.set()

        with (
            openai.OpenAI(
                base_url=url, api_key=key, timeout=self.timeout, max_retries=self.retries
            ) as client,
            ThreadPoolExecutor(min(self.concurrency, at_once or self.concurrency)) as pool,
        ):
            try:
                results = list(pool.map(answer, chats, seeds))
            finally:
                failed.set()  # after Ctrl-C, too, nothing more is sent
        if errors:
            # Raised afresh, because the library's errors hold the request, and so the key.
            raise ServerError(f"api:{self.model} at {self.place} {self._cause(errors[0], key)}")
        return results

    def _answer(
        self, client: Any, chat: Messages, seed: int, read: Callable[[str], T], sampling: dict[str, float]
    ) -> T:
        messages = [{"role": role, "content": text} for role, text in chat]
        for attempt in range(ATTEMPTS):
            response = client.chat.completions.create(
                model=self.model, messages=messages, seed=seed + attempt, **sampling
            )
            choice = response.choices[0]
            try:
                return read(text := choice.message.content or "")
            except UnusableAnswer as error:
                if text.strip():
                    reminder = f"Answer with {error}, and nothing else."
                    messages += [
                        {"role": "assistant", "content": text},
                        {"role": "user", "content": reminder},
                    ]
                wanted = f"{error}{', before the limit on its length' * (choice.finish_reason == 'length')}"
        raise UnusableAnswer(wanted, text)

    def _cause(self, error: BaseException, key: str) -> str:
        import openai

        def quoted(text: object) -> str:
            return repr(str(text).replace(key, "[key]")[:300] if key != _NO_KEY else str(text)[:300])

        if isinstance(error, UnusableAnswer):
            wanted, text = error.args
            return f"was asked {ATTEMPTS} times and did not give {wanted}. It last said {quoted(text)}."
        if isinstance(error, openai.APITimeoutError):
            return f"did not answer in {self.timeout:g} seconds (REJOINDER_API_TIMEOUT)."
        if isinstance(error, openai.APIConnectionError):
            return "cannot be reached. Check that it is running, and OPENAI_BASE_URL."
        if isinstance(error, openai.AuthenticationError | openai.PermissionDeniedError):
            # The server's own words may quote a part of the key.
            return f"refused access (status {error.status_code}). Check OPENAI_API_KEY."
        if isinstance(error, openai.APIStatusError):
            said = error.body.get("message", error.body) if isinstance(error.body, dict) else error.body
            return f"failed with status {error.status_code}: {quoted(said)}."
        return f"did not answer with a chat completion ({type(error).__name__}). Check OPENAI_BASE_URL."


_NO_KEY = "none"
"""The client insists on a key, though a local server seldom wants one."""


def _address() -> tuple[str, str]:
    url, key = (os.environ.get(name, "").strip() for name in ("OPENAI_BASE_URL", "OPENAI_API_KEY"))
    if not (url or key):
        raise RejoinderError(
            "An api: model needs OPENAI_BASE_URL, such as http://localhost:8000/v1, or OPENAI_API_KEY for "
            "OpenAI's own server."
        )
    if not (key.isascii() and key.isprintable()):
        raise RejoinderError("OPENAI_API_KEY holds a character that no key has, such as a line break.")
    return url or OPENAI, key or _NO_KEY


def _place(url: str) -> str:
    """The address for messages, without any password or query in it."""
    try:
        parts = urlsplit(url)
        if parts.scheme in ("http", "https") and parts.hostname and parts.port != 0:
            return f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}{parts.path}"
    except ValueError:
        pass
    raise RejoinderError("OPENAI_BASE_URL must be an address such as http://localhost:8000/v1.")


def _limit(name: str, default: float, least: float) -> float:
    text = os.environ.get(name := f"REJOINDER_API_{name}") or str(default)
    try:
        value = float(text)
    except ValueError:
        value = math.nan
    if not least <= value < math.inf:
        raise RejoinderError(f"{name} must be a number of at least {least:g}, not {text!r}.")
    return value
