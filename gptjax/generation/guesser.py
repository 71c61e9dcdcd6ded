"""Guessing the next tokens from the text itself, for speculative decoding."""

MATCH_LENGTHS = 6, 3  # A pair of tokens is too often followed by something new.


class Guesser:
    """What followed the last few tokens before is likely to follow them again."""

    def __init__(self, tokens: list[int]) -> None:
        """`tokens` may grow between guesses."""
        self._tokens, self._indexed = tokens, 0
        self._latest_end: dict[tuple[int, ...], int] = {}

    def guess(self, count: int) -> list[int]:
        """`count` tokens, or none if the text ends in a way that it has not before."""
        tokens = self._tokens
        for end in range(self._indexed, len(tokens)):
            self._latest_end |= {
                tuple(tokens[end - n : end]): end for n in MATCH_LENGTHS if n <= end
            }
        self._indexed = len(tokens)
        for n in MATCH_LENGTHS:
            if start := self._latest_end.get(tuple(tokens[-n:])):
                # A match that reaches the end of the text is a loop, so go round again.
                return (tokens[start : start + count] * count)[:count]
        return []
