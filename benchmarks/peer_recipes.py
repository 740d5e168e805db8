"""The objectives of `benchmarks.step`, as a careful user of transformers would write them.

Each model's config is the one that we would export, so shape and dropout are ours.
"""

import dataclasses
from collections.abc import Callable, Collection
from typing import Any

import torch
import transformers
from torch.nn import functional

from mlm.hub.fitting import choose_family
from mlm.hub.loaded_model import LoadedModel
from mlm.masking import most_chosen
from mlm.pipeline.packing import FRAME
from mlm.training.experiment import Experiment

IGNORED = -100


def model_like(loaded: LoadedModel, tuning: Collection[str]) -> Any:
    settings = choose_family(loaded).config
    attention = {"attn_implementation": "eager"} if "eager attention" in tuning else {}
    kind = getattr(transformers, settings["architectures"][0])
    return kind(transformers.AutoConfig.for_model(**settings, **attention))


def snapshot_of(experiment: Experiment) -> LoadedModel:
    return dataclasses.replace(
        experiment.start, heads=experiment.heads, weights=dict.fromkeys(experiment.model_def.shapes)
    )


def head_of(model: Any) -> Callable[[torch.Tensor], torch.Tensor]:
    """From a masked language model's hidden states to its logits."""
    if model.config.model_type == "modernbert":
        return lambda hidden: model.decoder(model.head(hidden))
    return model.cls


class Masking:
    def __init__(self, experiment: Experiment, tuning: Collection[str]) -> None:
        self._setup, self._tuning = experiment, tuning
        self._is_text = torch.tensor(experiment.start.tokenizer.is_text)

    def corrupt(self, tokens: torch.Tensor) -> tuple[torch.Tensor, ...]:
        tokenizer, settings = self._setup.start.tokenizer, self._setup.config.masking
        maskable = self._is_text[tokens]
        at = (
            (torch.rand(tokens.shape) + maskable)
            .topk(most_chosen(tokens.shape[1] - FRAME, settings.rate))
            .indices
        )
        originals, action = tokens.gather(1, at), torch.rand(at.shape)
        swaps = torch.where(
            action > 1 - settings.random_share, torch.randint(tokenizer.size, at.shape), originals
        )
        inputs = tokens.scatter(
            1, at, torch.where(action < settings.mask_share, tokenizer.special.mask, swaps)
        )
        return inputs, at, torch.where(maskable.gather(1, at), originals, IGNORED)

    def predict(
        self, model: Any, head: Any, inputs: torch.Tensor, at: torch.Tensor, targets: torch.Tensor
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """The masked loss, and the logits at the chosen positions. As shipped, all positions have some."""
        if "chosen logits" not in self._tuning:
            output = model(inputs, labels=torch.full_like(inputs, IGNORED).scatter(1, at, targets))
            return output.loss, output.logits.detach().take_along_dim(at[..., None], dim=1)
        # Fixed shapes, unlike `sparse_prediction`, so that the compiler gets one whole graph.
        logits = head(model.base_model(inputs).last_hidden_state.take_along_dim(at[..., None], dim=1))
        return functional.cross_entropy(logits.flatten(0, 1), targets.flatten(), ignore_index=IGNORED), logits


class MaskedLM(Masking):
    """ModernBERT or DeBERTa. Transformers has no enhanced mask decoder, and so is spared it."""

    def __init__(self, experiment: Experiment, tuning: Collection[str]) -> None:
        super().__init__(experiment, tuning)
        self.model = model_like(snapshot_of(experiment), tuning)

    def loss(self, *batch: torch.Tensor) -> torch.Tensor:
        return self.predict(self.model, head_of(self.model), *batch)[0]


class Electra(Masking):
    def __init__(self, experiment: Experiment, tuning: Collection[str]) -> None:
        super().__init__(experiment, tuning)
        loaded = snapshot_of(experiment)
        self._generator, self._discriminator = (model_like(s, tuning) for s in (loaded.generator(), loaded))
        self._discriminator.electra.embeddings = self._generator.electra.embeddings
        self.model = torch.nn.ModuleList([self._generator, self._discriminator])

    def _head(self, hidden: torch.Tensor) -> torch.Tensor:
        return self._generator.generator_lm_head(self._generator.generator_predictions(hidden))

    def loss(self, inputs: torch.Tensor, at: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
        guessing, logits = self.predict(self._generator, self._head, inputs, at, targets)
        # One draw for each position, since `multinomial` makes one for each logit and is slower.
        reached = logits.detach().float().softmax(dim=-1).cumsum(dim=-1)
        draws = torch.rand(*at.shape, 1, device=at.device) * reached[..., -1:]
        samples = torch.searchsorted(reached, draws)[..., 0]
        replaced = torch.zeros_like(inputs).scatter(1, at, (samples != targets).long())
        # With labels, the model would need a mask of real tokens, which costs it its fused attention.
        scores = self._discriminator(inputs.scatter(1, at, samples)).logits
        return guessing + 50 * functional.binary_cross_entropy_with_logits(scores.float(), replaced.float())


class T5:
    """It treats a row as one document."""

    def __init__(self, experiment: Experiment, tuning: Collection[str]) -> None:
        self.model = model_like(snapshot_of(experiment), tuning)
        if not experiment.heads["generate"].tied:  # Transformers ties a new T5 whatever its config says.
            self.model.lm_head.weight = torch.nn.Parameter(self.model.lm_head.weight.detach().clone())
        self._plan, self._tokenizer = (
            experiment.objective.plan(experiment.config.data.length),
            experiment.start.tokenizer,
        )

    def corrupt(self, tokens: torch.Tensor) -> tuple[torch.Tensor, ...]:
        plan, rows = self._plan, len(tokens)
        noise = plan.targets - plan.spans - 1

        def runs(total: int) -> torch.Tensor:
            cuts = 1 + torch.rand(rows, total - 1).topk(plan.spans - 1).indices.sort().values
            return functional.pad(functional.pad(cuts, (1, 0)), (0, 1), value=total).diff()

        lengths = torch.stack([runs(plan.raw - noise), runs(noise)], dim=-1).flatten(1)
        opens = torch.zeros_like(tokens).scatter(1, lengths.cumsum(dim=1), 1)[:, : plan.raw].bool()
        run, text = opens.cumsum(dim=1), tokens[:, : plan.raw]
        is_noise, sentinel = run % 2 == 1, torch.tensor(self._tokenizer.sentinels).long()[run // 2]
        inputs = torch.where(is_noise, sentinel, text)[opens | ~is_noise]
        targets = torch.stack([sentinel, text], dim=-1)[torch.stack([opens & is_noise, is_noise], dim=-1)]
        end = self._tokenizer.special.end
        return tuple(functional.pad(side.view(rows, -1), (0, 1), value=end) for side in (inputs, targets))

    def loss(self, inputs: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
        return self.model(inputs, labels=targets, use_cache=False).loss
