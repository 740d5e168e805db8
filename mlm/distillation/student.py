"""A new student: its teacher's kind of model, smaller, with as much of the teacher's weights as fits."""

import dataclasses
import re
from typing import Any

import numpy as np

from mlm.config import SIZES, Config
from mlm.config.sizes import HEAD_WIDTH, check_size
from mlm.errors import UserError
from mlm.hub.loaded_model import LoadedModel
from mlm.models.architecture import Architecture, HeadSpec
from mlm.models.model import TOKEN_TABLE, ModelDef

SHAPE = ("layers", "width", "heads", "head_width", "ffn_width", "embedding_width", "decoder_layers")
"""The options in which a student may differ from its teacher."""

_TABLE = re.compile(r"encoder\.embeddings\.\w+\.embedding")
_LAYER = re.compile(r"(encoder|decoder)\.blocks\.(\d+)")


def student_shape(teacher: Architecture, config: Config) -> Architecture:
    """What `model.*` or the size leaves open follows from `distil.depth_share` and `distil.width_share`."""
    check_size(config)
    asked, shares, size = config.model, config.distil, SIZES.get(config.size)

    def part_of(layers: int) -> int:
        return max(1, round(shares.depth_share * layers))

    unit = 2 * teacher.heads  # Rotary positions need heads of an even width.
    width = size.width if size else round(shares.width_share * teacher.width)
    if width != teacher.width and (shares.attention or not size):
        width = max(1, round(width / unit)) * unit
    width = asked.width or width
    keeps_heads = shares.attention or width % HEAD_WIDTH or width == teacher.width
    heads = asked.heads or (teacher.heads if keeps_heads else width // HEAD_WIDTH)
    head_width = asked.head_width or (
        teacher.head_width if (width, heads) == (teacher.width, teacher.heads) else width // heads
    )
    if width % heads and not asked.head_width and width != teacher.width:
        other = "distil.attention=0" if shares.attention and not asked.heads else "model.heads"
        raise UserError(
            f"a student {width} wide does not divide among {heads} heads; set "
            f"model.width={-(-width // heads) * heads}, or {other}."
        )
    has_own_table_width = teacher.embedding_width != teacher.width
    # ALBERT always projects its embeddings, and we do only where they are narrower than the layers.
    widest_table = width // 2 if teacher.shared_layers else width
    writes = config.objective == "text_to_text"
    return dataclasses.replace(
        teacher,
        layers=asked.layers or (size.layers if size else part_of(teacher.layers)),
        width=width,
        heads=heads,
        head_width=head_width,
        ffn_width=asked.ffn_width or teacher.ffn_width * width // teacher.width,
        embedding_width=asked.embedding_width
        or (min(teacher.embedding_width, widest_table) if has_own_table_width else width),
        decoder_layers=(asked.decoder_layers or part_of(teacher.decoder_layers)) if writes else 0,
    )


def copies_layers(student: Architecture, teacher: Architecture) -> bool:
    same = all(getattr(student, name) == getattr(teacher, name) for name in SHAPE[1:-1])
    return same and student.layers <= teacher.layers and student.decoder_layers <= teacher.decoder_layers


def copied_layers(layers: int, teachers: int) -> list[int]:
    """Evenly spaced from the first to the last, which gives DistilBERT's choice (Sanh et al. 2019).

    >>> copied_layers(6, 12)
    [0, 2, 4, 7, 9, 11]
    """
    return np.linspace(0, teachers - 1, layers).round().astype(int).tolist()


def _source_layers(student: Architecture, teacher: Architecture) -> list[int]:
    """As `copied_layers`, but a local layer comes from the nearest local one, and a global from a global."""

    def source(layer: int, even: int) -> int:
        alike = (n for n in range(1, teacher.layers) if teacher.window_of(n) == student.window_of(layer))
        return min(alike, key=lambda n: abs(n - even), default=even) if layer else even

    return [source(*pair) for pair in enumerate(copied_layers(student.layers, teacher.layers))]


def new_student(teacher: LoadedModel, config: Config, heads: dict[str, HeadSpec]) -> LoadedModel:
    """It has only the weights that it inherits: layers and `heads`, or if it is narrower, the tables."""
    ours, theirs = student_shape(teacher.architecture, config), teacher.architecture
    origin = dict(teacher.origin)
    if origin:  # Its other entries may spell out the teacher's shape.
        origin["config"] = {"model_type": origin["config"]["model_type"]}
    student = LoadedModel(
        architecture=ours,
        heads={},
        weights={},
        tokenizer=teacher.tokenizer,
        origin=origin,
        last_run=teacher.last_run and dataclasses.replace(teacher.last_run, pretraining_tokens=0),
    )
    if not copies_layers(ours, theirs):
        return dataclasses.replace(student, weights=_narrowed_tables(teacher, ours.embedding_width))

    sources = {
        "encoder": _source_layers(ours, theirs),
        "decoder": copied_layers(ours.decoder_layers, theirs.decoder_layers),
    }
    weights: dict[str, Any] = {}
    for name, shape in ModelDef.of(ours, heads).shapes.items():
        source = _LAYER.sub(lambda layer: f"{layer[1]}.blocks.{sources[layer[1]][int(layer[2])]}", name)
        if source in teacher.weights and teacher.weights[source].shape == shape:  # Custom layers may differ.
            weights[name] = np.array(teacher.weights[source])  # An update reuses the memory of its weights.
    return dataclasses.replace(student, heads=heads, weights=weights)


def describe_inheritance(student: LoadedModel, teacher: LoadedModel) -> str:
    ours, theirs = student.architecture, teacher.architecture
    if copies_layers(ours, theirs) and ours.shared_layers:
        return f"The student runs the teacher's shared layer {ours.layers} times in place of {theirs.layers}."
    if copies_layers(ours, theirs):
        layers = ", ".join(map(str, _source_layers(ours, theirs)))
        return f"Of the teacher's {theirs.layers} layers, the student starts from {layers}."
    tables = "the teacher's embeddings, and " if student.weights else ""
    return f"The teacher is {theirs.layers} x {theirs.width}, so the student starts from {tables}new layers."


def _narrowed_tables(teacher: LoadedModel, width: int) -> dict[str, Any]:
    """The tables of tokens, positions and types, along the directions in which they vary most.

    Words that the student never meets in training then still lie near their likes.
    """
    tables = {name: np.array(x) for name, x in teacher.weights.items() if _TABLE.fullmatch(name)}
    if width >= (teachers := tables[TOKEN_TABLE].shape[1]):
        return tables if width == teachers else {}
    centred = {name: table - table.mean(axis=0) for name, table in tables.items()}
    spread = sum((table.T @ table).astype(np.float64) / len(table) for table in centred.values())
    directions = np.linalg.eigh(spread).eigenvectors[:, : -width - 1 : -1]
    directions *= np.sign(directions.sum(axis=0))  # Their signs are open, and hosts must agree.
    return {name: table @ directions.astype(np.float32) for name, table in centred.items()}
