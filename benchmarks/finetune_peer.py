"""The peer in `benchmarks.finetune`: one fine-tuning run by transformers' `Trainer`, as its examples do it.

    python -m benchmarks.finetune_peer JOB.json

The job has the settings and names the examples, which come ready parsed. Nothing of ours is imported, so
that the process is timed for transformers' work alone.
"""

import json
import re
import sys
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers

from benchmarks.finetune_scores import score

IGNORED = -100

Job = dict[str, Any]
Examples = list[dict[str, Any]]


def encode(job: Job, tokenizer: Any, examples: Examples) -> Examples:
    """Unpadded rows. A word's tag goes on its first piece."""
    columns = list(map(list, zip(*(example["texts"] for example in examples), strict=True)))
    tags = job["kind"] == "tags"
    encoded = tokenizer(*columns, truncation=True, max_length=job["length"], is_split_into_words=tags)
    rows = [dict(zip(encoded, values, strict=True)) for values in zip(*encoded.values(), strict=True)]
    for index, (row, example) in enumerate(zip(rows, examples, strict=True)):
        row["labels"] = example["label"]
        if tags:
            words = encoded.word_ids(index)
            row["labels"] = [
                IGNORED if word in (None, before) else example["label"][word]
                for before, word in zip([None, *words], words, strict=False)
            ]
    return rows


def decode(job: Job, logits: np.ndarray, labels: np.ndarray, examples: Examples) -> list[Any]:
    if job["kind"] == "number":
        return logits.ravel().tolist()
    best = logits.argmax(axis=-1)
    if job["kind"] == "class":
        return best.tolist()
    # Words beyond the length get the first tag, O.
    return [
        [*row[known != IGNORED].tolist(), *[0] * (len(example["label"]) - (known != IGNORED).sum())]
        for row, known, example in zip(best, labels, examples, strict=True)
    ]


def parameter_groups(job: Job, model: Any) -> list[dict[str, Any]]:
    """Each layer's rate, and no decay of biases or norms. BERT's pooler counts as part of the head."""
    groups: dict[tuple[float, bool], list[torch.nn.Parameter]] = {}
    for name, parameter in model.named_parameters():
        layer = re.search(r"\.layer\.(\d+)\.", name)
        part = layer[1] if layer else "embeddings" if ".embeddings." in name else "head"
        groups.setdefault((job["rates"][part], parameter.ndim > 1), []).append(parameter)
    return [
        {"params": parameters, "lr": rate, "weight_decay": job["weight_decay"] * decays}
        for (rate, decays), parameters in groups.items()
    ]


def main() -> None:
    job = json.loads(Path(sys.argv[1]).read_text())
    train, dev = (json.loads(Path(job[split]).read_text()) for split in ("train", "dev"))
    transformers.set_seed(job["seed"])
    tags = job["kind"] == "tags"
    auto = (
        transformers.AutoModelForTokenClassification
        if tags
        else transformers.AutoModelForSequenceClassification
    )
    tokenizer = transformers.AutoTokenizer.from_pretrained(job["model"])
    model = auto.from_pretrained(
        job["model"],
        num_labels=len(job["names"]),
        hidden_dropout_prob=job["dropout"],
        attention_probs_dropout_prob=job["attention_dropout"],
    )
    measured: dict[float, list[Any]] = {}

    def measure(outputs: Any) -> dict[str, float]:
        predicted = decode(job, outputs.predictions, outputs.label_ids, dev)
        figure = score(job["kind"], job["names"], [example["label"] for example in dev], predicted)[
            job["best_by"]
        ]
        measured.setdefault(figure, predicted)
        return {"score": figure}

    arguments = transformers.TrainingArguments(
        output_dir=job["workdir"],
        seed=job["seed"],
        max_steps=job["steps"],
        warmup_steps=job["warmup_steps"],
        per_device_train_batch_size=job["batch"],
        per_device_eval_batch_size=job["batch"],
        max_grad_norm=job["clip"],
        bf16=job["bf16"],
        use_cpu=not torch.cuda.is_available(),
        eval_on_start=True,
        eval_strategy="steps",
        eval_steps=job["save_every"],
        save_strategy="steps",
        save_steps=job["save_every"],
        save_total_limit=job["keep"],
        load_best_model_at_end=True,
        metric_for_best_model="score",
        report_to="none",
        disable_tqdm=True,
    )
    collate = (
        transformers.DataCollatorForTokenClassification if tags else transformers.DataCollatorWithPadding
    )
    optimizer = torch.optim.AdamW(
        parameter_groups(job, model), betas=job["betas"], eps=job["epsilon"], fused=True
    )
    trainer = transformers.Trainer(
        model,
        arguments,
        data_collator=collate(tokenizer),
        train_dataset=encode(job, tokenizer, train),
        eval_dataset=encode(job, tokenizer, dev),
        compute_metrics=measure,
        optimizers=(optimizer, None),
    )
    trainer.train()
    Path(job["predictions"]).write_text(json.dumps(measured[trainer.state.best_metric]))


if __name__ == "__main__":
    main()
