import json
import shutil

import numpy as np
from absl.testing import absltest, parameterized

import mlm
from mlm.text.readers.examples import Related
from mlm.training.experiment import Experiment
from tests import task_models, toy_run
from tests.hub.references import torch
from tests.marks import needs_module

QUERIES, DOCUMENTS = ["a cat", "the sea", "red"], ["a pet", "salt water and sand", ""]
PROMPTS = {"query": "ask ", "document": "it says "}


def saved(prompts, default=None, similarity="cosine", **pooling):
    directory = shutil.copytree(task_models.saved("bare")[0], toy_run.scratch() / "model")
    (directory / "pool").mkdir()
    for name, settings in {
        "modules.json": [
            {"idx": n, "name": str(n), "path": path, "type": f"sentence_transformers.models.{kind}"}
            for n, (path, kind) in enumerate([("", "Transformer"), ("pool", "Pooling")])
        ],
        "pool/config.json": {"word_embedding_dimension": 16, "pooling_mode": "mean"} | pooling,
        "config_sentence_transformers.json": {
            "prompts": prompts,
            "default_prompt_name": default,
            "similarity_fn_name": similarity,
        },
    }.items():
        (directory / name).write_text(json.dumps(settings))
    return directory


def peer(directory):
    library = needs_module("sentence_transformers")
    return library.SentenceTransformer(str(directory), device="cpu", local_files_only=True)


def collection(queries, documents, relevance):
    (folder := toy_run.scratch()).joinpath("qrels").mkdir()
    for name, texts in (("queries", queries), ("corpus", documents)):
        lines = (json.dumps({"_id": key, "text": text}) + "\n" for key, text in texts.items())
        (folder / f"{name}.jsonl").write_text("".join(lines))
    rows = (f"{q}\t{d}\t{grade}\n" for q, grades in relevance.items() for d, grade in grades.items())
    (folder / "qrels/test.tsv").write_text("query-id\tcorpus-id\tscore\n" + "".join(rows))
    return folder


class PromptsTest(parameterized.TestCase):
    @parameterized.parameters(
        (PROMPTS, None, "query", "document", {}),
        ({"query": "ask ", "document": "", "passage": "p "}, None, "query", "passage", {}),
        ({"corpus": "c "}, None, "query", "corpus", {}),
        ({"query": "ask "}, "query", "query", "document", {}),
        ({"query": "", "document": "", "sts": "s "}, "sts", None, None, {}),
        (PROMPTS, None, "query", "document", {"include_prompt": False}),
        ({"query": "ask "}, None, "query", "document", {"include_prompt": False, "pooling_mode": "cls"}),
    )
    def test_vectors_are_those_of_sentence_transformers(self, prompts, default, query, document, pooling):
        ours, theirs = mlm.load(directory := saved(prompts, default, **pooling)), peer(directory)
        expected = [theirs.encode(QUERIES, prompt_name=query), theirs.encode(DOCUMENTS, prompt_name=document)]
        np.testing.assert_allclose(
            [ours.embed(QUERIES, query=True), ours.embed(DOCUMENTS)], expected, atol=1e-5
        )
        ours.export(out := toy_run.scratch())
        self.assertEqual(mlm.load(out).loaded.heads, ours.loaded.heads)
        again = peer(out)
        np.testing.assert_allclose(
            [again.encode_query(QUERIES), again.encode_document(DOCUMENTS)], expected, atol=1e-5
        )

    def test_search_the_tower_and_onnx_use_both(self):
        needs_module("onnxruntime")
        ours, theirs = mlm.load(directory := saved(PROMPTS, similarity="dot")), peer(directory)
        documents = theirs.encode_document(DOCUMENTS)
        scores = theirs.similarity(theirs.encode_query(QUERIES[:1]), documents)[0]
        (file := toy_run.scratch() / "corpus.txt").write_text("".join(f"{text}\n" for text in DOCUMENTS))
        (hits,) = ours.index(file).search(QUERIES[:1])
        np.testing.assert_allclose([hit.score for hit in hits], sorted(scores, reverse=True), atol=1e-4)
        tokens, _ = mlm.TextTower(directory).tokenize(DOCUMENTS[:1])
        expected = theirs.tokenizer(PROMPTS["document"] + DOCUMENTS[0]).input_ids
        self.assertEqual(tokens[0, : len(expected)].tolist(), expected)
        ours.export(out := toy_run.scratch(), format="onnx")
        np.testing.assert_allclose(mlm.load(out).embed(DOCUMENTS), documents, atol=1e-5)
        self.assertEqual(json.loads((out / "export.json").read_text())["document_prefix"], "it says ")

    def test_a_run_and_a_student_keep_both(self):
        rows = "".join(f"cat {n},pet {n}\n" for n in range(8))
        (file := toy_run.scratch() / "pairs.csv").write_text(f"query,positive\n{rows}")
        (valid := file.with_name("other.csv")).write_text("query,positive\nox,cow\nsea,salt\n")
        directory, config = saved(PROMPTS), mlm.load_config("embed")
        config.data.train, config.data.valid, config.teacher = str(file), str(valid), str(directory)
        config.train.batch = 4
        student = Experiment.of(config).heads["embed"]
        config.teacher, config.init = "", str(directory)
        for head in (student, Experiment.of(config).heads["embed"]):
            self.assertEqual({"query": head.prefix, "document": head.document_prefix}, PROMPTS)

    def test_what_changes_no_vector_leaves_earlier_indexes_and_runs_valid(self):
        models = [mlm.load(each) for each in (saved({}), saved({}, similarity="dot", include_prompt=False))]
        self.assertEqual(*(model.loaded.fingerprint for model in models))
        (file := toy_run.scratch() / "corpus.txt").write_text("a cat\n")
        old = models[0].index(file, file.with_suffix(".index"))
        self.assertEqual(*(list(each.search(["ox"])) for each in (old, models[1].index(path=old.path))))
        ((hit,),) = models[1].index(file, old.path).search(["ox"])
        self.assertAlmostEqual(hit.score, np.dot(*models[1].embed(["ox", "a cat"])), places=4)

    @parameterized.parameters("cosine", "dot")
    def test_a_pair_is_a_query_and_a_document_compared_as_the_model_asks(self, similarity):
        ours, theirs = mlm.load(directory := saved(PROMPTS, similarity=similarity)), peer(directory)
        expected = theirs.similarity_pairwise(theirs.encode_query(QUERIES), theirs.encode_document(DOCUMENTS))
        found = [each.score for each in ours.predict(zip(QUERIES, DOCUMENTS, strict=True))]
        np.testing.assert_allclose(found, expected, atol=1e-4)

    def test_training_sees_the_same_vectors(self):
        loaded = mlm.load(directory := saved(PROMPTS, include_prompt=False)).loaded
        negatives, task, theirs = ["a car", "ox", "tea"], task_models.task_of(loaded), peer(directory)
        examples = [Related(*each[:2], each[2:]) for each in zip(QUERIES, DOCUMENTS, negatives, strict=True)]
        vectors = [theirs.encode_query(QUERIES), *map(theirs.encode_document, (DOCUMENTS, negatives))]
        loss = needs_module("sentence_transformers.sentence_transformer.losses").MultipleNegativesRankingLoss
        expected = loss(None).compute_loss_from_embeddings(list(map(torch.tensor, vectors)), None)
        found, _ = task_models.loss_and_gradient(task, loaded, task_models.packed(task, examples))
        self.assertAlmostEqual(found, expected.item(), delta=1e-4)

    def test_what_would_give_other_numbers_is_refused(self):
        directory = saved(PROMPTS, similarity="manhattan", include_prompt=False)
        with self.assertRaisesRegex(mlm.UserError, "include_prompt.*--format=hf"):
            mlm.load(directory).export(toy_run.scratch(), format="onnx")
        with self.assertRaisesRegex(mlm.UserError, "include_prompt"):
            mlm.TextTower(directory)
        with self.assertRaisesRegex(mlm.UserError, "compared by manhattan"):
            list(mlm.load(directory).predict([("a", "b")]))


class RankingTest(parameterized.TestCase):
    @parameterized.parameters("cosine", "dot")
    def test_a_collection_is_scored_by_trec_eval_without_each_querys_own_document(self, similarity):
        trec, random = needs_module("pytrec_eval"), np.random.default_rng(0)
        documents = {f"d{n}": "".join(random.choice(list("abcdefgh"), 6)) for n in range(110)}
        queries = {name: documents[name] for name in list(documents)[:5]}
        ours, theirs = mlm.load(directory := saved({"query": "a "}, similarity=similarity)), peer(directory)
        vectors = (
            theirs.encode_query(list(queries.values())),
            theirs.encode_document(list(documents.values())),
        )
        run = {
            query: {name: score for name, score in zip(documents, row, strict=True) if name != query}
            for query, row in zip(queries, theirs.similarity(*vectors).tolist(), strict=True)
        }
        ranked = {query: sorted(scores, key=scores.get, reverse=True) for query, scores in run.items()}
        relevance = {query: {names[1]: 1, names[9]: 2, names[99]: 1} for query, names in ranked.items()}
        names = {"ndcg_at_10": "ndcg_cut_10", "recall_at_10": "recall_10", "recall_at_100": "recall_100"}
        expected = trec.RelevanceEvaluator(relevance, set(names.values())).evaluate(run).values()
        found = ours.evaluate(collection(queries, documents, relevance))
        for name, measure in names.items():
            self.assertAlmostEqual(found[name], np.mean([each[measure] for each in expected]), msg=name)

    def test_an_answer_that_only_shares_its_querys_number_is_kept(self):
        folder = collection({"1": "a cat"}, {"1": "the cat"}, {"1": {"1": 1}})
        self.assertEqual(task_models.loaded("bare").evaluate(folder)["ndcg_at_10"], 1)

    def test_in_a_file_of_pairs_a_query_may_be_its_own_positive(self):
        (file := toy_run.scratch() / "pairs.csv").write_text("query,positive\ncat,cat\nsea,sea\n")
        self.assertEqual(task_models.loaded("bare").evaluate(file, task="embed")["ndcg_at_10"], 1)


if __name__ == "__main__":
    absltest.main()
