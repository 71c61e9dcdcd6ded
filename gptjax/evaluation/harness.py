"""gptjax as a model of lm-evaluation-harness. Running this module runs the harness's command:

python -m gptjax.evaluation.harness --model gptjax --model_args model=runs/tiny --tasks piqa
"""

import itertools
from typing import Any

from lm_eval.api.instance import Instance
from lm_eval.api.model import LM
from lm_eval.api.registry import register_model
from lm_eval.utils import get_rolling_token_windows, make_disjoint_window

from gptjax.errors import require
from gptjax.evaluation.items import encode_pairs
from gptjax.language_model import LanguageModel, load
from gptjax.precision import Precision
from gptjax.scoring.packing import Request


@register_model("gptjax")
class HarnessModel(LM):
    def __init__(
        self,
        model: LanguageModel | str | None = None,
        precision: Precision = "float32",
        context: int | None = None,
        pretrained: str | None = None,
        batch_size: Any = None,
        max_batch_size: Any = None,
        device: Any = None,
    ) -> None:
        """`pretrained` is the harness's usual name for `model`.

        The harness always passes the last three, but gptjax picks batches and devices itself.
        """
        super().__init__()
        model = model or pretrained
        self._lm = model if isinstance(model, LanguageModel) else load(model, precision)
        self._scorer = self._lm.scorer(context)

    def loglikelihood(self, requests: list[Instance]) -> list[tuple[float, bool]]:
        pairs = [request.args for request in requests]
        log_p, is_greedy = self._scorer.score(encode_pairs(self._lm.tokenizer, pairs))
        return list(zip(log_p.tolist(), is_greedy.tolist(), strict=True))

    def loglikelihood_rolling(self, requests: list[Instance]) -> list[float]:
        """With the harness's own windows, whose last one reaches back for a full context."""
        tokenizer, length = self._lm.tokenizer, self._scorer.length
        start = tokenizer.as_prompt([])[-1]
        windows = [
            [
                Request(*make_disjoint_window(w))
                for w in get_rolling_token_windows(ids, start, length, 1)
            ]
            for ids in tokenizer.encode_batch([request.args[0] for request in requests])
        ]
        log_p = iter(self._scorer.score([*itertools.chain(*windows)], False).log_p.tolist())
        return [sum(next(log_p) for _ in document) for document in windows]

    def generate_until(self, requests: list[Instance]) -> list[str]:
        texts = []
        for settings, group in itertools.groupby(requests, lambda request: request.args[1]):
            texts += self._lm.generate([request.args[0] for request in group], **_options(settings))
        return texts


def _options(settings: dict[str, Any]) -> dict[str, Any]:
    options = {"temperature": 1.0 if settings.get("do_sample") else 0.0, **settings}
    options["stop"] = options.pop("until", None) or ()
    if "max_gen_toks" in options:
        options["max_new_tokens"] = options.pop("max_gen_toks")
    if options.pop("do_sample", None) is False:
        options["temperature"] = 0.0
    require(options.pop("num_beams", 1) == 1, "gptjax has no beam search.")
    return options


if __name__ == "__main__":
    from lm_eval.__main__ import cli_evaluate

    cli_evaluate()
