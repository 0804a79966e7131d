"""The adapter for a model behind an OpenAI-compatible server."""

import base64
import io
import os
from collections.abc import Sequence
from dataclasses import dataclass, field
from http import HTTPStatus
from typing import Any, Self
from urllib.parse import urlsplit

import PIL.Image

from veridical.core.errors import InputError, ModelFailure, truncate_message
from veridical.core.hashing import hash_json
from veridical.core.model_options import ServerOptions
from veridical.core.model_types import Backend, ModelInfo, TextOutput, VlmRequest
from veridical.core.plugins import import_extra
from veridical.core.redaction import redact_options
from veridical.models.base import Runner, VisionLanguageModel
from veridical.models.source import ModelSource

PREFIX = "openai:"
RETRIED_STATUSES = (408, 429, *range(500, 600))
FATAL_STATUSES = {401, 402, 403, 404, 405, 407, 408, 429, 502, 503, 504, *range(300, 400)}
"""These are not caused by the model, so they stop the run instead of counting as failures."""


@dataclass(frozen=True, kw_only=True)
class ServedModel(VisionLanguageModel):
    """`openai:NAME`. The URL and API key come from the environment, and neither is stored."""

    options: ServerOptions = field(default_factory=ServerOptions)

    @classmethod
    def from_source(cls, source: ModelSource) -> Self | None:
        if not (source.text.startswith(PREFIX) and (name := source.text.removeprefix(PREFIX))):
            return None
        return cls(name=name.rpartition("/")[2] or name, source=source.text)

    @property
    def requires_verification(self) -> bool:
        return True

    def needs_worker(self) -> bool:
        return False

    def get_info(self) -> ModelInfo:
        identity = {"adapter": 1, "name": self.source, "server": hash_json(_get_base_url())}
        marks = self.options.marks or "drawn"
        return ModelInfo("text", identity, self.options.revision, self.options.licence, marks=marks)

    def load(self, backend: Backend) -> Runner[VlmRequest, TextOutput]:
        return _ChatCompletionsClient(self.source.removeprefix(PREFIX), self.options)


def _get_base_url() -> str:
    # There is no default, so that images are sent only to a server that the user named.
    url = os.environ.get("OPENAI_BASE_URL", "").strip().rstrip("/")
    if not url.lower().startswith(("http://", "https://")):
        raise InputError("set OPENAI_BASE_URL to the server's URL, as in http://localhost:8000/v1")
    return url


class _ChatCompletionsClient(Runner[VlmRequest, TextOutput]):
    enforces_timeout = True

    def __init__(self, model_name: str, options: ServerOptions) -> None:
        requests = import_extra("requests", extra="openai")
        from urllib3 import Retry

        self._model_name, self._options = model_name, options
        self._base_url = _get_base_url()
        self._api_key = os.environ.get("OPENAI_API_KEY", "").strip()
        if not (self._api_key.isascii() and self._api_key.isprintable()):
            raise InputError("OPENAI_API_KEY contains a non-ASCII or unprintable character")
        redact_options(options.extra)  # Registers its credentials, which the server may echo.
        self.stream_count = options.concurrency
        self.preprocessing = {"processor": "the server's own, from a PNG"}
        retry = Retry(
            options.retries,
            allowed_methods=None,
            status_forcelist=RETRIED_STATUSES,
            backoff_factor=options.backoff_seconds,
            backoff_jitter=options.backoff_seconds,
            backoff_max=60,
            retry_after_max=300,
            raise_on_status=False,
        )
        self._session = requests.Session()
        adapter = requests.adapters.HTTPAdapter(pool_maxsize=self.stream_count, max_retries=retry)
        self._session.mount(urlsplit(self._base_url).scheme + "://", adapter)
        self._session.auth = self._add_authorization if self._api_key else None

    def preprocess(self, request: VlmRequest) -> dict[str, Any]:
        PIL.Image.fromarray(request.frame.image).save(png := io.BytesIO(), "PNG", compress_level=1)
        url = f"data:image/png;base64,{base64.b64encode(png.getvalue()).decode()}"
        content = [
            {"type": "image_url", "image_url": {"url": url}},
            {"type": "text", "text": request.prompt},
        ]
        body = {
            "model": self._model_name,
            "messages": [{"role": "user", "content": content}],
            "temperature": 0,
            "max_tokens": self._options.max_tokens,
            **self._options.extra,
        }
        return {name: value for name, value in body.items() if value is not None}

    def forward(self, batch: Sequence[dict[str, Any]]) -> list[TextOutput]:
        (body,) = batch
        try:
            response = self._session.post(
                f"{self._base_url}/chat/completions",
                json=body,
                timeout=self._options.timeout_seconds,
                allow_redirects=False,  # The images must not reach another server.
            )
        except OSError as error:  # Its message contains the URL, which may contain a password.
            raise InputError(
                f"the server at OPENAI_BASE_URL did not respond ({type(error).__name__})"
            ) from None
        if (status := response.status_code) != HTTPStatus.OK:
            if status in (401, 403):  # The body may quote part of the rejected key.
                detail = "; check OPENAI_API_KEY"
            else:
                detail = f": {truncate_message(response.text)}"
            if status in FATAL_STATUSES:
                raise InputError(f"the server at OPENAI_BASE_URL returned HTTP {status}{detail}")
            raise ModelFailure(f"failed with HTTP {status}{detail}")
        try:
            choice = response.json()["choices"][0]
            text = choice["message"].get("content") or choice["message"].get("refusal") or ""
        except (ValueError, LookupError, TypeError, AttributeError):
            raise ModelFailure("returned a response that is not a chat completion") from None
        if isinstance(text, list):
            text = "".join(part.get("text", "") for part in text)
        return [TextOutput(str(text), truncated=choice.get("finish_reason") == "length")]

    def close(self) -> None:
        self._session.close()

    def _add_authorization(self, request: Any) -> Any:
        request.headers["Authorization"] = f"Bearer {self._api_key}"
        return request
