"""The peer's side of each race: transformers on PyTorch, with SDPA and fused AdamW."""

import math
from pathlib import Path
from typing import Any

import torch
import transformers
from contest import Result, decoding_speed, seconds_for, serve

ON_CPU = not torch.cuda.is_available()
DEVICE = "cpu" if ON_CPU else "cuda"


def machine() -> Result:
    def best(a: torch.Tensor, b: torch.Tensor) -> float:
        return min(seconds_for(lambda: (a @ b).flatten()[0].item()) for _ in range(9))

    matrix = torch.ones(2**15, 2**12, device=DEVICE)
    result: Result = {"B/s": matrix.nbytes / best(matrix, matrix[0])}
    for dtype in ("float32", "bfloat16"):
        size = 8192 if not ON_CPU else 2048 if dtype == "float32" else 512  # It may be emulated.
        a = torch.randn(size, size, dtype=getattr(torch, dtype), device=DEVICE)
        result[f"FLOP/s in {dtype}"] = 2 * size**3 / best(a, a)
    name = f"transformers {transformers.__version__} on PyTorch {torch.__version__}"
    return result | {"name": name, "on_cpu": ON_CPU}


class Learner:
    """A GPT-2 block without dropout, and with the fused form of its activation."""

    def __init__(self, shape: dict[str, int], beta2: float = 0.95) -> None:
        config = transformers.AutoConfig.for_model(
            "gpt2",
            **shape,
            **dict.fromkeys(["resid_pdrop", "embd_pdrop", "attn_pdrop"], 0.0),
            activation_function="gelu_pytorch_tanh",
            use_cache=False,
        )
        self.model: Any = transformers.AutoModelForCausalLM.from_config(config).to(DEVICE)
        weights = list(self.model.parameters())
        groups = [
            {"params": [w for w in weights if w.ndim > 1], "weight_decay": 0.1},
            {"params": [w for w in weights if w.ndim == 1], "weight_decay": 0.0},
        ]
        self.optimizer = torch.optim.AdamW(groups, 6e-4, (0.9, beta2), fused=True)

    def loss(self, windows: torch.Tensor) -> torch.Tensor:
        logits = self.model(windows[:, :-1]).logits
        return torch.nn.functional.cross_entropy(logits.flatten(0, 1), windows[:, 1:].flatten())

    def update(self, loss: torch.Tensor) -> None:
        loss.backward()
        torch.nn.utils.clip_grad_norm_(self.model.parameters(), 1.0, foreach=True)
        self.optimizer.step()
        self.optimizer.zero_grad()


def train(shape: dict[str, int], batch: int, steps: int, stretches: int, mode: str) -> Result:
    vocab, context = shape["vocab_size"], shape["n_positions"]
    # Its users pad the vocabulary for a GPU's sake, as gptjax does inside its loss.
    learner = Learner(shape | {"vocab_size": vocab if ON_CPU else vocab + -vocab % 128})
    loss_of = torch.compile(learner.loss) if "compiled" in mode else learner.loss

    def stretch(steps: int) -> None:
        for _ in range(steps):
            with torch.autocast(DEVICE, torch.bfloat16, enabled="bfloat16" in mode):
                loss = loss_of(torch.randint(vocab, (batch, context + 1), device=DEVICE))
            learner.update(loss)
        loss.item()

    stretch(1)
    seconds = min(seconds_for(lambda: stretch(steps)) for _ in range(stretches))
    return {"rate": steps * batch * context / seconds}


def recipe(path: str) -> Result:
    """nanoGPT's settings for a CPU, on characters, with the last tenth of the bytes held out."""
    torch.manual_seed(0)
    data, context, steps, warmup = Path(path).read_bytes(), 64, 2000, 100
    cut = len(data) * 9 // 10
    texts = data[:cut].decode(errors="ignore"), data[cut:].decode(errors="ignore")
    ids = {character: i for i, character in enumerate(sorted(set("".join(texts))))}
    seen, unseen = (torch.tensor([ids[c] for c in text], device=DEVICE) for text in texts)
    shape = {"vocab_size": len(ids), "n_positions": context, "n_embd": 128}
    learner = Learner(shape | {"n_layer": 4, "n_head": 4}, beta2=0.99)
    windows = seen.unfold(0, context + 1, 1)
    for step in range(steps):
        falling = 1e-4 + 4.5e-4 * (1 + math.cos(math.pi * (step - warmup) / (steps - warmup)))
        for group in learner.optimizer.param_groups:
            group["lr"] = 1e-3 * (step + 1) / warmup if step < warmup else falling
        learner.update(learner.loss(windows[torch.randint(len(windows), (12,))]))
    with torch.inference_mode():
        windows = unseen.unfold(0, context + 1, context)
        nats = sum(learner.loss(part).item() * len(part) for part in windows.split(32))
    return {"nats_per_byte": nats / len(windows) * len(unseen) / (len(data) - cut)}


def random_model(folder: str, settings: dict[str, Any]) -> Result:
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(**settings, bos_token_id=0, eos_token_id=0)
    model = transformers.AutoModelForCausalLM.from_config(config)
    model.save_pretrained(folder)
    return {"parameters": model.num_parameters()}


def decode(folder: str, prompt: str, batch: int, tokens: int, mode: str) -> Result:
    dtype = "bfloat16" if "bfloat16" in mode else "float32"
    model: Any = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=dtype)
    model.to(DEVICE)
    ids = torch.tensor([[*map(int, prompt.split())]] * batch, device=DEVICE)
    options: dict[str, Any] = {"max_new_tokens": tokens, "eos_token_id": None, "pad_token_id": 0}
    if "compiled" in mode:
        compiling: Any = transformers.CompileConfig(mode="default" if ON_CPU else "reduce-overhead")
        compiling._compile_all_devices = True  # Otherwise `generate` compiles only on a GPU.
        options |= {"cache_implementation": "static", "compile_config": compiling}

    @torch.inference_mode()
    def generate() -> None:
        out = model.generate(ids, attention_mask=torch.ones_like(ids), do_sample=False, **options)
        assert len(out.tolist()[0]) == ids.shape[1] + tokens, "A text ended early."

    return decoding_speed(generate, batch, tokens)


if __name__ == "__main__":
    serve(
        [machine, train, recipe, random_model, decode],
        lambda: None if ON_CPU else torch.cuda.max_memory_allocated(),
    )
