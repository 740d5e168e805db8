import os
import socket
from unittest import mock

import jax
from absl.testing import absltest, parameterized
from jax._src import clusters, xla_bridge

from mlm.errors import UserError
from mlm.runtime.cluster import Cluster
from tests import two_hosts

SLURM = {
    "SLURM_JOB_ID": "7",
    "SLURM_STEP_NODELIST": "node[03-04]",
    "SLURM_NTASKS": "8",
    "SLURM_PROCID": "5",
    "SLURM_LOCALID": "1",
}


class ClusterTest(parameterized.TestCase):
    """JAX's own start is replaced throughout, so nothing is detected and no other host is looked for."""

    def setUp(self):
        super().setUp()
        self.initialize = self.enter_context(mock.patch.object(jax.distributed, "initialize", autospec=True))
        self.started = self.enter_context(mock.patch.object(xla_bridge, "backends_are_initialized"))
        self.started.return_value = False
        self.enter_context(mock.patch.object(jax, "config"))
        self.enter_context(mock.patch.object(jax, "devices"))

    def options(self, environment=(), **settings):
        with mock.patch.dict(os.environ, environment, clear=True):
            Cluster(**settings).connect()
        return self.initialize.call_args.kwargs

    def test_nothing_is_detected_unless_it_is_asked_for(self):
        with mock.patch.dict(os.environ, SLURM | {"JAX_COORDINATOR_ADDRESS": "127.0.0.1:1"}):
            Cluster().connect()
        self.initialize.assert_not_called()

    @parameterized.parameters(
        ("127.0.0.1:99", "127.0.0.1:99"),
        ("localhost:99", "localhost:99"),
        ("[::1]:99", "[::1]:99"),
        ("node3:99", None),
    )
    def test_only_a_loopback_coordinator_is_bound_to_its_address(self, coordinator, bound):
        options = self.options(coordinator=coordinator, count=4, index=3, timeout=9)
        self.assertEqual(options["coordinator_bind_address"], bound)
        self.assertEqual(options["cluster_detection_method"], "deactivate")
        self.assertEqual([options[key] for key in ("num_processes", "process_id")], [4, 3])
        self.assertEqual(options["heartbeat_timeout_seconds"], 9)

    @parameterized.parameters(
        ("slurm", SLURM, clusters.SlurmCluster),
        ("tpu", {}, clusters.GceTpuCluster),
        ("tpu", {"TPU_WORKER_HOSTNAMES": "a,b"}, clusters.GkeTpuCluster),
    )
    def test_detection_is_of_the_one_kind_asked_for(self, detect, environment, kind):
        self.assertEqual(self.options(environment, detect=detect)["cluster_detection_method"], kind.name)

    @parameterized.parameters(
        ({"count": 2}, "hosts.count needs hosts.coordinator and hosts.index"),
        ({"index": 0}, "hosts.index needs hosts.coordinator and hosts.count"),
        ({"coordinator": "a:1", "count": 2}, "needs hosts.index"),
        ({"coordinator": "a:1", "count": 2, "index": 2}, "hosts.index=2 must be below hosts.count=2"),
        ({"coordinator": "a", "count": 2, "index": 1}, "a free port"),
        ({"coordinator": "a:99999", "count": 2, "index": 1}, "a free port"),
        ({"coordinator": "http://a:1", "count": 2, "index": 1}, "a free port"),
        ({"detect": "tpu", "index": 0}, "set only one"),
        ({"detect": "slurm"}, r"no \$SLURM_JOB_ID; start the command with srun"),
    )
    def test_incomplete_or_contradictory_settings_are_refused(self, settings, message):
        with self.assertRaisesRegex(UserError, message):
            self.options(**settings)
        self.initialize.assert_not_called()

    def test_a_detection_that_finds_nothing_is_told(self):
        self.initialize.side_effect = ValueError("coordinator_address should be defined.")
        with self.assertRaisesRegex(UserError, "hosts.detect=tpu found no hosts"):
            self.options(detect="tpu")

    def test_a_port_in_use_and_a_late_start_are_refused(self):
        with (
            socket.create_server(("127.0.0.1", 0)) as server,
            self.assertRaisesRegex(UserError, "in use; use another port"),
        ):
            self.options(coordinator=f"127.0.0.1:{server.getsockname()[1]}", count=2, index=0)
        self.started.return_value = True
        with self.assertRaisesRegex(UserError, "before JAX computes"):
            self.options(coordinator=two_hosts.free_address(), count=2, index=0)


if __name__ == "__main__":
    absltest.main()
