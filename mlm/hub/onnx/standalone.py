"""What lets an ONNX export run without mlm: the runner, and a page that says how."""

import shutil
from pathlib import Path

RUNNER = "run.py"

_GIVES = {
    "classify": (
        "'A text.'",
        "`label`, its probability as `score`, and all `scores`; or `labels`, or one `score`",
    ),
    "tag": ("'Ada Lovelace lived in London.'", "the `words` and the `entities`, each with `start` and `end`"),
    "answer": ("'Who wrote it?' 'Ada wrote it.'", "the `answer`, its `start` and `end`, and its `score`"),
}
_README = """# ONNX export

    pip install onnxruntime tokenizers numpy
    python {runner} {example}
    python {runner} < lines.txt

Each input gives a line of JSON with {gives}.
In a file, a tab parts two texts.{note} From Python, with this folder on the path:

```python
from run import Model

print(Model().predict({arguments}))
```

| File | Holds |
| --- | --- |
| `model.onnx` | the graph, from `input_ids`, `attention_mask` and any `token_type_ids` to {outputs} |
| `tokenizer.json` | the tokenizer |
| `export.json` | the labels, the prefixes and the length: {length:,} tokens |
| `{runner}` | the steps before and after the graph, for one input at a time |
"""


def write_runner(directory: Path, head: str, outputs: list[str], length: int) -> None:
    """The page holds no text of the user's, such as labels, so there is nothing to escape."""
    shutil.copyfile(Path(__file__).with_name("runner.py"), directory / RUNNER)
    example, gives = _GIVES.get(head, ("'A text.'", "the text's `vector`"))
    page = _README.format(
        runner=RUNNER,
        example=example,
        gives=gives,
        note="" if head in _GIVES else " `--query` embeds queries.",
        arguments=example.replace("' '", "', '"),
        outputs=" and ".join(f"`{name}`" for name in outputs),
        length=length,
    )
    (directory / "README.md").write_text(page, encoding="utf-8")
