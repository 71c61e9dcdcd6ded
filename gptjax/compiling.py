"""Keeping compiled programs on disk, so that the next command does not wait for them."""

import contextlib
import getpass

import jax
from jax.experimental.compilation_cache import compilation_cache

from gptjax.files import cache_folder

MAX_BYTES = 2**30  # Past this, JAX drops the programs that were used longest ago.


def keep_compiled_programs() -> None:
    """Does nothing if JAX has been given a folder for them, or has been told to keep none."""
    settings = jax.config.values
    if settings["jax_compilation_cache_dir"] or not settings["jax_enable_compilation_cache"]:
        return
    with contextlib.suppress(OSError, KeyError):  # A read-only home only costs time.
        # The files are machine code, so users who share a cache must not share these.
        folder = cache_folder(f"compiled-{getpass.getuser()}")
        folder.chmod(0o700)
        jax.config.update("jax_compilation_cache_max_size", MAX_BYTES)
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.1)
        compilation_cache.set_cache_dir(str(folder))
        compilation_cache.reset_cache()
