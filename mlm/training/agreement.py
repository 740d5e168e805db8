"""Refuses hosts that are not at the same run. Left alone they would hang, or quietly train on a mixture."""

from mlm.config import Config, flatten
from mlm.errors import UserError
from mlm.objectives.dataset import DataSource
from mlm.runtime.hosts import Hosts
from mlm.text.tokenizers import Tokenizer
from mlm.workdir.directory import Workdir

_OWN = ("hosts.index", "hosts.coordinator", "data.train", "data.valid")  # The text is compared by content.


def check_settings(hosts: Hosts, config: Config) -> None:
    settings = {key: str(value) for key, value in flatten(config).items() if key not in _OWN}
    hosts.check_same(settings, "give every host the same config and flags.")


def check_text(hosts: Hosts, source: DataSource) -> None:
    digests = {f"the digest of data.{part}": digest for part, digest in source.fingerprints().items()}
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


def check_tokenizer(hosts: Hosts, tokenizer: Tokenizer) -> None:
    if hosts.count > 1:
        digest = {"the tokenizer's digest": tokenizer.fingerprint}
        hosts.check_same(digest, "name one with tokenizer.path, or let the hosts share MLM_CACHE.")
