import gzip
import tracemalloc

import ml_dtypes
import numpy as np
import safetensors.numpy
from absl.testing import absltest, parameterized

from mlm.errors import UserError
from mlm.tasks.clip_text.data import digest_of_captions, read_captions
from mlm.tasks.clip_text.prompts import Classes
from mlm.text.readers.examples import Reading
from tests.task_files import FileTest, jsonl

CAPTIONS = ["a red boat", "a dog, asleep", "two cups"]
VECTORS = np.array([[3, 4, 0], [0, -2, 0], [0.5, 0.5, 0.25]], np.float32)
RECORDS = [{"caption": text, "image": row} for text, row in zip(CAPTIONS, VECTORS.tolist(), strict=True)]
LINES = "\n".join(CAPTIONS) + "\n"


def read(source, **reading):
    return list(read_captions(str(source), Reading(**reading)))


class CaptionsTest(FileTest):
    def save(self, name, array):
        np.save(self.folder / name, array)
        return str(self.folder / name)

    def assert_usual(self, source, **reading):
        examples = read(source, **reading)
        self.assertEqual([each.caption for each in examples], CAPTIONS)
        expected = VECTORS / np.linalg.norm(VECTORS, axis=1, keepdims=True)
        np.testing.assert_allclose([np.asarray(each.image) for each in examples], expected, atol=1e-7)
        self.assertEqual(
            digest_of_captions(examples), digest_of_captions(read(self.write("usual.jsonl", jsonl(*RECORDS))))
        )

    def test_a_column_of_vectors(self):
        self.assert_usual(self.write_parquet(RECORDS))
        renamed = [{"id": 1, "alt": each["caption"], "clip": each["image"]} for each in RECORDS]
        self.assert_usual(self.write("a.jsonl", jsonl(*renamed)))
        rows = "".join(f'"{text}",{row}\r\n' for text, row in zip(CAPTIONS, VECTORS, strict=True))
        self.assert_usual(self.write("a.csv", "\ufeffCaption,Image Vector\r\n" + rows))

    @parameterized.parameters(
        (VECTORS.astype(np.float16),), (np.asfortranarray(VECTORS, ">f8"),), (VECTORS[..., None, None],)
    )
    def test_an_npy_file_named_or_beside(self, array):
        self.assert_usual(f"{self.write('a.txt', LINES + chr(10))},{self.save('b.npy', array)}")
        self.assert_usual(self.write("b.txt.gz", gzip.compress(LINES.encode())))

    def test_a_safetensors_file(self):
        captions, file = self.write("a.txt", LINES), self.folder / "a.safetensors"
        safetensors.numpy.save_file({"x": VECTORS.astype(ml_dtypes.bfloat16), "ids": np.arange(3)}, file)
        self.assert_usual(captions)
        safetensors.numpy.save_file({"image": VECTORS, "text": -VECTORS}, file)
        self.assert_usual(captions, pair_column="image")
        with self.assertRaisesRegex(UserError, "holds 'image', 'text'; name the tensor"):
            read(captions)

    def test_shards_are_paired_in_order(self):
        for number, part in enumerate((slice(2), slice(2, 3))):
            self.write(f"set/meta/{number}.txt", "\n".join(CAPTIONS[part]))
            self.save(f"set/emb_{number}.npy", VECTORS[part])
        self.assert_usual(self.folder / "set")
        self.assert_usual(f"{self.folder}/set/*.npy,{self.folder}/set/meta/*")
        with self.assertRaisesRegex(UserError, "2 files of captions and 1 of vectors"):
            read(f"{self.folder}/set/meta,{self.folder}/set/emb_0.npy")

    def test_a_column_called_so_wins_over_a_file_beside_and_that_over_other_lists(self):
        self.save("a.npy", -VECTORS)
        self.assert_usual(self.write("a.jsonl", jsonl(*RECORDS)))
        self.save("b.npy", VECTORS)
        self.assert_usual(self.write("b.jsonl", jsonl(*({"text": x, "box": [1, 2]} for x in CAPTIONS))))

    def test_an_image_may_have_several_captions_or_only_a_label(self):
        self.save("a.npy", VECTORS[:2])
        records = {"captions": CAPTIONS[:2], "label": "x"}, {"captions": [], "label": "y"}
        examples = read(self.write("a.jsonl", jsonl(*records)))
        found = [(each.caption, each.image.number, each.label) for each in examples]
        self.assertEqual(found, [(CAPTIONS[0], 0, "x"), (CAPTIONS[1], 0, "x"), ("", 1, "y")])

    def test_a_file_of_vectors_is_not_held_in_memory(self):
        self.save("a.npy", large := np.ones((1_024, 8_192), np.float16))
        captions = self.write("a.txt", "a cat\n" * len(large))
        tracemalloc.start()
        self.addCleanup(tracemalloc.stop)
        examples = read(captions)
        self.assertLess(tracemalloc.get_traced_memory()[0], large.nbytes / 8)
        self.assertLen(examples, len(large))

    @parameterized.parameters(
        (VECTORS[:2], "a.txt has 3 records, but .*a.npy has 2 vectors"),
        (np.ones((4, 3)), "has 3 records, but .* has 4 vectors"),
        (np.ones((0, 3)), "has 0 vectors"),
        (VECTORS * [[1], [0], [1]], r"a.npy, row 1 \(counted from 0\).*all zeros"),
        (VECTORS * [[1], [1], [np.nan]], "row 2 .*not finite"),
        (np.full((3, 2), 1e300), "row 0 .*not finite"),
        (np.arange(3.0), r"has the shape \[3\]"),
        (np.ones((3, 5, 4)), r"has the shape \[3, 5, 4\]"),
        (np.full((3, 2), "x"), "not signed numbers"),
        (np.array([[1.0], [1.0, 2.0], []], object), "never unpickled"),
    )
    def test_a_bad_array_is_refused(self, array, message):
        self.save("a.npy", array)
        with self.assertRaisesRegex(UserError, message):
            read(self.write("a.txt", LINES))

    def test_a_damaged_or_other_file_is_refused(self):
        captions = self.write("captions.txt", LINES)
        self.save("whole.npy", VECTORS)
        for name, message in {"a.npy": "cut short", "a.safetensors": "damaged", "a.pt": "numpy.save"}.items():
            file = self.write(name, (self.folder / "whole.npy").read_bytes()[:-4])
            with self.subTest(name), self.assertRaisesRegex(UserError, f"{name} .*{message}"):
                read(f"{captions},{file}")
        with self.assertRaisesRegex(UserError, "has no image vectors"):
            read(captions)
        with self.assertRaisesRegex(UserError, "holds no examples"):
            read(header := self.write("header.csv", "caption,label\n"))
        with self.assertRaisesRegex(UserError, "has 0 records, but .* has 3 vectors"):
            read(f"{header},{self.folder / 'whole.npy'}")

    @parameterized.parameters(
        ({"image": [1, 2]}, "has 2 values, but that of .*line 1 has 3"),
        ({"image": [0, 0, 0]}, "all zeros"),
        ({"image": [1, float("inf"), 0]}, "not finite"),
        ({"image": [1, None, 0]}, "not a list of"),
        ({"image": [[1], [2, 3]]}, "not a list of"),
        ({"image": "cat.jpg"}, "not a list of"),
        ({"caption": " "}, "'caption' is empty"),
    )
    def test_a_bad_record_is_refused_with_its_line(self, change, message):
        with self.assertRaisesRegex(UserError, f"a.jsonl, line 4: .*{message}"):
            read(self.write("a.jsonl", jsonl(*RECORDS, RECORDS[0] | change)))


class ClassesTest(FileTest):
    def classes(self, found, templates="", caption=None, **reading):
        records = [
            {"label": label, "image": [1, 2]} | ({"caption": caption} if caption else {}) for label in found
        ]
        return Classes.of(read(self.write("a.jsonl", jsonl(*records))), Reading(**reading), templates)

    def test_the_labels_are_the_classes_in_any_letter_case(self):
        classes = self.classes(["dog", "cat", "Dog"])
        self.assertEqual(classes.prompts(classes.templates[0]), ["a photo of a dog.", "a photo of a cat."])
        self.assertEqual(classes.index, {"dog": 0, "Dog": 0, "cat": 1})

    def test_names_and_templates_are_typed_or_lie_in_files(self):
        typed = self.classes([2, 0], "a {}| the {}, drawn", labels="ant, bee,cow")
        self.assertEqual(typed, Classes(["ant", "bee", "cow"], ["a {}", "the {}, drawn"], {"2": 2, "0": 0}))
        templates = self.write("templates.txt", "\ufeffa {}\r\n\r\nthe {}, drawn\r\n")
        self.assertEqual(self.classes([2, 0], templates, labels=self.write("names", "ant\nbee\ncow")), typed)

    def test_parquet_names_its_numbered_classes(self):
        records = [{"label": number, "image": [1.0, 2.0]} for number in (1, 0)]
        examples = read(self.write_parquet(records, {"label": {"names": ["ant", "bee"]}}))
        self.assertEqual([each.label for each in examples], ["bee", "ant"])

    def test_numbers_beside_captions_are_passed_over_unless_prompts_are_given(self):
        self.assertIsNone(self.classes([0, 1], caption="a cat"))
        with self.assertRaisesRegex(UserError, "needs the names"):
            self.classes([0, 1], "a {}", caption="a cat")

    @parameterized.parameters(
        ([0, 1], {}, "needs the names of two or more classes"),
        (["cat", "cat"], {}, "two or more"),
        (["cat", "emu"], {"labels": "cat,dog"}, "line 2: the label 'emu' is not one of"),
        (["cat", "dog"], {"labels": "cat,dog,Cat"}, "'cat' twice"),
        (["cat", "dog"], {"templates": "missing.txt"}, "is no file and has no {}"),
        ([""], {"templates": "a {}", "caption": "a cat"}, "needs each image's class"),
    )
    def test_classes_that_cannot_be_prompted_are_refused(self, found, options, message):
        with self.assertRaisesRegex(UserError, message):
            self.classes(found, **options)


if __name__ == "__main__":
    absltest.main()
