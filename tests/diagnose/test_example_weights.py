import hashlib
import json

import numpy as np
import pytest

from examples import weights
from tflite_testing._core.errors import RequestError

KERNEL = np.arange(6, dtype="<f4").reshape(2, 3)


@pytest.fixture
def published(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    header = {
        "__metadata__": {"format": "pt"},
        "steps": {"dtype": "I64", "shape": [], "data_offsets": [0, 8]},
        "kernel": {"dtype": "F32", "shape": [2, 3], "data_offsets": [8, 32]},
    }
    text = json.dumps(header).encode()
    path = tmp_path / "model.safetensors"
    path.write_bytes(len(text).to_bytes(8, "little") + text + bytes(8) + KERNEL.tobytes())
    return path, hashlib.sha256(path.read_bytes()).hexdigest()


def test_weights_are_fetched_once_and_read(published):
    path, digest = published
    weights.download(path.as_uri(), digest)
    path.unlink()
    read = weights.read_safetensors(weights.download(path.as_uri(), digest))
    assert list(read) == ["kernel"]
    np.testing.assert_array_equal(read["kernel"], KERNEL)


def test_another_file_is_refused_and_not_kept(published):
    path, digest = published
    with pytest.raises(RequestError, match=digest):
        weights.download(path.as_uri(), "0" * 64)
    assert not weights.cache_directory().exists()


def test_a_failed_download_says_where_to_put_the_file(published):
    path, digest = published
    with pytest.raises(RequestError, match=f"Save it as .*{digest}"):
        weights.download(path.with_name("absent").as_uri(), digest)
