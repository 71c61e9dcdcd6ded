"""gptjax inspect"""

import dataclasses
import itertools
from pathlib import Path

import tyro

from gptjax.cli.flags import RunningFlags, parse
from gptjax.data.readers import read_lines
from gptjax.errors import require
from gptjax.files import output_path
from gptjax.inspection.page import MAX_CHARACTERS, SUFFIXES, inspect


@dataclasses.dataclass(frozen=True)
class Flags(RunningFlags):
    prompt: str = ""
    """The text to follow through the model."""
    prompt_file: str | None = None
    """A UTF-8 file that holds the text. Its last line break is left out."""
    chat: tyro.conf.FlagCreatePairsOff[bool] = False
    """Put the text in the model's chat template, as the user's message."""
    out: str = "page.html"
    """The page to write."""

    def text(self) -> str:
        if not self.prompt_file:
            return self.prompt
        require(not self.prompt, "Pass either --prompt or --prompt_file, not both.")
        lines = read_lines(Path(self.prompt_file).expanduser(), None, cure="Save it as UTF-8.")
        # A file of more lines than this is refused for its length in any case.
        return "".join(itertools.islice(lines, MAX_CHARACTERS + 2)).removesuffix("\n")


def main(flags: list[str], program: str) -> int:
    description = "Write a page that follows a prompt through a model."
    options = parse(Flags(), flags, program.format("inspect"), description)
    text = options.text()
    require(text, 'Give a text to follow, such as --prompt="It was the best of times".')
    output_path(options.out, SUFFIXES)  # Before the wait for the model.
    prompt = [{"role": "user", "content": text}] if options.chat else text
    inspect(options.load(), prompt, options.out)
    print(f"Wrote {options.out}. Open it in a browser.")
    return 0
