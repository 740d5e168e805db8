import jax
import numpy as np
from absl.testing import absltest, parameterized

from mlm.errors import UserError
from mlm.runtime.mesh import Mesh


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


if __name__ == "__main__":
    absltest.main()
