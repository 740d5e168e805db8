"""Zero-shot accuracy after locked-image tuning, beside a linear probe on the same image vectors.

    python -m benchmarks.clip_digits

Scikit-learn's 1,797 handwritten digits go through a frozen image model. Half train, a sixth choose the
checkpoint and the probe's penalty, and a third are the test. The test's prompts are worded as no caption in
training or validation is.
"""

import argparse
import json
import statistics
import tempfile
from pathlib import Path

import numpy as np
from sklearn.datasets import load_digits
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import train_test_split
from sklearn.pipeline import Pipeline, make_pipeline
from sklearn.preprocessing import StandardScaler

import mlm
from mlm.config import override
from mlm.console import log
from mlm.files import atomically, cache_root
from mlm.inference.pretrained import Pretrained
from mlm.runtime import process

NAMES = ["zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine"]
WORDINGS = {
    "train": [
        "a handwritten {}",
        "the digit {}",
        "a scan of the number {}.",
        "{}, written with a pen",
        "somebody wrote a {} on this form.",
        "a blurry image of a {}",
        "this is a {} in black ink",
        "a small grey {} on paper.",
    ],
    "valid": ["an example of the figure {}.", "{} as a child would put it", "it looks like a {}"],
    "test": [
        "a photo of a {}.",
        "the numeral {} drawn by hand",
        "we can see {} here",
        "a low resolution picture showing {}",
        "{} scribbled inside an envelope's box",
    ],
}
SETTINGS = {"train.steps": "600", "train.learning_rate": "0.001", "task.scale": "50"}  # Chosen on valid.


def image_vectors(model: str, side: int) -> np.ndarray:
    """[1797, D]: the model's pooled output for each picture, enlarged to `side` pixels."""
    file = cache_root() / "benchmarks" / f"digits-{model.replace('/', '-')}-{side}.npy"
    if not file.exists():
        import torch
        from transformers import AutoModel

        pictures = torch.tensor(load_digits().images / 16, dtype=torch.float32)[:, None]
        pictures = torch.nn.functional.interpolate(pictures, side, mode="bilinear")
        mean, spread = torch.tensor([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]])[
            ..., None, None
        ]  # ImageNet's.
        network = AutoModel.from_pretrained(model).eval()
        with torch.inference_mode():
            pooled = [network((some - mean) / spread).pooler_output.flatten(1) for some in pictures.split(64)]
        with atomically(file) as draft, draft.open("wb") as opened:
            np.save(opened, torch.cat(pooled).numpy())
    return np.load(file)


def split(digits: np.ndarray) -> dict[str, np.ndarray]:
    rest, test = train_test_split(np.arange(len(digits)), test_size=1 / 3, stratify=digits, random_state=0)
    train, valid = train_test_split(rest, test_size=1 / 4, stratify=digits[rest], random_state=0)
    return {"train": train, "valid": valid, "test": test}


def probe_accuracy(vectors: np.ndarray, digits: np.ndarray, parts: dict[str, np.ndarray], on: str) -> float:
    """Logistic regression. The validation part chooses its penalty, and whether to scale each value."""

    def accuracy(probe: Pipeline, part: str) -> float:
        return probe.score(vectors[parts[part]], digits[parts[part]])

    probes = (
        make_pipeline(StandardScaler(with_std=scaled), LogisticRegression(C=strength, max_iter=2_000))
        for scaled in (False, True)
        for strength in np.logspace(-3, 3, 13)
    )
    fitted = (probe.fit(vectors[parts["train"]], digits[parts["train"]]) for probe in probes)
    return accuracy(max(fitted, key=lambda probe: accuracy(probe, "valid")), on)


def write_parts(folder: Path, vectors: np.ndarray, digits: np.ndarray, parts: dict[str, np.ndarray]) -> None:
    """Training sees one caption for each picture, and no label."""
    random = np.random.default_rng(0)
    for part, rows in parts.items():
        names = [NAMES[digit] for digit in digits[rows]]
        records = [
            {"caption": random.choice(WORDINGS[part]).format(name)} if part == "train" else {"label": name}
            for name in names
        ]
        (folder / f"{part}.jsonl").write_text("".join(json.dumps(record) + "\n" for record in records))
        np.save(folder / f"{part}.npy", vectors[rows])


def train(folder: Path, text_model: str, seed: int, settings: dict[str, str]) -> Pretrained:
    config = mlm.load_config("clip_text")
    config.init, config.seed, config.task.templates = text_model, seed, "|".join(WORDINGS["valid"])
    config.data.train, config.data.valid = str(folder / "train.jsonl"), str(folder / "valid.jsonl")
    override(config, settings)
    return mlm.train(config, folder / f"run-{seed}")


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.clip_digits", description=__doc__)
    parser.add_argument("--image-model", default="facebook/dinov2-small")
    parser.add_argument("--side", type=int, default=56, help="pixels to which a picture is enlarged")
    parser.add_argument("--text-model", default="google/bert_uncased_L-2_H-128_A-2")
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--set", nargs="+", default=[], metavar="KEY=VALUE", help="other settings")
    parser.add_argument("--on", choices=("valid", "test"), default="test", help="try settings on valid")
    arguments = parser.parse_args()
    process.keep_freed_memory()
    process.cache_compilations()
    log.setLevel("WARNING")
    vectors, digits = image_vectors(arguments.image_model, arguments.side), load_digits().target
    parts, on = split(digits), arguments.on
    settings = SETTINGS | dict(setting.split("=", 1) for setting in arguments.set)

    print(f"{len(parts[on])} {on} pictures, as {vectors.shape[1]} values from {arguments.image_model}.\n")
    print("| | Accuracy | With one prompt: mean | worst |\n|---|---|---|---|")
    print(f"| Linear probe | {(probe := probe_accuracy(vectors, digits, parts, on)):.1%} | | |", flush=True)
    scores = []
    with tempfile.TemporaryDirectory() as scratch:
        write_parts(folder := Path(scratch), vectors, digits, parts)
        for seed in arguments.seeds:
            model = train(folder, arguments.text_model, seed, settings)
            together, *singly = (
                model.evaluate(folder / f"{on}.jsonl", templates=templates)["zero_shot_accuracy"]
                for templates in ("|".join(WORDINGS[on]), *WORDINGS[on])
            )
            scores.append(together)
            row = f"{together:.1%} | {statistics.fmean(singly):.1%} | {min(singly):.1%}"
            print(f"| Zero-shot, seed {seed} | {row} |", flush=True)
    print(f"\nZero-shot is {100 * (statistics.fmean(scores) - probe):+.1f} points from the probe.")


if __name__ == "__main__":
    main()
