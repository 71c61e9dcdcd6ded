"""Turning flags into dataclasses."""

import argparse
import contextlib
import dataclasses
import io
import re
from pathlib import Path
from typing import Any

import tyro

from gptjax.config import Config, MeshConfig, load_config, presets
from gptjax.errors import UserError
from gptjax.precision import Precision
from gptjax.training.start import refuse_what_init_decides
from gptjax.weights import Quantize
lazy from gptjax.language_model import LanguageModel, load


@dataclasses.dataclass(frozen=True)
class ModelFlags:
    model: str | None = None
    """A run, a Hugging Face directory or a Hub id. None: the newest run under runs/."""
    checkpoint: str = "best"
    """Of a run: best, latest, or a step."""


@dataclasses.dataclass(frozen=True)
class RunningFlags(ModelFlags):
    precision: Precision = "auto"
    """Type of the matrix products. auto: bfloat16 on TPUs and recent NVIDIA GPUs."""
    quantize: Quantize = None
    """int8: keep the matrices in one byte a weight."""
    mesh: MeshConfig = MeshConfig()
    architecture: str | None = None
    """FILE.py:CLASS, for a run of a module of your own."""

    def load(self) -> LanguageModel:
        options = self.precision, self.checkpoint, self.quantize, self.mesh, self.architecture
        return load(self.model, *options)


def parse[T](default: T, flags: list[str], program: str, description: str, *markers: Any) -> T:
    """`default`, with the fields that the flags name changed."""
    complaint = io.StringIO()
    try:
        with contextlib.redirect_stderr(complaint):
            return tyro.cli(
                type(default),
                args=flags,
                default=default,
                prog=program,
                description=description,
                use_underscores=True,
                config=markers,
            )
    except SystemExit as error:
        if not error.code:  # --help
            raise
        raise UserError(_in_one_line(complaint.getvalue(), program)) from None


def parse_config(flags: list[str], program: str, description: str) -> tuple[Config, str]:
    """The config that `--config` names, changed by the other flags; and its name."""
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    has_init = any(flag.partition("=")[0] == "--init" for flag in flags)
    parser.add_argument("--config", nargs="?", default="finetune" if has_init else "tiny")
    known, flags = parser.parse_known_args(flags)
    if not known.config:
        raise UserError(f"--config needs a file or a preset: {', '.join(presets())}.")
    description += (
        f"\n\n--config=FILE, or a preset's name ({', '.join(presets())}), sets the defaults. "
        f"Those below are from {known.config}."
    )
    # Booleans are spelt --model.bias=False, like every other setting.
    config = parse(
        load_config(known.config), flags, program, description, tyro.conf.FlagConversionOff
    )
    if config.init:
        names = {flag[2:].partition("=")[0].replace("-", "_") for flag in flags if flag[:2] == "--"}
        refuse_what_init_decides(config, names)
    return config, Path(known.config).stem


def _in_one_line(box: str, program: str) -> str:
    """tyro draws its complaints in a box of several sections. Keep the cause and the guess."""
    sections = [" ".join(re.sub("[│╭╮╰╯]", " ", part).split()) for part in re.split("─+", box)]
    _title, cause, *rest = [section for section in sections if section]
    cause = re.sub(r"^Error parsing ?\w*: ", "", cause)
    guess = re.search(r"Perhaps you meant: (--[\w.-]+)", " ".join(rest))
    if guess:
        return f"{cause}. Did you mean {guess[1]}?"
    return cause if cause.endswith(".") else f"{cause}. See {program} --help."
