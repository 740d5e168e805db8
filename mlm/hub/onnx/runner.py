"""Runs the model in this folder, with only onnxruntime, tokenizers and numpy.

    python run.py 'A text.' ['A second text, or the passage for a question.']
    python run.py < lines.txt    # An input on each line, with a tab between two texts.

Each result is a line of JSON. From Python: `Model(folder).predict(text)` and `.embed(text)`.
"""

import argparse
import json
import os
import re
import sys
import unicodedata
from collections.abc import Sequence
from pathlib import Path
from typing import Any

os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")  # Or ONNX Runtime reports its use to Microsoft.

import numpy as np
import onnxruntime
import tokenizers


class Model:
    def __init__(self, folder: str | os.PathLike[str] = Path(__file__).parent) -> None:
        self.about = about = json.loads(Path(folder, "export.json").read_bytes())
        self.rules, self.labels = about["runner"], about["labels"]
        self.session = onnxruntime.InferenceSession(
            Path(folder, "model.onnx"), providers=["CPUExecutionProvider"]
        )
        self.tokenizer = tokenizers.Tokenizer.from_file(str(Path(folder, "tokenizer.json")))
        self.tokenizer.encode_special_tokens = True  # A "[SEP]" in a text stays text...
        if pattern := self.rules["cut_controls"]:  # ...for which a unigram model needs it cut.
            cut = tokenizers.pre_tokenizers.Split(tokenizers.Regex(pattern), "merged_with_previous")
            steps = [step for step in (self.tokenizer.pre_tokenizer, cut) if step is not None]
            self.tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Sequence(steps)
        self.room = about["max_length"] - len(self.rules["opening"]) - 1

    def predict(self, text: str, second: str | None = None) -> dict[str, Any]:
        """A label, the entities, the answer to a question from its passage, or else the text's vector."""
        head = self.about["head"]
        if (second is None and head == "answer") or (
            second is not None and head not in ("answer", "classify")
        ):
            raise ValueError(f"this model reads {'one text' if second else 'a question and a passage'}.")
        if head == "classify":
            return self._classify(text, second)
        if head == "answer":
            return self._answer(text, second or "")
        return self._tag(text) if head == "tag" else {"vector": self.embed(text).tolist()}

    def embed(self, text: str, query: bool = False) -> np.ndarray:
        """The vector of a document, or of a `query`."""
        if self.about["head"] in ("classify", "tag", "answer"):
            raise ValueError("this model gives no vectors; export it with --task=embed.")
        ids, _ = self._encode(self.about["prefix" if query else "document_prefix"] + text)
        return self._run(["sentence_embedding"], ids[: self.room])[0]

    def _encode(self, text: str) -> tuple[list[int], list[tuple[int, int]]]:
        row = self.tokenizer.encode(text, add_special_tokens=False)
        return row.ids, [(b - (len(text[a:b].lstrip()) or b - a), b) for a, b in row.offsets]

    def _run(self, outputs: list[str], first: list[int], second: list[int] | None = None) -> np.ndarray:
        end = self.rules["end"]
        one = self.rules["opening"] + first + [end] * (1 if second is None else self.rules["separators"])
        two = [] if second is None else [*second, end]
        offered = {"input_ids": one + two, "token_type_ids": [0] * len(one) + [1] * len(two)}
        offered["attention_mask"] = [1] * len(one + two)
        inputs = {each.name: np.array([offered[each.name]], np.int64) for each in self.session.get_inputs()}
        return np.concatenate(self.session.run(outputs, inputs))

    def _classify(self, text: str, second: str | None) -> dict[str, Any]:
        ids, other, room = self._encode(self.about["prefix"] + text)[0], None, self.room
        if second is not None:  # The longer text loses its end.
            other, room = self._encode(second)[0], room - self.rules["separators"]
            kept = min(len(ids), max(room - len(other), (room + (len(ids) > len(other))) // 2))
            other, room = other[: room - kept], kept
        logits = self._run(["logits"], ids[:room], other)[0].astype(np.float64)
        activation = "sigmoid" if self.rules["multi_label"] else self.about["score_activation"]
        plain = logits if len(logits) == 1 else _softmax(logits)
        values = {"sigmoid": np.exp(-np.logaddexp(0, -logits)), "tanh": np.tanh(logits)}.get(
            activation, plain
        )
        if len(logits) == 1 and not self.rules["multi_label"]:
            return {"score": float(values[0])}
        scores = dict(zip(self.labels, values.tolist(), strict=True))
        ranked = sorted(scores, key=lambda label: -scores[label])
        if self.rules["multi_label"]:
            return {"labels": [label for label in ranked if scores[label] > 0.5], "scores": scores}
        return {"label": ranked[0], "score": scores[ranked[0]], "scores": scores}

    def _windows(self, size: int, room: int) -> list[slice]:
        stride = self.rules["stride"]
        return [slice(at, min(at + room, size)) for at in range(0, max(size - room, 0) + stride, stride)]

    def _tag(self, text: str) -> dict[str, Any]:
        """A word takes the tag of its first token, from the window in which that has the most context."""
        words = [word.span() for word in re.finditer(r"[wmj]+|s(?:js|[mj])*", "".join(map(_kind, text)))]
        (pieces, offsets), ids, firsts, taken = self._encode(text), list[int](), [], 0
        for start, end in words:
            while taken < len(pieces) and offsets[taken][0] < start:
                ids.append(pieces[taken])
                taken += 1
            firsts.append(len(ids))
            if taken == len(pieces) or offsets[taken][0] >= end:
                ids.append(self.rules["unknown"])
        ids += pieces[taken:]
        logits, stop = np.zeros((len(ids), len(self.labels))), 0
        for window in self._windows(len(ids), self.room):
            found = self._run(["logits"], ids[window])[0, len(self.rules["opening"]) : -1]
            own = (stop + window.start + 1) // 2
            logits[own : window.stop], stop = found[own - window.start :], window.stop
        chances = _softmax(logits[firsts])
        tags, scores = chances.argmax(axis=1).tolist(), chances.max(axis=1)

        def span(label: str, first: int, after: int) -> dict[str, Any]:
            start, end, score = words[first][0], words[after - 1][1], float(scores[first:after].mean())
            return {"text": text[start:end], "start": start, "end": end, "label": label, "score": score}

        entities, is_open = list[list[Any]](), ""
        for at, (letter, kind) in enumerate(self.rules["roles"][tag] for tag in tags):
            if letter in "IE?" and kind == is_open:
                entities[-1][2] = at + 1
            elif letter != "O":
                entities.append([kind, at, at + 1])
            is_open = kind if letter in "BI?" else ""
        tagged = [span(self.labels[tag], at, at + 1) for at, tag in enumerate(tags)]
        return {"text": text, "words": tagged, "entities": [span(*each) for each in entities]}

    def _answer(self, question: str, passage: str) -> dict[str, Any]:
        """The best span of any window; or none, if the model may abstain and every window prefers that."""
        asked = self._encode(self.about["prefix"] + question.strip())[0][: self.rules["question_length"]]
        (ids, offsets), before = self._encode(passage), len(asked) + self.rules["separators"]
        at, spans, nothing = len(self.rules["opening"]) + before, [], []
        for window in self._windows(len(ids), self.room - before):
            logits = self._run(["start_logits", "end_logits"], asked, ids[window])
            (starts, ends), chances, own = logits[:, at:-1], _softmax(logits), offsets[window]
            nothing.append((logits[:, 0].sum(), 0, 0, chances[0, 0] * chances[1, 0]))
            if own:
                sums = np.tril(np.triu(np.ones((len(own),) * 2, bool)), self.rules["answer_length"] - 1)
                a, b = divmod(int(np.where(sums, starts[:, None] + ends, -np.inf).argmax()), len(own))
                spans.append(
                    (starts[a] + ends[b], own[a][0], own[b][1], chances[0, at + a] * chances[1, at + b])
                )
        choices = spans + [min(nothing)] * (self.rules["abstains"] or not spans)
        _, start, end, score = max(choices, key=lambda span: span[0])
        return {"answer": passage[start:end], "start": start, "end": end, "score": float(score)}


def _softmax(logits: np.ndarray) -> np.ndarray:
    odds = np.exp(logits - logits.max(axis=-1, keepdims=True), dtype=np.float64)
    return odds / odds.sum(axis=-1, keepdims=True)


def _kind(character: str) -> str:
    """A space, or else w: part of a word, s: stands alone, m: marks what precedes it, j: the joiner."""
    category, name = unicodedata.category(character), unicodedata.name(character, "")
    if character.isspace() or category == "Cc" or name == "ZERO WIDTH SPACE":
        return " "
    if category[0] == "M" or category == "Cf" or name.startswith("EMOJI MODIFIER"):
        return "j" if name == "ZERO WIDTH JOINER" else "m"
    is_unspaced = name.startswith(("CJK ", "HIRAGANA", "KATAKANA", "HALFWIDTH KATAKANA"))
    return "s" if category[0] in "PS" or is_unspaced else "w"


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("text", nargs="*", help="one input: a text, or two")
    parser.add_argument("--query", action="store_true", help="embed the texts as queries")
    asked, model = parser.parse_args(arguments), Model()
    if len(asked.text) > 2:
        parser.error("put each text in quotes, and give several inputs as lines of standard input.")
    lines = (line.decode("utf-8-sig").rstrip("\r\n") for line in sys.stdin.buffer)
    try:
        for texts in [asked.text] if asked.text else (x.split("\t", int(model.rules["pair"])) for x in lines):
            found = (
                {"vector": model.embed(texts[0], query=True).tolist()}
                if asked.query
                else model.predict(*texts)
            )
            print(json.dumps(found), flush=True)
    except ValueError as error:
        parser.error(str(error))


if __name__ == "__main__":
    main()
