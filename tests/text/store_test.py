import pickle
from pathlib import Path

import numpy as np
from absl.testing import absltest

from mlm.errors import UserError
from mlm.files import read_json, write_json
from mlm.text.store import MANIFEST, Report, TokenStore, write_arrays, write_manifest


class TokenStoreTest(absltest.TestCase):
    def setUp(self):
        super().setUp()
        self.directory = Path(self.create_tempdir().full_path)
        write_arrays(self.directory, [(np.arange(5000) % 7, np.array([0, 10]))], vocabulary=7)
        write_manifest(self.directory, Report(2, 5000, 0.0, 0.0, {}), vocabulary=7)

    def test_tokens_are_a_read_only_memory_map(self):
        tokens = TokenStore(self.directory).tokens
        self.assertIsInstance(tokens, np.memmap)
        self.assertFalse(tokens.flags.writeable)

    def test_pickling_does_not_copy_the_tokens(self):
        pickled = pickle.dumps(TokenStore(self.directory))
        self.assertLess(len(pickled), 1000)
        self.assertEqual(pickle.loads(pickled).offsets.tolist(), [0, 10, 5000])

    def test_a_newer_format_is_refused(self):
        write_json(self.directory / MANIFEST, read_json(self.directory / MANIFEST) | {"version": 2})
        with self.assertRaisesRegex(UserError, "format 2, .* upgrade mlm"):
            TokenStore(self.directory)


if __name__ == "__main__":
    absltest.main()
