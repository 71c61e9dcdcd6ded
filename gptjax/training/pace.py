"""How fast a config trains on this machine."""

import time

import jax
import numpy as np

from gptjax.config import Config
from gptjax.training.job import Hardware, Job
from gptjax.training.stages import Data


def steps_per_second(config: Config, data: Data, seconds: float) -> float:
    """Takes real steps from new weights for about that long, and keeps nothing."""
    hardware = Hardware.of(config, jax.devices())
    with hardware.in_use():
        job, frozen = Job(config, None, hardware, data), (None, None)
        state, take_steps = job.init(None), job.lower(frozen).compile()
        marks = []
        for call in job.feed().calls(0, lambda: (None, None)):
            state, stats = take_steps(state, frozen, call.inputs, np.int32(call.updates))
            jax.block_until_ready(stats)
            marks.append((call.steps.stop, time.perf_counter()))
            if marks[-1][1] - marks[0][1] > seconds:  # The first call only warms up.
                break
    steps, times = np.diff(marks, axis=0).T
    return float((steps / times).max())  # Other work on the machine only ever slows a call down.
