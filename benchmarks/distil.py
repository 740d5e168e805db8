"""Trains one student with and without its teacher, on the same data for the same steps.

    python -m benchmarks.distil --data=FOLDER

The folder has text/ (train-* and valid*) and sst2/. Both students start from the same layers of the teacher
and learn masked tokens; then each learns SST-2 over several seeds. The last checkpoint counts, not the best.
Runs are kept under --workdir, so the same command goes on where it stopped.
"""

import argparse
from pathlib import Path

import mlm
from benchmarks.finetune import spread
from mlm.config import override
from mlm.runtime import process

ALONE, TAUGHT = "without a teacher", "distilled"
UNTAUGHT = {"distil.soft": 0, "distil.cosine": 0}


def train(name: str, workdir: Path, settings: dict[str, object]) -> dict[str, float]:
    config = mlm.load_config(name)
    last_only = {"checkpoint.every": settings["train.steps"], "checkpoint.keep": 1}
    override(config, {key: str(value) for key, value in (settings | last_only).items()})
    return mlm.train(config, workdir).metrics


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.distil", description=__doc__)
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--teacher", default="distilbert/distilbert-base-uncased")
    parser.add_argument(
        "--task-teacher", default="distilbert/distilbert-base-uncased-finetuned-sst-2-english"
    )
    parser.add_argument("--layers", type=int, default=2)
    parser.add_argument("--text-steps", type=int, default=200)
    parser.add_argument("--task-steps", type=int, default=200)
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    parser.add_argument("--workdir", type=Path, default=Path("runs/distil"))
    arguments = parser.parse_args()
    process.keep_freed_memory()
    process.cache_compilations()
    data, root = arguments.data, arguments.workdir

    text = {
        "data.train": data / "text/train-00*",
        "data.valid": data / "text/valid*",
        "data.valid_tokens": 20_000,
    }
    text |= {
        "teacher": arguments.teacher,
        "model.layers": arguments.layers,
        "data.length": 64,
        "train.batch": 8,
    }
    text |= {"train.steps": arguments.text_steps, "train.learning_rate": 2e-4}
    students = {ALONE: root / "alone", TAUGHT: root / "taught"}
    losses = {
        arm: train("distilbert", workdir, text | (UNTAUGHT if arm == ALONE else {}))["valid_masked_loss"]
        for arm, workdir in students.items()
    }

    task = {"data.train": data / "sst2/train.*", "data.valid": data / "sst2/dev.*"}
    task |= {"teacher": arguments.task_teacher, "train.steps": arguments.task_steps}
    print("| On text | Held-out masked loss | On SST-2 | Dev accuracy | Each seed |\n|---|---|---|---|---|")
    for on_text, on_task in ((ALONE, ALONE), (TAUGHT, ALONE), (TAUGHT, TAUGHT)):
        settings = task | {"init": students[on_text]} | (UNTAUGHT if on_task == ALONE else {})
        name, scores = f"{students[on_text].name}-{students[on_task].name}", []
        for seed in arguments.seeds:
            metrics = train("distilbert", root / f"{name}-{seed}", settings | {"seed": seed})
            scores.append(100 * metrics["valid_accuracy"])
        print(
            f"| {on_text} | {losses[on_text]:.3f} | {on_task} | {spread(scores)} "
            f"| {', '.join(f'{score:.1f}' for score in scores)} |"
        )


if __name__ == "__main__":
    main()
