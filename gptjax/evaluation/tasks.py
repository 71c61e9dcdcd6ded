"""Perplexity, LAMBADA and multiple choice."""

import dataclasses
import itertools
import logging
import math
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Literal

import numpy as np

from gptjax.config import DataConfig
from gptjax.data.build import VALIDATION_FILE
from gptjax.data.encoding import encode_pieces
from gptjax.data.journal import Journal
from gptjax.data.readers import Document
from gptjax.data.sources import find_source
from gptjax.data.spool import spool
from gptjax.errors import UserError, require, require_positive, require_types
from gptjax.evaluation.items import encode_pairs, read_questions, solved_examples
from gptjax.language_model import LanguageModel, load

Results = dict[str, float]

log = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class Evaluation:
    data: str | None = None
    """Any source that training reads. None: the run's own validation text."""
    task: Literal["perplexity", "lambada", "choice"] = "perplexity"
    """lambada: guess the last word of each text. choice: pick among {query, choices, gold}."""
    context: int | None = None
    """The most tokens read at once. None: the model's context, up to 2,048."""
    stride: int | None = None
    """Tokens between perplexity's windows. Less is slower and scores better. None: context."""
    shots: int = 0
    """Solved examples, from the same data, to put before each question of choice."""
    seed: int = 0
    """Decides which examples those are."""
    limit: int | None = None
    """Use only the first so many documents or questions."""
    text_field: str = "text"
    """The field or column that holds the text."""
    encoding: str | None = None
    """Such as gb18030 or cp1252. None: UTF-8, or what a byte-order mark says."""
    subset: str | None = None
    """The subset of a Hub dataset that has several."""
    split: str = "test"
    """The split of a Hub dataset."""

    def __post_init__(self) -> None:
        require_types(self, "")
        require_positive(self, "", "context", "stride", "limit")
        require(self.shots >= 0, f"shots must be 0 or more, not {self.shots}.")
        require(not self.shots or self.task == "choice", "Only --task=choice takes --shots.")
        require(not self.stride or self.task == "perplexity", "Only perplexity takes --stride.")
        require(self.data or self.task == "perplexity", f"--task={self.task} needs --data.")
        has_reading_options = self.reading != DataConfig("", split=Evaluation.split)
        require(self.data or not has_reading_options, "Options for reading a file need --data.")

    @property
    def reading(self) -> DataConfig:
        names = "text_field", "encoding", "subset", "split"
        return DataConfig(self.data or "", **{name: getattr(self, name) for name in names})

    def run(self, lm: LanguageModel) -> Results:
        return {"perplexity": _perplexity, "lambada": _lambada, "choice": _choice}[self.task](
            lm, self
        )


def evaluate(
    model: LanguageModel | str | Path | None = None, data: str | Path | None = None, **options: Any
) -> Results:
    """Score a loaded model, or anything that `load` opens. For `options`, see `Evaluation`."""
    job = Evaluation(str(data) if data else None, **options)
    return job.run(model if isinstance(model, LanguageModel) else load(model))


def _documents(job: Evaluation) -> Iterator[Document]:
    return find_source(job.reading.path).documents(job.reading)


def _perplexity(lm: LanguageModel, job: Evaluation) -> Results:
    if job.data is None:
        if not (lm.source and lm.source.run):
            raise UserError("Only a run has validation text of its own. Pass --data.")
        run = lm.source.run
        context = job.context or run.read_manifest().config.window
        path = str(run.path / VALIDATION_FILE)
        job = Evaluation(path, context=context, stride=job.stride, limit=job.limit)
    scorer = lm.scorer(job.context)
    stride = job.stride or scorer.length
    require(
        stride <= scorer.length, f"stride={stride} would skip tokens: use at most {scorer.length}."
    )

    documents: list[list[np.ndarray]] = []
    with tempfile.TemporaryDirectory() as scratch, Journal(Path(scratch)) as journal:
        parts = find_source(job.reading.path).parts(job.reading)
        corpus = spool(str(job.data), parts, journal, max_documents=job.limit)
        size = corpus.size
        for piece, ids in itertools.chain.from_iterable(
            encode_pieces(lm.tokenizer, corpus.pieces())
        ):
            if piece.opens_document:
                documents.append([])
            documents[-1].append(np.array(ids, np.int32))
    start = lm.tokenizer.as_prompt([])
    scores = scorer.documents(start, map(np.concatenate, documents), stride, size)
    loss = scores.pop("loss")
    method = {"bytes": size, "context": scorer.length, "stride": stride}
    return {"loss": loss, "perplexity": float(np.exp(loss)), **scores, **method}


def _lambada(lm: LanguageModel, job: Evaluation) -> Results:
    texts = filter(None, (b"".join(document).decode().rstrip() for document in _documents(job)))
    pairs = []
    for number, text in enumerate(itertools.islice(texts, job.limit), 1):
        context, space, word = text.rpartition(" ")
        require(space, f"Text {number} of {job.data} has no space, and so no last word.")
        pairs.append((context, space + word))
    require(pairs, f"There is no text in {job.data}.")
    if len(pairs) == 1 and "\n" in pairs[0][0] and not job.limit:
        log.warning(f"{job.data} is one document. For a passage on each line, use JSONL.")
    scores = lm.scorer(job.context).score(encode_pairs(lm.tokenizer, pairs))
    perplexity = float(np.exp(-scores.log_p.mean()))
    return _share("accuracy", scores.is_greedy) | {"perplexity": perplexity, "count": len(pairs)}


def _choice(lm: LanguageModel, job: Evaluation) -> Results:
    questions = read_questions(find_source(job.reading.path).tables(job.reading, "query"))
    require(
        len(questions) > job.shots,
        f"{job.data} has {len(questions)} questions; {job.shots} shots need {job.shots + 1}.",
    )
    asked, pairs = questions[: job.limit], []
    for index, question in enumerate(asked):
        prompt = solved_examples(questions, index, job.shots, job.seed) + question.query
        pairs += [(prompt, question.answer(i)) for i in range(len(question.choices))]
    requests = encode_pairs(lm.tokenizer, pairs)
    log_p = iter(lm.scorer(job.context).score(requests, wants_greedy=False).log_p)

    right, right_by_length = [], []
    for _, choices, gold in asked:
        scores = np.array([next(log_p) for _ in choices])
        right.append(scores.argmax() == gold)
        right_by_length.append((scores / [len(choice) for choice in choices]).argmax() == gold)
    shares = _share("accuracy", np.array(right)) | _share(
        "accuracy_norm", np.array(right_by_length)
    )
    return shares | {"count": len(asked), "shots": job.shots}


def _share(name: str, outcomes: np.ndarray) -> Results:
    mean = float(outcomes.mean())
    return {name: mean, f"{name}_stderr": math.sqrt(mean * (1 - mean) / max(1, len(outcomes) - 1))}
