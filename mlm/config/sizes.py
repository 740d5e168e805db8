"""The sizes, and how the settings that were left open follow from them."""

import copy
import dataclasses
import math

from mlm.config.checks import check
from mlm.config.defaults import Config, inherits_shape
from mlm.errors import UserError, suggest
from mlm.models.architecture import Architecture
from mlm.plugins import find_plugin

HEAD_WIDTH = 64
WELL_READ = 10**10  # Tokens of pretraining, from which on the rates of published models hold.
MAX_BOOST = 8  # Over those rates. At every size, that is about the rate of a new model.
ADAFACTOR_RATES = {"new": 1e-2, "pretrained": 1e-3}  # Relative to the weights, so the same at every size.


@dataclasses.dataclass(frozen=True)
class Size:
    layers: int
    width: int
    vocabulary: int
    length: int
    batch: int
    learning_rate: float
    tokens: int  # The budget where none is set and the corpus is large enough.


# The shapes are those of Turc et al. 2019.
SIZES = {
    "tiny": Size(2, 128, vocabulary=4_096, length=128, batch=16, learning_rate=2e-3, tokens=10**8),
    "mini": Size(4, 256, vocabulary=16_384, length=128, batch=32, learning_rate=1.5e-3, tokens=10**9),
    "small": Size(4, 512, vocabulary=32_768, length=128, batch=128, learning_rate=1e-3, tokens=4 * 10**9),
    "base": Size(12, 768, vocabulary=32_768, length=512, batch=64, learning_rate=3e-4, tokens=3 * 10**10),
    "large": Size(24, 1024, vocabulary=32_768, length=512, batch=256, learning_rate=3e-4, tokens=10**11),
}
AUTO = "auto"
AUTO_SIZES = (  # What it chooses among. It has a budget and finds the batch, so it uses neither of those.
    SIZES["tiny"],
    dataclasses.replace(SIZES["mini"], layers=3, width=192, vocabulary=8_192),
    dataclasses.replace(SIZES["mini"], vocabulary=8_192),
    dataclasses.replace(SIZES["mini"], layers=6, width=320, vocabulary=8_192),
    dataclasses.replace(SIZES["small"], layers=8, width=384, vocabulary=16_384),
    dataclasses.replace(SIZES["small"], layers=10, width=512, vocabulary=16_384),
    SIZES["base"],
    SIZES["large"],
)
DEMONSTRATION = dataclasses.replace(SIZES["tiny"], vocabulary=2_048, length=32, batch=32, tokens=4_500_000)


def is_demonstration(config: Config) -> bool:
    return not config.data.train


def scale_of(config: Config) -> Size:
    """Where a resolved config's vocabulary, rows and budget come from unless they are set."""
    return DEMONSTRATION if is_demonstration(config) else _size_of(config)


def _size_of(config: Config) -> Size:
    if config.size != AUTO:
        return SIZES[config.size or "base"]
    return [AUTO_SIZES[0], *(size for size in AUTO_SIZES if size.width <= (config.model.width or 0))][-1]


def longest_row(config: Config) -> int:
    """The tokens in a row by the end of a resolved config's run."""
    return config.data.length * (config.train.long_factor if config.train.long_share else 1)


def resolve(config: Config, pretrained: Architecture | None = None, pretraining_tokens: int = 0) -> Config:
    """A checked copy of `config` with the open settings filled in.

    `pretrained` is the shape of `init`, and `pretraining_tokens` what that has read, where this is known.
    """
    check(config)
    config = copy.deepcopy(config)
    check_size(config)
    find_plugin("objective", config.objective).configure(config, pretrained, pretraining_tokens)
    _choose_start(config)
    if pretrained is not None:
        fill(config, {"data.length": min(256, pretrained.max_length), "train.batch": 16})
        fill(config, {"train.learning_rate": continuing_rate(config, pretrained)})
        return config

    config.size = config.size or ("tiny" if is_demonstration(config) else "base")
    size = _size_of(config)
    fill(config, {"model.layers": size.layers, "model.width": size.width})
    rate = round(size.learning_rate / _fragility(config.model), 6)
    is_relative = config.optimizer.kind == "adafactor"
    fill(config, {"train.learning_rate": ADAFACTOR_RATES["new"] if is_relative else rate})
    fill(config, {"data.length": scale_of(config).length, "train.batch": scale_of(config).batch})
    _fill_model(config)
    # Made only to be checked now, before a tokenizer takes minutes to train.
    architecture_of(config, config.tokenizer.size or 1)
    return config


def continuing_rate(config: Config, pretrained: Architecture, pretraining_tokens: int = 0) -> float:
    """About a quarter of BERT-base's pretraining rate, and more for narrower models.

    On a task, a model of few `pretraining_tokens` has little to lose, and its rate nears that of a new one.
    """
    if config.optimizer.kind == "adafactor":
        return ADAFACTOR_RATES["pretrained"]
    shortfall = WELL_READ / pretraining_tokens if pretraining_tokens else 1
    boost = min(max(1, shortfall**0.25), MAX_BOOST / _fragility(pretrained))
    return round(5e-5 * 768 / pretrained.width * boost, 6)


def _fragility(model: Config | Architecture) -> int:
    """Deep post-norm stacks diverge sooner. A third gives BERT's own rate at base size."""
    return 3 if model.norm_place == "post" and model.layers > 4 else 1


def check_size(config: Config) -> None:
    if config.size and config.size not in (known := [*SIZES, AUTO]):
        raise UserError(f"the size {config.size!r} is not known; {suggest(config.size, known)}")
    if config.size == AUTO and inherits_shape(config):
        raise UserError("the size auto is for a new model without a teacher; drop it.")


def _choose_start(config: Config) -> None:
    """Muon and an informed start are for new encoders. Weights that AdamW has trained go on with it."""
    is_new, model, start = not inherits_shape(config), config.model, config.start
    if config.optimizer.kind == "auto":
        config.optimizer.kind = "muon" if is_new else "adamw"
    is_rotary, is_informed = model.relative_positions == "rotary", is_new and not start.random
    has_biases = model.attention_bias is not False and model.key_bias
    start.token_vectors &= is_informed
    start.gain = start.gain if start.token_vectors else 1.0
    start.local_attention &= is_informed and (
        has_biases if is_rotary else model.learned_positions and model.embedding_norm
    )
    fill(config, {"model.attention_bias": start.local_attention and is_rotary})
    fill(config, {"train.decay": 0.5 if is_new else 1.0})


def start_plainly(config: Config) -> None:
    """Chooses random first weights and, where that was left open, AdamW and a linear decay."""
    config.start.token_vectors = config.start.local_attention = False
    if config.optimizer.kind == "auto":
        config.optimizer.kind = "adamw"
    fill(config, {"train.decay": 1.0})


def _fill_model(config: Config) -> None:
    model = config.model
    fill(model, {"heads": max(1, model.width // HEAD_WIDTH)})
    if model.head_width is None and model.width % model.heads:
        raise UserError(f"model.width={model.width} does not divide among model.heads={model.heads}.")
    # A gate is a third matrix, so two thirds of the width keep the number of weights.
    ffn_width = 64 * round(model.width * 8 / 3 / 64) or 64 if model.gated else 4 * model.width
    absolute = model.learned_positions or config.heads.mask_decoder
    defaults = {
        "head_width": model.width // model.heads,
        "ffn_width": ffn_width,
        "embedding_width": model.width,
        "max_length": max(longest_row(config), 512 if absolute else 0),
        "decoder_layers": model.layers if model.decoder else 0,
        "dropout": 0.0,
        "attention_dropout": 0.0,
        "init_std": round(math.sqrt(2 / (5 * model.width)), 4),  # Nguyen and Salazar 2019; 0.023 for base.
    }
    fill(model, defaults)


def fill(config: Config, defaults: dict[str, float]) -> None:
    """Gives the dotted keys that are still open their `defaults`."""
    config.update_from_flattened_dict({key: value for key, value in defaults.items() if config[key] is None})


def check_lengths(config: Config, architecture: Architecture) -> None:
    architecture.check_length(config.data.length, "data.length")
    architecture.check_length(longest_row(config), "data.length x train.long_factor")


def architecture_of(config: Config, tokenizer_size: int, pad_id: int = 0) -> Architecture:
    """The encoder that a resolved config without `init` describes."""
    options = config.model.to_dict()
    del options["tied_output"], options["decoder"]
    if options.pop("offset_by_padding"):
        options["position_offset"] = pad_id + 1
    if options["vocab_size"] is None:
        options["vocab_size"] = tokenizer_size
    architecture = Architecture(**options)
    architecture.check_vocabulary(tokenizer_size)
    check_lengths(config, architecture)
    return architecture
