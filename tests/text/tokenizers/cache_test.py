import os
import types
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

from absl.testing import absltest

from mlm.text.tokenizers import TokenizerSettings
from mlm.text.tokenizers.cache import trained_tokenizer
from tests.text.tokenizers.samples import corpus


class TokenizerCacheTest(absltest.TestCase):
    def test_of_several_that_ask_at_once_one_trains_and_all_get_its_tokenizer(self):
        """Each thread opens the lock file for itself, as a process would."""
        self.enter_context(mock.patch.dict(os.environ, MLM_CACHE=self.create_tempdir().full_path))
        text = types.SimpleNamespace(fingerprint="sample", documents=mock.Mock(return_value=corpus()[:20]))
        settings = TokenizerSettings(kind="wordpiece", size=300)
        with ThreadPoolExecutor(3) as pool:
            found = list(pool.map(lambda _: trained_tokenizer(text, settings).fingerprint, range(3)))
        text.documents.assert_called_once()
        self.assertLen(set(found), 1)


if __name__ == "__main__":
    absltest.main()
