import signal
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from absl.testing import absltest, parameterized

from mlm.errors import UserError
from mlm.runtime.hosts import Hosts
from tests import two_hosts
from tests.marks import slow

# Both hosts add up a number over and over, until one of them does `{mishap}`.
SUMMING = """
import os, signal, sys
from jax.experimental import multihost_utils
from mlm.errors import UserError
from mlm.runtime.cluster import Cluster
from mlm.runtime.hosts import joined

try:
    with joined(Cluster(coordinator=ADDRESS, count=2, index=INDEX, timeout={timeout})):
        for step in range(5):
            multihost_utils.process_allgather(step)
            if (step, INDEX) == (2, {host}):
                {mishap}
except UserError as error:
    print("error:", error, file=sys.stderr)
    sys.exit(2)
"""


class Store(dict):
    key_value_set = dict.__setitem__

    def key_value_dir_get(self, folder):
        return [(key, value) for key, value in self.copy().items() if key.startswith(f"{folder}/")]


def on_three_hosts(work):
    store = Store()
    with ThreadPoolExecutor(3) as threads:
        return [threads.submit(work, Hosts(index, 3, store)) for index in range(3)]


class AgreementTest(absltest.TestCase):
    def test_all_hear_all_in_order_round_after_round(self):
        def work(hosts):
            return [hosts.gather([turn, hosts.index]) for turn in range(12)], hosts.agreed(hosts.index + 7)

        for host in on_three_hosts(work):
            self.assertEqual(host.result(), ([[[turn, i] for i in range(3)] for turn in range(12)], 7))

    def test_all_name_the_fact_and_the_host_that_differ(self):
        for host in on_three_hosts(
            lambda hosts: hosts.check_same({"a": (1,), "b": hosts.index // 2}, "mend.")
        ):
            with self.assertRaisesRegex(UserError, "b is 0 on host 0 and 1 on host 2; mend."):
                host.result()

    def test_hosts_that_wait_for_one_that_fails_hear_why(self):
        def work(hosts):
            return hosts.announce_failure("no text.") if hosts.index == 1 else hosts.wait()

        for host in on_three_hosts(work)[::2]:
            with self.assertRaisesRegex(UserError, "host 1 has failed: no text."):
                host.result()

    def test_a_cache_is_filled_once_on_each_disk(self):
        shared, apart, fillers = Path(self.create_tempdir()), Path(self.create_tempdir()), []

        def work(hosts):
            with hosts.filling(cache := apart if hosts.index == 2 else shared):
                if not (cache / "tokens").exists():
                    fillers.append(hosts.index)
                    (cache / "tokens").touch()

        for host in on_three_hosts(work):
            host.result()
        self.assertCountEqual(fillers, [0, 2])
        self.assertEqual(list(shared.iterdir()), [shared / "tokens"])


@slow
class MishapTest(parameterized.TestCase):
    @parameterized.parameters(0, 1)
    def test_a_mistake_on_one_host_ends_both_with_its_message(self, host):
        mishap = "raise UserError('the disk is full.')"
        results = two_hosts.run(SUMMING.format(host=host, mishap=mishap, timeout=120))
        self.assertEqual([result.status for result in results], [2, 2], results)
        self.assertEndsWith(results[host].err, "error: the disk is full.\n")
        self.assertEndsWith(results[1 - host].err, f"error: host {host} has failed: the disk is full.\n")

    @parameterized.parameters((1, signal.SIGSTOP), (0, signal.SIGSTOP), (0, signal.SIGKILL))
    def test_a_host_that_freezes_or_takes_the_coordinator_with_it_ends_the_other(self, host, number):
        script = SUMMING.format(host=host, mishap=f"os.kill(os.getpid(), {number:d})", timeout=10)
        (other,) = two_hosts.run(script, awaited=[1 - host])
        self.assertNotEqual(other.status, 0)
        self.assertRegex(other.err, "another task died|lost its connection to another host")

    def test_a_host_that_never_comes_is_not_waited_for(self):
        (alone,) = two_hosts.run(SUMMING.format(host=0, mishap="pass", timeout=1), hosts=[0], awaited=[0])
        self.assertEqual(alone.status, 2)
        self.assertStartsWith(alone.err, "error: not all hosts joined within hosts.timeout=1 seconds.")


if __name__ == "__main__":
    absltest.main()
