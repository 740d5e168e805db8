"""How well captions and images find each other, and how well prompts tell images apart."""

from collections.abc import Sequence
from statistics import fmean

import numpy as np

from mlm.console import log
from mlm.errors import UserError
from mlm.tasks.clip_text.prompts import Classes
from mlm.tasks.embed.metrics import hit_rates
from mlm.tasks.embed.predict import Embedder
from mlm.tasks.embed.vectors import nearest, normalised
from mlm.tasks.predictor import chunks, with_progress
from mlm.text.readers.examples import Captioned, Reading
from mlm.text.readers.image_vectors import ImageVector

CUTOFFS = (1, 5, 10)
MAX_RANKED = 100_000  # Captions. Each is compared with every image.

_AT_ONCE = 2_048  # Queries, and candidates for them.


def held_out_classes(examples: Sequence[Captioned], reading: Reading, templates: str) -> Classes | None:
    """Refuses examples that cannot be measured, and gives their zero-shot classes if they have any."""
    if (count := sum(bool(each.caption) for each in examples)) > MAX_RANKED:
        raise UserError(
            f"{examples[0].place} begins {count:,} captions, and recall is measured on {MAX_RANKED:,} at "
            "most; use a part of them."
        )
    return Classes.of(examples, reading, templates)


def check_width(example: Captioned, width: int) -> None:
    if example.image.width != width:
        raise UserError(
            f"{example.place}: the image vector has {example.image.width:,} values, but the model's vectors "
            f"have {width:,}; use the image model that it is trained with."
        )


class ImageMatcher(Embedder):
    judged_by = ("zero_shot_accuracy", "mean_recall")
    _has_said_how = False

    def measure(self, examples: Sequence[Captioned]) -> dict[str, float]:  # type: ignore[override]
        spec = self.task.spec
        check_width(examples[0], spec.outputs or spec.dense_width or self._vectors([""], None, True).shape[1])
        classes = held_out_classes(examples, self.task.reading, self.task.config.task.templates)
        labelled = [each for each in examples if each.label]
        if labelled and not self._has_said_how:
            log.info(_describe(classes))
            self._has_said_how = True
        captioned = [each for each in examples if each.caption]
        metrics = self._recall(captioned) if captioned else {}
        return metrics | (self._zero_shot(labelled, classes) if classes else {})

    def _recall(self, examples: Sequence[Captioned]) -> dict[str, float]:
        """Copies count once, and any caption of an image, or image of a caption, is a right answer."""
        images = {each.image.digest: each.image for each in examples}
        image_numbers = {digest: number for number, digest in enumerate(images)}
        numbers = {text: number for number, text in enumerate(dict.fromkeys(x.caption for x in examples))}
        pairs = np.array([(numbers[each.caption], image_numbers[each.image.digest]) for each in examples])
        texts_ND, images_MD = self._texts(list(numbers)), self._images(list(images.values()))
        ways = {
            "text_to_image": hit_rates(_best(texts_ND, images_MD), pairs, CUTOFFS),
            "image_to_text": hit_rates(_best(images_MD, texts_ND), pairs[:, ::-1], CUTOFFS),
        }
        metrics = {f"{way}_recall_at_{k}": rate for way, rates in ways.items() for k, rate in rates.items()}
        return metrics | {"mean_recall": fmean(metrics.values())}

    def _zero_shot(self, examples: Sequence[Captioned], classes: Classes) -> dict[str, float]:
        """A class is the mean direction of its prompts. An image with several captions counts once."""
        total: np.ndarray | float = 0.0
        for templates in chunks(classes.templates, max(1, _AT_ONCE // len(classes.names))):
            vectors = self._texts([prompt for each in templates for prompt in classes.prompts(each)])
            total += vectors.reshape(len(templates), len(classes.names), -1).sum(axis=0)
        classes_CD, right = normalised(np.asarray(total)), 0
        distinct = {(each.image.digest, classes.index[each.label]): each.image for each in examples}
        for some in chunks(distinct):
            guesses = (self._images([distinct[key] for key in some]) @ classes_CD.T).argmax(axis=1)
            right += int((guesses == [gold for _, gold in some]).sum())
        return {"zero_shot_accuracy": right / len(distinct)}

    def _texts(self, texts: Sequence[str]) -> np.ndarray:
        return normalised(np.concatenate([self._vectors(x, self.size, True) for x in with_progress(texts)]))

    def _images(self, images: Sequence[ImageVector]) -> np.ndarray:
        return normalised(np.stack([np.asarray(each)[: self.size] for each in images]))


def _best(queries: np.ndarray, candidates: np.ndarray) -> np.ndarray:
    def blocks(rows: np.ndarray) -> list[np.ndarray]:
        return np.split(rows, range(_AT_ONCE, len(rows), _AT_ONCE))

    return np.concatenate([nearest(some, blocks(candidates), max(CUTOFFS))[1] for some in blocks(queries)])


def _describe(classes: Classes | None) -> str:
    if classes is None:
        return "For zero-shot accuracy, name the labels' classes with --config.data.labels=A,B,C."
    return (
        f"Zero-shot accuracy is among {len(classes.names):,} classes, with {len(classes.templates):,} "
        f"prompt(s) each, such as {classes.prompts(classes.templates[0])[0]!r:.80}."
    )
