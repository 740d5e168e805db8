"""From a serialised example to plain Python values."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np


def make_decoder(features: Any, needed: Sequence[str] | None) -> Callable[[bytes], dict[str, Any]]:
    """Decodes the `needed` features, or all. Text comes as `str`, class labels as their names (-1 as None),
    a sequence as a list, and a sequence of dicts, as in TFDS, as a dict of lists. Media are left out.
    """
    from tensorflow_datasets.core.example_parser import ExampleParserNp

    converters = _converters({name: features[name] for name in needed or features})
    # The parser passes over features that it is not told of, unless they are sequences of sequences.
    specs = {
        name: spec
        for name, spec in features.get_serialized_info().items()
        if name in converters or _is_ragged(spec)
    }
    parser = ExampleParserNp(specs)
    return lambda record: _convert(converters, parser.parse_example(record))


def _is_ragged(spec: Any) -> bool:
    return any(map(_is_ragged, spec.values())) if isinstance(spec, dict) else spec.sequence_rank > 1


def _converters(feature: Any) -> Any:
    """For each feature that holds text, labels or numbers, the function that makes one value plain."""
    from tensorflow_datasets import features

    if isinstance(feature, features.Sequence):
        return _converters(feature.feature)
    if isinstance(feature, dict | features.FeaturesDict):
        return {name: found for name, inner in sorted(feature.items()) if (found := _converters(inner))}
    if isinstance(feature, features.ClassLabel):
        names = feature.names
        return lambda label: None if label < 0 else names[label]
    if type(feature) in (features.Text, features.Tensor, features.Scalar):
        return lambda value: value.decode() if isinstance(value, bytes) else value
    return None


def _convert(converter: Any, value: Any) -> Any:
    if isinstance(converter, dict):
        return {name: _convert(inner, value[name]) for name, inner in converter.items()}
    if isinstance(value, np.ndarray):
        value = value.tolist()
    return [_convert(converter, item) for item in value] if isinstance(value, list) else converter(value)


def label_names(feature: Any) -> list[list[str]]:
    """The names of the classes of every label feature."""
    from tensorflow_datasets import features

    if isinstance(feature, features.Sequence):
        return label_names(feature.feature)
    if isinstance(feature, features.FeaturesDict):
        return [names for _, inner in sorted(feature.items()) for names in label_names(inner)]
    return [feature.names] if isinstance(feature, features.ClassLabel) else []
