"""What a plan puts in place of the devices, the tokenizer and the text that a run would have."""

import copy
import dataclasses
import tempfile
from pathlib import Path
from typing import Any

from mlm.config import Config, architecture_of, resolve, scale_of
from mlm.hub.load import find_architecture, find_tokenizer
from mlm.hub.loaded_model import LoadedModel
from mlm.models.layout import Layout
from mlm.objectives import find_objective
from mlm.runtime.devices import Accelerator
from mlm.runtime.hosts import Hosts
from mlm.runtime.mesh import Mesh
from mlm.text.tokenizers import Tokenizer, load_tokenizer
from mlm.text.tokenizers.spec import CONTROL_TOKENS
from mlm.training.experiment import Experiment, find_maker
from mlm.training.init import adapt, added_words, starting_model


class NamedMesh(Mesh):
    """Devices that are not at hand. They can be laid out and described, but hold nothing."""

    def __init__(self, devices: list[Accelerator], layout: Layout | None = None) -> None:
        self.devices, self.device = devices, devices[0]
        self.layout = layout or Layout(data=len(devices))
        self.size, self.per_host = self.layout.rows, self.device.per_host(len(devices))

    def place(self, weights: Any) -> Any:
        return weights


def dry_run(config: Config, mesh: Mesh) -> Experiment:
    """As `Experiment.of`, but never of a demonstration, and making up all that is slow to come by."""
    config, maker = find_maker(config)
    source, config = maker.read_data(config, dry_run=True), copy.deepcopy(config)
    config.data.train = config.data.train or "some text"
    config, start = starting_model(config, maker, source, mesh)[:2] if config.teacher else _weightless(config)
    return Experiment.build(config, maker, source, start, mesh, Hosts())


def _weightless(config: Config) -> tuple[Config, LoadedModel]:
    pretrained = find_architecture(config.init) if config.init else None
    config = resolve(config, pretrained)
    named = config.tokenizer.path or config.init
    found = find_tokenizer(named) if named else word_tokenizer()
    tokenizer, added = find_objective(config.objective).fit_tokenizer(found), len(added_words(config))
    config.tokenizer.add_words = ""  # They are counted, and there are no weights to grow.
    if pretrained:
        architecture = dataclasses.replace(pretrained, vocab_size=pretrained.vocab_size + added)
    else:
        pieces = found.size if named else config.tokenizer.size or scale_of(config).vocabulary
        architecture = architecture_of(
            config, pieces + tokenizer.size - found.size + added, tokenizer.special.pad
        )
    start = LoadedModel(architecture=architecture, heads={}, weights={}, tokenizer=tokenizer)
    return config, adapt(start, config) if pretrained else start


def word_tokenizer() -> Tokenizer:
    """It has every control token, and makes one token of each word, most often the unknown one."""
    with tempfile.TemporaryDirectory() as directory:
        (file := Path(directory, "vocab.txt")).write_text("\n".join([*CONTROL_TOKENS.values(), "A", "."]))
        tokenizer = load_tokenizer(file)
    # Here that token stands for words which a real vocabulary would have, so no text is refused for it.
    tokenizer.special = dataclasses.replace(tokenizer.special, unknown=None)
    return tokenizer
