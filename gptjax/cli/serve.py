"""gptjax serve"""

import dataclasses
import os

from gptjax.cli.flags import RunningFlags, parse
from gptjax.errors import UserError


@dataclasses.dataclass(frozen=True)
class Flags(RunningFlags):
    host: str = "127.0.0.1"
    """Any address that other machines can reach needs an API key."""
    port: int = 8000
    """0: any free one."""
    api_key: str | None = None
    """What clients must send. None: $GPTJAX_API_KEY, which other users cannot see in `ps`."""
    name: str | None = None
    """What clients call the model. None: as --model does."""
    batch_size: int = 16
    """The most answers written at once. Others wait."""
    context: int | None = None
    """The most tokens in a prompt and its answer. None: the model's context, up to 4,096."""


def main(flags: list[str], program: str) -> int:
    description = "Serve a model to OpenAI clients, and to a browser."
    options = parse(Flags(), flags, program.format("serve"), description)
    try:
        from gptjax.server.running import Server, listen
    except ModuleNotFoundError as error:
        raise UserError(f'serve needs {error.name}: pip install ".[serve]"') from error
    key = options.api_key or os.environ.get("GPTJAX_API_KEY")
    with listen(options.host, options.port, key) as listener:
        lm = options.load()
        assert lm.source
        name = options.name or options.model or lm.source.name
        Server(lm, name, key, options.batch_size, options.context).run([listener])
    return 0
