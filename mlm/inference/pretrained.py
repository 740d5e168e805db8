"""What `mlm.load` returns."""

import contextlib
import dataclasses
import functools
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, TypeVar

import jax
import numpy as np

from mlm.config.trust import trusting
from mlm.errors import UserError, suggest
from mlm.files import user_path
from mlm.hub.loaded_model import LoadedModel
from mlm.inference.detect import Detector
from mlm.inference.encode import Encoded, encode
from mlm.inference.fill import Candidate, filler_of
from mlm.inference.generate import Generator
from mlm.inference.minimal_pairs import read_minimal_pairs
from mlm.inference.module import changed_model
from mlm.inference.opening import Use, open_predictor, task_of
from mlm.inference.results import write_predictions
from mlm.inference.score import PairResults, Score, Scorer
from mlm.models.model import Model, ModelDef
from mlm.runtime.choices import choose_precision
from mlm.tasks.classify.data import read_rewrites
from mlm.tasks.embed.objective import MEAN_POOLED
from mlm.tasks.embed.predict import Embedder
from mlm.tasks.embed.retrieval import is_collection, read_documents
from mlm.tasks.predictor import CHUNK, Predictor, Review
from mlm.text.corpus import Corpus
from mlm.text.readers.examples import Collection, Reading

if TYPE_CHECKING:
    from mlm.inference.search import Index

EXPORT_FORMATS = ("hf", "onnx")

_T = TypeVar("_T")


class Pretrained:
    """A model with its tokenizer, from `mlm.load` or `mlm.train`. Its `repr` lists what it can do."""

    def __init__(self, loaded: LoadedModel, precision: str = "float32") -> None:
        if loaded.is_onnx and precision not in ("float32", "auto"):
            raise UserError(
                f"precision={precision} does not apply to an ONNX export, whose precision was chosen when it "
                "was written; leave it out, or export with --int8."
            )
        self.precision, self._loaded, self._parts = precision, loaded, dict[object, Any]()
        self.task = task_of(loaded)
        """`classify`, `tag`, `answer`, `text_to_text` or `embed`; empty if it is only pretrained."""
        self.tokenizer = loaded.tokenizer
        """Turns text into ids and back: `encode(text)`, `decode(ids)`, `piece(id)`."""
        self.architecture = loaded.architecture
        """The encoder's options, as the `model` settings name them."""

    def __repr__(self) -> str:
        loaded, arch, in_jax = self.loaded, self.architecture, not self.loaded.is_onnx
        heads, count = set(loaded.current_heads), sum(x.size for x in loaded.weights.values())
        applies = {
            "fill": heads & {"masked_lm", "generator"}
            or ("generate" in heads and len(self.tokenizer.sentinels)),
            "score, score_pairs": in_jax and "masked_lm" in heads,
            "predict, predict_file": self.task not in ("", "embed") or "replaced" in heads,
            "generate": "generate" in heads,
            "embed, index": in_jax or heads & {"embed", "masked_lm", "replaced"},
            "encode": in_jax,
            "evaluate": self.task or heads & {"masked_lm", "generator"},
            "export": in_jax and not arch.has_custom_block,
        }
        size = f"{count:,} parameters" if in_jax else "an ONNX export"
        decoder = f", and {arch.decoder_layers} decoder layers" * bool(arch.decoder_layers)
        return (
            f"Pretrained: {arch.layers} x {arch.width} {arch.block}{decoder}; {size}\n"
            f"  heads:     {', '.join(loaded.heads) or 'none'}\n"
            f"  tokenizer: {self.tokenizer.kind}, {self.tokenizer.size:,} pieces\n"
            f"  methods:   {', '.join(name for name in applies if applies[name])}"
        )

    @functools.cached_property
    def model(self) -> Model:
        """The Flax NNX module, in float32: `model.encoder(tokens)` gives the hidden states.

        Changes to its weights hold for every other method from then on.
        """
        self._refuse_onnx("has no Flax module")
        return ModelDef.of(self.architecture, self.loaded.heads).bind(self.loaded.weights)

    @property
    def loaded(self) -> LoadedModel:
        """The model as plain data: its `weights` by dotted name, and its `heads`."""
        if "model" in vars(self) and (changed := changed_model(self._loaded, self.model)):
            self._loaded, self._parts = changed, {}
        return self._loaded

    @property
    def metrics(self) -> dict[str, float]:
        """The line of `metrics.jsonl` for this checkpoint; empty for an imported or a changed model."""
        return self.loaded.history.get("metrics", {})

    def fill(self, text: str, top: int = 5) -> list[list[Candidate]]:
        """Suggests tokens for the blanks in a text, as in `fill("Paris is the [MASK] of France.")`.

        Returns a list for each `[MASK]`: the `top` candidates, likeliest first, each with its `token`, `id`,
        probability as `score`, and the filled-in `text`. T5 suggests whole spans.
        """
        return self._part(filler_of)(text, top)

    def encode(
        self, texts: Iterable[str], hidden_states: bool = False, attentions: bool = False
    ) -> list[Encoded]:
        """Returns the encoder's state for every token of each text, as NumPy arrays without padding.

        A result has `tokens`, `ids`, character `offsets` and `last_hidden_state` [L, D]. `hidden_states` adds
        the embeddings' output and each layer's; `attentions` adds each layer's weights, [H, L, L].
        A `[MASK]` is the mask token, and a text is cut to the length that the model was trained on.
        """
        self._refuse_onnx("gives no hidden states")
        compute = choose_precision(self.precision, jax.local_devices()[0])
        given = _listed(texts, "encode")
        return encode(self.loaded, compute, given, hidden_states=hidden_states, attentions=attentions)

    def score(
        self, texts: Iterable[str], *, within_word: bool = False, chunk: int = CHUNK
    ) -> Iterator[Score]:
        """Streams each text's pseudo-log-likelihood (Salazar et al. 2020), `chunk` texts at a time.

        Each token is masked in turn. A result has their log-probabilities in `tokens`, and the sum as
        `score`. `within_word` also masks the rest of a token's word, which would give the token away.
        """
        return self._scorer().sentences(_listed(texts, "score"), within_word=within_word, chunk=chunk)

    def score_pairs(
        self, pairs: str | os.PathLike[str] | Iterable[Sequence[str]], *, within_word: bool = False
    ) -> PairResults:
        """Measures how often the good sentence of a minimal pair gets the higher `score`.

        `pairs` names files, or holds tuples of `good, bad[, phenomenon]`. The result has `examples`,
        `accuracy`, and both again for each of the `phenomena`.
        """
        if isinstance(pairs, str | os.PathLike):
            pairs = read_minimal_pairs(os.fspath(pairs), Reading())
        return self._scorer().pairs(pairs, within_word=within_word)

    def predict(self, texts: Iterable[Any], **options: Any) -> Iterator[Any]:
        """Streams what the model finds for each input, in order: a label, tags, an answer or a text.

        An input is a text, a pair of texts, a list of words to tag, or a question and its passage. An
        ELECTRA-style model says how likely it holds each token to be replaced. `options` are the flags of
        the `predict` command, such as `length=128` or `beams=4`.
        """
        texts = _listed(texts, "predict")
        if self._detects(options):
            return self._part(Detector)(texts)
        return self._predictor(*_split(options)).predict(texts)

    def predict_file(
        self, data: str | os.PathLike[str], *, chunk: int = CHUNK, **options: Any
    ) -> Iterator[Any]:
        """As `predict`, for each record of some files. `options` also say how to read them, as `column=`."""
        (use, reading), unit = _split(options), options.get("documents", "auto")
        if self._detects(options):
            if unit not in ("auto", "line"):
                return self._part(Detector)(_corpus(data, options).documents())
            return self._part(Detector)(each.text for each in read_documents(os.fspath(data), reading))
        _check_by_record(options)
        predictor = self._predictor(use, reading)
        task = predictor.task
        return predictor.predict(
            task.read(os.fspath(data), task.reading, labelled=False, spec=task.spec), chunk
        )

    def write_predictions(
        self, data: str | os.PathLike[str], out: str | os.PathLike[str], **options: Any
    ) -> None:
        """As `predict_file`, into a table: the input's columns, then `prediction` and `confidence`.

        `out` ends in `.csv`, `.tsv`, `.jsonl`, `.parquet` or `.xlsx`. A tagger gives a row for each entity.
        """
        _check_by_record(options)
        write_predictions(self._predictor(*_split(options)), os.fspath(data), user_path(out))

    def embed(
        self, texts: Iterable[str], *, size: int | None = None, query: bool = False, prefix: str | None = None
    ) -> np.ndarray:
        """Returns one vector for each text, as [N, D] float32.

        A model that was not trained to embed gives the mean of its tokens' states, at unit length. `size`
        keeps the first so many values. Texts get the model's prefix for documents, or for a `query`, unless
        `prefix` gives another.
        """
        embedder = self.embedder_with(prefix if query else None, None if query else prefix)
        blocks = list(embedder(_listed(texts, "embed"), size=size, query=query))
        return np.concatenate(blocks) if blocks else self.embed([""], size=size)[:0]

    @property
    def embedder(self) -> Embedder:
        """As `embed`, but calling it streams blocks of vectors."""
        return self.embedder_with(None, None)

    def embedder_with(self, prefix: str | None, document_prefix: str | None) -> Embedder:
        """The `embedder`, with other prefixes for queries and for documents; None keeps the model's."""
        own = self.loaded.heads.get("embed", MEAN_POOLED)
        changes: dict[str, Any] = {"prefix": prefix, "document_prefix": document_prefix}
        changes = {name: value for name, value in changes.items() if value != getattr(own, name)}
        predictor = self._predictor(Use(task="embed", **changes), Reading())
        assert isinstance(predictor, Embedder)
        return predictor

    def index(
        self,
        data: str | os.PathLike[str] | None = None,
        path: str | os.PathLike[str] | None = None,
        *,
        column: str = "",
        encoding: str = "utf-8",
        **options: Any,
    ) -> "Index":
        """Embeds the documents in `data` that it has not yet, and returns an index to `search(queries)`.

        It is kept at `path`, or else in the cache. Without `data`, the index at `path` is opened. `options`
        are flags of `search`: `method`, `documents`, `size`, `prefix`, `document_prefix` and `passages`.
        """
        from mlm.inference.search import Index, Request  # Arrow is slow to import.

        _check_known(options, vars(Request()).keys() - {"reading"})
        # Its queries must meet the weights that embedded its documents, whatever becomes of `model`.
        frozen = Pretrained(self.loaded, self.precision)
        frozen._parts = self._parts
        asked = Request(reading=Reading(column=column, encoding=encoding), **options)
        return Index(frozen, os.fspath(data or ""), path, asked)

    @property
    def generator_model(self) -> "Pretrained":
        """The small masked language model that an ELECTRA-style model was trained with."""
        self._refuse_onnx("holds no generator")
        return self._part(_generator_model)

    def generate(
        self, texts: Sequence[str], *, beams: int = 1, max_tokens: int = 64, length_penalty: float = 1.0
    ) -> list[str]:
        """Writes an encoder-decoder model's answer to each text, of at most `max_tokens` with its end.

        One beam is greedy search. With more, answers are ranked by their log-probability over their length
        to the power of `length_penalty`, so a larger one favours longer answers.
        """
        return self._part(Generator)(texts, beams=beams, max_tokens=max_tokens, length_penalty=length_penalty)

    def evaluate(self, data: str | os.PathLike[str], **options: Any) -> dict[str, float]:
        """Measures the model on some files: its task's metrics, or without a task its pretraining loss.

        `options` are the flags of the `eval` command, such as `label_column="stars"` or `length=128`.
        """
        return self.review(data, **options).metrics

    def review(self, data: str | os.PathLike[str], **options: Any) -> Review:
        """As `evaluate`: its `metrics`, and for a classifier the `confusion` and the surest `mistakes`."""
        source, (use, reading) = os.fspath(data), _split(options)
        name = use.task or self._task_for(source, reading)
        if use.templates and name != "clip_text":
            raise UserError(
                "templates are prompts to compare with image vectors; add --task=clip_text if this model's "
                "vectors lie among those, or leave --templates out."
            )
        if (use.method != "dense" or use.passages) and name != "embed":
            raise UserError(
                "--method and --passages are for finding documents; add --task=embed, or drop them."
            )
        if not name:
            from mlm.inference.evaluate import evaluate

            return Review(evaluate(self.loaded, _corpus(source, options), use.length))
        predictor = self._predictor(dataclasses.replace(use, task=name), reading)
        task = predictor.task
        examples = task.read_held_out(source, reading, "test")
        examples = examples or list(task.read(source, task.reading, spec=task.spec))
        if not (count := len(examples.queries if isinstance(examples, Collection) else examples)):
            raise UserError(f"{source} holds no examples.")
        review = predictor.review(examples)
        predictor.task.report()
        return dataclasses.replace(review, metrics={"examples": count} | review.metrics)

    @trusting(any_code=True)  # It reads back what it writes, which names only this model's own code.
    def export(
        self,
        out: str | os.PathLike[str],
        *,
        format: str = "hf",
        int8: bool = False,
        task: str = "",
        data: str | os.PathLike[str] | None = None,
        column: str = "",
        pair_column: str = "",
        encoding: str = "utf-8",
    ) -> None:
        """Writes a directory that transformers (`hf`) or ONNX Runtime (`onnx`) loads, and checks it.

        An ONNX export holds the head for one `task`, by default the model's own. With `int8` it is compared
        with float32 on the texts in `data`, or else on some built-in ones.
        """
        self._refuse_onnx("cannot be exported again")
        if self.architecture.has_custom_block:
            raise UserError(
                f"this model's block is {self.architecture.block}, which neither transformers nor the ONNX "
                "export can express; share the work directory and that module instead."
            )
        if format not in EXPORT_FORMATS:
            raise UserError(f"format={format} is not known; {suggest(format, EXPORT_FORMATS)}")
        if data and not int8:
            raise UserError("--data is the text on which int8 is compared; add --int8, or leave it out.")
        if format == "onnx":
            from mlm.inference.export import export_for_task

            reading = Reading(column=column, pair_column=pair_column, encoding=encoding)
            source = os.fspath(data or "")
            export_for_task(self.loaded, task, user_path(out), int8=int8, data=source, reading=reading)
        elif int8 or task:
            raise UserError(f"{'--int8' if int8 else '--task'} needs --format=onnx.")
        else:
            from mlm.hub.exporting import export_hf

            export_hf(self.loaded, user_path(out))

    def _refuse_onnx(self, lack: str) -> None:
        if self.loaded.is_onnx:
            raise UserError(f"an ONNX export {lack}; name the model that it was exported from.")

    def _part(self, make: Callable[..., _T], *arguments: Any) -> _T:
        """`make(loaded, *arguments)`, built when it is first needed and kept until the weights change."""
        loaded = self.loaded
        if make not in self._parts:
            self._parts[make] = make(loaded, *arguments)
        return self._parts[make]

    def _scorer(self) -> Scorer:
        self._refuse_onnx("cannot score sentences")
        return self._part(Scorer, self.precision)

    def _predictor(self, use: Use, reading: Reading) -> Predictor[Any, Any]:
        return self._part(_predictors, self.precision)(use, reading)

    def _detects(self, options: dict[str, Any]) -> bool:
        return "replaced" in self.loaded.heads and not (self.task or options.get("task"))

    def _task_for(self, source: str, reading: Reading) -> str:
        """T5 has one head for pretraining and for tasks, so the file decides unless it was tuned here."""
        if "temperature" in self.loaded.current_heads and not is_collection(source):
            return "clip_text"
        if not self.task:
            return "embed" if is_collection(source) else ""
        if self.task != "text_to_text" or self.loaded.heads["generate"].length or reading.label_column:
            return self.task
        with contextlib.suppress(UserError):
            if not reading.column and next(read_rewrites(source, reading, labelled=True), None):
                return self.task
        return ""


def _generator_model(loaded: LoadedModel) -> Pretrained:
    return Pretrained(loaded.generator())


def _predictors(loaded: LoadedModel, precision: str) -> Callable[[Use, Reading], Predictor[Any, Any]]:
    return functools.lru_cache(maxsize=4)(functools.partial(open_predictor, loaded, precision=precision))


def _listed(texts: Iterable[Any], method: str) -> Iterable[Any]:
    if isinstance(texts, str):
        raise UserError(f"{method} takes a list of strings; put a single text in brackets.")
    return texts


def _check_by_record(options: dict[str, Any]) -> None:
    if (unit := options.get("documents", "auto")) not in ("auto", "line"):
        raise UserError(f"documents={unit} does not apply here, where each line or record is one input.")


def _check_known(options: dict[str, Any], known: set[str]) -> None:
    if unknown := options.keys() - known:
        raise UserError(f"there is no option {min(unknown)}; {suggest(min(unknown), sorted(known))}")


def _split(options: dict[str, Any]) -> tuple[Use, Reading]:
    of_use, of_reading = set(vars(Use())), set(Reading().settings)
    _check_known(options, of_use | of_reading | {"documents"})
    use, reading = ({key: options[key] for key in options.keys() & names} for names in (of_use, of_reading))
    return Use(**use), Reading(**reading)


def _corpus(data: str | os.PathLike[str], options: dict[str, Any]) -> Corpus:
    reading = {key: options[key] for key in options.keys() & {"column", "documents", "encoding"}}
    return Corpus.find(os.fspath(data), **reading)
