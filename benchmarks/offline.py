"""What `benchmarks/accelerator.py` takes to a machine without a network: missing wheels, and some real text.

Only the standard library is imported at the top, since on that machine mlm cannot be yet.
"""

import importlib.metadata
import lzma
import os
import subprocess
import sys
import zipfile
from collections.abc import Sequence
from pathlib import Path

FOLDER = Path(__file__).resolve().parents[1] / ".offline"
# What training needs beyond a usual image with JAX, Flax, Orbax and transformers. Grain needs the next two.
PACKAGES = (
    *("grain", "array-record", "portpicker"),
    *("backports.zstd", "google-crc32c", "isal", "ml-collections", "platformdirs", "tensorboardX"),
)
TEXT_CHARACTERS = 20_000_000  # About 6 MB when packed.
_WHEELS, _TEXT = FOLDER / "wheels", FOLDER / "text.txt.xz"


def gather(text: str, packages: Sequence[str], python: str, processor: str) -> None:
    """Fills `FOLDER` for a Linux machine with that version of Python. Without `text`, the demonstration's."""
    _WHEELS.mkdir(parents=True, exist_ok=True)
    write_text(_TEXT, text)
    for earlier in _WHEELS.glob("*.whl"):
        earlier.unlink()
    # Pip takes a platform's tag literally, so each release of glibc is listed.
    tags = ["manylinux2014", *(f"manylinux_2_{minor}" for minor in range(17, 36))]
    target = [f"--python-version={python}", *(f"--platform={tag}_{processor}" for tag in tags)]
    pip = [sys.executable, "-m", "pip", "download", "--quiet", "--no-deps", "--only-binary=:all:"]
    if subprocess.run([*pip, *target, f"--dest={_WHEELS}", "--", *packages]).returncode:
        sys.exit("error: pip could not fetch the wheels; its message is above.")
    size = sum(file.stat().st_size for file in FOLDER.rglob("*") if file.is_file())
    print(f"{FOLDER} holds {len(packages)} wheels and the text, {size / 1e6:.1f} MB. Copy it with the code.")


def write_text(path: Path, source: str, characters: int = TEXT_CHARACTERS) -> None:
    """The first documents of `source`, one on each line."""
    from mlm.text.corpus import Corpus
    from mlm.text.demo import demo_corpus

    corpus = Corpus.find(source or str(demo_corpus()[0]))
    with lzma.open(path, "wt", preset=1, encoding="utf-8") as file:
        for document in corpus.documents():
            if (characters := characters - file.write(" ".join(document.split()) + "\n")) <= 0:
                break


def gathered_text() -> str:
    return str(_TEXT) if _TEXT.exists() else ""


def use_wheels(site: Path) -> list[str]:
    """Unpacks into `site` those that this Python lacks, for this process and its children, and names them."""
    missing = [
        wheel for wheel in sorted(_WHEELS.glob("*.whl")) if not _is_installed(wheel.name.split("-")[0])
    ]
    for wheel in missing:
        with zipfile.ZipFile(wheel) as archive:
            archive.extractall(site)
    if missing:
        sys.path.append(str(site))
        os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), str(site)]))
    return ["-".join(wheel.name.split("-")[:2]) for wheel in missing]


def _is_installed(name: str) -> bool:
    return any(importlib.metadata.distributions(name=name))
