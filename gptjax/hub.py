"""Fetching from the Hugging Face Hub, with its failures put in plain words."""

import contextlib
import re
from collections.abc import Iterator
from pathlib import Path

lazy import huggingface_hub
lazy from huggingface_hub import errors
lazy from huggingface_hub.utils import disable_progress_bars

from gptjax.errors import UserError, first_line, require
from gptjax.store import Store, is_address

SMALL_FILES = [
    "config.json",
    "generation_config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "chat_template.jinja",
]
WEIGHT_FILES = ["model.safetensors", "model.safetensors.index.json", "model-*.safetensors"]


def could_be_id(name: str) -> bool:
    """A mistyped path, such as runs/tinny, should not be sent to the Hub."""
    owner = name.split("/")[0]
    is_well_formed = re.fullmatch(r"\w[\w.-]*(/[\w.-]+)?", name, re.ASCII)
    return bool(is_well_formed) and owner != "runs" and not Path(owner).exists()


def local_path(name: str | Path, files: list[str] = SMALL_FILES) -> Path:
    """`name` if it exists, or else the folder that holds these files of that Hub model."""
    if is_address(name):
        return Store(str(name)).mirror
    path = Path(name).expanduser()
    if path.exists():
        return path
    require(
        isinstance(name, str) and could_be_id(name),
        f"The path {name} does not exist. A name that starts with a local folder is no Hub id.",
    )
    bars = disable_progress_bars() if files is SMALL_FILES else contextlib.nullcontext()
    with explained(str(name), "model"), bars:
        return Path(huggingface_hub.snapshot_download(str(name), allow_patterns=files))


@contextlib.contextmanager
def explained(name: str, kind: str) -> Iterator[None]:
    try:
        yield
    except errors.GatedRepoError as error:
        raise UserError(
            f"{name} is gated. Accept its terms on its Hugging Face page, then run `hf auth login`."
        ) from error
    except errors.RepositoryNotFoundError as error:
        raise UserError(
            f"{name} is neither a local path nor a {kind} on the Hugging Face Hub. "
            "Check the spelling; if it is private, run `hf auth login`."
        ) from error
    except Exception as error:  # The client's other errors share no base class.
        raise UserError(
            f"{name} is not a local path, and the Hugging Face Hub cannot be reached or did not "
            f"serve it. Check the name and the network. ({first_line(error)})"
        ) from error
