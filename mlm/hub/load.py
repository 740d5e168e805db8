"""Opens whatever `--model` or `init` names."""

import functools
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from mlm.config import Config, flatten, inherits_shape, longest_row
from mlm.errors import UserError
from mlm.files import absolute, is_remote, on_disk, reading, user_path
from mlm.hub.download import CONFIG, is_hub_name, locate
from mlm.hub.importing import import_model, read_config
from mlm.hub.loaded_model import ONNX_MANIFEST, LastRun, LoadedModel
from mlm.hub.sentence_modules import has_pooling
from mlm.models.architecture import Architecture
from mlm.models.model import ModelDef, Weights
from mlm.text.tokenizers import Tokenizer, load_tokenizer
from mlm.workdir.directory import Record, Workdir, shortfall

_UNUSED = "unused/"


def load_model(source: str, *, on_host: bool = False) -> LoadedModel:
    """`source` is a work directory, one of its `checkpoints/STEP`, a Hugging Face directory or a hub name.

    `on_host` leaves the weights as NumPy arrays, for a caller that will spread them over devices.
    """
    _refuse_onnx(source)
    workdir, step = _find_run(source)
    if workdir is None and is_remote(source):
        with on_disk(user_path(source)) as local:
            return import_model(str(local), on_host=on_host)
    if workdir is None:
        return import_model(source, on_host=on_host)
    if not workdir.saved_steps():
        raise UserError(f"{source} has no checkpoint yet; run its training command until it saves one.")
    return _read_run(workdir, step, on_host)


def load_to_use(source: str) -> LoadedModel:
    """As `load_model`, but `source` may also be an ONNX export, which can be run and not trained."""
    if (export := _find_onnx(source)) is None:
        return load_model(source)
    from mlm.hub.onnx.session import read_export

    with on_disk(export) as local:
        return read_export(local, str(export))


def find_architecture(source: str) -> Architecture:
    """That of any model, without reading its weights."""
    _refuse_onnx(source)
    workdir, _ = _find_run(source)
    if workdir is not None:
        return workdir.record().architecture
    directory = user_path(source) if is_remote(source) else locate(source, weights=False)
    return read_config(directory / CONFIG)[2]


def embeds_sentences(source: str) -> bool:
    """Whether a model was last trained to give a text a vector, without reading its weights."""
    _refuse_onnx(source)
    workdir, _ = _find_run(source)
    if workdir is not None:
        return "embed" in workdir.record().trained
    return has_pooling(user_path(source) if is_remote(source) else locate(source))


def find_tokenizer(source: str) -> Tokenizer:
    """`source` is a tokenizer's file or directory, or any model."""
    workdir, _ = _find_run(source)
    if workdir is not None:
        return workdir.tokenizer()
    if is_hub_name(source):
        return load_tokenizer(locate(source, weights=False))
    with on_disk(user_path(source)) as local:
        return load_tokenizer(local)


def tensors_to_carry(loaded: LoadedModel, trained: set[str]) -> dict[str, np.ndarray]:
    """What a run must store beside its checkpoints for `load_model` to give back all of `loaded`."""
    untrained = {name: array for name, array in loaded.weights.items() if name not in trained}
    unused = {_UNUSED + name: array for name, array in loaded.unused.items()}
    return {name: np.array(array, order="C") for name, array in (untrained | unused).items()}


def _find_onnx(source: str) -> Path | None:
    """The directory of the ONNX export that `source` is, or whose graph it is."""
    path = user_path(source)
    directory = path.parent if path.name == "model.onnx" else path
    with reading(directory):
        is_other_model = (directory / CONFIG).is_file() and not (directory / "model.onnx").exists()
        if (directory / ONNX_MANIFEST).is_file() and not is_other_model:
            return directory
        if path.suffix == ".onnx" and path.is_file():
            raise UserError(
                f"{source} is a graph alone; name the directory that `export --format=onnx` wrote, with its "
                f"model.onnx, {ONNX_MANIFEST} and tokenizer."
            )
    return None


def _refuse_onnx(source: str) -> None:
    if _find_onnx(source):
        raise UserError(
            f"{source} is an ONNX export, which can only be run; here the weights are needed, so name the "
            "model that it was exported from."
        )


def _find_run(source: str) -> tuple[Workdir | None, int | None]:
    path = user_path(source)
    if Workdir(path).has_run():
        return Workdir(path), None
    above = Workdir(absolute(path).parent.parent)
    if path.name.isdecimal() and absolute(path).parent == above.checkpoints and above.has_run():
        if int(path.name) not in above.saved_steps():
            raise UserError(f"there is no checkpoint {source}; the saved steps are {above.saved_steps()}.")
        return above, int(path.name)
    return None, None


def _read_run(workdir: Workdir, named_step: int | None, on_host: bool) -> LoadedModel:
    from mlm.workdir.checkpoints import restore  # Orbax is slow to import, and hub models do without.

    record, carried = workdir.record(), workdir.carried()
    here = None if on_host else jax.sharding.SingleDeviceSharding(jax.local_devices()[0])
    shapes = ModelDef.of(record.architecture, record.heads).shapes
    trained = {
        name: jax.ShapeDtypeStruct(shape, jnp.float32, sharding=here)
        for name, shape in shapes.items()
        if name not in carried
    }
    read = functools.partial(restore, item="weights", like=trained)
    if named_step is None:
        step, weights = workdir.first_intact(workdir.preferred_steps(), read)
    else:
        step, weights = named_step, read(workdir.checkpoints / str(named_step))
    return model_of_run(workdir, step, weights, carried, workdir.metrics_at(step), on_host=on_host)


def model_of_run(
    workdir: Workdir, step: int, trained: Weights, carried: Any, metrics: Any, *, on_host: bool = False
) -> LoadedModel:
    """Joins the `trained` weights and the `metrics` of one step with all else that the run keeps."""
    record, tokenizer, place = workdir.record(), workdir.tokenizer(), np.array if on_host else jnp.asarray
    weights: Any = trained | {name: place(x) for name, x in carried.items() if not name.startswith(_UNUSED)}
    record.architecture.check_vocabulary(tokenizer.size)
    tokens_seen = step * record.config["train"]["batch"] * record.config["data"]["length"]
    history = {
        "config": record.config,
        "step": step,
        "steps": record.steps,
        "unit": record.unit,
        "tokens_seen": tokens_seen,
        "data": {key: record.data[key] for key in ("documents", "tokens")},
        "metrics": metrics if shortfall(metrics) is not None or "cv_accuracy" in metrics else {},
        "caveat": record.caveat,
    }
    return LoadedModel(
        architecture=record.architecture,
        heads=record.heads,
        weights=weights,
        tokenizer=tokenizer,
        unused={name.removeprefix(_UNUSED): x for name, x in carried.items() if name.startswith(_UNUSED)},
        origin=record.origin,
        history=history,
        last_run=_last_run(record, trained.keys(), tokens_seen),
    )


def _last_run(record: Record, trained: Iterable[str], tokens_seen: int) -> LastRun:
    config = Config(record.config)
    adds_up = record.unit == "rows" and (record.tokens_before or not inherits_shape(config))
    settings = flatten({part: record.config[part] for part in ("masking", "loss")})
    heads = {name.split(".")[1] for name in trained if name.startswith("heads.")}
    return LastRun(
        heads=sorted(heads | set(record.trained)),
        length=record.config["data"]["length"],
        # A model made here knows no position beyond its rows; an imported one knows all of its own.
        known_length=record.architecture.max_length if record.origin else longest_row(config),
        settings={key: str(value) for key, value in settings.items() if value is not None},
        pretraining_tokens=record.tokens_before + (tokens_seen if adds_up else 0),
    )
