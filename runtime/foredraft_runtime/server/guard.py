"""What stands before every route: the API key, the limit on a body's size, and the shape of errors."""

from __future__ import annotations

import hmac

from starlette.types import ASGIApp, Message, Receive, Scope, Send

from foredraft_runtime.server.errors import ApiError, as_api_error
from foredraft_runtime.server.metrics import Metrics
from foredraft_runtime.server.options import ServerOptions

_OPEN_PATHS = ("/health", "/health/live", "/metrics")


class Guard:
    """Plain ASGI middleware, since Starlette's base class passes each streamed event through a queue."""

    def __init__(self, app: ASGIApp, options: ServerOptions, metrics: Metrics) -> None:
        self._app = app
        self._options = options
        self._metrics = metrics
        self._open_paths = {*_OPEN_PATHS, *options.open_paths}

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            await self._app(scope, receive, send)
            return
        is_open = scope["path"].removeprefix(scope.get("root_path", "")) in self._open_paths
        num_bytes, has_started = 0, False

        async def receive_within_limit() -> Message:
            nonlocal num_bytes
            message = await receive()
            num_bytes += len(message.get("body", b""))
            self._check_size(num_bytes)
            return message

        async def send_and_count(message: Message) -> None:
            nonlocal has_started
            if message["type"] == "http.response.start":
                has_started = True
                if not is_open:
                    self._metrics.responses.labels(message["status"]).inc()
            await send(message)

        try:
            headers = dict(scope["headers"])
            if not is_open:
                self._check_key(headers.get(b"authorization", b""))
            self._check_size(int(headers.get(b"content-length", 0)))
            await self._app(scope, receive_within_limit, send_and_count)
        except Exception as error:
            if has_started:
                raise
            await as_api_error(error).response()(scope, receive, send_and_count)

    def _check_key(self, authorization: bytes) -> None:
        if self._options.api_key is None:
            return
        scheme, _, key = authorization.partition(b" ")
        if scheme.lower() != b"bearer" or not hmac.compare_digest(
            key.strip(), self._options.api_key.encode()
        ):
            hint = "send it as `Authorization: Bearer KEY`"
            raise ApiError(401, "the API key is missing or wrong", hint, code="invalid_api_key")

    def _check_size(self, num_bytes: int) -> None:
        if num_bytes > self._options.max_body_bytes:
            raise ApiError(
                413,
                f"the request body is over the limit of {self._options.max_body_bytes} bytes",
                "send less, or start the server with a larger `--max-body-bytes`",
                code="body_too_large",
            )
