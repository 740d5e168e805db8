import json
import random

from absl.testing import absltest, parameterized
from seqeval.metrics.sequence_labeling import get_entities

from mlm.errors import UserError
from mlm.tasks.labels import Labels
from mlm.tasks.tag.data import read_tagged
from mlm.text.readers.examples import Reading
from tests.shared_data import shared
from tests.task_files import SAMPLES, FileTest, jsonl, tsv

WORDS, TAGS = ["#", "New", "York"], ["O", "B-LOC", "I-LOC"]
CONLLU = tsv(
    "# any comment",
    "1-2|don't|_|_|_|_|_|_|_|_",
    "1|do|do|AUX|VBP|_|0|root|_|_",
    "2|n't|not|PART|RB|_|1|advmod|_|_",
    "2.1|go|go|VERB|VB|_|_|_|_|_",
)
VALUE = {"start": 2, "end": 10, "text": "New York", "labels": ["LOC"]}
PRODIGY = {
    "text": "# New York",
    "tokens": [{"text": word} for word in WORDS],
    "spans": [{"start": 2, "end": 10, "label": "LOC"}],
    "answer": "accept",
}


def label_studio(*values):
    annotations = [{"result": [{"type": "labels", "value": value}]} for value in values]
    return {"id": 1, "data": {"text": "# New York"}, "annotations": annotations}


def spans(*found):
    return jsonl({"text": "New Yorkers", "label": found})


def read(source, *, labelled=True, **settings):
    examples = read_tagged(str(source), Reading(**settings), labelled=labelled)
    return [([text[start:end] for start, end in words], tags) for text, words, tags, *_ in examples]


def columns(*sentences):
    return "\n".join("".join(f"w {tag}\n" for tag in tags.split()) for tags in sentences)


def spell(pieces, scheme):
    """The tags for runs of words, each a length and an entity's type or None."""
    tags, before = [], None
    for length, name in pieces:
        prefixes = ["I" if scheme == "IOB1" and name != before else "B", *"I" * (length - 1)]
        if scheme in ("BIOES", "BILOU"):
            last, unit = "ES" if scheme == "BIOES" else "LU"
            prefixes[-1] = last if length > 1 else unit
        tags += [f"{prefix}-{name}" if name else "O" for prefix in prefixes]
        before = name
    return tags


class TaggedTest(FileTest):
    @parameterized.parameters(
        ("eng.train", "-DOCSTART- -X- O\n\n# SYM O\nNew NNP I-LOC\nYork NNP I-LOC\n\n\n"),
        ("a.conll", "\ufeff# id = 1\r\n#  O \r\nNew  B-LOC\r\nYork  E-LOC"),
        ("a.conll", "# from the news\n1 # SYM O\n2 New NNP LOC_B\n3 York NNP LOC_I\n"),
        ("a.tsv", tsv("#|a source", "1|#|O", "2|New|B_LOC", "3| |O", "4|York|I_LOC")),
        ("a.conll", "# O\n  O\nNew B-LOC\n\u3000 O\nYork I-LOC\n"),
        ("a.csv", "Sentence #,Word,POS,Tag\nSentence: 1,#,SYM,O\n,New,NNP,B-LOC\n,York,NNP,I-LOC\n"),
        ("a.jsonl", jsonl({"tokens": [*WORDS, " "], "tags": [*TAGS, "O"]})),
        ("a.jsonl", jsonl({"id": 1, "text": "#New York", "label": [[1, 9, "LOC"]]})),
        (
            "a.jsonl",
            jsonl(
                {"text": "# New York", "entities": [{"start_offset": 1, "end_offset": 10, "label": "LOC"}]}
            ),
        ),
        ("a.jsonl", jsonl(PRODIGY | {"answer": "reject"}, PRODIGY)),
        ("a.json", json.dumps([label_studio(), label_studio(VALUE)])),
        ("a.json", json.dumps([{"text": "# New York", "label": [VALUE]}, {"text": "Not done"}])),
        ("a.jsonl", jsonl({"text": "# New York", "label": [], "entities": [[2, 10, "LOC"]]})),
        ("a.jsonl", jsonl({"text": "# New York", "tags": "news", "annotations": [[2, 10, "LOC"]]})),
        ("a.jsonl", jsonl({"tokens": WORDS, "tags": TAGS, "spans": [[1, 3, "LOC"]]})),
        ("a.jsonl", jsonl(PRODIGY | {"spans": [VALUE, {"start": 0, "end": 1, "answer": "reject"}]})),
        ("a.csv", 'annotation_id,text,label\n,Not done,\n4,# New York,"[[2, 10, ""LOC""]]"\n'),
        ("a.bio", tsv("O|#", "B-LOC|New", "I-LOC|York")),
        ("a.conll", tsv("form|upos", "#|O", "New|B-LOC", "York|I-LOC")),
        ("a.tsv", tsv("Word|Tag", "#|O", "New|B-LOC", "York|I-LOC")),
        ("a.tsv", tsv("tokens|tags", "# New York|O B-LOC I-LOC")),
        ("a.jsonl", jsonl({"id": "0", "tokens": WORDS, "pos_tags": [1, 2, 2], "ner_tags": TAGS})),
        ("a.json", json.dumps([{"words": WORDS, "labels": TAGS}], indent=2)),
        ("a.csv", f'tokens,tags\n"{WORDS}","{TAGS}"\n'),
        ("a.csv", "tokens,tags\n['#' 'New' 'York'],['O' 'B-LOC' 'I-LOC']\n"),
    )
    def test_formats_agree(self, name, content):
        self.assertEqual(read(self.write(name, content)), [(WORDS, TAGS)])

    @parameterized.parameters("IOB1", "IOB2", "BIOES", "BILOU")
    def test_every_scheme_gives_the_entities_that_seqeval_finds(self, scheme):
        rng = random.Random(0)
        runs = [[(rng.randint(1, 3), rng.choice(["A", "B-C", None])) for _ in range(4)] for _ in range(100)]
        path = self.write("a.conll", columns(*(" ".join(spell(run, scheme)) for run in runs)))
        with self.says(f"tagged in {scheme.replace('BILOU', 'BIOES')}"):
            found = [tags for _, tags in read(path)]
        self.assertEqual(found, [spell(run, "IOB2") for run in runs])
        self.assertEqual(
            get_entities(found), get_entities([spell(run, scheme.replace("BILOU", "BIOES")) for run in runs])
        )

    @parameterized.parameters(
        (["O I-A", "B-A O B-B"], "line 2: 'I-A' cannot follow 'O' in IOB2"),
        (["B-A I-B"], "line 2: 'I-B' cannot follow 'B-A'"),
        (["B-A", "I-A"], "line 3: 'I-A' cannot start"),
        (["B-A B-A PER"], "line 3: 'PER' is not a tag"),
        (["B-A B-A B-A E-A"], "line 4: 'E-A' is not a tag in IOB2"),
        (["S-A S-A B-A O"], "line 4: 'O' cannot follow 'B-A' in BIOES"),
        (["S-A S-A B-A"], "line 3: 'B-A' cannot end"),
        (["0 1"], "line 1: the tag '0' has no name"),
    )
    def test_a_broken_sequence_is_located(self, sentences, message):
        with self.assertRaisesRegex(UserError, f"a.conll, {message}"):
            read(self.write("a.conll", columns(*sentences)))

    @parameterized.parameters(
        ("a.conll", "a O\nb\n", "line 2: expected 2 columns, not 1"),
        ("a.conll", "a\nb\n", "line 1: there is no tag"),
        ("a.jsonl", jsonl({"tokens": WORDS, "tags": TAGS[:2]}), "line 1: 3 words have 2 tags"),
        ("a.jsonl", jsonl({"tokens": WORDS, "tags": ["B-A", "O", "I-A"]}), "line 1, word 3: 'I-A'"),
        ("a.tsv", tsv("1|Bo|B-PER|O", "2|ran|O|O"), "'3', '4' could each be data.label_column"),
        ("a.jsonl", spans([0, 8, "LOC"]), "line 1: the span 'New York' at 0 cuts a word"),
        ("a.jsonl", spans([0, 11, "PER"], [0, 3, "AGE"]), "line 1: the span 'New' at 0 overlaps"),
        ("a.jsonl", spans([4, 12, "PER"]), "line 1: .* is not a start and an end"),
        ("a.json", json.dumps([label_studio(VALUE | {"start": 0})]), "item 1: .* is not a start and an end"),
        ("a.json", json.dumps([label_studio(VALUE, VALUE | {"labels": ["ORG"]})]), "annotations disagree"),
        ("a.csv", "word,tag\n" + "a,O\n" * 3, "one tag in each record"),
        ("a.iob2", tsv("1|Bo|B-PER|-|ann", "2|ran|O|-|-"), "'3', '5' could each be data.label_column"),
        ("a.conll", "".join(f"{'NV'[n % 2]}P w{n}\n" for n in range(30)), "more different values"),
        ("a.conll", "a NOUN\nb N/A\n", "line 2: the tag is missing"),
        (
            "a.json",
            json.dumps([label_studio({"hypertextlabels": ["LOC"]})]).replace('"labels"', '"hypertextlabels"'),
            "item 1: .* is not a start and an end",
        ),
    )
    def test_a_malformed_file_is_refused(self, name, content, message):
        with self.assertRaisesRegex(UserError, message):
            read(self.write(name, content))

    @parameterized.parameters(
        ("a.csv", "sentence_id,words,labels\n7,a,B\n7,b,M\n7,c,E\n8,d,S\n"),
        ("a.csv", "word,tag\na,B\nb,M\nc,E\n,\nd,S\n"),
        ("a.tsv", tsv("word|sent_id|tag", "a|7|B", "b|7|M", "c|7|E", "d|8|S")),
        ("a.csv", "file,sentence_id,word,tag\nx,1,a,B\nx,1,b,M\nx,1,c,E\ny,1,d,S\n"),
        ("a.conll", "1 a B\n1 b M\n1 c E\n2 d S\n"),
        ("a.conll", "news a B\nnews b M\nnews c E\n\nblog d S\n"),
        ("a.txt", "a B\nb M\nc E\n\nd S\n"),
    )
    def test_words_in_rows_are_grouped_into_sentences(self, name, content):
        expected = [(["a", "b", "c"], ["B-ENTITY", "I-ENTITY", "I-ENTITY"]), (["d"], ["B-ENTITY"])]
        self.assertEqual(read(path := self.write(name, content)), expected)
        if name != "a.txt":  # Four short lines could as well be raw text.
            self.assertEqual(read(path, labelled=False), [(words, None) for words, _ in expected])

    def test_letters_without_a_b_are_plain_tags(self):
        examples = list(read_tagged(self.write("a.conll", columns("U L L", "L U")), Reading(), labelled=True))
        self.assertEqual([example.tags for example in examples], [["U", "L", "L"], ["L", "U"]])
        self.assertEqual(Labels.of_tags(examples, Reading()).names, ("L", "U"))

    @parameterized.parameters(
        ({"column": "tokens", "label_column": "tags"}, PRODIGY),
        ({"column": "text", "label_column": "spans"}, {"text": "#New-York", "tokens": WORDS, "tags": TAGS}),
    )
    def test_remembered_columns_are_used_together_or_not_at_all(self, remembered, record):
        self.assertEqual(read(self.write("a.jsonl", jsonl(record)), remembered=remembered), [(WORDS, TAGS)])

    def test_numbered_tags_are_named_by_the_setting_or_by_parquet(self):
        records = [{"tokens": WORDS, "ner_tags": [0, 1, 2]}]
        self.assertEqual(read(self.write("a.jsonl", jsonl(*records)), labels=",".join(TAGS)), [(WORDS, TAGS)])
        self.assertEqual(
            read(self.write_parquet(records, {"ner_tags": {"feature": {"names": TAGS}}})), [(WORDS, TAGS)]
        )

    @parameterized.parameters(("", ["AUX", "PART"]), ("XPOS", ["VBP", "RB"]), ("8", ["root", "advmod"]))
    def test_conllu_gives_its_syntactic_words(self, column, tags):
        self.assertEqual(read(self.write("a.conllu", CONLLU), label_column=column), [(["do", "n't"], tags)])

    def test_raw_text_is_split_and_given_words_are_kept(self):
        raw = self.write("a.txt", "Hi, Bo\n\nHi Al\n")
        self.assertEqual(
            read(raw, labelled=False), [(["Hi", ",", "Bo"], None), ([], None), (["Hi", "Al"], None)]
        )
        words = ["U.S.", "\u200b", "a b"]
        self.assertEqual(
            read(self.write("a.jsonl", jsonl({"tokens": words})), labelled=False), [(words, None)]
        )

    @parameterized.parameters(
        ("conll2003/eng.testa.gz", 3250, 9), ("ud-ewt/en_ewt-ud-dev.conllu.gz", 2001, 17)
    )
    def test_published_files_have_their_published_counts(self, name, sentences, tags):
        examples = list(read_tagged(str(shared(name)), Reading(), labelled=True))
        self.assertLen(examples, sentences)
        self.assertLen(Labels.of_tags(examples, Reading()).names, tags)
        self.assertLen(read(shared(name), labelled=False), sentences)

    def test_the_sample_reads(self):
        self.assertLen(read(SAMPLES / "tag/*.conll"), 480)


if __name__ == "__main__":
    absltest.main()
