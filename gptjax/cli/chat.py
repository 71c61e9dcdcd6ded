"""gptjax chat"""

import contextlib
import dataclasses
import sys
from collections.abc import Iterator

from gptjax.cli import sample
from gptjax.cli.flags import parse
from gptjax.errors import UserError, require
from gptjax.generation.sampling import Options
from gptjax.language_model import LanguageModel

HELP = "/clear starts anew. Ctrl-C stops an answer, Ctrl-D quits, and \\ continues a line."


@dataclasses.dataclass(frozen=True)
class Flags(sample.Flags):
    prompt: str = ""
    """Answer this and exit."""
    prompt_file: str | None = None
    """Answer each line of this UTF-8 file, as a chat of its own, and exit."""
    system: str | None = None
    """A system message to start each chat with."""


def main(flags: list[str], program: str) -> int:
    options = parse(Flags(), flags, program.format("chat"), "Talk with a model.")
    if not (options.prompt or options.prompt_file):
        require(
            options.num_samples == 1 and not options.json,
            "--num_samples and --json need --prompt or --prompt_file.",
        )
        _talk(options.load(), options)
        return 0
    system = [{"role": "system", "content": options.system}] if options.system else []
    chats = [[*system, {"role": "user", "content": text}] for text in options.prompts()]
    batches = options.load().complete(chats, options)
    sample.print_json(batches) if options.json else sample.print_text(batches, with_prompt=False)
    return 0


def _talk(lm: LanguageModel, flags: Flags) -> None:
    options = {field.name: getattr(flags, field.name) for field in dataclasses.fields(Options)}
    conversation, is_typed = lm.conversation(flags.system), sys.stdin.isatty()
    if is_typed:
        with contextlib.suppress(ImportError):  # Windows has none, and edits lines by itself.
            import readline  # noqa: F401
        print(HELP, file=sys.stderr)
    for message in _messages(is_typed):
        if message.strip() == "/quit":
            return
        if message.strip() == "/help":
            print(HELP, file=sys.stderr)
            continue
        if message.strip() == "/clear":
            conversation = lm.conversation(flags.system)
            continue
        try:
            for piece in conversation.stream(message, **options):
                print(piece, end="", flush=True)
        except (KeyboardInterrupt, UserError) as error:
            if not is_typed:
                raise
            if isinstance(error, UserError):
                print(f"error: {error}", file=sys.stderr)
        print("\n" * is_typed, flush=True)


def _messages(is_typed: bool) -> Iterator[str]:
    """A line each, from the keyboard or a pipe."""
    lines: list[str] = []
    while True:
        try:
            line = input(("  " if lines else "> ") if is_typed else "")
        except EOFError:
            break
        except KeyboardInterrupt:
            if not is_typed:
                raise
            print(f"\n{HELP}", file=sys.stderr)
            lines = []
            continue
        except UnicodeDecodeError as error:
            raise UserError(f"The input is not {error.encoding} text.") from error
        lines.append(line.removesuffix("\r").removeprefix("\ufeff"))
        if lines[-1].endswith("\\"):
            lines[-1] = lines[-1][:-1]
            continue
        message, lines = "\n".join(lines), []
        if message.strip():
            yield message
    if "".join(lines).strip():
        yield "\n".join(lines)
