"""Import, export and --init without transformers. test_transformers.py compares with it."""

import functools
import http.server
import json
import random
import shutil
import threading
from dataclasses import replace
from pathlib import Path

import jax
import numpy as np
import pytest
import safetensors.numpy
import tokenizers
from helpers import (
    GPT2_BLOCK,
    LLAMA_BLOCK,
    assert_trees_close,
    byte_level_tokenizer,
    change,
    random_params,
    small_config,
    story,
)
from test_tokenizer import HARD_TEXTS

import gptjax
from gptjax.cli import main
from gptjax.config import TokenizerConfig
from gptjax.errors import UserError
from gptjax.huggingface.settings import read_settings, write_settings
from gptjax.huggingface.tokenizer import tokenizer_files
from gptjax.huggingface.weights import write_weights
from gptjax.positions import RotaryScaling
from gptjax.runs.directory import Run
from gptjax.tokenizer import load_tokenizer, train_tokenizer

CONFIG = replace(LLAMA_BLOCK, vocab_size=320, n_layer=1, rotary_scaling=RotaryScaling(8, 1, 4, 16))
LLAMA_3 = {"factor": 32, "low_freq_factor": 1, "high_freq_factor": 4, "rope_type": "llama3"}
LLAMA_3["original_max_position_embeddings"] = 8192
TEMPLATE = "{% for m in messages %}{{ m.content }}<end>{% endfor %}"


def edit_json(path, **values):
    old = json.loads(Path(path).read_text()) if Path(path).exists() else {}
    Path(path).write_text(json.dumps(old | values))


@pytest.fixture
def model():
    """A chat model's directory, with a begin-of-text token and two ways to end."""
    byte_level_tokenizer("model", ("<s>", "</s>", "<end>"), bos="<s>")
    edit_json("model/config.json", **write_settings(CONFIG, False))
    edit_json("model/generation_config.json", eos_token_id=[1, 2])
    edit_json("model/tokenizer_config.json", eos_token="</s>", chat_template=TEMPLATE)
    write_weights(Path("model"), CONFIG, random_params(CONFIG))
    return "model"


@pytest.mark.parametrize(
    "rope",
    [
        {"rope_theta": 5e5, "rope_scaling": LLAMA_3},
        {"rope_parameters": LLAMA_3 | {"rope_theta": 5e5}},
    ],
    ids=["transformers 4", "transformers 5"],
)
def test_both_spellings_of_a_config_are_read(rope):
    config = read_settings({"model_type": "llama", **rope})
    assert (config.position_base, config.rotary_scaling) == (5e5, (32, 1, 4, 8192))


@pytest.mark.parametrize(
    ("family", "key", "value"),
    [
        ("llama", "model_type", "mamba"),
        ("llama", "hidden_act", "gelu"),
        ("llama", "rope_scaling", {"type": "linear", "factor": 2}),
        ("llama", "partial_rotary_factor", 0.5),
        ("llama", "quantization_config", {"bits": 4}),
        ("llama", "auto_map", {"AutoModel": "their.Code"}),
        ("qwen2", "use_sliding_window", True),
        ("qwen3", "layer_types", ["sliding_attention"]),
        ("qwen3", "rope_parameters", {"rope_type": "yarn"}),
        ("gpt2", "activation_function", "gelu"),
        ("gpt2", "scale_attn_by_inverse_layer_idx", True),
    ],
)
def test_a_setting_that_gptjax_lacks_is_refused_by_name(family, key, value):
    with pytest.raises(UserError, match=f"{key}.* is not supported"):
        read_settings({"model_type": family, key: value})


@pytest.mark.parametrize(
    ("config", "name"),
    [
        (replace(GPT2_BLOCK, positions="sinusoidal"), "positions=sinusoidal"),
        (replace(GPT2_BLOCK, n_kv_head=2), "n_kv_head=2"),
        (replace(GPT2_BLOCK, mlp="gated"), "mlp=gated"),
        (replace(GPT2_BLOCK, head_dim=4), "head_dim=4"),
        (replace(LLAMA_BLOCK, mlp="relu2"), "mlp=relu2"),
        (replace(LLAMA_BLOCK, norm="layer"), "norm=layer"),
        (replace(LLAMA_BLOCK, bias=True), "bias=True"),
    ],
)
def test_what_no_stock_class_expresses_is_refused_by_name(config, name):
    with pytest.raises(UserError, match=f"cannot express model.{name}"):
        write_settings(config, False)


def test_sharded_bfloat16_weights_are_read(model):
    tensors = safetensors.numpy.load_file("model/model.safetensors")
    Path("model/model.safetensors").unlink()
    shards = {name: f"part-{i % 2}.safetensors" for i, name in enumerate(tensors)}
    for shard in set(shards.values()):
        part = {k: v.astype(jax.numpy.bfloat16) for k, v in tensors.items() if shards[k] == shard}
        safetensors.numpy.save_file(part, f"model/{shard}")
    edit_json("model/model.safetensors.index.json", weight_map=shards)
    rounded = jax.tree.map(lambda x: x.astype(jax.numpy.bfloat16), random_params(CONFIG))
    assert_trees_close(gptjax.load(model).params, rounded, 0)
    Path("model/part-1.safetensors").unlink()
    with pytest.raises(UserError, match=r"Cannot read .*part-1"):
        gptjax.load(model)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model.norm.weight": None}, "lacks 1 weights, such as norm.weight"),
        ({"score.weight": np.zeros(2, "f4")}, "no use for, such as score.weight"),
        ({"model.norm.weight": np.zeros(2, "f4")}, r"has shape \(2,\)"),
        ({"model.norm.weight": np.zeros(32, "i1")}, "unsupported type I8"),
        ({"lm_head.weight": np.zeros((320, 32), "f4")}, "a head of its own"),
    ],
)
def test_weights_that_do_not_fit_are_named(model, changes, message):
    tensors = safetensors.numpy.load_file("model/model.safetensors") | changes
    kept = {name: tensor for name, tensor in tensors.items() if tensor is not None}
    safetensors.numpy.save_file(kept, "model/model.safetensors")
    with pytest.raises(UserError, match=message):
        gptjax.load(model)


def test_pickled_weights_are_never_opened(model):
    Path("model/model.safetensors").rename("model/pytorch_model.bin")
    with pytest.raises(UserError, match="never opens pickled weights"):
        gptjax.load(model)


@pytest.mark.parametrize(
    ("status", "code", "message"),
    [(403, "GatedRepo", "is gated"), (404, "RepoNotFound", "neither a local"), (0, "", "network")],
)
def test_the_hubs_refusals_are_explained(status, code, message, monkeypatch, tmp_path):
    from huggingface_hub import snapshot_download

    class Hub(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            if status:  # Or else it hangs up.
                self.send_response(status)
                self.send_header("X-Error-Code", code)
                self.end_headers()

    with http.server.HTTPServer(("127.0.0.1", 0), Hub) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        address = f"http://127.0.0.1:{server.server_port}"
        download = functools.partial(snapshot_download, endpoint=address, cache_dir=tmp_path)
        monkeypatch.setattr("huggingface_hub.snapshot_download", download)
        monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", False)
        with pytest.raises(UserError, match=f"owner/model .*{message}"):
            gptjax.load("owner/model")
        server.shutdown()


def test_end_ids_and_the_chat_template_survive_import_tuning_and_export(model, corpus, caplog):
    config = change(small_config(corpus, "run", steps=20), "model", context=16, dropout=0.1)
    before = gptjax.load(model)
    baseline = gptjax.evaluate(
        before, _validation(gptjax.train(replace(config, init=model))), context=16
    )
    last, *_, first = Run(Path("run")).validations().values()
    assert first["step"] == 0 and first["val_loss"] == pytest.approx(baseline["loss"], rel=1e-5)
    assert last["val_loss"] < first["val_loss"] - 1

    shutil.rmtree(model)
    assert gptjax.evaluate("run")["loss"] == pytest.approx(last["val_loss"], rel=1e-5)
    gptjax.export("run", "exported")
    for lm in before, gptjax.load("run"), gptjax.load("exported"):
        tokenizer = lm.tokenizer
        assert (tokenizer.stop_ids, tokenizer.chat_template) == ((1, 2), TEMPLATE)
        assert tokenizer.as_prompt(tokenizer.encode("<s>")).count(0) == 1
        assert (lm.model.config.context, lm.model.config.rotary_scaling) == (32, (8, 1, 4, 16))
        assert tokenizer.encode(story(5)) == before.tokenizer.encode(story(5))
    assert str(Path.cwd()) not in Path("exported/README.md").read_text()


def _validation(outcome):
    return outcome.path / "validation.jsonl"


def test_tokens_named_only_beside_the_tokenizer_are_kept(model):
    size = load_tokenizer(model).vocab_size
    edit_json("model/special_tokens_map.json", pad_token={"content": "</s>", "lstrip": False})
    edit_json("model/tokenizer_config.json", added_tokens_decoder={size: {"content": "<think>"}})
    Path("out").mkdir()
    exported = gptjax.export(model, "out")
    assert load_tokenizer(exported).encode("<think>") == [size]
    assert json.loads((exported / "tokenizer_config.json").read_text())["pad_token"] == "</s>"
    Path("model/tokenizer.json").rename("model/tokenizer.model")
    with pytest.raises(UserError, match=r"has no tokenizer\.json"):
        gptjax.load(model)


def test_a_run_that_made_its_model_worse_says_so(trained_run, caplog):
    run = Run(Path(shutil.copytree(trained_run, "run")))
    run.append_metrics({"step": 0, "val_loss": 0.01})
    gptjax.load("run")
    assert "worse than the 0.0100" in caplog.text and "the best" not in caplog.text


def test_any_end_id_stops_generation(model):
    lm = gptjax.load(model)
    logits = lm.model.apply({"params": lm.params}, np.array([[0, *lm.tokenizer.encode("The")]]))
    assert lm.generate("The", max_new_tokens=9, temperature=0)
    edit_json("model/generation_config.json", eos_token_id=[1, int(logits[0, -1].argmax())])
    assert gptjax.load(model).generate("The", max_new_tokens=9, temperature=0) == ""


def test_flags_cannot_change_what_init_brings(model, corpus, capsys):
    assert main(["train", f"--init={model}", "--model.n_layer=3"]) == 2
    assert "--model.n_layer cannot change model, which has 1" in capsys.readouterr().err
    assert main(["prepare", "--init", model, f"--data.path={corpus}", "--tokenizer.kind=char"]) == 0
    out, err = capsys.readouterr()
    assert (
        f"Vocabulary: {load_tokenizer(model).vocab_size}" in out
        and "--tokenizer.kind has no effect" in err
    )


def test_export_writes_a_card_and_overwrites_nothing(trained_run, capsys):
    flags = ["export", f"--model={trained_run}", "--out=out"]
    assert main(flags) == 0
    run = Run(trained_run)
    assert f"{run.val_losses()[run.best_step()]:.4f} nats" in Path("out/README.md").read_text()
    Path("out/README.md").write_text("mine")
    assert main(flags) == 2
    assert "overwrites nothing" in capsys.readouterr().err
    assert Path("out/README.md").read_text() == "mine"


@pytest.mark.parametrize("broken", ["weights", "tokenizer"])
def test_an_export_that_differs_is_not_kept(broken, trained_run, monkeypatch):
    def doubled(folder, config, params):
        write_weights(folder, config, jax.tree.map(lambda x: 2 * x, params))

    other = train_tokenizer(["other"], TokenizerConfig("char"))
    if broken == "weights":
        monkeypatch.setattr("gptjax.exporting.write_weights", doubled)
    else:
        monkeypatch.setattr(
            "gptjax.exporting.tokenizer_files", lambda *_: tokenizer_files(other, 9)
        )
    with pytest.raises(UserError, match=f"The exported {broken}"):
        gptjax.export(trained_run, "out")
    assert not any(Path().iterdir())


@pytest.mark.parametrize(("kind", "seed"), [("bpe", 0), ("bpe", 1), ("bpe", 2), ("char", 0)])
def test_converted_sentencepiece_gives_the_same_ids(kind, seed):
    """Long runs over few characters make the ties on which the two libraries could disagree."""
    rng = random.Random(seed)

    def text(runs):
        return "".join(
            rng.choice("ab -=\n\t话") * rng.choice([1, 1, 1, 2, 3, 5, 8, 21]) for _ in range(runs)
        )

    ours = train_tokenizer([text(5000)], TokenizerConfig(kind, merges=400))
    theirs = tokenizers.Tokenizer.from_buffer(tokenizer_files(ours, 32)["tokenizer.json"])
    theirs.encode_special_tokens = True
    for sample in [*HARD_TEXTS, *(text(30) for _ in range(400))]:
        assert theirs.encode(sample).ids == ours.encode(sample), repr(sample)
        assert theirs.decode(ours.encode(sample)) == sample
