import gc
import logging
import os

import jax
import pytest

# The workers share a GPU, also with the commands that they start. Collecting tests opens it.
os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
jax.config.update("jax_num_cpu_devices", 8)
gc.set_threshold(50_000)  # Tracing makes many small objects, and little garbage.


@pytest.fixture(scope="session", autouse=True)
def private_caches(tmp_path_factory):
    os.environ["GPTJAX_CACHE"] = str(tmp_path_factory.mktemp("cache"))
    os.environ["HF_DATASETS_CACHE"] = str(tmp_path_factory.mktemp("datasets"))
    # Many tests compile the same programs.
    jax.config.update("jax_compilation_cache_dir", str(tmp_path_factory.mktemp("compiled")))
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.2)


@pytest.fixture(scope="session", autouse=True)
def no_loss_plots():
    """Drawing one takes longer than most of the runs here. test_report.py puts it back."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("gptjax.training.pipeline.plot_loss", lambda run: None)
        yield


@pytest.fixture(scope="session", autouse=True)
def quick_compiling():
    """The models are tiny, so optimising their machine code would take a third of the time."""
    _skip_optimising(jax.default_backend() == "cpu")


@pytest.fixture(autouse=True)
def usual_compiling(request):
    was_quick = jax.config.read("jax_disable_most_optimizations")
    if any(map(request.node.get_closest_marker, ("hub", "peer", "optimised"))):
        _skip_optimising(False)
    yield
    _skip_optimising(was_quick)


def _skip_optimising(skips):
    jax.config.update("jax_disable_most_optimizations", skips)
    os.environ["JAX_DISABLE_MOST_OPTIMIZATIONS"] = str(skips)  # For commands that tests start.


@pytest.fixture(autouse=True)
def scratch_folder(tmp_path, monkeypatch, caplog):
    """Each test works in a folder of its own, and sees the notices in `caplog`."""
    monkeypatch.chdir(tmp_path)
    log = logging.getLogger("gptjax")
    monkeypatch.setattr(log, "handlers", [])
    monkeypatch.setattr(log, "propagate", True)
    caplog.set_level(logging.INFO, "gptjax")


@pytest.fixture(scope="session")
def corpus(tmp_path_factory):
    from helpers import story

    path = tmp_path_factory.mktemp("corpus") / "story.txt"
    path.write_text(story(1500), encoding="utf-8")
    return path


@pytest.fixture(scope="session")
def trained_run(corpus, tmp_path_factory, private_caches):
    """A finished run. Tests that change it work on a copy."""
    from helpers import small_config

    import gptjax

    out = tmp_path_factory.mktemp("trained") / "run"
    return gptjax.train(small_config(corpus, out, steps=150, eval_every=50)).path


@pytest.fixture(scope="session")
def base(tmp_path_factory):
    from chat_helpers import base_model

    return base_model(tmp_path_factory.mktemp("base"))


@pytest.fixture(scope="session")
def pairs(tmp_path_factory):
    """Records that every stage of tuning can read."""
    from chat_helpers import jsonl, records

    return jsonl(tmp_path_factory.mktemp("pairs") / "pairs.jsonl", records())
