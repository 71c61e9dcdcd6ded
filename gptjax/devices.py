"""From the `--mesh` flags to a mesh, or to the nearest flags that would work."""

import math
from collections.abc import Sequence

import jax
from jax.sharding import Mesh

from gptjax.config import MeshConfig
from gptjax.errors import nearest_divisor, require
from gptjax.mesh import make_mesh
from gptjax.model import GPTConfig


def choose_mesh(config: MeshConfig, model: GPTConfig, available: Sequence[jax.Device]) -> Mesh:
    fsdp, tensor, count = config.fsdp, config.tensor, len(available)
    splittable = math.gcd(model.kv_heads, model.mlp_width, model.n_embd)
    require(
        splittable % tensor == 0,
        f"mesh.tensor={tensor} must divide the model's {model.kv_heads} key heads, its width of "
        f"{model.n_embd} and its MLP's of {model.mlp_width}. "
        f"Try --mesh.tensor={nearest_divisor(splittable, tensor)}.",
    )
    require(
        model.n_embd % fsdp == 0,
        f"mesh.fsdp={fsdp} does not divide model.n_embd={model.n_embd}. "
        f"Try --mesh.fsdp={nearest_divisor(model.n_embd, fsdp)}.",
    )
    data = config.data or max(1, count // (fsdp * tensor))
    wanted, flags = data * fsdp * tensor, f"mesh.data={data} x fsdp={fsdp} x tensor={tensor}"
    require(wanted <= count, f"{flags} asks for more devices than the {count} that JAX sees.")
    may_leave_some = config.data and len({device.process_index for device in available}) == 1
    require(
        wanted == count or may_leave_some,
        f"{flags} leaves {count - wanted} of {count} devices idle. Make the product {count}"
        + ("." if config.data else ", or on one machine set --mesh.data too."),
    )
    return make_mesh(available[:wanted], fsdp, tensor)
