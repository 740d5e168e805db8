"""Fits a new model to its budget: the size `auto`, and a warning for a run that would take weeks.

Both come before a tokenizer is trained, so they go by rough counts of FLOPs and of tokens.
"""

import copy
import math
from collections.abc import Callable, Sequence

from mlm.config import Config, inherits_shape, is_demonstration, resolve, scale_of
from mlm.config.sizes import AUTO, AUTO_SIZES, HEAD_WIDTH, Size, fill
from mlm.console import log
from mlm.errors import UserError
from mlm.objectives.dataset import MAX_EPOCHS_BY_DEFAULT, DataSource
from mlm.objectives.text_data import Texts
from mlm.runtime.choices import choose_precision
from mlm.runtime.devices import measure_flops, peak_flops
from mlm.runtime.mesh import Mesh
from mlm.workdir.directory import Record

UTILISATION = 0.4  # Of a device's peak.
CHOSEN = ("model.layers", "model.width", "train.batch")  # The rest follows the width.
_CPU_UTILISATION = 0.65  # Of one large product's speed.
_START_UP_SECONDS = 15
_WEIGHTS_PER_TOKEN_OF_TEXT = 1.5  # BabyLM's best entries have about so many.
_FEWEST_ROWS = 16
_TOKENS_PER_ACCELERATOR = 8_192  # In a batch.
_DAY, _TOO_MANY_DAYS = 86_400, 10
_SURELY_SOON = 1e15  # FLOPs.


def is_auto(config: Config, source: DataSource) -> bool:
    """Whether `auto` has something to choose. A budget of minutes with no size stands for it."""
    if config.size:
        return config.size == AUTO and not all(config[key] for key in CHOSEN)
    is_new = isinstance(source, Texts) and not inherits_shape(config) and not is_demonstration(config)
    return is_new and bool(config.train.minutes)


def with_size(
    config: Config, source: DataSource, mesh: Mesh, agreed: Callable[[float], float] = float
) -> Config:
    """Fills in the shape and batch of `auto`. Several hosts measure other speeds, so one is `agreed`."""
    if not is_auto(config, source):
        return config
    if inherits_shape(config) or not (
        isinstance(source, Texts) and (config.train.minutes or config.train.tokens)
    ):
        raise UserError(
            "the size auto fits pretraining to train.minutes or train.tokens; set one, or name a size."
        )
    config, text = copy.deepcopy(config), source.rough_tokens()
    config.size, seconds = AUTO, 60 * (config.train.minutes or 0)
    flops = seconds and max(seconds - _START_UP_SECONDS, seconds / 2) * agreed(_speed(config, mesh))

    def shaped(layers: int, width: int) -> tuple[Config, float]:
        """The config with that shape where it has none, and the tokens that its budget then buys."""
        fill(own := copy.deepcopy(config), {"model.layers": layers, "model.width": width})
        return own, config.train.tokens or flops / _flops_per_token(own)

    def suits(own: Config, tokens: float) -> bool:
        return (
            tokens >= fewest_tokens(weights := _weights(own)) and weights <= _WEIGHTS_PER_TOKEN_OF_TEXT * text
        )

    smallest, *larger = (shaped(size.layers, size.width) for size in _sizes_for(config))
    config, tokens = [smallest, *(each for each in larger if suits(*each))][-1]
    fill(config, {"train.batch": _batch(config, tokens, mesh)})
    log.info(
        f"The size auto is {config.model.layers} x {config.model.width}, for about {tokens:,.0f} tokens."
    )
    return config


def as_recorded(config: Config, record: Record) -> Config:
    """Speed varies, so a run keeps what `auto` chose when it began."""
    if record.config["size"] != AUTO or config.size not in ("", AUTO):
        return config
    config, recorded = copy.deepcopy(config), Config(record.config)
    config.size = AUTO
    fill(config, {key: recorded[key] for key in CHOSEN})
    return config


def fewest_tokens(weights: float) -> float:
    """Below these, the next smaller model does better.

    A small model needs few for each weight, since the informed start gives it much of what it can hold. A
    large one needs half of Chinchilla's 20 (Hoffmann et al. 2022), and so has about those in its range.

    >>> [round(fewest_tokens(weights) / weights) for weights in (1.3e6, 3.1e6, 300e6)]
    [1, 7, 10]
    """
    return weights * min(10, (weights / 1.2e6) ** 2)


def warn_of_weeks(config: Config, source: DataSource, mesh: Mesh) -> None:
    """Says so if a new model's budget is far beyond the devices."""
    if not isinstance(source, Texts) or inherits_shape(config) or config.train.minutes:
        return
    train = (config := resolve(config)).train
    stated = train.tokens or (train.steps or 0) * train.batch * config.data.length
    most, each = stated or (math.inf if train.epochs else scale_of(config).tokens), _flops_per_token(config)
    if most * each < _SURELY_SOON:
        return
    daily = _DAY * _speed(config, mesh) / each
    if most < _TOO_MANY_DAYS * daily:
        return
    tokens = stated or min(most, (train.epochs or MAX_EPOCHS_BY_DEFAULT) * source.rough_tokens())
    if tokens >= _TOO_MANY_DAYS * daily:
        log.warning(
            f"this run would take about {tokens / daily:,.0f} days on {mesh.describe()}. To fit the model to "
            "your time, write :auto after the config's name and make train.minutes its budget."
        )


def _sizes_for(config: Config) -> Sequence[Size]:
    """Those that go with any width, heads and tensor parallelism that are set."""
    model = config.model

    def divides(width: int) -> bool:
        heads = model.heads or width // HEAD_WIDTH
        return not (heads % (config.mesh.tensor or 1) or (width % heads and not model.head_width))

    if model.width:
        return [scale_of(config)]
    return [size for size in AUTO_SIZES if divides(size.width)] or AUTO_SIZES


def _weights(config: Config) -> int:
    """Those of the blocks."""
    return 12 * config.model.layers * config.model.width**2 * (1 + config.model.decoder)


def _flops_per_token(config: Config) -> float:
    model, scale = config.model, scale_of(config)
    attention = 2 * model.layers * model.width * (config.data.length or scale.length)
    logits = config.masking.rate * (config.tokenizer.size or scale.vocabulary) * model.width
    return 6 * (_weights(config) + attention + logits)


def _speed(config: Config, mesh: Mesh) -> float:
    """The FLOP/s that training gets from all devices."""
    device, compute = mesh.device, choose_precision(config.compute.precision, mesh.device)
    peak = peak_flops(device, compute.dtype) or measure_flops(device, compute)
    return peak * (_CPU_UTILISATION if device.platform == "cpu" else UTILISATION * len(mesh.devices))


def _batch(config: Config, tokens: float, mesh: Mesh) -> int:
    """About as many tokens in a batch as there are steps, or as many as keep accelerators busy."""
    length, devices = config.data.length or scale_of(config).length, len(mesh.devices)
    busy = 0 if mesh.device.platform == "cpu" else devices * _TOKENS_PER_ACCELERATOR / length
    rows = max(2 ** round(math.log2(math.sqrt(tokens) / length)), _FEWEST_ROWS, busy)
    unit = math.lcm(devices, config.train.micro_batch or 1)
    return unit * math.ceil(rows / unit)
