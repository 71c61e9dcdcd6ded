"""gptjax prepare"""

from gptjax.cli.flags import parse_config
from gptjax.data.prepare import prepare
from gptjax.training.stages import STAGES
from gptjax.training.start import starting_point


def main(flags: list[str], program: str) -> int:
    description = "Split and tokenise text. Training with the same flags then finds it ready."
    config, _ = parse_config(flags, program.format("prepare"), description)
    config, _ = starting_point(config)
    if config.train.objective != "pretrain":  # Chats are quick to read, and are not cached.
        print(STAGES[config.train.objective].prepare(config).summary)
        return 0
    tokens = prepare(config.data, config.tokenizer)
    print(f"Training:   {len(tokens.train):,} tokens in {tokens.documents:,} documents")
    print(f"Validation: {tokens.val_bytes:,} bytes")
    print(f"Vocabulary: {tokens.tokenizer.vocab_size:,}")
    print(f"Folder:     {tokens.folder}")
    return 0
