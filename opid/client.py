"""A client for any OpenAI-compatible endpoint: bounded, patient, cached on disk, and counting what it spends."""

import asyncio
import contextlib
import functools
import hashlib
import os
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import orjson
from pydantic import NonNegativeFloat, PositiveFloat, PositiveInt, field_validator

from opid.chat import with_roles
from opid.errors import OpidError
from opid.files import write_atomically
from opid.section import Section, UserPath

Count = Callable[[str, float], None]
DEFAULT_URL = "https://api.openai.com/v1"
MAX_PAUSE = 120  # seconds, whatever Retry-After asks for
RETRIED = {408: "server_errors", 429: "rate_limited"}


class EndpointOptions(Section):
    base_url: str | None = None
    """By default `$OPENAI_BASE_URL`, or else OpenAI's own."""
    api_key_env: str = "OPENAI_API_KEY"
    """The environment variable that holds the key. A key itself never goes into a config."""
    concurrency: PositiveInt = 128
    """Requests in flight at once."""
    timeout: PositiveFloat = 300
    """Seconds to wait for one reply."""
    tries: PositiveInt = 5
    """Tries per request, on time-outs, rate limits, server errors and empty replies."""
    backoff: NonNegativeFloat = 1.0
    """Seconds before the second try, doubled each time, unless the server names a time."""
    cache: UserPath | None = None
    """The folder that keeps every request and reply. By default it is inside the run folder."""

    @field_validator("base_url")
    @classmethod
    def _no_secret(cls, url: str | None) -> str | None:
        if url and ("@" in url or "?" in url):
            raise ValueError("configs are saved, so a URL with a password or a query belongs in OPENAI_BASE_URL")
        return url

    @field_validator("api_key_env")
    @classmethod
    def _a_name(cls, name: str) -> str:
        if not name.isidentifier() or name != name.upper():
            raise ValueError("give the upper-case name of an environment variable, not the key itself")
        return name


class NoReply(Exception):
    """One request failed. `kind` names its counter, and `pause` is the wait that the server asked for."""

    def __init__(self, message: str, kind: str = "", retry: bool = True, pause: float | None = None) -> None:
        super().__init__(message)
        self.kind, self.retry, self.pause = kind, retry, pause


def object_schema(fields: dict[str, Any]) -> dict[str, Any]:
    return {"type": "object", "properties": fields, "additionalProperties": False}


def text_schema(limit: int) -> dict[str, Any]:
    return {"type": "string", "minLength": 1, "maxLength": limit}


def enforcing(name: str, fields: dict[str, Any]) -> dict[str, Any]:
    """The setting that has a server reply with a JSON object of all these fields."""
    schema = object_schema(fields) | {"required": list(fields)}
    return {"response_format": {"type": "json_schema", "json_schema": {"name": name, "schema": schema}}}


class ChatClient:
    def __init__(
        self, options: EndpointOptions, model: str | None, cache: Path, config_key: str, model_key: str
    ) -> None:
        """The two keys say where the options and the model's name are set, for error messages."""
        self.options, self.model, self.cache = options, model, options.cache or cache
        self.config_key, self.model_key = config_key, model_key
        self.url = options.base_url or os.environ.get("OPENAI_BASE_URL", "").strip()
        self.key = os.environ.get(options.api_key_env, "").strip()
        parts = urlsplit(self.url or DEFAULT_URL)
        if parts.scheme not in ("http", "https") or not parts.hostname:
            raise OpidError("the endpoint's URL should look like http://127.0.0.1:8080/v1. Check OPENAI_BASE_URL.")
        self.address = f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}{parts.path}"
        self.secrets = [secret for secret in (self.key, parts.password, parts.query) if secret]
        self.slots = asyncio.Semaphore(options.concurrency)

    @functools.cached_property
    def api(self) -> Any:
        import openai  # slow to import, and most commands never need it

        if not self.url and not self.key:
            raise OpidError(
                f"{self.config_key} needs a model endpoint. Set OPENAI_BASE_URL and {self.options.api_key_env}, "
                f"or choose another {self.config_key}.name."
            )
        url, timeout = self.url or DEFAULT_URL, self.options.timeout
        return openai.AsyncOpenAI(base_url=url, api_key=self.key or "none", max_retries=0, timeout=timeout)

    async def check(self, settings: dict[str, Any]) -> None:
        """One tiny request with the real settings, so that a wrong address, key or model shows before training."""
        try:
            if not self.model:
                listed = await self._persist(lambda: self.api.models.list(), lambda *_: None, tries=2)
                if len(names := [model.id for model in getattr(listed, "data", None) or ()]) != 1:
                    raise OpidError(f"{self.address} serves {len(names)} models. Name one in {self.model_key}.")
                self.model = names[0]
            request = self._request(["Reply with an empty JSON object."], settings | {"max_tokens": 16})
            await self._persist(lambda: self.api.chat.completions.create(**request), lambda *_: None, tries=2)
        except NoReply as error:
            if error.kind not in ("rate_limited", "server_errors") or not self.model:  # those two pass by themselves
                raise OpidError(
                    f"the endpoint {self.address} cannot be used: {error}\n"
                    f"Check that it is running, and check OPENAI_BASE_URL and {self.model_key}."
                ) from None

    async def ask(self, messages: Sequence[str], settings: dict[str, Any], count: Count, whole: bool = False) -> str:
        """The reply to alternating user and assistant messages. With `whole`, one that was cut off is refused."""
        request = self._request(messages, settings)
        digest = hashlib.sha256(orjson.dumps([self.address, request], option=orjson.OPT_SORT_KEYS)).hexdigest()
        path = self.cache / digest[:2] / f"{digest}.json"
        with contextlib.suppress(FileNotFoundError, ValueError):  # a power cut may have left it empty
            reply = orjson.loads(path.read_bytes())["reply"]
            count("cached", 1)
            return reply

        async def call() -> str:
            response = await self.api.chat.completions.create(**request)
            for name in ("prompt_tokens", "completion_tokens"):
                count(name, getattr(getattr(response, "usage", None), name, None) or 0)
            with contextlib.suppress(AttributeError, IndexError, TypeError):  # the library does not check the body
                if whole and response.choices[0].finish_reason in ("length", "content_filter"):
                    raise NoReply("the reply was cut off", "cut_off", retry=False)
                if text := response.choices[0].message.content.strip():
                    return text
            raise NoReply("the reply was empty", "empty")

        reply = await self._persist(call, count, self.options.tries)
        write_atomically(path, orjson.dumps({"request": request, "reply": reply}), durable=False)
        return reply

    def _request(self, messages: Sequence[str], settings: dict[str, Any]) -> dict[str, Any]:
        return {"model": self.model, "messages": with_roles(messages), **settings}

    async def _persist(self, call: Callable[[], Any], count: Count, tries: int) -> Any:
        for attempt in range(tries):
            try:
                async with self.slots:
                    return await self._once(call, count)
            except NoReply as error:
                count(error.kind, 1)
                if not error.retry or attempt + 1 == tries:
                    raise
                await asyncio.sleep(min(error.pause or self.options.backoff * 2**attempt, MAX_PAUSE))

    async def _once(self, call: Callable[[], Any], count: Count) -> Any:
        import openai

        start = time.perf_counter()
        try:
            async with asyncio.timeout(self.options.timeout):  # the library's own limit restarts with each byte
                return await call()
        except (TimeoutError, openai.APITimeoutError):
            raise NoReply(f"no reply in {self.options.timeout:g} s", "timeouts") from None
        except openai.APIConnectionError:
            raise NoReply("the connection failed", "connection_errors") from None
        except (openai.AuthenticationError, openai.PermissionDeniedError) as error:
            # The server's own message is left out, since it often quotes part of the key.
            name = self.options.api_key_env
            raise OpidError(f"{self.address} refused the key (HTTP {error.status_code}). Set {name}.") from None
        except openai.APIStatusError as error:
            status, wait = error.status_code, error.response.headers.get("retry-after", "")
            kind = "server_errors" if status >= 500 else RETRIED.get(status, "rejected")
            pause = float(wait) if wait.replace(".", "", 1).isdecimal() else None
            raise NoReply(self._redacted(error.message)[:300], kind, kind != "rejected", pause) from None
        except ValueError:
            raise NoReply("the response was not JSON", "server_errors") from None
        finally:
            count("calls", 1)
            count("seconds", time.perf_counter() - start)

    def _redacted(self, text: str) -> str:
        for secret in self.secrets:
            text = text.replace(secret, "***")
        return text

    async def close(self) -> None:
        if "api" in vars(self):
            await self.api.close()
