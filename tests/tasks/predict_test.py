import dataclasses
import itertools
import json
import subprocess
from unittest import mock

import numpy as np
from absl.testing import absltest, parameterized

from mlm.errors import UserError
from mlm.inference.pretrained import Pretrained
from tests import task_models, toy_run
from tests.hub.references import torch
from tests.marks import slow

TEXTS = ["a cat", "we went to the old mill by the sea at dawn", "", "no", "dogs bark at 9"]


def peer(kind, *texts):
    _, model, tokenizer = task_models.saved(kind)
    with torch.no_grad():
        return model(**tokenizer(*texts, return_tensors="pt"))


def write(name, text):
    (path := toy_run.scratch() / name).write_text(text)
    return path


def command(verb, kind, *arguments):
    return toy_run.command(verb, f"--model={task_models.saved(kind)[0]}", *arguments)


class RecordsTest(parameterized.TestCase):
    @parameterized.parameters(
        ("lines.txt", "a cat\n\na cat\n  \nno\u2028more\n"),
        ("rows.csv", 'id,text\n1,a cat\n2,\n3,a cat\n4," "\n5,"no\nmore"\n'),
        ("rows.jsonl", "".join(json.dumps({"text": x}) + "\n" for x in ("a cat", "", "a cat", None, "a\nb"))),
    )
    def test_each_has_one_result_though_it_is_empty_a_copy_or_of_several_lines(self, name, content):
        file = write(name, content)
        for kind in ("single", "tag"):
            with mock.patch("mlm.load", return_value=task_models.loaded(kind)):
                result = command("predict", kind, f"--data={file}")
            self.assertLen(lines := result.out.splitlines(), 5, (kind, result.err))
            self.assertEqual(lines[0], lines[2])
        with mock.patch("mlm.load", return_value=task_models.loaded("bare")):
            command("embed", "bare", f"--data={file}", f"--out={file}.npy")
        self.assertLen(np.load(f"{file}.npy"), 5)

    def test_paragraphs_are_refused_and_not_read_as_lines(self):
        with self.assertRaisesRegex(UserError, "documents=paragraph"):
            task_models.loaded("single").predict_file(write("a.txt", "a\nb\n"), documents="paragraph")


class ClassifyTest(parameterized.TestCase):
    @parameterized.parameters(("single", lambda x: x.softmax(0)), ("multiple", torch.sigmoid))
    def test_a_text_gets_transformers_scores_whatever_is_beside_it(self, kind, squash):
        expected = [squash(peer(kind, text).logits[0]).numpy() for text in TEXTS]
        model = task_models.loaded(kind)
        together, alone = list(model.predict(TEXTS * 40)), list(model.predict(TEXTS[:1], length=16))
        scores = [list(each.scores.values()) for each in together + alone]
        np.testing.assert_allclose(scores, expected * 40 + expected[:1], atol=1e-5)

    def test_an_endless_stream_is_answered_as_it_goes(self):
        pairs = itertools.repeat(("a cat", "it sat"))
        first = next(task_models.loaded("number").predict(pairs))
        self.assertAlmostEqual(first.score, peer("number", "a cat", "it sat").logits.item(), delta=1e-5)

    def test_eval_matches_labels_by_name_and_names_an_unseen_one(self):
        found = [each.label for each in task_models.loaded("single").predict(TEXTS[:2])]
        wrong = next(label for label in ("sad", "calm") if label != found[1].lower())
        rows = f"text,label\n{TEXTS[0]},{found[0].upper()}\n{TEXTS[1]},{wrong}\n"
        metrics = json.loads(command("eval", "single", f"--data={write('a.csv', rows)}", "--json").out)
        self.assertEqual((metrics["examples"], metrics["accuracy"]), (2, 0.5))
        refused = command("eval", "single", f"--data={write('b.csv', rows + 'so so,cross')}")
        self.assertEqual(refused.status, 2)
        self.assertRegex(refused.err, r"b.csv, line 4.*'cross'")

    def test_the_command_gives_a_line_for_each_record_and_counts_truncations(self):
        result = command(
            "predict", "single", f"--data={write('a.txt', 'a cat' + chr(10) + 'x' * 90)}", "--json"
        )
        labels = [json.loads(line)["label"] for line in result.out.splitlines()]
        self.assertEqual(
            labels, [each.label for each in task_models.loaded("single").predict(["a cat", "x" * 46])]
        )
        self.assertIn("Truncated 1 of 2 inputs to 48 tokens", result.err)

    @parameterized.parameters(
        ("single", [5], {}, "a text or a pair of texts, not 5"),
        ("answer", ["who"], {}, "a question and a passage"),
        ("single", ["a"], {"lenght": 9}, "did you mean length"),
        ("single", ["a"], {"length": 49}, "beyond the model's 48"),
        ("single", ["a"], {"task": "tag"}, "no tag head"),
        ("bare", ["a"], {}, "not been fine-tuned"),
    )
    def test_mistakes_are_named(self, kind, inputs, options, message):
        with self.assertRaisesRegex(UserError, message):
            list(task_models.loaded(kind).predict(inputs, **options))

    def test_two_arguments_are_a_pair_and_are_never_joined(self):
        result = command("predict", "number", "cat", "sat", "--json")
        self.assertAlmostEqual(
            json.loads(result.out)["score"], peer("number", "cat", "sat").logits.item(), delta=1e-5
        )
        for kind, texts in (("tag", ["a cat", "it sat"]), ("number", ["a", "b", "c"])):
            result = command("predict", kind, *texts)
            self.assertEqual((result.status, result.out), (2, ""))
            self.assertIn(f"there are {len(texts)} arguments", result.err)

    @parameterized.parameters((False, {}), (None, {"finetuning_task": "sst-2"}))
    def test_a_classifier_of_single_texts_refuses_two(self, pair, config):
        loaded = task_models.loaded("single").loaded
        heads = {"classify": dataclasses.replace(loaded.heads["classify"], pair=pair)}
        model = Pretrained(dataclasses.replace(loaded, heads=heads, origin={"config": config}))
        with mock.patch("mlm.load", return_value=model):
            self.assertIn("reads one text at a time", command("predict", "single", "a cat", "it sat").err)

    @slow
    def test_four_devices_count_each_example_once(self):
        rows = "".join(f"{'ab ' * n}cat,{('sad', 'calm', 'glad')[n % 3]}\n" for n in range(13))
        flags = f"--data={write('a.csv', 'text,label' + chr(10) + rows)}", "--json"
        four = "import jax; jax.config.update('jax_num_cpu_devices', 4)"
        out, _ = toy_run.process(
            "eval", f"--model={task_models.saved('single')[0]}", *flags, before=four
        ).communicate()
        expected, metrics = json.loads(command("eval", "single", *flags).out), json.loads(out)
        self.assertAlmostEqual(metrics.pop("loss"), expected.pop("loss"), delta=1e-5)
        self.assertEqual(metrics, expected | {"examples": 13})

    @slow
    def test_standard_input_is_read_without_being_named(self):
        process = toy_run.process(
            "predict", f"--model={task_models.saved('single')[0]}", stdin=subprocess.PIPE
        )
        out, _ = process.communicate("\n".join(TEXTS) + "\n")
        expected = [each.label for each in task_models.loaded("single").predict(TEXTS)]
        self.assertEqual([line.split("\t")[0] for line in out.splitlines()], expected)


class TagTest(absltest.TestCase):
    def test_words_get_their_first_pieces_tags_and_entities_are_slices(self):
        text = "ann,  lee ran to bo"
        (found,) = task_models.loaded("tag").predict([text])
        expected = peer("tag", text).logits[0, [1, 4, 5, 8, 11, 13]].softmax(-1).max(-1)
        self.assertEqual([word.text for word in found.words], ["ann", ",", "lee", "ran", "to", "bo"])
        self.assertEqual(
            [word.label for word in found.words], [task_models.KINDS["tag"][1][n] for n in expected.indices]
        )
        np.testing.assert_allclose([word.score for word in found.words], expected.values, atol=1e-5)
        self.assertNotEmpty(found.entities)
        self.assertTrue(all(text[each.start : each.end] == each.text for each in found.entities))

    def test_a_long_sentence_with_an_invisible_word_keeps_a_tag_for_each(self):
        words = ["ann", "\u200b", *["lee", "ran"] * 40, "bo"]
        model = task_models.loaded("tag")
        (found,) = model.predict([words])
        self.assertEqual([word.text for word in found.words], words)
        tags = ["O"] * 82 + ["B-PER"]
        data = write("a.jsonl", json.dumps({"tokens": words, "tags": tags}))
        metrics = model.evaluate(data)
        self.assertEqual(
            metrics["accuracy"], np.mean([w.label == t for w, t in zip(found.words, tags, strict=True)])
        )
        self.assertIn("recall/PER", metrics)

    def test_entities_are_found_and_scored_in_a_models_own_scheme(self):
        loaded, words = task_models.loaded("tag").loaded, ["ann", "lee", "ran", "to", "bo", "now"]
        for names in (("O", "PER-B", "PER-I"), ("O", "U-PER", "I-PER"), ("O", "PER", "LOC")):
            heads = {"tag": dataclasses.replace(loaded.heads["tag"], labels=names)}
            model = Pretrained(dataclasses.replace(loaded, heads=heads))
            (found,) = model.predict([words])
            starts = {each.start: each.label for each in found.entities}
            tags = [
                f"B-{starts[word.start]}" if word.start in starts else word.label != "O"
                for word in found.words
            ]
            tags = list(
                itertools.accumulate(tags, lambda a, b: f"I{a[1:]}" if b is True else b or "O", initial="O")
            )
            metrics = model.evaluate(write("a.jsonl", json.dumps({"tokens": words, "tags": tags[1:]})))
            self.assertEqual(metrics["f1"], 1, names)


class AnswerTest(absltest.TestCase):
    def test_the_answer_is_the_best_short_span_of_the_passage(self):
        question, passage = "who", "it  was bo  lee at 9"
        logits = peer("answer", question, passage)
        starts, ends = logits.start_logits[0], logits.end_logits[0]
        places = [at for at, letter in enumerate(passage) if letter != " "]
        spans = [(a, b) for a in range(len(places)) for b in range(a, min(a + 4, len(places)))]
        first, last = max(spans, key=lambda span: starts[5 + span[0]] + ends[5 + span[1]])
        (reply,) = task_models.loaded("answer").predict([(question, passage)], max_tokens=4)
        self.assertEqual((reply.start, reply.end), (places[first], places[last] + 1))
        self.assertEqual(reply.answer, passage[reply.start : reply.end])
        rng = starts.softmax(0)[5 + first] * ends.softmax(0)[5 + last]
        self.assertAlmostEqual(reply.score, rng.item(), delta=1e-5)

    def test_long_and_empty_passages_are_answered(self):
        long, empty = task_models.loaded("answer").predict([("who", passage := "ab  cd " * 99), ("who", " ")])
        self.assertEqual(long.answer, passage[long.start : long.end])
        self.assertNotEmpty(long.answer)
        self.assertEqual(empty.answer, "")


class EmbedTest(absltest.TestCase):
    def test_a_vector_is_the_mean_of_its_own_tokens_whatever_is_beside_it(self):
        means = torch.stack([peer("bare", text).last_hidden_state[0].mean(0) for text in TEXTS])
        model = task_models.loaded("bare")
        np.testing.assert_allclose(model.embed(TEXTS), torch.nn.functional.normalize(means), atol=1e-5)
        nested = torch.nn.functional.normalize(means[:1, :4])
        np.testing.assert_allclose(model.embed(TEXTS[:1], size=4), nested, atol=1e-5)
        self.assertEqual(model.embed([]).shape, (0, 16))

    def test_predict_gives_a_cosine_for_every_pair_whatever_its_label(self):
        model = task_models.loaded("bare")
        cosines = (model.embed(["a cat", "no"]) * model.embed(["a pet", "the sea"])).sum(axis=1)
        nli = "premise,hypothesis,label\na cat,a pet,neutral\nno,the sea,entailment\n"
        for file in (write("a.csv", nli), write("a.txt", "a cat\ta pet\nno\tthe sea\n")):
            found = [each.score for each in model.predict_file(file, task="embed")]
            np.testing.assert_allclose(found, cosines, atol=1e-5)


if __name__ == "__main__":
    absltest.main()
