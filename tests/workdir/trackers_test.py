import json
import os
import signal
import struct
import sys
from unittest import mock

from absl.testing import absltest, parameterized

from tests import toy_run


def labelled(step, metrics, model):
    return {"f1": 0.5, "f1/R&D": step}


def wandb_records(path):
    """W&B's offline log has LevelDB's format: a header, then blocks of checksummed fragments."""
    from wandb.proto.wandb_internal_pb2 import Record

    content, at, record = path.read_bytes(), 7, b""
    while at + 7 <= len(content):
        _, size, kind = struct.unpack_from("<IHB", content, at)
        record, at = record + content[at + 7 : at + 7 + size], at + 7 + size
        at += -at % 32_768 if -at % 32_768 < 7 else 0
        if kind in (1, 4):  # A whole record, or the last part of one.
            yield Record.FromString(record)
            record = b""


class TrackersTest(parameterized.TestCase):
    def stop_and_resume(self, tracker, **environment):
        self.enter_context(mock.patch.dict(os.environ, environment))
        workdir, changes = (
            toy_run.copy(up_to=16),
            {"callbacks": f"{tracker},tests.workdir.trackers_test:labelled"},
        )
        with toy_run.signalled(signal.SIGINT, during=20):
            self.assertEqual(toy_run.train(workdir, changes).status, 128 + signal.SIGINT)
        self.assertEqual(toy_run.train(workdir, changes).status, 0)
        return workdir, [(line["step"], line["loss"]) for line in toy_run.metrics(workdir)[16:]]

    def test_wandb_gets_every_line_under_one_id(self):
        folders = {f"WANDB_{name}_DIR": str(toy_run.scratch()) for name in ("CACHE", "CONFIG", "DATA")}
        offline = {"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false", "WANDB_CONSOLE": "off"}
        workdir, expected = self.stop_and_resume("wandb", **offline, **folders)
        sys.modules["wandb"].teardown()
        records = [each for path in workdir.glob("wandb/offline-*/*.wandb") for each in wandb_records(path)]
        self.assertLen({each.run.run_id for each in records if each.HasField("run")}, 1)
        lines = [
            {item.key or item.nested_key[0]: json.loads(item.value_json) for item in each.history.item}
            for each in records
            if each.HasField("history")
        ]
        self.assertCountEqual([(line["_step"], line["loss"]) for line in lines], expected)
        self.assertEqual({line["callback/f1"] for line in lines}, {0.5})

    def test_mlflow_gets_the_settings_and_every_line_in_one_run(self):
        local = {"MLFLOW_ALLOW_FILE_STORE": "true", "MLFLOW_DISABLE_TELEMETRY": "true"}
        _, expected = self.stop_and_resume(
            "mlflow", MLFLOW_TRACKING_URI=(toy_run.scratch() / "store").as_uri(), **local
        )
        client = sys.modules["mlflow"].MlflowClient()
        (run,) = client.search_runs(["0"])
        self.assertEqual((run.info.status, run.data.params["train.batch"]), ("FINISHED", "16"))
        self.assertEqual(
            [(x.step, x.value) for x in client.get_metric_history(run.info.run_id, "loss")], expected
        )
        self.assertEqual(run.data.metrics["callback_f1_R_D"], 24)

    @parameterized.parameters("wandb", "mlflow")
    def test_a_missing_package_is_named_before_any_work(self, name):
        with mock.patch.dict(sys.modules, {name: None}):
            result = toy_run.train(toy_run.scratch(), {"callbacks": name, "data.train": "absent.txt"})
        self.assertRegex(result.err, f"error: callbacks={name} needs .*pip install {name}")


if __name__ == "__main__":
    absltest.main()
