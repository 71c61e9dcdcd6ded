"""llama.cpp's own benchmark, on the GPT-2 weights that the others decode."""

import json
from pathlib import Path

import safetensors.numpy
from contest import CORES, Arena, Result


def decode(arena: Arena, programs: Path, folder: Path, tokens: int) -> dict[str, Result]:
    """llama-bench reads no prompt and picks no tokens, so it has less to do than the others."""
    files = {"float32": str(folder / "f32.gguf"), "Q8_0 int8": str(folder / "q8.gguf")}
    _write_gguf(folder, files["float32"])
    arena.run([str(programs / "llama-quantize"), *files.values(), "Q8_0"])
    results = {}
    for mode, file in files.items():
        flags = f"-p 0 -n {tokens} -r 3 -t {CORES} -o json".split()
        output = arena.run([str(programs / "llama-bench"), "-m", file, *flags])
        rates = json.loads(output)[0]["samples_ts"] if output else []
        results[f"llama.cpp, {mode}"] = {"rate": max(rates)} if rates else {}
    return results


def _write_gguf(folder: Path, path: str) -> None:
    import gguf

    config = json.loads((folder / "config.json").read_text())
    writer = gguf.GGUFWriter(path, "gpt2")
    writer.add_tokenizer_model("none")
    writer.add_vocab_size(config["vocab_size"])
    writer.add_context_length(config["n_positions"])
    writer.add_block_count(config["n_layer"])
    writer.add_head_count(config["n_head"])
    writer.add_embedding_length(config["n_embd"])
    writer.add_feed_forward_length(4 * config["n_embd"])
    writer.add_layer_norm_eps(config["layer_norm_epsilon"])
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.GPT2, config["n_layer"])
    for name, array in safetensors.numpy.load_file(folder / "model.safetensors").items():
        theirs = names.get_name(name, try_suffixes=(".weight", ".bias"))
        writer.add_tensor(str(theirs), array.T.copy() if ".c_" in name else array)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
