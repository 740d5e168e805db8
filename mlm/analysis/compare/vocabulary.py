"""The one tokenizer of a comparison."""

from collections.abc import Mapping
from pathlib import Path

from mlm import files
from mlm.config import Config, resolve
from mlm.console import log
from mlm.errors import UserError
from mlm.hub.load import find_tokenizer
from mlm.objectives.text_data import Texts
from mlm.text.digests import digest_of


def shared_tokenizer(configs: Mapping[str, Config], texts: Mapping[str, Texts], root: Path) -> str:
    """Where to find that of the models which runs start from, if any do, or else the first config's."""
    if len({config.tokenizer.add_words for config in configs.values()}) > 1:
        raise UserError("the runs share one tokenizer, so tokenizer.add_words must be the same for all.")
    models = [model for config in configs.values() for model in (config.init, config.teacher) if model]
    if len({find_tokenizer(model).fingerprint for model in dict.fromkeys(models)}) > 1:
        raise UserError(f"the runs share one tokenizer, but {', '.join(dict.fromkeys(models))} do not.")
    name, first = next(iter(configs.items()))
    log.info(f"All runs use the tokenizer of {models[0] if models else name}.")
    if models or first.tokenizer.path:
        return models[0] if models else first.tokenizer.path
    # It is kept here as well as in the cache, since training it again need not give the same pieces.
    first = resolve(first)
    key = digest_of([first.tokenizer.to_dict(), first.size, texts[name].fingerprints()["train"]])
    if not (directory := root / f"tokenizer-{key[:8]}").exists():
        tokenizer = texts[name].tokenizer(first)
        with files.atomically(directory) as draft:
            tokenizer.save(draft)
    return str(directory)
