"""Any text from any other, by an encoder and a decoder (Raffel et al. 2020, section 2.4)."""

from collections.abc import Iterator, Sequence

import jax.numpy as jnp
import numpy as np
from jax import Array

from mlm.config import Config
from mlm.hub.loaded_model import LoadedModel
from mlm.models.architecture import Architecture, HeadSpec
from mlm.models.model import Model
from mlm.objectives.span_corruption import SpanCorruption, score_written, shifted, writing_head
from mlm.objectives.terms import Batch, Term
from mlm.pipeline.framing import Framer
from mlm.pipeline.items import Item
from mlm.tasks.base import Task, all_alike, in_slot
from mlm.tasks.classify.data import read_rewrites
from mlm.tasks.text_to_text.predict import Rewriter
from mlm.text.readers.examples import Labelled, Reading
from mlm.text.tokenizers import Tokenizer

T5_RATE = 3e-4  # For AdamW. T5's weights are many times larger than BERT's, and so must its steps be.


class TextToText(Task[Labelled]):
    head = "generate"
    predictor = Rewriter
    trained = ("heads.", "encoder.", "decoder.")

    def __init__(self, config: Config, tokenizer: Tokenizer, spec: HeadSpec) -> None:
        super().__init__(config, tokenizer, spec)
        self._targets = Framer(tokenizer, config.task.target_length)

    @classmethod
    def fit_tokenizer(cls, tokenizer: Tokenizer) -> Tokenizer:
        return SpanCorruption.fit_tokenizer(tokenizer)

    @classmethod
    def usual_rate(cls, config: Config, pretrained: Architecture, pretraining_tokens: int) -> float:
        is_adamw = config.optimizer.kind == "adamw"
        return T5_RATE if is_adamw else super().usual_rate(config, pretrained, pretraining_tokens)

    @classmethod
    def new_head(cls, config: Config, start: LoadedModel, options: dict) -> HeadSpec:
        return writing_head(start.architecture, config)

    @classmethod
    def read(
        cls, source: str, reading: Reading, *, labelled: bool = True, spec: HeadSpec | None = None
    ) -> Iterator[Labelled]:
        return read_rewrites(source, reading, labelled=labelled, pair=spec.pair if spec else None)

    @staticmethod
    def texts(example: Labelled) -> Sequence[str]:
        return *example.texts, str(example.label)

    @classmethod
    def head_options(cls, config: Config, tokenizer: Tokenizer, examples: Sequence[Labelled]) -> dict:
        pair = all_alike(((len(each.texts) == 2, each.place) for each in examples), "a second text")
        return {"output_length": config.task.target_length, "pair": pair}

    def encode(self, examples: Sequence[Labelled]) -> list[list[Item]]:
        items = self.framer.frame_texts([example.texts for example in examples], self.spec.prefix)
        if examples[0].label is None:
            return [[item] for item in items]
        targets = self._targets.frame_texts([[str(example.label)] for example in examples])
        return [
            [item._replace(target=np.asarray(target.tokens[self._targets.text_start :]))]
            for item, target in zip(items, targets, strict=True)
        ]

    def report(self) -> None:
        super().report()
        self._targets.report("targets")

    def outputs(self, model: Model, batch: Batch, dropout_keys: Array | None = None) -> Array:
        """[B, S, 3]: each target's summed loss, its tokens, and those of them that are the top guess."""
        targets, segments = batch["targets"], batch["target_segments"]
        sides = batch | {"inputs": batch["tokens"], "input_segments": batch["segments"]}
        before = shifted(targets, segments, self.tokenizer.special.pad)
        losses, _, right = score_written(model, sides | {"before": before}, dropout_keys)
        inside_BST = in_slot(segments, batch["first"].shape[1])
        sums = (jnp.where(inside_BST, x[:, None], 0).sum(axis=-1) for x in (losses, segments > 0, right))
        return jnp.stack(list(sums), axis=-1, dtype=jnp.float32)

    def terms(self, model: Model, batch: Batch, dropout_keys: Array | None) -> dict[str, Term]:
        loss, tokens, right = self.outputs(model, batch, dropout_keys).sum(axis=(0, 1))
        return {"loss": Term(loss, tokens), "accuracy": Term(right, tokens)}
