"""The routes, and the life of one request."""

import asyncio
import dataclasses
import time
from collections.abc import AsyncIterator, Callable
from concurrent.futures import ThreadPoolExecutor
from importlib import resources
from typing import Any

from fastapi import Depends, FastAPI, Request, Response
from fastapi.responses import HTMLResponse, JSONResponse, StreamingResponse
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from gptjax.errors import UserError
from gptjax.language_model import LanguageModel
from gptjax.server import guard
from gptjax.server.bodies import Body, ChatBody, CompletionBody
from gptjax.server.choice import Choice, Piece
from gptjax.server.choosing import Chooser
from gptjax.server.engine import Engine, Order
from gptjax.server.refusal import Refusal
from gptjax.server.replies import Json, Reply

MAX_BODY_BYTES = 4 * 2**20
HUNG_UP = 499, "The client hung up."
PAGE_POLICY = (
    "default-src 'none'; script-src 'unsafe-inline'; style-src 'unsafe-inline'; img-src data:; "
    "connect-src 'self'; frame-ancestors 'none'; form-action 'none'; base-uri 'none'"
)


@dataclasses.dataclass
class Service:
    lm: LanguageModel
    engine: Engine
    names: list[str]
    """What a request may call the model. The first is the one listed."""
    context: int
    api_key: str | None

    def __post_init__(self) -> None:
        self._chooser, self._started = Chooser(self.lm, self.context), int(time.time())
        self._encoding = ThreadPoolExecutor(1, "gptjax-encode")
        self._watchers: set[asyncio.Task[None]] = set()  # The event loop would let them go.

    def app(self) -> FastAPI:
        app = FastAPI(openapi_url=None, dependencies=[Depends(self._check_host)])
        for kind in (Refusal, UserError, HTTPException, ClientDisconnect):
            app.add_exception_handler(kind, _refuse)
        app.add_api_route("/", _page, methods=["GET"])
        app.add_api_route("/health", self.health, methods=["GET"])
        routes: dict[str, tuple[str, Any]] = {
            "/v1/models": ("GET", self.models),
            "/v1/models/{name:path}": ("GET", self.model),
            "/v1/completions": ("POST", self.complete),
            "/v1/chat/completions": ("POST", self.chat),
        }
        for path, (method, endpoint) in routes.items():
            checks = [Depends(self._check_caller)]
            app.add_api_route(path, endpoint, methods=[method], dependencies=checks)
        return app

    async def health(self, request: Request) -> Json:
        guard.require_own_page(request.headers)
        return self.engine.load()

    async def models(self) -> Json:
        return {"object": "list", "data": [await self.model(self.names[0])]}

    async def model(self, name: str) -> Json:
        self._require_name(name)
        return {
            "id": self.names[0],
            "object": "model",
            "created": self._started,
            "owned_by": "gptjax",
            "context_length": self.context,
            "has_chat_template": bool(self.lm.tokenizer.chat_template),
        }

    async def complete(self, request: Request) -> Response:
        return await self._answer(request, CompletionBody, self._chooser.complete)

    async def chat(self, request: Request) -> Response:
        return await self._answer(request, ChatBody, self._chooser.chat)

    async def _answer(
        self, request: Request, kind: type[Body], choose: Callable[[Any], list[Choice]]
    ) -> Response:
        loop, content = asyncio.get_running_loop(), await _content(request)

        def prepare() -> tuple[Body, list[Choice]]:
            body = kind.read(content)
            self._require_name(self.names[0] if body.model is None else body.model)
            return body, choose(body)

        body, choices = await loop.run_in_executor(self._encoding, prepare)
        news: asyncio.Queue[Piece | Refusal] = asyncio.Queue()

        def deliver(item: Piece | Refusal) -> None:
            loop.call_soon_threadsafe(news.put_nowait, item)

        async def cancel_when_gone() -> None:
            await request.receive()  # Returns when the client hangs up, or has been answered.
            self.engine.cancel(order)
            news.put_nowait(Refusal(*HUNG_UP))

        order = Order(choices, deliver)
        self.engine.submit(order)
        watcher = asyncio.create_task(cancel_when_gone())
        self._watchers.add(watcher)
        watcher.add_done_callback(self._watchers.discard)

        reply, pieces = Reply(body, self.names[0], choices), _pieces(news, len(choices))
        if not body.stream:
            return JSONResponse(await reply.whole(pieces))
        unbuffered = {"Cache-Control": "no-store", "X-Accel-Buffering": "no"}
        return StreamingResponse(reply.events(pieces), 200, unbuffered, "text/event-stream")

    async def _check_host(self, request: Request) -> None:
        if not self.api_key:
            guard.require_local_name(request.headers)

    async def _check_caller(self, request: Request) -> None:
        guard.require_own_page(request.headers)
        guard.require_key(request.headers, self.api_key)

    def _require_name(self, name: str) -> None:
        if name not in self.names:
            message = f"There is no model {name[:200]!r} here. Ask for {self.names[0]!r}."
            raise Refusal(404, message, "model", "model_not_found")


async def _content(request: Request) -> bytes:
    content, promised = bytearray(), int(request.headers.get("content-length", 0))
    if promised <= MAX_BODY_BYTES:
        async for part in request.stream():
            content += part
            if len(content) > MAX_BODY_BYTES:
                break
    if max(promised, len(content)) > MAX_BODY_BYTES:
        raise Refusal(
            413, f"The body is over {MAX_BODY_BYTES // 2**20} MiB.", code="body_too_large"
        )
    return bytes(content)


async def _pieces(news: asyncio.Queue[Piece | Refusal], unfinished: int) -> AsyncIterator[Piece]:
    while unfinished:
        if isinstance(item := await news.get(), Refusal):
            raise dataclasses.replace(item)  # Several requests may be told of one fault.
        unfinished -= bool(item.finish_reason)
        yield item


async def _page() -> Response:
    page = resources.files(__package__).joinpath("page.html").read_bytes()
    return HTMLResponse(page, headers={"Content-Security-Policy": PAGE_POLICY})


async def _refuse(request: Request, error: Exception) -> Response:
    headers: dict[str, str] = {}
    match error:
        case Refusal():
            refusal = error
        case HTTPException():
            where = f"{request.method} {request.scope['path'][:200]}"
            refusal = Refusal(error.status_code, f"{error.detail}: {where}. The API is under /v1.")
            headers |= error.headers or {}
        case ClientDisconnect():
            refusal = Refusal(*HUNG_UP)
        case _:
            refusal = Refusal(400, str(error))
    headers |= {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}}.get(
        refusal.status, {}
    )
    return JSONResponse(refusal.body(), refusal.status, headers)
