"""A tokenizer as the files that AutoTokenizer opens."""

import json

import tokenizers
from tokenizers import decoders
lazy from sentencepiece import sentencepiece_model_pb2

from gptjax.errors import require
from gptjax.tokenizer import END_OF_TEXT, Tokenizer


def is_qwen2s(tokenizer: Tokenizer) -> bool:
    settings = json.loads(tokenizer.files.get("tokenizer_config.json", b"{}"))
    return str(settings.get("tokenizer_class")).startswith("Qwen2")


def tokenizer_files(tokenizer: Tokenizer, context: int) -> dict[str, bytes]:
    files = dict(tokenizer.files)
    if "tokenizer.model" in files:
        files["tokenizer.json"] = _from_sentencepiece(files.pop("tokenizer.model"))
    settings = json.loads(files.get("tokenizer_config.json", b"{}")) or {"eos_token": END_OF_TEXT}
    settings |= {
        "model_max_length": context,
        "clean_up_tokenization_spaces": False,
        # Special tokens' names stay text, as they do here. A chat template needs the opposite.
        "split_special_tokens": tokenizer.chat_template is None,
    }
    if not is_qwen2s(tokenizer):
        # Any other class keeps the vocabulary but applies its own rules, and gives other ids.
        settings["tokenizer_class"] = "PreTrainedTokenizerFast"
    return files | {"tokenizer_config.json": json.dumps(settings, indent=2).encode()}


def _from_sentencepiece(serialized: bytes) -> bytes:
    model = sentencepiece_model_pb2.ModelProto.FromString(serialized)  # type: ignore[attr-defined]
    require(
        not model.normalizer_spec.escape_whitespaces,
        "Of sentencepiece tokenizers, only those that gptjax trained can be exported. "
        "Train with this one's tokenizer.json instead.",
    )
    ids = {piece.piece: i for i, piece in enumerate(model.pieces)}
    learned = {p.piece: p.score for p in model.pieces if p.type == p.NORMAL}
    # sentencepiece joins whichever neighbours make the best piece, so every way of making a piece
    # is a merge. Ties go to the left, where in a run of one character the longer part lies.
    merges = [
        (piece[:cut], piece[cut:])
        for piece in sorted(learned, key=lambda piece: -learned[piece])
        for cut in range(len(piece) - 1, 0, -1)
        if piece[:cut] in learned and piece[cut:] in learned
    ]
    converted = tokenizers.Tokenizer(tokenizers.models.BPE(ids, merges, byte_fallback=True))
    converted.decoder = decoders.Sequence([decoders.ByteFallback(), decoders.Fuse()])
    converted.add_special_tokens(
        [p.piece for p in model.pieces if p.type in (p.CONTROL, p.UNKNOWN)]
    )
    return converted.to_str().encode()
