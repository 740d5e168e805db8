"""What sets a test apart: that it is slow, or needs something that may be missing."""

import importlib
import importlib.util
import unittest
import urllib.error
import urllib.request
from collections.abc import Iterable


def slow(test):
    """For a method or class that starts several processes or compiles many programs: pytest's `-m slow`."""
    assert not isinstance(test, Iterable), "put @slow below @parameterized, or its cases are not marked"
    test.is_slow = True
    return test


def needs_module(name):
    """Imports it. Only its absence skips the test; a failure within it is an error."""
    if not importlib.util.find_spec(package := name.partition(".")[0]):
        raise unittest.SkipTest(f"needs the package {package} as a reference")
    return importlib.import_module(name)


def needs_hub_model(name):
    """Skips only if the model is not in the cache, and the hub is out of reach or does not offer it."""
    import huggingface_hub

    if isinstance(huggingface_hub.try_to_load_from_cache(name, "config.json"), str):
        return
    if huggingface_hub.constants.HF_HUB_OFFLINE:
        raise unittest.SkipTest(f"needs {name} from the hub, and HF_HUB_OFFLINE is set")
    try:
        urllib.request.urlopen(huggingface_hub.hf_hub_url(name, "config.json"), timeout=30).close()
    except urllib.error.HTTPError as error:
        if error.code not in (401, 403, 404):
            raise
        raise unittest.SkipTest(f"needs {name}, which the hub does not offer ({error.code})") from error
    except (urllib.error.URLError, TimeoutError) as error:
        raise unittest.SkipTest(f"needs {name} from the hub, which cannot be reached") from error
