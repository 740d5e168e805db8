import json
import shutil
from pathlib import Path

import huggingface_hub
from absl.testing import absltest, parameterized

from mlm.errors import UserError
from mlm.text.tokenizers import TOKENIZER_FILES, load_tokenizer
from tests.marks import needs_hub_model
from tests.text.tokenizers.awkward import AWKWARD_TEXTS
from tests.text.tokenizers.samples import (
    assert_same_ids,
    assert_same_queries,
    pieces,
    reference,
    scratch,
    sentencepiece_model,
    trained,
)

HUB_MODELS = (
    "google-bert/bert-base-uncased",
    "google-bert/bert-base-multilingual-cased",
    "FacebookAI/roberta-base",
    "FacebookAI/xlm-roberta-base",
    "distilbert/distilbert-base-uncased",
    "google/bert_uncased_L-2_H-128_A-2",
    "albert/albert-base-v2",
    "answerdotai/ModernBERT-base",
    "google-t5/t5-small",
    "google/flan-t5-small",
)
SENTENCEPIECE_FAMILIES = {
    "xlm-roberta": ("sentencepiece.bpe.model", {}),
    "t5": ("spiece.model", {"pad_id": 0, "eos_id": 1, "unk_id": 2, "bos_id": -1}),
    "deberta-v2": (
        "spm.model",
        {"pad_id": 0, "bos_id": 1, "eos_id": 2, "unk_id": 3}
        | {"pad_piece": "[PAD]", "bos_piece": "[CLS]", "eos_piece": "[SEP]", "unk_piece": "[UNK]"},
    ),
}


class FamiliesTest(parameterized.TestCase):
    """Small vocabularies in each family's layout."""

    def write_sentencepiece(self, model_type):
        name, options = SENTENCEPIECE_FAMILIES[model_type]
        directory = scratch(self)
        (directory / name).write_bytes(sentencepiece_model(**options))
        return directory

    @parameterized.parameters(*SENTENCEPIECE_FAMILIES)
    def test_sentencepiece_files_match_transformers(self, model_type):
        directory, resaved, exported = self.write_sentencepiece(model_type), scratch(self), scratch(self)
        by_file_name = load_tokenizer(directory)
        theirs = reference(directory, model_type)
        theirs.save_pretrained(resaved)
        by_file_name.export(exported, max_length=64, token_types=False)
        for tokenizer in (by_file_name, *map(load_tokenizer, (directory, resaved, exported))):
            assert_same_ids(self, tokenizer, theirs)
            self.assertEqual(
                pieces(tokenizer, range(tokenizer.size)), theirs.convert_ids_to_tokens(range(len(theirs)))
            )
            self.assertEqual(tokenizer.special.mask, theirs.mask_token_id)
            self.assertEqual(set((~tokenizer.is_text).nonzero()[0]), set(theirs.all_special_ids))
        self.assertEqual(reference(exported, model_type)("a", "b").input_ids, theirs("a", "b").input_ids)

    @parameterized.parameters(*SENTENCEPIECE_FAMILIES)
    def test_text_that_spells_control_tokens_stays_text(self, model_type):
        tokenizer = load_tokenizer(self.write_sentencepiece(model_type))
        ids, _ = tokenizer.encode_batch(["<s> a</s> <pad><mask> <extra_id_0> [CLS] [SEP] [MASK]"])
        self.assertTrue((tokenizer.is_text[ids] | (ids == tokenizer.special.unknown)).all())

    @parameterized.parameters(*SENTENCEPIECE_FAMILIES)
    def test_added_words_leave_the_rest_as_it_was(self, model_type):
        old = load_tokenizer(self.write_sentencepiece(model_type))
        new = old.with_words(["stent"])
        self.assertEqual(new.encode("stent").ids, [old.size])
        self.assertEqual(new.decode(new.encode("a stent, (stent) cat").ids), "a stent, (stent) cat")
        for text in (*AWKWARD_TEXTS, "\x01\x02cat"):
            self.assertEqual(new.encode(text).ids, old.encode(text).ids, repr(text))

    def test_a_query_needs_a_mask_token(self):
        with self.assertRaisesRegex(UserError, "no mask token"):
            load_tokenizer(self.write_sentencepiece("t5")).encode_query("The [MASK].")

    def test_a_query_may_use_the_vocabularys_own_mask(self):
        tokenizer = load_tokenizer(self.write_sentencepiece("xlm-roberta"))
        self.assertEqual(tokenizer.encode_query("a <mask> b"), tokenizer.encode_query("a [MASK] b"))

    @parameterized.parameters("roberta", "deberta")
    def test_vocab_and_merges_match_transformers(self, model_type):
        directory = scratch(self)
        trained("bpe").export(directory, max_length=64, token_types=False)
        model = json.loads((directory / "tokenizer.json").read_bytes())["model"]
        directory = scratch(self)
        (directory / "vocab.json").write_text(json.dumps(model["vocab"]))
        merges = "".join(f"{left} {right}\n" for left, right in model["merges"])
        (directory / "merges.txt").write_text(f"#version: 0.2\n{merges}", encoding="utf-8")
        theirs = reference(directory, model_type)
        tokenizer = load_tokenizer(directory)
        assert_same_ids(self, tokenizer, theirs)
        self.assertEqual(tokenizer.size, len(theirs))

    def test_settings_and_added_tokens_beside_vocab_txt_count(self):
        directory, source = scratch(self), trained("wordpiece")
        (directory / "vocab.txt").write_text("\n".join(pieces(source, range(source.size))), encoding="utf-8")
        (directory / "tokenizer_config.json").write_text('{"do_lower_case": true, "strip_accents": false}')
        (directory / "added_tokens.json").write_text(json.dumps({"stent": source.size}))
        theirs = reference(directory, "bert")
        assert_same_ids(self, load_tokenizer(directory), theirs, [*AWKWARD_TEXTS, "The Stents"])


class HubModelsTest(parameterized.TestCase):
    def download(self, name):
        needs_hub_model(name)
        return Path(huggingface_hub.snapshot_download(name, allow_patterns=list(TOKENIZER_FILES)))

    @parameterized.parameters(*HUB_MODELS, "sentence-transformers/all-mpnet-base-v2")
    def test_ids_match_transformers_from_every_format(self, name):
        directory = self.download(name)
        tokenizer, theirs = load_tokenizer(directory), reference(directory)
        assert_same_ids(self, tokenizer, theirs)
        self.assertEqual((tokenizer.size, tokenizer.special.pad), (len(theirs), theirs.pad_token_id))
        if theirs.mask_token:
            assert_same_queries(self, tokenizer, theirs)
        if "ModernBERT" not in name:
            older = scratch(self)
            for file in set(TOKENIZER_FILES) & {path.name for path in directory.iterdir()} - {
                "tokenizer.json"
            }:
                shutil.copy(directory / file, older)
            from_older = load_tokenizer(older)
            assert_same_ids(self, from_older, theirs)
            self.assertEqual((from_older.size, from_older.special), (tokenizer.size, tokenizer.special))


if __name__ == "__main__":
    absltest.main()
