import contextlib
import errno
import json
import shutil
import types
from pathlib import Path
from unittest import mock

import huggingface_hub
from absl.testing import absltest, parameterized
from huggingface_hub import constants, errors

import mlm
from mlm.errors import UserError
from mlm.hub.download import fetch, locate
from mlm.hub.importing import import_model
from tests import task_models

NAME = "owner/model"
TOKENIZER = {"vocab.txt": "", "tokenizer_config.json": "{}"}
MODEL = {"config.json": "{}", **TOKENIZER, "model.safetensors": ""}
FOLDERS = {"Transformer": "", "Pooling": "1_Pooling", "Dense": "2_Dense"}
MODULES = {
    "modules.json": json.dumps(
        [{"type": f"sentence_transformers.models.{kind}", "path": path} for kind, path in FOLDERS.items()]
    ),
    "sentence_bert_config.json": "{}",
    "1_Pooling/config.json": "{}",
    "2_Dense/config.json": "{}",
    "2_Dense/pytorch_model.bin": "",
}


def hub_error(kind, status):
    return kind("refused", response=mock.Mock(status_code=status, headers={}))


class DownloadTest(parameterized.TestCase):
    """The hub is a mock that fills a real cache."""

    def setUp(self):
        root = Path(self.create_tempdir())
        self.repository, self.offered, self.downloaded = root / "cache/models--owner--model", MODEL, []
        self.commits = {"main": "0" * 40, "v1.0": "1" * 40, "refs/pr/2": "1" * 40}
        self.enter_context(contextlib.chdir(root))
        self.enter_context(mock.patch.object(constants, "HF_HUB_CACHE", str(root / "cache")))
        self.enter_context(mock.patch.object(huggingface_hub, "hf_hub_download", self.download))
        self.ask = self.enter_context(
            mock.patch.object(huggingface_hub, "model_info", side_effect=self.describe)
        )

    def describe(self, name, revision, timeout):
        siblings = [types.SimpleNamespace(rfilename=file) for file in self.offered]
        return types.SimpleNamespace(sha=self.commits.get(revision, revision), siblings=siblings)

    def download(self, name, file, revision="main"):
        """As the real one, it notes what a branch stands for only when it is asked by branch."""
        self.downloaded.append(file)
        commit = self.commits.get(revision, revision)
        noted = {f"refs/{revision}": commit} if commit != revision else {}
        for path, text in (noted | {f"snapshots/{commit}/{file}": self.offered[file]}).items():
            (self.repository / path).parent.mkdir(parents=True, exist_ok=True)
            (self.repository / path).write_text(text)
        return str(self.repository / path)

    @parameterized.parameters("v1.0", "refs/pr/2", "1" * 40)
    def test_a_revision_is_pinned_and_then_found_in_the_cache_beside_main(self, revision):
        for _ in range(2):
            self.assertEqual((locate(f"{NAME}@{revision}").name, locate(NAME).name), ("1" * 40, "0" * 40))
        self.assertEqual(self.ask.call_count, 2)

    def test_all_files_are_of_one_commit_though_the_branch_moves_meanwhile(self):
        directory = fetch(NAME, check_config=lambda _: self.commits.update(main="2" * 40))[0]
        self.assertEqual([each.name for each in directory.parent.iterdir()], ["0" * 40])
        self.assertCountEqual([file.name for file in directory.iterdir()], MODEL)

    @parameterized.parameters("owner/model@", "owner/model@../x", "owner/model@a/../b", "run@main")
    def test_what_is_no_revision_stays_off_the_network(self, source):
        with self.assertRaisesRegex(UserError, "there is no directory"):
            locate(source)
        self.ask.assert_not_called()

    def test_an_unknown_revision_is_named(self):
        self.ask.side_effect = hub_error(errors.RevisionNotFoundError, 404)
        with self.assertRaisesRegex(UserError, "owner/model on the hub has no branch, tag or commit v9"):
            locate(f"{NAME}@v9")

    @parameterized.parameters(
        "runs/typo", "./model", "../a", "/a/b", "~/a", "~nobody/a", "a/b/c", "run", "", "a" * 300
    )
    def test_a_mistyped_path_stays_off_the_network(self, source):
        Path("runs").mkdir()
        with self.assertRaisesRegex(UserError, "there is no directory"):
            locate(source)
        self.ask.assert_not_called()

    def test_only_what_is_needed_is_downloaded_and_only_once(self):
        self.offered = MODEL | dict.fromkeys(["pytorch_model.bin", "onnx/model.onnx", "code.py"], "")
        self.assertEqual(locate(NAME), locate(NAME))
        self.assertCountEqual(self.downloaded, MODEL)
        self.ask.assert_called_once()

    def test_a_torch_file_is_taken_where_there_is_no_other(self):
        self.offered = {"config.json": "{}", **TOKENIZER, "pytorch_model.bin": ""}
        self.assertTrue((locate(NAME) / "pytorch_model.bin").exists())

    def test_a_missing_shard_is_fetched_again(self):
        index = json.dumps({"weight_map": {"x": "a.safetensors", "y": "b.safetensors"}})
        shards = {"model.safetensors.index.json": index, "a.safetensors": "", "b.safetensors": ""}
        self.offered = {"config.json": "{}", **TOKENIZER, **shards}
        (locate(NAME) / "b.safetensors").unlink()
        self.assertTrue((locate(NAME) / "b.safetensors").exists())

    def test_a_tokenizer_comes_without_weights(self):
        locate(NAME, weights=False)
        self.assertCountEqual(self.downloaded, ["config.json", *TOKENIZER])
        self.assertTrue((locate(NAME) / "model.safetensors").exists())

    def cache_as_transformers_does(self, **more):
        self.offered = MODEL | more
        for file in MODEL:
            self.download(NAME, file)
        self.downloaded.clear()

    def test_the_modules_of_a_sentence_model_come_with_it(self):
        self.offered = MODEL | MODULES | {"2_Dense/model.safetensors": ""}
        self.assertEqual(locate(NAME), locate(NAME))
        self.assertCountEqual(self.downloaded, self.offered.keys() - {"2_Dense/pytorch_model.bin"})
        self.ask.assert_called_once()

    @parameterized.parameters(({},), (MODULES,))
    def test_a_cache_that_another_library_filled_is_completed_once(self, modules):
        self.cache_as_transformers_does(**modules)
        self.assertEqual(locate(NAME), locate(NAME))
        self.assertCountEqual(self.downloaded, modules)
        self.ask.assert_called_once()

    def test_without_the_hub_such_a_cache_gives_no_vectors_and_is_refused_if_known_to_be_short(self):
        self.cache_as_transformers_does(**MODULES)
        self.ask.side_effect = ConnectionError()
        shutil.copytree(task_models.saved("single")[0], directory := locate(NAME), dirs_exist_ok=True)
        (directory / "vocab.txt").write_text("\n".join(task_models.PIECES))
        self.assertLen(list((model := mlm.load(NAME)).predict(["a cat"])), 1)
        for embed in (lambda: model.embed(["a cat"]), lambda: mlm.TextTower(NAME)):
            with self.assertRaisesRegex(UserError, f"modules.json.*name {directory} as the model"):
                embed()
        self.assertLen(mlm.load(directory).embed(["a cat"]), 1)
        self.download(NAME, "modules.json")
        with self.assertRaisesRegex(UserError, "cannot be reached"):
            locate(NAME)

    def test_an_unknown_architecture_is_refused_before_its_weights_are_downloaded(self):
        self.offered = MODEL | {"config.json": '{"model_type": "llama"}'}
        with self.assertRaisesRegex(UserError, "llama is not supported"):
            import_model(NAME)
        self.assertEqual(self.downloaded, ["config.json"])

    @parameterized.parameters(
        (hub_error(errors.RepositoryNotFoundError, 401), "check the spelling"),
        (hub_error(errors.GatedRepoError, 403), "is gated"),
        (hub_error(errors.HfHubHTTPError, 503), r"cannot be reached \(503\)"),
        (ConnectionError(), "cannot be reached"),
        (errors.OfflineModeIsEnabled(), "HF_HUB_OFFLINE"),
        (OSError(errno.ENOSPC, "No space left on device"), "No space left"),
    )
    def test_a_failure_is_explained(self, error, message):
        self.ask.side_effect = error
        with self.assertRaisesRegex(UserError, f"{NAME}.*{message}"):
            locate(NAME)


if __name__ == "__main__":
    absltest.main()
