"""Finding the prepared data set that a `tfds:` source names, or having TFDS prepare it."""

import contextlib
import importlib.metadata
import importlib.util
import re
import shlex
import sys
from typing import Any

from mlm.console import log
from mlm.errors import UserError, suggest
from mlm.files import cache_root, user_path
from mlm.text.cache import sole_builder
from mlm.text.digests import digest_of

# Stricter than TFDS, where `namespace:name` fetches code from the network and runs it.
_CATALOG_NAME = re.compile(r"[a-z]\w*(/[\w.-]+)?(:(\d+|\*)(\.(\d+|\*)){2})?", re.ASCII)
_DIRECTORY = re.compile(r"[/.~]|\w+://")

# TFDS knows of the builders in these packages only once they are imported, which is slow.
_TEXT_PACKAGES = ("text", "question_answering", "summarization", "translate")


def parse_source(source: str) -> tuple[str, str]:
    """The data set, which is a name in TFDS's catalog or the directory of a prepared version, and the split.

    >>> parse_source("tfds:c4/en:3.1.0@validation[:1%]"), parse_source("tfds:/home/me@work/squad/3.0.0")
    (('c4/en:3.1.0', 'validation[:1%]'), ('/home/me@work/squad/3.0.0', 'train'))
    """
    data_set, _, split = (whole := source.removeprefix("tfds:")).rpartition("@")
    if not data_set or "/" in split:
        data_set, split = whole, "train"
    if not split or not (_DIRECTORY.match(data_set) or _CATALOG_NAME.fullmatch(data_set)):
        raise UserError(
            f"{source} does not name a data set. Write tfds:NAME[/CONFIG][:VERSION][@SPLIT], as in "
            "tfds:glue/sst2@validation, or tfds:DIRECTORY[@SPLIT] with a path that starts with / or ./."
        )
    return data_set, split


def prepared_builder(data_set: str) -> Any:
    """A TFDS builder whose files are there. Only a data set that is not yet prepared needs the network."""
    tfds = _import_tfds()
    try:
        if _DIRECTORY.match(data_set):
            return _open_directory(tfds, data_set)
        data_dir = str(user_path(tfds.core.constants.get_default_data_dir()))
        if builder := _find(tfds, data_set, data_dir):
            return builder
        lock = sole_builder(cache_root() / "tfds" / digest_of([data_set, data_dir]))
        with lock, contextlib.redirect_stdout(sys.stderr):  # TFDS prints its progress among our results.
            return _find(tfds, data_set, data_dir) or _prepare(tfds, data_set, data_dir)
    except UserError:
        raise
    except Exception as error:  # TFDS raises errors of every class for damaged files and unknown configs.
        raise UserError(f"cannot open tfds:{data_set}: {_gist(error)}") from error


def _import_tfds() -> Any:
    try:
        import tensorflow_datasets as tfds
        from tensorflow_datasets.core.utils import gcs_utils
    except ImportError as error:
        raise UserError(
            f"a tfds: source needs TensorFlow Datasets ({error}); "
            "run `pip install tensorflow-datasets importlib-resources`."
        ) from error
    gcs_utils._is_gcs_disabled = True  # Or some releases ask Google's bucket about every data set.
    return tfds


def _open_directory(tfds: Any, typed: str) -> Any:
    directory = user_path(typed)
    if not (directory / "dataset_info.json").exists():
        raise UserError(
            f"{directory} holds no dataset_info.json; name the directory of one prepared version, "
            "such as ~/tensorflow_datasets/glue/sst2/2.0.0."
        )
    return tfds.builder_from_directory(str(directory))


def _find(tfds: Any, data_set: str, data_dir: str) -> Any:
    from tensorflow_datasets.core.read_only_builder import builder_from_files

    with contextlib.suppress(tfds.core.DatasetNotFoundError):
        return builder_from_files(data_set, data_dir=data_dir)
    return None


def _prepare(tfds: Any, data_set: str, data_dir: str) -> Any:
    _hide_accelerators_from_tensorflow()
    missing = f"tfds:{data_set} is not prepared in {data_dir} (TFDS_DATA_DIR)"
    _register(tfds, re.split("[/:]", data_set)[0], missing)
    if builder := _find(tfds, data_set, data_dir):  # Perhaps only its code knew the default config.
        return builder
    builder = tfds.builder(data_set, data_dir=data_dir, file_format="array_record")
    if isinstance(builder, tfds.core.BeamBasedBuilder):
        raise UserError(
            f"{missing}, and preparing it is a long job for Apache Beam. Name a prepared copy, or run:\n"
            + _beam_commands(builder, data_dir)
        )
    log.info(f"{missing}; downloading and preparing it.")
    try:
        builder.download_and_prepare(download_config=tfds.download.DownloadConfig(try_download_gcs=False))
    except ImportError as error:
        raise UserError(
            f"{missing}, and that needs a package; run `pip install {_package(error)}`."
        ) from error
    except Exception as error:  # A builder may raise anything.
        raise UserError(f"{missing}, and preparing it failed: {_gist(error)}") from error
    return builder


def _beam_commands(builder: Any, data_dir: str) -> str:
    extras = importlib.metadata.metadata("tensorflow-datasets").get_all("Provides-Extra", [])
    own = [f"tensorflow-datasets[{builder.name}]"] if builder.name in extras else []
    install = ["pip", "install", "tensorflow", *own, "apache-beam", "importlib-resources"]
    # Without a config, TFDS would build every one: hundreds, for Wikipedia.
    name = builder.info.full_name.rpartition("/")[0]
    flags = [f"--imports={type(builder).__module__}", f"--data_dir={data_dir}", "--file_format=array_record"]
    return f"  {shlex.join(install)}\n  {shlex.join(['tfds', 'build', name, *flags])}"


def _register(tfds: Any, name: str, missing: str) -> None:
    for package in _TEXT_PACKAGES:
        with contextlib.suppress(tfds.core.DatasetNotFoundError):
            tfds.builder_cls(name)
            return
        importlib.import_module(f"tensorflow_datasets.{package}")
    if name not in (known := tfds.list_builders(with_community_datasets=False)):
        hint = suggest(name, known, otherwise="check the name.")
        raise UserError(f"{missing}, and TFDS has no text data set called {name}; {hint}")


def _hide_accelerators_from_tensorflow() -> None:
    """Some builders run TensorFlow, whose first operation would take nearly all of a GPU's memory."""
    if importlib.util.find_spec("tensorflow"):
        import tensorflow as tf

        with contextlib.suppress(RuntimeError):  # The caller has used TensorFlow, and made its own choice.
            for kind in ("GPU", "TPU"):
                tf.config.set_visible_devices([], kind)


def _package(error: BaseException) -> str:
    """What to install for a failed import, which TFDS wraps in errors of its own."""
    while not getattr(error, "name", None) and error.__cause__:
        error = error.__cause__
    module = (getattr(error, "name", None) or _gist(error)).partition(".")[0]
    return {"tensorflow": "tensorflow-cpu", "apache_beam": "apache-beam"}.get(module, module)


def _gist(error: BaseException) -> str:
    message = re.sub(r'Failed to construct .*}": ', "", " ".join(str(error).split()))
    return message[:400] or type(error).__name__
