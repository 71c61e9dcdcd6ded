"""gptjax export"""

import dataclasses

import tyro

from gptjax.cli.flags import ModelFlags, parse
from gptjax.errors import require
from gptjax.exporting import export


@dataclasses.dataclass(frozen=True)
class Flags(ModelFlags):
    out: str = ""
    """The directory to write. It must be new or empty."""
    adapter: tyro.conf.FlagCreatePairsOff[bool] = False
    """Of a run with LoRA: write the adapters alone, for PEFT, in place of the merged model."""


def main(flags: list[str], program: str) -> int:
    description = "Write a model as a directory that transformers opens."
    options = parse(Flags(), flags, program.format("export"), description)
    require(options.out, "Say where to write the model, with --out=FOLDER.")
    out = export(options.model, options.out, options.checkpoint, options.adapter)
    checked = "" if options.adapter else " Reopened, it gives the same token ids and logits."
    print(f"Wrote {out}.{checked}")
    return 0
