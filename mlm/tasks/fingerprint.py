"""A digest of a task's data, by which a resumed run knows that it is reading the same."""

from mlm.errors import UserError
from mlm.tasks.embed.retrieval import collection_files
from mlm.text.digests import digest_of, file_digest
from mlm.text.readers.examples import Reading
from mlm.text.readers.inputs import PIPE
from mlm.text.readers.sources import find_files, format_of
from mlm.text.readers.tfds import is_tfds, tfds_fingerprint


def fingerprint(source: str, reading: Reading) -> str:
    """A hex digest of the content and the reading options, whatever the files' names and dates."""
    if source == PIPE:
        raise UserError("standard input cannot be read again when a run resumes; save it to a file.")
    if is_tfds(source):
        contents = tfds_fingerprint(source)
    else:
        files = collection_files(source) or find_files(source)
        contents = digest_of([(format_of(path), file_digest(path)) for path in files])
    return digest_of([contents, reading.settings])
