"""Downloads a model's safetensors file once, and reads it with NumPy."""

import hashlib
import json
import sys
import urllib.request
from pathlib import Path

import numpy as np

from tflite_testing._core.errors import RequestError
from tflite_testing._core.files import atomic_write, cache_folder

Weights = dict[str, np.ndarray]

_HEADER_LENGTH_BYTES = 8


def cache_directory() -> Path:
    return cache_folder() / "weights"


def download(url: str, sha256: str) -> Path:
    """Returns the cached copy of `url`. Only a file with the right digest enters the cache."""
    path = cache_directory() / f"{sha256}{Path(url).suffix}"
    if path.exists():
        return path
    print(f"Downloading {url} to {path.parent}", file=sys.stderr)
    try:
        with urllib.request.urlopen(url, timeout=60) as response:
            content = response.read()
    except OSError as error:
        raise RequestError(f"Cannot download {url}: {error}. Save it as {path}.") from error
    digest = hashlib.sha256(content).hexdigest()
    if digest != sha256:
        raise RequestError(
            f"{url} has the SHA-256 digest {digest}, not {sha256}. Try again; if the publisher "
            "has changed the file, check the new one and record its digest in the example."
        )
    path.parent.mkdir(parents=True, exist_ok=True)
    with atomic_write(path) as file:
        file.write(content)
    return path


def read_safetensors(path: Path) -> Weights:
    """Maps the file's float32 tensors; the rest are step counters and index tables."""
    content = np.memmap(path, np.uint8, mode="r")
    data_start = _HEADER_LENGTH_BYTES + int.from_bytes(content[:_HEADER_LENGTH_BYTES], "little")
    header = json.loads(bytes(content[_HEADER_LENGTH_BYTES:data_start]))
    data = content[data_start:]
    return {
        name: data[slice(*entry["data_offsets"])].view("<f4").reshape(entry["shape"])
        for name, entry in header.items()
        if entry.get("dtype") == "F32"
    }


def published_weights(repository: str, sha256: str) -> Weights:
    url = f"https://huggingface.co/{repository}/resolve/main/model.safetensors"
    return read_safetensors(download(url, sha256))
