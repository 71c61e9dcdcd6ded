"""Writing a model as a directory that transformers opens."""

import json
import shutil
import tempfile
from pathlib import Path
from typing import Any

import jax
import numpy as np

from gptjax.data.prepare import read_validation
from gptjax.errors import require
from gptjax.huggingface.settings import read_settings, write_settings
from gptjax.huggingface.tokenizer import is_qwen2s, tokenizer_files
from gptjax.huggingface.weights import write_weights
from gptjax.language_model import LanguageModel, load
from gptjax.saved_model import SavedModel
from gptjax.store import is_address

PROBE = (
    "It was  the best\tof times.\r\n\n        def f(x):  # 话说（１２３）𠮷🙂 ▁ <|endoftext|> <unk>"
)


def export(model: str | Path | None, out: str | Path, checkpoint: int | str = "best") -> Path:
    """`out` must be new or empty. It appears only once it has been reopened and found the same."""
    out = Path(out).expanduser().resolve()
    is_free = not out.exists() or (out.is_dir() and not any(out.iterdir()))
    require(
        is_free, f"{out} exists, and export overwrites nothing. Remove it, or pick another --out."
    )
    lm = load(model, "float32", checkpoint)
    assert lm.source is not None
    config, tokenizer = lm.model.config, lm.tokenizer
    stop_ids = tokenizer.stop_ids
    special_ids: dict[str, Any] = {
        "bos_token_id": tokenizer.as_prompt([])[0],
        "eos_token_id": stop_ids[0] if len(stop_ids) == 1 else stop_ids,
    }
    settings = write_settings(config, is_qwen2s(tokenizer)) | special_ids
    generation = special_ids | {"pad_token_id": tokenizer.eot_id}
    files = tokenizer_files(tokenizer, config.context) | {
        "config.json": json.dumps(settings, indent=2).encode(),
        "generation_config.json": json.dumps(generation, indent=2).encode(),
        "README.md": _model_card(lm, lm.source, settings["architectures"][0]).encode(),
    }

    out.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=f".{out.name}.", dir=out.parent) as scratch:
        draft = Path(scratch, "draft")
        draft.mkdir()
        for name, content in files.items():
            (draft / name).write_bytes(content)
        write_weights(draft, read_settings(settings), lm.params)
        # safetensors leaves its file readable by its owner alone.
        (draft / "model.safetensors").chmod((draft / "config.json").stat().st_mode)
        _compare(lm, load(draft))
        if out.exists():  # It may be a mount point, or someone's working directory.
            for file in draft.iterdir():
                shutil.move(file, out)
        else:
            draft.rename(out)
    return out


def _compare(original: LanguageModel, reopened: LanguageModel) -> None:
    texts = [PROBE]
    if original.source and original.source.run:
        texts += read_validation(original.source.run.path)
    ids = original.tokenizer.encode_batch(texts)
    require(
        reopened.tokenizer.encode_batch(texts) == ids,
        "The exported tokenizer gives other ids than the original, so nothing was written.",
    )
    tokens = np.array([ids[0][: original.model.config.context]])
    before, after = (
        jax.jit(lm.model.apply)({"params": lm.params}, tokens) for lm in (original, reopened)
    )
    require(
        np.allclose(before, after, rtol=1e-5, atol=1e-4),
        "The exported weights give other logits than the original, so nothing was written.",
    )


def _model_card(lm: LanguageModel, source: SavedModel, architecture: str) -> str:
    """It names no local path and quotes none of the corpus, since it is made to be shared."""
    config, base = source.config, source.name
    facts = {
        "Architecture": f"`{architecture}`, {config.n_layer} layers of width {config.n_embd}",
        "Parameters": f"{sum(x.size for x in jax.tree.leaves(lm.params)):,}",
        "Context": f"{config.context:,} tokens",
        "Vocabulary": f"{config.vocab_size:,}",
    }
    if source.run and source.step:
        trained = source.run.read_manifest().config
        base, tokens = trained.init or "", source.step * trained.train.batch_size * trained.window
        facts["Training"] = f"{source.step:,} steps, {tokens:,} tokens, {trained.optim.kind}"
        if "val_bpb" in (line := source.run.validations().get(source.step, {})):
            facts["Validation loss"] = f"{line['val_loss']:.4f} nats per token"
            facts["Validation bits per byte"] = f"{line['val_bpb']:.4f}"
    is_from_hub = base and not (Path(base).is_absolute() or is_address(base))
    return "\n".join(
        [
            "---",
            "library_name: transformers",
            "pipeline_tag: text-generation",
            *([f"base_model: {json.dumps(base)}"] if is_from_hub else []),
            "---\n",
            "# A language model exported from gptjax\n",
            "| | |\n|---|---|",
            *(f"| {name} | {value} |" for name, value in facts.items()),
            "\n```python",
            "from transformers import pipeline\n",
            'print(pipeline("text-generation", model="path/to/this/folder")("It was"))',
            "```\n",
        ]
    )
