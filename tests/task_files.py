"""Writing small task files, and reading what is said about them."""

import contextlib
import io
import json
import sys
from pathlib import Path
from unittest import mock

import pyarrow
import pyarrow.parquet

from tests.text.folders import FolderTest

SAMPLES = Path(__file__).resolve().parents[1] / "data"


def jsonl(*records):
    return "".join(json.dumps(record) + "\n" for record in records)


def tsv(*rows):
    """Rows are written with | for a tab."""
    return "".join(row.replace("|", "\t") + "\n" for row in rows)


def piped(content):
    stream = io.BufferedReader(io.BytesIO(content.encode())) if isinstance(content, str) else content
    return mock.patch.object(sys, "stdin", io.TextIOWrapper(stream))


class FileTest(FolderTest):
    def write_parquet(self, records, features=None):
        """`features` goes where the `datasets` library keeps them."""
        notes = features and {"huggingface": json.dumps({"info": {"features": features}})}
        table = pyarrow.Table.from_pylist(records).replace_schema_metadata(notes)
        pyarrow.parquet.write_table(table, self.folder / "a.parquet")
        return str(self.folder / "a.parquet")

    @contextlib.contextmanager
    def says(self, pattern):
        with self.assertLogs("mlm") as logs:
            yield
        self.assertRegex("\n".join(logs.output), pattern)
