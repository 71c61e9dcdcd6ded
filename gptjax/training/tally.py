"""Training an n-gram model, which is one pass of counting and has no use for the loop."""

import logging
import time

import jax

from gptjax import hosts
from gptjax.baselines.counting import count
from gptjax.data.batches import checked_ids
from gptjax.data.prepare import Tokens
from gptjax.errors import require
from gptjax.mesh import put
from gptjax.runs.checkpoints import Saver, restore, stored_shapes
from gptjax.runs.directory import Run
from gptjax.sharding import shaped, shardings
from gptjax.training.job import Job
from gptjax.training.trackers import Trackers

MOST_COUNTED = 400_000_000  # Tokens x order.

log = logging.getLogger(__name__)


def tally(job: Job, run: Run) -> None:
    """The run gets one step, whose parameters are the tables."""
    config, mesh = job.config, job.layout.mesh
    if hosts.from_lead(run.saved_steps):  # Opened, since it may be damaged.
        restore(run, 1, {"params": shaped(stored_shapes(run, 1), mesh)})
        log.info("This run is finished.")
        return
    tokens: Tokens = job.objective.inner.tokens
    order, vocab, began = config.ngram.order, config.model.vocab_size, time.perf_counter()
    require(
        len(tokens.train) * order <= MOST_COUNTED,
        f"{len(tokens.train):,} tokens are too many to count in memory at order {order}. "
        f"Lower --ngram.order, or pass --data.max_tokens={MOST_COUNTED // order}.",
    )
    tables = count(checked_ids(tokens.train, vocab), vocab, config.ngram)._asdict()
    seconds = round(time.perf_counter() - began, 3)
    log.info(f"Counted {len(tables['oldest']) - 2:,} different n-grams in {seconds:.1f} s.")
    params = jax.tree.map(put, tables, shardings(tables, mesh))
    del tables

    metrics = {"seconds": seconds} | job.objective.inner.validate(params, None, mesh)
    with hosts.together(lambda: Trackers(config, run, 0)) as trackers, Saver(run, 1, ()) as saver:
        if hosts.is_lead():
            run.append_metrics({"step": 1, **metrics})
            trackers.write(1, metrics)
        saver.save(1, {"params": params})
