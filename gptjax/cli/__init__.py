"""The `gptjax` command: flags in, text out."""

import importlib
import io
import logging
import os
import re
import sys
import time
import traceback
import types
from collections.abc import Sequence

from gptjax import __version__
from gptjax.errors import LESS_MEMORY, UserError, first_line, is_out_of_memory, require

COMMANDS = {
    "train": "train a model on text, or resume a run",
    "sample": "generate text with a trained model",
    "chat": "talk with a model",
    "serve": "serve a model to OpenAI clients and to a browser",
    "inspect": "write a page that follows a prompt through a model",
    "report": "plot the progress of one run or several",
    "sweep": "train a grid of runs, compare them, and fit a scaling law",
    "eval": "score a model on text or questions",
    "export": "write a model as a directory that transformers opens",
    "prepare": "split and tokenise text ahead of training",
}
OUT_OF_MEMORY = {
    "train": f"{LESS_MEMORY}. --dry_run shows what each needs",
    "sweep": LESS_MEMORY,
    "sample": "Lower --num_samples, pass --precision=bfloat16, or raise --mesh.tensor",
    "chat": "Pass --precision=bfloat16 or --quantize=int8, or raise --mesh.tensor",
    "serve": "Lower --batch_size, pass --quantize=int8, or raise --mesh.tensor",
    "inspect": "Shorten the prompt, or pass --precision=bfloat16",
    "eval": "Lower --context, pass --precision=bfloat16, or raise --mesh.tensor",
}


def main(arguments: Sequence[str] | None = None, script: bool = False) -> int:
    """Run a command and return its exit status. `script`: it came through train.py or sample.py."""
    command, *flags = (sys.argv[1:] if arguments is None else arguments) or ["--help"]
    if command in ("-h", "--help"):
        lines = (f"  {name:9}{purpose}" for name, purpose in COMMANDS.items())
        print("usage: gptjax COMMAND [--help] [FLAGS]\n", *lines, sep="\n")
        return 0
    if command == "--version":
        print(f"gptjax {__version__}")
        return 0
    _set_up_output()
    try:
        require(command in COMMANDS, f"There is no command {command}. Try {', '.join(COMMANDS)}.")
        module = importlib.import_module(f"gptjax.cli.{command}")
        return module.main(flags, "python {}.py" if script else "gptjax {}")
    except BrokenPipeError:  # As in `gptjax sample | head`.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except KeyboardInterrupt:
        return _fail("\nInterrupted.", 130)
    except (UserError, OSError) as error:
        return _fail(f"error: {error}", 2)
    except Exception as error:
        if is_out_of_memory(error):
            cure = OUT_OF_MEMORY.get(command, "Use a smaller model")
            return _fail(f"error: The device ran out of memory. {cure}.", 2)
        if not _has_peers():
            raise
        if re.search("gloo|nccl|UNAVAILABLE|coordination", str(error), re.IGNORECASE):
            cure = "Start them all again with the same command, and the run resumes."
            return _fail(f"error: Lost another process: {first_line(error)}\n{cure}", 2)
        return _fail(traceback.format_exc(), 1)


def _has_peers() -> bool:
    return "gptjax.hosts" in sys.modules and sys.modules["gptjax.hosts"].are_several()


def _fail(message: str, status: int) -> int:
    print(message, file=sys.stderr, flush=True)
    if _has_peers():  # A tidy exit would wait minutes for processes that are waiting for this one.
        time.sleep(2)  # For them to hear of a fault that all share.
        os._exit(status)
    return status


class _Notices(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        # Looked up each time, since the progress bar swaps stderr to print above itself.
        print(record.getMessage(), file=sys.stderr, flush=True)


def _unless_abandoned(fault: sys.UnraisableHookArgs) -> None:
    """After one failed read, orbax closes its loop on the others, and each prints a traceback."""
    ended_late = str(fault.exc_value) == "Event loop is closed"
    if not (ended_late or isinstance(fault.object, types.CoroutineType)):
        sys.__unraisablehook__(fault)


def _set_up_output() -> None:
    log = logging.getLogger("gptjax")
    if not any(isinstance(handler, _Notices) for handler in log.handlers):
        log.addHandler(_Notices())
    log.setLevel(logging.INFO)
    log.propagate = False
    for library in ("absl", "asyncio"):  # Through these, orbax prints pages for one failed save.
        logging.getLogger(library).setLevel(logging.CRITICAL)
    sys.unraisablehook = _unless_abandoned
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8")  # On Windows a pipe may not carry Chinese.
