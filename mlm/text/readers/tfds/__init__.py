"""TensorFlow Datasets as a source of records, read without TensorFlow."""

from mlm.text.readers.tfds.names import is_tfds
from mlm.text.readers.tfds.shards import Shard, find_shards, read_tfds, tfds_fingerprint

__all__ = ["Shard", "find_shards", "is_tfds", "read_tfds", "tfds_fingerprint"]
