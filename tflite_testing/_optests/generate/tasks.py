"""What the generator asks of its workers, and what it gets back. TensorFlow is imported only there."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from tflite_testing._frameworks.tensorflow.importing import import_tensorflow
from tflite_testing._optests.archive.known_failures import KnownFailure
from tflite_testing._optests.archive.variants import Variant
from tflite_testing._optests.define import registry


@dataclass(frozen=True)
class Task:
    """Some cases of one set, or with no `keys` a request for its listing.

    `crashes` tells how earlier tries at one case ended. After one the converter is left out, after two all.
    """

    files: tuple[Path, ...]
    variants: tuple[Variant, ...]
    keys: tuple[str, ...] | None = None
    merged: bool = False
    reuse: bool = True
    crashes: tuple[str, ...] = ()

    @property
    def set_name(self) -> str:
        return self.variants[0].set_name


@dataclass
class Listing:
    """The cases of one variant, and the options that its file left for the archive."""

    numbers: dict[str, int] = field(default_factory=dict)  # By key, from 1.
    duplicates: int = 0
    expected_rejections: int = 0
    matched: set[KnownFailure] = field(default_factory=set)
    switches: set[str] = field(default_factory=set)

    def take_settings(self, options: Mapping[str, Any], expected_rejections: int) -> None:
        self.switches = {name for name, value in options.items() if value is True}
        self.expected_rejections += expected_rejections


@dataclass(frozen=True)
class Catalog:
    converter: str
    families: dict[str, str]  # By set.
    known_failures: dict[str, tuple[KnownFailure, ...]]


def converter_release() -> str:
    return f"tensorflow {import_tensorflow().__version__}"


def read_catalog(files: tuple[Path, ...]) -> Catalog:
    release = converter_release()
    sets = registry.load(files).values()
    return Catalog(release, {one.name: one.family for one in sets}, {one.name: one.known_failures for one in sets})
