from pathlib import Path

from absl.testing import parameterized


class FolderTest(parameterized.TestCase):
    """Each test has an empty folder to write files in."""

    def setUp(self):
        super().setUp()
        self.folder = Path(self.create_tempdir().full_path)

    def write(self, name, content):
        path = self.folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return str(path)
