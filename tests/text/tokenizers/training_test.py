import os
import re
import subprocess
import sys
from pathlib import Path

from absl.testing import absltest, parameterized

from mlm.errors import UserError
from mlm.text.tokenizers import KINDS, SpecialIds, TokenizerSettings, load_tokenizer, train_tokenizer
from tests.text.tokenizers.samples import SIZE, corpus, pieces, scratch, trained

SCRIPTS = "Müller grüßt 한국어 문장 हिन्दी में ශ්\u200dරී తెలుగు\u200cలో"


class TrainingTest(parameterized.TestCase):
    @parameterized.parameters(*KINDS)
    def test_has_the_size_and_control_tokens_asked_for(self, kind):
        tokenizer = trained(kind)
        self.assertEqual((tokenizer.kind, tokenizer.size), (kind, SIZE))
        self.assertEqual(tokenizer.special, SpecialIds(pad=0, unknown=1, start=2, end=3, mask=4))
        self.assertEqual(pieces(tokenizer, range(5)), ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]"])
        self.assertEqual(tokenizer.is_text.tolist(), [False] * 5 + [True] * (SIZE - 5))

    def test_another_process_on_one_core_learns_the_same_in_silence(self):
        script = f"""
import os
if hasattr(os, "sched_setaffinity"):
    os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
from tests.text.tokenizers.samples import trained
print(*(trained(kind).fingerprint for kind in {KINDS}))"""
        run = subprocess.run(
            [sys.executable, "-c", script],
            cwd=Path(__file__).parents[3],
            env=os.environ | {"RAYON_NUM_THREADS": "1"},
            capture_output=True,
            text=True,
        )
        self.assertEqual(run.stderr, "")
        self.assertEqual(run.stdout.split(), [trained(kind).fingerprint for kind in KINDS])

    @parameterized.product(kind=KINDS, strip_accents=(False, True))
    def test_lower_casing_keeps_marks_and_joiners_and_is_saved(self, kind, strip_accents):
        settings = TokenizerSettings(kind=kind, size=400, lowercase=True, strip_accents=strip_accents)
        directory = scratch(self)
        train_tokenizer([*corpus()[:20], *[SCRIPTS] * 20], settings).save(directory)
        tokenizer = load_tokenizer(directory)
        expected = SCRIPTS.lower().replace("ü", "u") if strip_accents else SCRIPTS.lower()
        self.assertEqual(tokenizer.decode(tokenizer.encode(SCRIPTS).ids), expected)

    @parameterized.parameters(*KINDS)
    def test_removing_accents_keeps_capitals(self, kind):
        tokenizer = trained(kind, strip_accents=True)
        self.assertEqual(tokenizer.decode(tokenizer.encode("Thé cafe\u0301").ids), "The cafe")

    @parameterized.parameters(*KINDS)
    def test_the_end_of_a_long_line_counts(self, kind):
        line = " ".join(corpus()[:40]).replace("\n", " ") + " zebra" * 300
        self.assertGreater(len(line), 20_000)
        tokenizer = train_tokenizer(iter([line]), TokenizerSettings(kind=kind, size=500))
        self.assertLen(tokenizer.encode(" zebra").ids, 1)

    @parameterized.product(kind=KINDS, size=(3, 32_000))
    def test_an_unreachable_size_is_refused_with_one_that_works(self, kind, size):
        lines = [document[:40] for document in corpus()]
        with self.assertRaisesRegex(UserError, f"tokenizer.size={size} ") as caught:
            train_tokenizer(lines, TokenizerSettings(kind=kind, size=size))
        reachable = int(re.search(r"use (\d+)", str(caught.exception))[1])
        self.assertEqual(train_tokenizer(lines, TokenizerSettings(kind=kind, size=reachable)).size, reachable)

    def test_no_text_is_refused(self):
        with self.assertRaisesRegex(UserError, "no words"):
            train_tokenizer(["", " \n"], TokenizerSettings(size=SIZE))

    def test_impossible_settings_are_refused(self):
        with self.assertRaisesRegex(UserError, "tokenizer.kind=wordpeice.*did you mean wordpiece"):
            TokenizerSettings(kind="wordpeice", size=SIZE)
        with self.assertRaisesRegex(UserError, "tokenizer.size=0"):
            TokenizerSettings(size=0)


if __name__ == "__main__":
    absltest.main()
