"""Training a sentencepiece tokenizer that gives any text back exactly."""

import io
import logging
import os
import re
from collections.abc import Iterable

import sentencepiece
lazy from sentencepiece import sentencepiece_model_pb2

from gptjax.config import TokenizerConfig
from gptjax.tokenizer.formats import END_OF_TEXT, SentencePieceTokenizer

RESERVED_IDS = 259  # End-of-text, the 256 bytes, and the <unk> and tab that the trainer insists on.
SENTENCE_LENGTH = 4096

# The trainer learns no piece that has a tab in it, so a tab takes the place of what it would
# misread: NUL, its marks for a space and for an unknown character, and the special pieces' names.
UNLEARNABLE = re.compile(f"[\0▁▅]|{re.escape(END_OF_TEXT)}|<unk>|<0x[0-9A-F]{{2}}>")

log = logging.getLogger(__name__)


def train_tokenizer(texts: Iterable[str], config: TokenizerConfig) -> SentencePieceTokenizer:
    # The trainer strips newlines from the end of a sentence, unless a tab follows them.
    sentences = [
        UNLEARNABLE.sub("\t", text[start : start + SENTENCE_LENGTH]) + "\t"
        for text in texts
        for start in range(0, len(text), SENTENCE_LENGTH)
    ]
    alphabet = set[str]().union(*sentences) - {"\t"}
    smallest = RESERVED_IDS + len(alphabet)
    kind = config.kind or "bpe"
    # More merges than characters of text cannot be learned, and could overflow the trainer's int.
    largest = smallest + (sum(map(len, sentences)) if kind == "bpe" else 0)
    size = min(max(config.vocab_size or smallest + config.merges, smallest), largest)

    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.Train(
        sentence_iterator=iter(sentences),
        model_writer=model,
        model_type=kind,
        vocab_size=size,
        hard_vocab_limit=False,
        max_sentence_length=4 * SENTENCE_LENGTH + 1,
        # Lossless: change nothing, keep every space, and spell unseen characters in bytes.
        normalization_rule_name="identity",
        add_dummy_prefix=False,
        remove_extra_whitespaces=False,
        allow_whitespace_only_pieces=True,
        character_coverage=1.0,
        byte_fallback=True,
        eos_id=0,
        eos_piece=END_OF_TEXT,
        unk_id=1,
        unk_surface="",
        bos_id=-1,
        num_threads=min(os.cpu_count() or 1, 128),
        minloglevel=2,
    )
    tokenizer = SentencePieceTokenizer(_with_real_spaces(model.getvalue()))
    if config.vocab_size not in (None, tokenizer.vocab_size):
        log.warning(
            f"The vocabulary has {tokenizer.vocab_size:,} ids, not {config.vocab_size:,}: the "
            f"nearest that {kind} allows for this text, with {len(alphabet):,} distinct characters."
        )
    return tokenizer


def _with_real_spaces(serialized: bytes) -> bytes:
    """sentencepiece writes a space as ▁, so a real ▁ would come back as a space. Undo that."""
    model = sentencepiece_model_pb2.ModelProto.FromString(serialized)  # type: ignore[attr-defined]
    for piece in model.pieces:
        piece.piece = piece.piece.replace("▁", " ")
    model.normalizer_spec.escape_whitespaces = False
    model.trainer_spec.ClearField("num_threads")  # The same text gives the same file anywhere.
    return model.SerializeToString()
