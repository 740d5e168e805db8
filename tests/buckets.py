"""A stand-in for Google Cloud Storage, so that no test starts a real client."""

import contextlib
import os
import tempfile
from pathlib import Path
from unittest import mock

import fsspec
from etils.epath import backend, gpath
from orbax.checkpoint._src.path import gcs_utils


class _Objects(fsspec.AbstractFileSystem):
    """Files under `root`, with a bucket's ways: no empty directory exists, and nothing appends or renames."""

    protocol, cachable = ("gs", "gcs"), False

    def __init__(self, root, **options):
        super().__init__(**options)
        self._root = root

    def local(self, path):
        return self._root / self._strip_protocol(path)

    def info(self, path, **_):
        local, name = self.local(path), self._strip_protocol(path)
        if local.is_file():
            return {
                "name": name,
                "type": "file",
                "size": local.stat().st_size,
                "mtime": local.stat().st_mtime,
            }
        if any(files for _, _, files in os.walk(local)):
            return {"name": name, "type": "directory", "size": 0}
        raise FileNotFoundError(name)

    def ls(self, path, detail=True, **_):
        found = [self.info(path)]
        if found[0]["type"] == "directory":
            inside = [f"{found[0]['name']}/{child.name}" for child in sorted(self.local(path).iterdir())]
            found = [self.info(name) for name in inside if self.exists(name)]
        return found if detail else [entry["name"] for entry in found]

    def _open(self, path, mode="rb", **_):
        assert mode in ("rb", "wb"), mode
        if mode == "wb":
            self.local(path).parent.mkdir(parents=True, exist_ok=True)
        elif not self.isfile(path):
            raise FileNotFoundError(path)
        return self.local(path).open(mode)

    def rm_file(self, path):
        if self.local(path).is_file():
            self.local(path).unlink()


@contextlib.contextmanager
def fake():
    """Until the block ends, `gs://BUCKET/NAME` is the file `BUCKET/NAME` under the directory it yields."""
    with tempfile.TemporaryDirectory() as directory, contextlib.ExitStack() as patches:
        objects = _Objects(Path(directory))

        def store(path):
            return {
                "driver": "file",
                "path": f"{objects.local(os.fspath(path))}{'/' * str(path).endswith('/')}",
            }

        def refuse(*_, **__):
            raise AssertionError("a test came near a real bucket")

        for holder, name, stand_in in [
            (backend.fsspec_backend, "_get_filesystem", lambda name: objects if name == "gcs" else refuse()),
            (gpath, "_is_tf_installed", lambda: False),
            (gcs_utils, "get_kvstore_for_gcs", store),
            (gcs_utils, "is_hierarchical_namespace_enabled", lambda _: False),
            (gcs_utils, "get_bucket", refuse),
        ]:
            patches.enter_context(mock.patch.object(holder, name, stand_in))
        # These came with later releases of Orbax than the oldest that we allow.
        later = {"_get_storage_client": refuse, "_get_storage_control_client": refuse}
        later["_get_bucket_info"] = lambda _: gcs_utils._BucketInfo()
        patches.enter_context(mock.patch.multiple(gcs_utils, create=True, **later))
        patches.enter_context(mock.patch("gcsfs.GCSFileSystem.__init__", refuse))
        yield Path(directory)
