"""From what a user calls a model to the directory that holds it, by way of the hub only if need be."""

import contextlib
import errno
import os
import re
from collections.abc import Callable
from pathlib import Path

import huggingface_hub

from mlm.console import log
from mlm.errors import UserError
from mlm.files import atomically
from mlm.hub.sentence_modules import MODULES, module_files
from mlm.hub.tensors import WEIGHT_FILES, find_weights, shards_of
from mlm.text.tokenizers import TOKENIZER_FILES

CONFIG = "config.json"
SECONDS_TO_ANSWER = 15

_OWNER_AND_NAME = re.compile(r"\w[\w-]*/\w([\w.-]*\w)?", re.ASCII)
# The hub's oldest models also go by a name without an owner. Any other single word is a mistyped directory.
_OLD_NAME = re.compile(r"((distil|xlm-)?(bert|roberta)|t5)-(small|base|large|3b|11b)[\w-]*", re.ASCII)
_REVISION = re.compile(r"\w[\w.+-]*(/\w[\w.+-]*)*", re.ASCII)  # It becomes a path in the hub's cache.
_VOCABULARIES = [
    name for name in TOKENIZER_FILES if name == "tokenizer.json" or re.search("vocab|model", name)
]


def is_hub_name(source: str) -> bool:
    """Whether `source` is spelt like a hub's NAME[@REVISION], and does not begin with something on disk.

    >>> is_hub_name("FacebookAI/roberta-base@main"), is_hub_name("./roberta-base"), is_hub_name("run")
    (True, False, False)
    """
    name, pinned, revision = source.partition("@")
    is_name = len(source) < 300 and (_OWNER_AND_NAME.fullmatch(name) or _OLD_NAME.fullmatch(name))
    spelt_so = is_name and (not pinned or _REVISION.fullmatch(revision))
    return bool(spelt_so) and not os.path.exists(source.partition("/")[0])  # noqa: PTH110  `Path` may raise.


def short_name(source: str) -> str:
    """For naming a directory after a model.

    >>> short_name("FacebookAI/roberta-base@refs/pr/1"), short_name("runs/first/")
    ('roberta-base@refs-pr-1', 'first')
    """
    name, pinned, revision = source.partition("@") if is_hub_name(source) else (source, "", "")
    return Path(name).name + pinned + revision.replace("/", "-")


def locate(source: str, *, weights: bool = True) -> Path:
    """The directory that `source` is, or the hub's cached one, downloaded if it lacks what is wanted.

    A cached one holds the files of one commit, and is named after it.
    """
    return fetch(source, weights=weights)[0]


def fetch(
    source: str, *, weights: bool = True, check_config: Callable[[Path], object] | None = None
) -> tuple[Path, bool]:
    """As `locate`, and whether the model is known to have no sentence modules but those in the directory.

    `check_config` may refuse a model before its weights are downloaded.
    """
    if not is_hub_name(source):
        # Unlike these two, `Path` raises on an unknown user and on an overlong name.
        if not os.path.isdir(directory := os.path.expanduser(source)):  # noqa: PTH111, PTH112
            raise UserError(f"there is no directory {source}; give one, or a hub name such as owner/model.")
        return Path(directory), True
    name, _, revision = source.partition("@")
    revision = revision or "main"
    try:
        if cached := _cached(name, revision, weights):
            return cached, not weights or _complete_modules(name, cached)
        return _download(name, revision, weights, check_config), True
    except UserError:
        raise
    except Exception as error:  # The classes of network errors vary with the hub's HTTP library.
        raise UserError(_explain(source, error)) from error


def _cached(name: str, revision: str, weights: bool) -> Path | None:
    found = (huggingface_hub.try_to_load_from_cache(name, file, revision=revision) for file in _VOCABULARIES)
    directory = next((Path(file).parent for file in found if isinstance(file, str)), None)
    if directory is None or not weights:
        return directory
    file = find_weights(directory)
    complete = file and all(each.is_file() for each in (directory / CONFIG, *shards_of(file)))
    return directory if complete else None


def _complete_modules(name: str, directory: Path) -> bool:
    """Another library may have cached a sentence-transformers model without the files that make it one."""
    if all(_is_settled(directory, file) for file in module_files(directory)):
        return True
    try:
        _, offered = _offered(name, directory.name)
    except Exception:
        if (directory / MODULES).exists():
            raise
        return False
    _download_modules(name, directory, offered)
    return True


def _offered(name: str, revision: str) -> tuple[str, set[str]]:
    """The commit that `revision` now stands for, and its files."""
    info = huggingface_hub.model_info(name, revision=revision, timeout=SECONDS_TO_ANSWER)
    return info.sha or revision, {sibling.rfilename for sibling in info.siblings or []}


def _download_modules(name: str, directory: Path, offered: set[str]) -> None:
    for file in module_files(directory):
        if file in offered:
            huggingface_hub.hf_hub_download(name, file, revision=directory.name)
        else:
            with contextlib.suppress(OSError):  # A cache that cannot be written is asked about again.
                _absence(directory, file).parent.mkdir(parents=True, exist_ok=True)
                _absence(directory, file).touch()


def _is_settled(directory: Path, file: str) -> bool:
    return (directory / file).exists() or _absence(directory, file).exists()


def _absence(directory: Path, file: str) -> Path:
    """The empty file by which the hub's cache remembers that a revision has no such file."""
    return directory.parent.with_name(".no_exist") / directory.name / file


def _download(name: str, revision: str, weights: bool, check_config: Callable[[Path], object] | None) -> Path:
    commit, offered = _offered(name, revision)

    def download(file: str) -> Path:
        # By commit, since a branch may move between one file and the next.
        return Path(huggingface_hub.hf_hub_download(name, file, revision=commit))

    weight_file = next((file for file in WEIGHT_FILES if file in offered), "") if weights else ""
    if weights:
        if CONFIG not in offered or not weight_file:
            raise UserError(f"{name} on the hub lacks {CONFIG}, or weights as safetensors or a PyTorch .bin.")
        if check_config:
            check_config(download(CONFIG))
    if offered.isdisjoint(_VOCABULARIES):
        raise UserError(f"{name} on the hub has no tokenizer; put one beside its weights in a directory.")
    log.info(f"Downloading {name} from the Hugging Face hub.")
    # Settings come before the vocabulary, so that a broken-off download never looks complete.
    for file in sorted((file for file in TOKENIZER_FILES if file in offered), key=_VOCABULARIES.__contains__):
        directory = download(file).parent
    if weight_file:
        _download_modules(name, directory, offered)
        for shard in shards_of(download(weight_file)):
            if shard.name != weight_file:
                download(shard.name)
    if revision != commit:  # The cache notes what a branch stands for only when it is asked by branch.
        reference = directory.parent.with_name("refs") / revision
        with contextlib.suppress(UserError), atomically(reference) as draft:
            draft.write_text(commit)
    return directory


def _explain(name: str, error: Exception) -> str:
    from huggingface_hub import errors

    status = getattr(getattr(error, "response", None), "status_code", None)
    if isinstance(error, errors.GatedRepoError):
        return f"{name} is gated; accept its terms on the Hugging Face hub, then run `hf auth login`."
    if isinstance(error, errors.RevisionNotFoundError):
        model, _, revision = name.partition("@")
        return f"{model} on the hub has no branch, tag or commit {revision or 'main'}."
    is_unknown = isinstance(error, errors.RepositoryNotFoundError | errors.HFValidationError)
    if is_unknown or status in (401, 403, 404):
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
