"""Writing a model as a directory that transformers opens, or LoRA's adapters as PEFT does."""

import dataclasses
import json
import shutil
import tempfile
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh

from gptjax.compiling import keep_compiled_programs
from gptjax.data.prepare import read_validation
from gptjax.errors import require
from gptjax.huggingface.adapter import adapter_files
from gptjax.huggingface.card import model_card, public_name
from gptjax.huggingface.settings import read_settings, write_settings
from gptjax.huggingface.tokenizer import is_qwen2s, tokenizer_files
from gptjax.huggingface.weights import write_weights
from gptjax.mesh import make_mesh
from gptjax.model import GPT
from gptjax.saved_model import SavedModel
from gptjax.scoring.answers import SCORE

PROBE = (
    "It was  the best\tof times.\r\n\n        def f(x):  # 话说（１２３）𠮷🙂 ▁ <|endoftext|> <unk>"
)


def export(
    model: str | Path | None, out: str | Path, checkpoint: int | str = "best", adapter: bool = False
) -> Path:
    """`out` must be new or empty. A model appears only once reopened and found the same.

    With `adapter`, a run with LoRA is written for PEFT. Otherwise its adapters are merged in.
    """
    out = Path(out).expanduser().resolve()
    is_free = not out.exists() or (out.is_dir() and not any(out.iterdir()))
    require(
        is_free, f"{out} exists, and export overwrites nothing. Remove it, or pick another --out."
    )
    keep_compiled_programs()
    source, mesh = SavedModel.find(model, checkpoint), make_mesh(jax.local_devices()[:1])
    source.require_gpt("exported")
    out.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=f".{out.name}.", dir=out.parent) as scratch:
        draft = Path(scratch, "draft")
        if adapter:
            _write_adapter(draft, source, mesh)
        else:
            _write_model(draft, source, source.sharded_params(mesh), mesh)
        if out.exists():  # It may be a mount point, or someone's working directory.
            for file in draft.iterdir():
                shutil.move(file, out)
        else:
            draft.rename(out)
    return out


def _write_model(folder: Path, source: SavedModel, params: Any, mesh: Mesh) -> None:
    config, tokenizer = source.config, source.tokenizer
    stop_ids = tokenizer.stop_ids
    special_ids: dict[str, Any] = {
        "bos_token_id": tokenizer.as_prompt([])[0],
        "eos_token_id": stop_ids[0] if len(stop_ids) == 1 else stop_ids,
    }
    settings = write_settings(config, is_qwen2s(tokenizer)) | special_ids
    if source.is_reward_model:
        architecture = settings["architectures"][0].removesuffix("ForCausalLM")
        architecture = architecture.removesuffix("LMHeadModel") + "ForSequenceClassification"
        settings |= {"architectures": [architecture], "id2label": {"0": "reward"}}
        settings["tie_word_embeddings"] = True
    generation = special_ids | {"pad_token_id": tokenizer.eot_id}
    files = tokenizer_files(tokenizer, config.context) | {
        "config.json": json.dumps(settings, indent=2).encode(),
        "generation_config.json": json.dumps(generation, indent=2).encode(),
        "README.md": _card(source, settings["architectures"][0]),
    }
    _write_files(folder, files)
    write_weights(folder, read_settings(settings), params)
    # safetensors leaves its file readable by its owner alone.
    (folder / "model.safetensors").chmod((folder / "config.json").stat().st_mode)
    _compare(source, params, SavedModel.find(folder), mesh)


def _write_adapter(folder: Path, source: SavedModel, mesh: Mesh) -> None:
    trained = source.run and source.run.read_manifest().config
    require(trained and trained.lora.rank, f"{source.name} was not trained with --lora.rank.")
    assert trained and trained.init
    base_name = public_name(trained.init)
    files = adapter_files(source.config, trained.lora, source.trained(mesh), base_name)
    files |= tokenizer_files(source.tokenizer, source.config.context)
    _write_files(folder, files | {"README.md": _card(source, "PeftModel")})
    if not base_name:  # Nobody else has the model that the adapters are for.
        base = dataclasses.replace(source, run=None, step=None, is_reward_model=False)
        _write_model(folder / "base", base, source.frozen(mesh), mesh)


def _write_files(folder: Path, files: dict[str, bytes]) -> None:
    folder.mkdir()
    for name, content in files.items():
        (folder / name).write_bytes(content)


def _card(source: SavedModel, architecture: str) -> bytes:
    run, step = source.run, source.step or 0
    trained = run.read_manifest().config if run else None
    scores = run.validations().get(step, {}) if run else {}
    return model_card(architecture, source.config, source.name, trained, step, scores).encode()


def _compare(original: SavedModel, params: Any, reopened: SavedModel, mesh: Mesh) -> None:
    texts = [PROBE, *(read_validation(original.run.path) if original.run else [])]
    ids = original.tokenizer.encode_batch(texts)
    require(
        reopened.tokenizer.encode_batch(texts) == ids,
        "The exported tokenizer gives other ids than the original, so nothing was written.",
    )
    tokens = np.array([ids[0][: original.config.context]])

    def outputs(source: SavedModel, params: Any) -> jax.Array:
        def run(params: Any) -> jax.Array:
            model = GPT(source.config).bind({"params": params})
            x, _ = model.hidden(tokens)  # type: ignore[arg-type]
            return x @ params[SCORE]["weight"] if source.is_reward_model else model.unembed(x)

        return jax.jit(run)(params)

    before, after = outputs(original, params), outputs(reopened, reopened.sharded_params(mesh))
    require(
        np.allclose(before, after, rtol=1e-5, atol=1e-4),
        "The exported weights give other logits than the original, so nothing was written.",
    )
