"""gptjax sample"""

import dataclasses
import json
from collections.abc import Iterable
from pathlib import Path

import tyro

from gptjax.cli.flags import RunningFlags, parse
from gptjax.data.readers import read_lines
from gptjax.errors import require
from gptjax.generation.sampling import Options
from gptjax.language_model import Completion

MAX_SAMPLES = 1_000_000


@dataclasses.dataclass(frozen=True)
class Flags(Options, RunningFlags):
    prompt: str = ""
    """The text to continue. Without one, the model starts a new document."""
    prompt_file: str | None = None
    """A UTF-8 file with a prompt on each line."""
    num_samples: int = 1
    """Continuations of each prompt."""
    stop: tyro.conf.UseAppendAction[tuple[str, ...]] = ()
    """End just before this string."""
    json: tyro.conf.FlagCreatePairsOff[bool] = False
    """Print a JSON object for each sample."""

    def prompts(self) -> list[str]:
        prompts = [self.prompt]
        if self.prompt_file:
            require(not self.prompt, "Pass either --prompt or --prompt_file, not both.")
            lines = read_lines(Path(self.prompt_file).expanduser(), None, cure="Save it as UTF-8.")
            prompts = [line.removesuffix("\n") for line in lines if line.strip()]
            require(prompts, f"There are no prompts in {self.prompt_file}.")
        require(self.num_samples > 0, f"num_samples must be above 0, not {self.num_samples}.")
        require(
            len(prompts) * self.num_samples <= MAX_SAMPLES, f"That is over {MAX_SAMPLES:,} samples."
        )
        return [prompt for prompt in prompts for _ in range(self.num_samples)]


def main(flags: list[str], program: str) -> int:
    options = parse(Flags(), flags, program.format("sample"), "Generate text with a trained model.")
    prompts = options.prompts()
    (print_json if options.json else print_text)(options.load().complete(prompts, options))
    return 0


def print_json(batches: Iterable[list[Completion]]) -> None:
    for batch in batches:
        if all(completion.finish_reason for completion in batch):
            for completion in batch:
                print(json.dumps(dataclasses.asdict(completion), ensure_ascii=False), flush=True)


def print_text(batches: Iterable[list[Completion]], with_prompt: bool = True) -> None:
    """Stream the first unfinished sample. Those after it wait their turn."""
    row, shown, separator = 0, 0, ""
    for batch in batches:
        for completion in batch[row:]:
            text = separator + completion.prompt * with_prompt + completion.text
            print(text[shown:], end="", flush=True)
            shown = len(text)
            if not completion.finish_reason:
                break
            print()
            row, shown, separator = (row + 1) % len(batch), 0, "-" * 40 + "\n"
