import os
import socket
from unittest import mock

import jax
from absl.testing import absltest

import mlm
from tests import toy_run
from tests.runtime.cluster_test import SLURM


class OfflineTest(absltest.TestCase):
    def test_a_run_on_local_files_looks_nothing_up_and_opens_no_socket_even_inside_a_cluster(self):
        workdir = toy_run.copy(up_to=16)
        doors = [(socket, "getaddrinfo"), (socket, "gethostbyname"), (jax.distributed, "initialize")]
        doors += [(socket.socket, "connect"), (socket.socket, "bind")]
        stubs = [self.enter_context(mock.patch.object(*door)) for door in doors]
        with mock.patch.dict(os.environ, SLURM):
            self.assertEqual(mlm.train(toy_run.config(), workdir).metrics["step"], toy_run.STEPS)
        self.assertEqual([stub.call_args_list for stub in stubs], [[]] * len(doors))


if __name__ == "__main__":
    absltest.main()
