"""Refuses hosts that are not at the same run. Left alone they would hang, or quietly train on a mixture."""

from mlm.config import Config, flatten
from mlm.errors import UserError
from mlm.objectives.text_data import Texts
from mlm.runtime.hosts import Hosts
from mlm.training.experiment import Setup
from mlm.workdir.directory import Workdir

_OWN = ("hosts.index", "hosts.coordinator", "data.train", "data.valid")  # The text is compared by content.


def check_settings(hosts: Hosts, config: Config) -> None:
    settings = {key: str(value) for key, value in flatten(config).items() if key not in _OWN}
    hosts.check_same(settings, "give every host the same config and flags.")


def check_text(hosts: Hosts, texts: Texts) -> None:
    digests = {f"the digest of data.{part}": digest for part, digest in texts.fingerprints().items()}
    hosts.check_same(digests, "give every host the same text.")


def check_workdir(hosts: Hosts, workdir: Workdir) -> None:
    if not all(shared := hosts.sharing(workdir.path)):
        raise UserError(
            f"host {shared.index(False)} does not see the work directory of host 0; give all the same "
            "--workdir, on a shared file system or in a gs:// bucket."
        )
    facts = {
        "the newest checkpoint": max(workdir.saved_steps(), default="none"),
        "run.json": workdir.has_run(),
    }
    hosts.check_same(facts, "wait until the file system shows all hosts the same, and start again.")


def settle(hosts: Hosts, setup: Setup) -> None:
    """For what each host has made or chosen by itself."""
    if hosts.count == 1:
        return
    tokenizer = {"the tokenizer's digest": setup.start.tokenizer.fingerprint}
    hosts.check_same(tokenizer, "name one with tokenizer.path, or let the hosts share MLM_CACHE.")
    # Timings differ, so the others take the first host's kernel, if it passes their own trial.
    setup.kept_attention = hosts.agreed(setup.compute.attention if hosts.is_first else "")
    hosts.check_same(
        {"the arithmetic": setup.compute.describe()}, "set compute.precision and compute.attention."
    )
    hosts.check_same({"the mesh": setup.mesh.layout.describe()}, "set mesh.shards.")
    setup.micro_batch = min(hosts.gather(setup.micro_batch))  # Their free memory differs.
