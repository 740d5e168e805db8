"""Very small random models with a task's head, each as transformers has it and as it is imported."""

import functools
import string

import jax
import numpy as np

import mlm
from mlm.inference.opening import Use, open_predictor
from mlm.models.model import ModelDef
from mlm.pipeline.items import lay_out, shape_needed, spread
from mlm.text.readers.examples import Reading
from tests import toy_run
from tests.hub.references import torch, transformers

LENGTH = 48
CHARACTERS = string.ascii_lowercase + string.digits
PIECES = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *CHARACTERS, *".,?", *(f"##{c}" for c in CHARACTERS)]
KINDS = {
    "single": ("ForSequenceClassification", ["Sad", "Calm", "Glad"], "single_label_classification"),
    "multiple": ("ForSequenceClassification", ["red", "green", "blue"], "multi_label_classification"),
    "number": ("ForSequenceClassification", ["score"], "regression"),
    "tag": ("ForTokenClassification", ["O", "B-PER", "I-PER"], None),
    "answer": ("ForQuestionAnswering", ["start", "end"], None),
    "bare": ("Model", ["a", "b"], None),
}


@functools.cache
def saved(kind):
    """The directory, the PyTorch model and its tokenizer. Every character is a piece."""
    task, labels, problem = KINDS[kind]
    config = transformers.BertConfig(
        vocab_size=len(PIECES),
        hidden_size=16,
        num_hidden_layers=1,
        num_attention_heads=2,
        intermediate_size=24,
        max_position_embeddings=LENGTH,
        initializer_range=0.3,
        id2label=dict(enumerate(labels)),
        problem_type=problem,
    )
    torch.manual_seed(0)
    model = getattr(transformers, f"Bert{task}")(config).eval()
    tokenizer = transformers.BertTokenizer(vocab={piece: number for number, piece in enumerate(PIECES)})
    for part in (model, tokenizer):
        part.save_pretrained(directory := _directory(kind))
    return directory, model, tokenizer


@functools.cache
def _directory(_):
    return toy_run.scratch()


@functools.cache
def loaded(kind):
    return mlm.load(saved(kind)[0])


def task_of(loaded, **use):
    task = open_predictor(loaded, Use(**use), Reading(), "float32").task
    task.config.train.batch = 4
    return task


def packed(task, examples, rows=1):
    items = [item for unit in task.units(examples) for item in unit]
    arrangement = spread([len(item.tokens) for item in items], LENGTH, rows)
    shape = shape_needed(items, arrangement, LENGTH)
    return lay_out(items, arrangement, shape._replace(slots=shape.slots + 1), task.tokenizer.special.pad)


def loss_and_gradient(task, loaded, batch):
    model_def = ModelDef.of(loaded.architecture, {task.head: task.spec})

    def loss(weights, batch):
        total, count = task.terms(model_def.bind(weights), batch, None)["loss"]
        return total / count

    value, gradients = jax.jit(jax.value_and_grad(loss))(loaded.weights, batch)
    return float(value), np.asarray(gradients["encoder.embeddings.tokens.embedding"])
