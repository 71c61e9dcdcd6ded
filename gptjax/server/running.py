"""Opening the port, and running until Ctrl-C."""

import asyncio
import logging
import socket
from pathlib import Path

import uvicorn

from gptjax.errors import UserError, require
from gptjax.language_model import LanguageModel
from gptjax.server.app import Service
from gptjax.server.engine import Engine
from gptjax.server.guard import is_loopback

DEFAULT_CONTEXT = 4096  # The cache is as long, for every row, as the longest text in the batch.
MAX_BATCH_SIZE = 256
MAX_CONNECTIONS = 1000

log = logging.getLogger(__name__)


def listen(host: str, port: int, api_key: str | None) -> socket.socket:
    """Before the model is opened, so that a mistake shows at once."""
    require(0 <= port < 2**16, f"port must be between 0 and 65535, not {port}.")
    require(
        api_key or is_loopback(host),
        f"Other machines could reach {host or 'that address'}, so it needs a key. "
        "Set GPTJAX_API_KEY, or pass --api_key.",
    )
    require(
        all("!" <= letter <= "~" for letter in api_key or ""),
        "The API key must be ASCII, without spaces, to travel in a header.",
    )
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        listener = socket.create_server((host, port), family=family, backlog=MAX_CONNECTIONS)
    except OSError as error:
        cause = str(error.strerror).partition(" (while")[0]
        raise UserError(
            f"Cannot listen on {host}, port {port}: {cause}. Pick another --host or --port."
        ) from error
    # asyncio leaves this off for a socket of ours, and a token would wait for the last one's ACK.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


class Server(uvicorn.Server):
    def __init__(
        self,
        lm: LanguageModel,
        name: str,
        api_key: str | None = None,
        batch_size: int = 16,
        context: int | None = None,
    ) -> None:
        """Requests may call the model `name`, or the last part of that."""
        most = lm.model.config.context
        context = min(most, DEFAULT_CONTEXT) if context is None else context
        require(2 <= context <= most, f"context must be between 2 and {most}, not {context}.")
        require(
            1 <= batch_size <= MAX_BATCH_SIZE,
            f"batch_size must be between 1 and {MAX_BATCH_SIZE}, not {batch_size}.",
        )
        self.engine, short = Engine(lm, batch_size), Path(name).name
        # Clients need not learn where on this machine a model lies.
        names = [short, name] if Path(name).is_absolute() else [name, short]
        self._service = Service(lm, self.engine, names, context, api_key)
        super().__init__(
            uvicorn.Config(
                self._service.app(),
                log_config=None,
                lifespan="off",
                ws="none",
                limit_concurrency=MAX_CONNECTIONS,
                timeout_graceful_shutdown=2,
            )
        )

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        await super().startup(sockets)
        host, port = self.servers[0].sockets[0].getsockname()[:2]
        address = f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"
        log.info(f"Serving {self._service.names[0]} at {address}, with the API under /v1.")

    def run(self, sockets: list[socket.socket] | None = None) -> None:
        log.info("Compiling the decoder.")
        self.engine.start()
        super().run(sockets)

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        await asyncio.to_thread(self.engine.stop)  # First, so that open streams are told why.
        await super().shutdown(sockets)
