import dataclasses

import jax
import numpy as np
from absl.testing import absltest, parameterized

from mlm.errors import UserError
from mlm.models.layout import Layout
from mlm.runtime.mesh import Mesh, check_tensor, choose_layout
from tests.models.blocks_test import SMALL


class MeshTest(parameterized.TestCase):
    def test_a_table_can_be_read_with_split_ids(self):
        mesh = Mesh(jax.devices()[:1])
        table, ids = mesh.replicate(np.arange(10, 20)), mesh.split(np.array([[3, 1], [0, 9]]))
        with mesh.active():
            self.assertEqual(
                jax.jit(lambda table, ids: table[ids])(table, ids).tolist(), [[13, 11], [10, 19]]
            )

    @parameterized.parameters((100, "use 96 or 104"), (3, "use 8"))
    def test_an_uneven_batch_is_refused_with_the_nearest_even_ones(self, rows, cure):
        mesh = Mesh()
        mesh.size = 8
        mesh.check_divides(96, "train.batch")
        with self.assertRaisesWithLiteralMatch(
            UserError, f"train.batch={rows} does not divide among 8 devices; {cure}."
        ):
            mesh.check_divides(rows, "train.batch")

    @parameterized.parameters(
        (8, None, 10_000, {}, Layout(8, 1, 1)),
        (1, 16, 10_000, {}, Layout(1, 1, 1)),
        (32, 16, 150, {}, Layout(32, 1, 1)),
        (32, 16, 400, {}, Layout(4, 8, 1)),
        (32, 16, 3_000, {}, Layout(2, 16, 1)),
        (32, 16, 100_000, {}, Layout(1, 32, 1)),
        (32, 16, 400, {"tensor": 2}, Layout(16, 1, 2)),
        (32, 16, 1_000, {"tensor": 2}, Layout(4, 4, 2)),
        (32, 16, 3_000, {"shards": 1}, Layout(32, 1, 1)),
    )
    def test_a_state_is_copied_if_it_fits_easily_and_else_sharded_over_the_fewest_hosts(
        self, devices, gibibytes, millions, asked, expected
    ):
        sizes = {"per_host": min(devices, 8), "memory": gibibytes and gibibytes << 30}
        self.assertEqual(choose_layout(devices, parameters=millions * 10**6, **sizes, **asked), expected)

    @parameterized.parameters(
        (
            8,
            {"tensor": 3},
            "for tensor parallelism, mesh.tensor=3 must divide the 8 devices; use 1, 2, 4 or 8.",
        ),
        (1, {"shards": 2}, "for FSDP, mesh.shards=2 must divide the one device; use 1."),
        (
            8,
            {"shards": 4, "tensor": 4},
            "for FSDP, mesh.shards=4 with mesh.tensor=4 must divide the 8 devices; use 1 or 2.",
        ),
    )
    def test_an_impossible_mesh_is_refused_with_the_possible_ones(self, devices, asked, message):
        with self.assertRaisesWithLiteralMatch(UserError, message):
            choose_layout(devices, per_host=devices, memory=None, parameters=1, **asked)

    def test_devices_that_would_share_a_head_are_refused(self):
        model, generator = (dataclasses.replace(SMALL, heads=heads, ffn_width=48) for heads in (12, 2))
        check_tensor(Layout(2, 1, 4), [model])
        with self.assertRaisesRegex(UserError, "mesh.tensor=4 must .* generator's 2 heads .* use 1 or 2,"):
            check_tensor(Layout(2, 1, 4), [model, generator])


if __name__ == "__main__":
    absltest.main()
