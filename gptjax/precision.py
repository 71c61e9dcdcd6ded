"""What `auto`, `float32` and `bfloat16` mean on each device."""

from pathlib import Path
from typing import Literal, get_args

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from gptjax.errors import require

Precision = Literal["auto", "float32", "bfloat16"]
CPU_DESCRIPTION = Path("/proc/cpuinfo")


def compute_dtype(precision: Precision, device: jax.Device, training: bool = False) -> DTypeLike:
    """The type of the operands of matrix products."""
    choices = get_args(Precision)
    require(precision in choices, f"precision is {precision!r}; use one of {', '.join(choices)}.")
    if precision == "auto":
        # A CPU's bfloat16 units pay in large products, but not in decoding one row.
        on_cpu = training and device.platform == "cpu" and cpu_has_bfloat16()
        has_units = on_cpu or device.platform == "tpu" or is_ampere(device)
        precision = "bfloat16" if has_units else "float32"
    return jnp.dtype(precision)


def cpu_has_bfloat16() -> bool:
    """True, under Linux, of AMD's Zen 4, Intel's Sapphire Rapids, and their successors."""
    return CPU_DESCRIPTION.exists() and b"avx512_bf16" in CPU_DESCRIPTION.read_bytes().split()


def is_ampere(device: jax.Device) -> bool:
    """Whether this is an NVIDIA GPU with bfloat16 units: an A100, an RTX 30 or anything later."""
    is_nvidia = device.platform == "gpu" and "cuda" in device.client.platform_version
    return is_nvidia and float(device.compute_capability) >= 8


def product_precision(dtype: DTypeLike) -> str | None:
    """Unless told otherwise, accelerators round float32 operands to 19 or 16 bits.

    A CPU does not, and there the request makes JAX 0.12 decode four times slower.
    """
    return "highest" if dtype == jnp.float32 and jax.default_backend() != "cpu" else None
