"""From what a user calls a model to the directory that holds it, by way of the hub only if need be."""

import errno
import re
from collections.abc import Callable
from pathlib import Path

from mlm.console import log
from mlm.errors import UserError
from mlm.hub.tensors import WEIGHT_FILES, find_weights, shards_of
from mlm.text.tokenizers import TOKENIZER_FILES

CONFIG = "config.json"
SECONDS_TO_ANSWER = 15

_OWNER_AND_NAME = re.compile(r"\w[\w-]*/\w([\w.-]*\w)?", re.ASCII)
# The hub's oldest models also go by a name without an owner. Any other single word is a mistyped directory.
_OLD_NAME = re.compile(r"((distil|xlm-)?(bert|roberta)|t5)-(small|base|large|3b|11b)[\w-]*", re.ASCII)
_VOCABULARIES = [
    name for name in TOKENIZER_FILES if name == "tokenizer.json" or re.search("vocab|model", name)
]


def is_hub_name(source: str) -> bool:
    """Whether `source` is spelt like a hub name, and does not begin with something on disk.

    >>> is_hub_name("FacebookAI/roberta-base"), is_hub_name("./roberta-base"), is_hub_name("run")
    (True, False, False)
    """
    spelt_so = len(source) < 200 and (_OWNER_AND_NAME.fullmatch(source) or _OLD_NAME.fullmatch(source))
    return bool(spelt_so) and not Path(source.partition("/")[0]).exists()


def fetch(name: str, check_config: Callable[[Path], object]) -> Path:
    """The cached directory of a hub model. `check_config` may refuse it before any weights are downloaded."""
    import huggingface_hub  # Slow to import, and a local model does without.

    config = huggingface_hub.try_to_load_from_cache(name, CONFIG) if "--" not in name else None
    if isinstance(config, str) and _is_complete(Path(config).parent):
        return Path(config).parent
    try:
        return _download(name, check_config)
    except UserError:
        raise
    except Exception as error:  # The classes of network errors vary with the hub's HTTP library.
        raise UserError(_explain(name, error)) from error


def _is_complete(directory: Path) -> bool:
    weights = find_weights(directory)
    has_tokenizer = any((directory / name).is_file() for name in _VOCABULARIES)
    return has_tokenizer and weights is not None and all(shard.is_file() for shard in shards_of(weights))


def _download(name: str, check_config: Callable[[Path], object]) -> Path:
    import huggingface_hub

    def download(file: str) -> Path:
        return Path(huggingface_hub.hf_hub_download(name, file))

    info = huggingface_hub.model_info(name, timeout=SECONDS_TO_ANSWER)
    offered = {sibling.rfilename for sibling in info.siblings or []}
    weights = next((file for file in WEIGHT_FILES if file in offered), None)
    if CONFIG not in offered or weights is None:
        raise UserError(
            f"{name} is no transformers model: it needs {CONFIG} and safetensors or .bin weights."
        )
    config = download(CONFIG)
    check_config(config)
    log.info(f"Downloading {name} from the Hugging Face hub.")
    # The weights come last, so that a directory which has them has everything.
    for file in sorted(offered & set(TOKENIZER_FILES) - {CONFIG}):
        download(file)
    for shard in shards_of(download(weights)):
        if shard.name != weights:
            download(shard.name)
    return config.parent


def _explain(name: str, error: Exception) -> str:
    from huggingface_hub import errors

    status = getattr(getattr(error, "response", None), "status_code", None)
    if isinstance(error, errors.GatedRepoError):
        return f"{name} is gated; accept its terms on the Hugging Face hub, then run `hf auth login`."
    if isinstance(error, errors.RepositoryNotFoundError | errors.HFValidationError) or status in (
        401,
        403,
        404,
    ):
        return (
            f"{name} is neither a directory nor a model that the Hugging Face hub offers you; "
            "check the spelling, or run `hf auth login` if it is private."
        )
    if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EACCES, errno.EROFS):
        return f"cannot save {name}: {error.strerror}. HF_HOME sets where downloads are kept."
    if isinstance(error, errors.OfflineModeIsEnabled):
        return f"{name} is neither a directory nor in the cache, and HF_HUB_OFFLINE forbids downloading it."
    return (
        f"{name} is neither a directory nor in the cache, and the Hugging Face hub cannot be reached "
        f"({status or type(error).__name__}); check the network, or give the model's directory."
    )
