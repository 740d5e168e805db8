"""The options that tell one model from another, as plain data."""

import dataclasses

from mlm.errors import UserError, suggest

ACTIVATIONS = ("gelu", "gelu_tanh", "relu", "silu", "tanh")
USAGE = (
    "task",
    "length",
    "prefix",
    "document_prefix",
    "include_prompt",
    "similarity",
    "pair",
    "output_length",
    "abstains",
    "score_activation",
    "reading",
)
HEAD_KINDS = ("plain", "span_boundary", "detector", "mask_decoder", "generator", "temperature")
CHOICES = {
    "relative_positions": ("rotary", "buckets", "disentangled", "none"),
    "norm": ("layer", "rms"),
    "norm_place": ("pre", "post"),
    "activation": ACTIVATIONS,
    "convolution_activation": ACTIVATIONS,
}


@dataclasses.dataclass(frozen=True, kw_only=True)
class Architecture:
    """The shape of an encoder. The defaults are today's block: pre-norm, RoPE, gated, without biases."""

    vocab_size: int
    layers: int
    width: int
    heads: int
    head_width: int
    ffn_width: int
    embedding_width: int  # If narrower than `width`, a projection follows the embeddings.
    max_length: int  # A hard limit with learned positions; otherwise the length that the model has met.
    decoder_layers: int = 0
    block: str = "transformer"  # Or the `module:Class` of a user's own.
    shared_layers: bool = False  # Every layer has the first one's weights (Lan et al. 2020).

    learned_positions: bool = False
    position_offset: int = 0  # Rows of the position table that come before the first token's.
    token_types: int = 0
    embedding_norm: bool = True

    relative_positions: str = "rotary"  # RoPE.
    rotary_base: float = 10_000.0
    relative_buckets: int = 0  # Distances share this many rows; 0 gives each disentangled one its own.
    relative_distance: int = 0  # Tokens further apart than this look equally far.
    relative_norm: bool = False  # Disentangled: the table of distances is normalised...
    relative_shares_projections: bool = False  # ...and goes through each layer's own query and key.

    window: int = 0  # Keys that a local layer sees on each side; 0 makes every layer global.
    global_every: int = 3  # With a window, layers 0, n, 2n ... stay global.
    local_rotary_base: float = 10_000.0
    scale_attention: bool = True
    attention_bias: bool = False
    key_bias: bool = True  # Of the attention biases, the keys' can be left out alone.

    norm: str = "layer"
    norm_place: str = "pre"
    norm_bias: bool = False
    norm_epsilon: float = 1e-5

    gated: bool = True
    activation: str = "gelu"
    ffn_bias: bool = False

    convolution_width: int = 0  # A convolution of the embeddings joins the first layer's output.
    convolution_activation: str = "gelu"

    dropout: float = 0.0
    attention_dropout: float = 0.0
    init_std: float = 0.02
    init_by_fan_in: bool = False  # T5's way, in place of `init_std`: every layer keeps the variance.

    def __post_init__(self) -> None:
        for name, choices in CHOICES.items():
            if (value := getattr(self, name)) not in choices:
                raise UserError(f"model.{name}={value} is not known; {suggest(value, choices)}")
        sizes = ("vocab_size", "layers", "width", "heads", "head_width", "ffn_width", "embedding_width")
        for name in (*sizes, "max_length", "global_every", "norm_epsilon", "rotary_base", "init_std"):
            if not getattr(self, name) > 0:
                raise UserError(f"model.{name}={getattr(self, name)} must be above 0.")
        for name, value in vars(self).items():
            if isinstance(value, int | float) and not value >= 0:
                raise UserError(f"model.{name}={value} must be 0 or more.")
        for name in ("dropout", "attention_dropout"):
            if getattr(self, name) >= 1:
                raise UserError(f"model.{name}={getattr(self, name)} must be below 1.")
        if self.shared_layers and self.window:
            raise UserError(
                f"model.window={self.window} needs layers that differ; unset model.shared_layers."
            )
        self._check_positions()
        if self.decoder_layers:
            self._check_decoder()

    def _check_positions(self) -> None:
        kind = self.relative_positions
        if kind == "rotary" and self.head_width % 2:
            raise UserError(f"RoPE (rotary positions) needs an even head width, not {self.head_width}.")
        if kind in ("buckets", "disentangled"):
            if self.window:
                raise UserError(f"model.window={self.window} does not combine with {kind} positions.")
            fewest = 4 if kind == "buckets" or self.relative_buckets else 0
            if self.relative_buckets < fewest or self.relative_distance <= self.relative_buckets // 2 + 1:
                raise UserError(
                    f"{kind} positions need model.relative_buckets of 4 or more and a "
                    f"model.relative_distance above half of it; they are {self.relative_buckets} "
                    f"and {self.relative_distance}."
                )

    def _check_decoder(self) -> None:
        """The decoder is T5's: pre-norm, with bucket positions, and fed straight from the token table."""
        needed = {
            "relative_positions": "buckets",
            "norm_place": "pre",
            "learned_positions": False,
            "embedding_norm": False,
            "embedding_width": self.width,
        }
        changes = [f"model.{name}={value}" for name, value in needed.items() if getattr(self, name) != value]
        if changes:
            raise UserError(f"model.decoder_layers={self.decoder_layers} needs {', '.join(changes)}.")

    @property
    def has_custom_block(self) -> bool:
        """Whether the encoder's block is a user's code."""
        return self.block != Architecture.block

    @property
    def distinct_layers(self) -> int:
        """The layers that have weights of their own."""
        return 1 if self.shared_layers else self.layers

    def window_of(self, layer: int) -> int:
        """The keys that `layer` sees on each side, or 0 if it is global."""
        return self.window if layer % self.global_every else 0

    def rotary_base_of(self, window: int) -> float:
        """The RoPE base of a layer with this window."""
        return self.local_rotary_base if window else self.rotary_base

    def check_length(self, length: int, setting: str) -> None:
        """Refuses more tokens than there are position rows, since a JAX lookup would not."""
        if self.learned_positions and length > self.max_length:
            raise UserError(f"{setting}={length} is beyond the model's {self.max_length} learned positions.")

    def check_vocabulary(self, tokenizer_size: int) -> None:
        """Refuses a tokenizer with more ids than the embedding table has rows."""
        if tokenizer_size > self.vocab_size:
            raise UserError(
                f"the tokenizer has {tokenizer_size:,} ids but the embedding table (model.vocab_size) has "
                f"only {self.vocab_size:,} rows; use the tokenizer that the model was made for."
            )


@dataclasses.dataclass(frozen=True, kw_only=True)
class HeadSpec:
    """Every head of the family: [pooling] -> [dense -> activation] -> [norm] -> [output]."""

    outputs: int  # 0 leaves the output layer out, as in a bare pooler.
    pooling: str = ""  # "first", "mean", "max", or "" for one output per token.
    dense_width: int = 0  # 0 leaves the dense layer and its activation out.
    dense_bias: bool = True
    activation: str = "gelu"
    norm: bool = False
    tied: bool = False  # The output matrix is the token embedding table.
    output_bias: bool = True
    input_scale: float = 1.0
    labels: tuple[str, ...] = ()
    multi_label: bool = False  # Any number of the labels may hold. Otherwise a single output is a number.
    unit_length: bool = False  # The result is scaled to a length of 1.

    # How a task's head is meant to be used. None of these bears on its weights.
    task: str = ""  # The `module:Class` that trained it, if that is no shipped task.
    length: int = 0  # Tokens of a text that it sees at once; 0 leaves that to the encoder.
    prefix: str = ""  # Goes before each input, or for embeddings before each query.
    document_prefix: str = ""  # For embeddings, goes before each text that is no query.
    include_prompt: bool = True  # Whether pooling takes in the tokens of a prefix.
    similarity: str = "cosine"  # How vectors are compared, as sentence-transformers names it.
    pair: bool | None = None  # Whether it reads two texts, if that is known.
    output_length: int = 0  # Tokens of the longest answer or target; 0 for the usual limit.
    abstains: bool = False  # It has learnt that a passage may hold no answer.
    score_activation: str = ""  # "sigmoid" or "tanh": what turns a cross-encoder's logits into its scores.
    reading: tuple[tuple[str, str], ...] = ()  # The `data` settings by which its training file was read.

    kind: str = "plain"  # `make_head` has the others, and the rest of the options are theirs.
    positions: int = 0  # Rows of its table of places: in a span, or in a document for the mask decoder.
    width_share: float = 1.0  # A generator's size, beside the encoder's.
    depth_share: float = 1.0
    own_embeddings: bool = False

    def __post_init__(self) -> None:
        if self.kind not in HEAD_KINDS:
            raise UserError(f"a head of the kind {self.kind} is not known; upgrade mlm.")
        object.__setattr__(self, "labels", tuple(self.labels))  # JSON hands back a list.
        object.__setattr__(self, "reading", tuple((str(key), str(value)) for key, value in self.reading))

    def prefix_for(self, *, query: bool) -> str:
        """The text that goes before a query, or else before a document."""
        return self.prefix if query else self.document_prefix

    @property
    def skips_prefix(self) -> bool:
        """Whether pooling has to be told where the prefix ends."""
        return not self.include_prompt and bool(self.prefix or self.document_prefix)

    def without_usage(self) -> "HeadSpec":
        """A copy with only the options that bear on its weights."""
        return dataclasses.replace(self, **{name: getattr(HeadSpec, name) for name in USAGE})


def masked_lm_head(architecture: Architecture, *, tied: bool = True) -> HeadSpec:
    """BERT's prediction head (Devlin et al. 2019), with the biases that the encoder's blocks have."""
    return HeadSpec(
        outputs=architecture.vocab_size,
        dense_width=architecture.embedding_width,
        dense_bias=architecture.ffn_bias,
        activation=architecture.activation,
        norm=True,
        tied=tied,
    )


def generator_architecture(discriminator: Architecture, spec: HeadSpec) -> Architecture:
    """The discriminator with fewer heads or layers, and all else in proportion. It keeps at least one."""
    heads = max(1, round(spec.width_share * discriminator.heads))
    return dataclasses.replace(
        discriminator,
        layers=max(1, round(spec.depth_share * discriminator.layers)),
        decoder_layers=0,
        heads=heads,
        width=discriminator.width * heads // discriminator.heads,
        ffn_width=discriminator.ffn_width * heads // discriminator.heads,
    )
