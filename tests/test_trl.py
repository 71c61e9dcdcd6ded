"""Tuning against TRL, PEFT and transformers' chat templates."""

import json
from dataclasses import replace
from pathlib import Path

import jax
import numpy as np
import pytest
from chat_helpers import BASE, assistant, base_model, objective_of, tuning, user
from helpers import GPT2_BLOCK

import gptjax
from gptjax.config import LoraConfig, OptimConfig
from gptjax.tokenizer import load_tokenizer
from gptjax.tokenizer.template import ChatTemplate

pytestmark = pytest.mark.peer

INSTRUCT = "HuggingFaceTB/SmolLM2-135M-Instruct"
CHATS = [
    [user("What is the capital of France?")],
    [
        {"role": "system", "content": "Be brief."},
        user(" Name a fruit.\n"),
        assistant("An apple."),
        user("再来一个 🙂"),
    ],
]


def their_loss(trainer_class, settings, model, dataset, **more):
    """Of one batch that holds the whole dataset, which TRL tokenises and masks by itself."""
    import datasets
    import torch
    import transformers

    options = {"use_cpu": True, "bf16": False, "report_to": [], "per_device_eval_batch_size": 99}
    rows = datasets.Dataset.from_list(dataset)
    trainer = trainer_class(
        transformers.AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32),
        args=settings("trl", **options),
        train_dataset=rows,
        eval_dataset=rows,
        processing_class=transformers.AutoTokenizer.from_pretrained(model),
        **more,
    )
    return trainer.evaluate()["eval_loss"]


@pytest.mark.parametrize("objective", ["sft", "dpo"])
def test_the_loss_equals_trls(objective, pairs):
    import transformers
    import trl

    source = ChatTemplate(load_tokenizer(base_model("model", None))).tokenizer.chat_template
    base_model("model", source), base_model("other", source, seed=1)
    ours, params, mesh = objective_of(tuning(objective, "model", pairs))
    other = gptjax.load("other").params
    total, count = jax.jit(ours.loss)(other, params, ours.val_rows, jax.random.key(0))
    chats = [item.chats for item in ours.examples.val_items]
    if objective == "sft":
        dataset = [{"prompt": chat[:-1], "completion": chat[-1:]} for (chat,) in chats]
        theirs = their_loss(trl.SFTTrainer, trl.SFTConfig, "other", dataset)
    else:
        dataset = [{"prompt": a[:-1], "chosen": a[-1:], "rejected": b[-1:]} for a, b in chats]
        reference = transformers.AutoModelForCausalLM.from_pretrained("model")
        theirs = their_loss(trl.DPOTrainer, trl.DPOConfig, "other", dataset, ref_model=reference)
    assert float(total / count) == pytest.approx(theirs, abs=1e-5)
    assert ours.validate(other, params, mesh)["val_loss"] == pytest.approx(theirs, abs=1e-5)


@pytest.mark.parametrize(
    ("block", "objective"),
    [(replace(GPT2_BLOCK, vocab_size=320, n_layer=1, context=96), "sft"), (BASE, "reward")],
    ids=["gpt2 sft", "qwen3 reward"],
)
def test_peft_and_transformers_open_both_exports(block, objective, pairs):
    import peft
    import torch
    import transformers

    config = tuning(objective, base_model("model", None, block), pairs, steps=10)
    gptjax.train(replace(config, lora=LoraConfig(2, alpha=6), optim=OptimConfig(lr=0.01)))
    gptjax.export("run", "merged"), gptjax.export("run", "adapter", adapter=True)
    chat = [user("The cat"), assistant("The owl greets the fox.")]
    ids = transformers.AutoTokenizer.from_pretrained("adapter").apply_chat_template(chat)[
        "input_ids"
    ]
    if objective == "reward":
        kind, more = transformers.AutoModelForSequenceClassification, {"num_labels": 1}
        expected = [gptjax.load_reward("run").score([chat])]
    else:
        kind, more, lm = transformers.AutoModelForCausalLM, {}, gptjax.load("run")
        assert ids == lm.template.encode([lm.template.render(chat)])[0]
        expected = lm.model.apply({"params": lm.params}, np.array([ids]))
    adapted = peft.PeftModel.from_pretrained(
        kind.from_pretrained("adapter/base", **more), "adapter"
    )
    with torch.no_grad():
        for model in (kind.from_pretrained("merged"), adapted):
            np.testing.assert_allclose(model(torch.tensor([ids])).logits, expected, atol=1e-4)
        with adapted.disable_adapter():
            assert not np.allclose(adapted(torch.tensor([ids])).logits, expected, atol=1e-2)


@pytest.mark.parametrize("name", ["llama3_1", "qwen2_5", "qwen3", "qwen3_training", "tinyllama"])
def test_real_templates_give_transformers_ids(name):
    """With a tokenizer that marks only the first text with a space, and tokens that strip."""
    import tokenizers
    import transformers
    import trl

    tokenizer = tokenizers.SentencePieceBPETokenizer()
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Metaspace(prepend_scheme="first")
    tokenizer.train_from_iterator([json.dumps(CHATS, ensure_ascii=False) + "\n<|>"], 120, 1)
    specials = "<s> <|im_start|> <|im_end|> <|start_header_id|> <|eot_id|>".split()
    stripping = [
        tokenizers.AddedToken(s, lstrip=True, rstrip=True) for s in ("</s>", "<|end_header_id|>")
    ]
    tokenizer.add_special_tokens([*specials, *stripping])
    source = (Path(trl.__file__).parent / f"chat_templates/{name}.jinja").read_text()
    theirs = transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer._tokenizer,
        bos_token="<s>",
        eos_token="</s>",
        chat_template=source,
    )
    theirs.save_pretrained("model")
    ours = ChatTemplate(load_tokenizer("model"))
    for chat in CHATS:
        assert (
            ours.prompt_ids(chat)
            == theirs.apply_chat_template(chat, add_generation_prompt=True)["input_ids"]
        )
    ((_, answer),) = ours.encode_turns([ours.turn([*CHATS[1], assistant("An apple.")])])
    assert theirs.convert_ids_to_tokens(answer[-1]) in ("<|eot_id|>", "<|im_end|>", "</s>")


@pytest.mark.hub
def test_smollm2_instruct_gets_transformers_prompts_and_greedy_answers():
    import torch
    import transformers

    lm, tokenizer = gptjax.load(INSTRUCT), transformers.AutoTokenizer.from_pretrained(INSTRUCT)
    model = transformers.AutoModelForCausalLM.from_pretrained(INSTRUCT, dtype=torch.float32)
    for chat, answer in zip(
        CHATS, lm.generate(CHATS, temperature=0, max_new_tokens=32), strict=True
    ):
        inputs = tokenizer.apply_chat_template(
            chat, add_generation_prompt=True, return_tensors="pt"
        )
        assert lm.template.prompt_ids(chat) == inputs["input_ids"][0].tolist()
        ids = model.generate(**inputs, do_sample=False, max_new_tokens=32)[0]
        assert answer == tokenizer.decode(
            ids[inputs["input_ids"].shape[1] :], skip_special_tokens=True
        )
