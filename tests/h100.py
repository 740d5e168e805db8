"""Lowering for a GPU that is not there."""

import jax


def lowering_for(platform):
    """A context for tracing and lowering, within any mesh's. Pallas must be told which GPU it is for."""
    mesh = jax.sharding.get_abstract_mesh()
    if platform == "cuda":
        device = jax.sharding.AbstractDevice("NVIDIA H100 80GB HBM3", 1, "gpu")
        mesh = jax.sharding.AbstractMesh(
            mesh.axis_sizes, mesh.axis_names, mesh.axis_types, abstract_device=device
        )
    return jax.sharding.use_abstract_mesh(mesh)
