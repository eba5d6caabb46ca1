import math
import tempfile

import ml_dtypes
import numpy as np
import pytest

from tflite_testing._reference.store import StoreReader, StoreWriter, TooLarge

TENSORS = {
    "scalar": np.array(-0.5, "float32"),
    "empty": np.zeros((2, 0), "int64"),
    "transposed": np.arange(6, dtype="int8").reshape(2, 3).T,
    "bfloat": np.array([1.5, np.inf], ml_dtypes.bfloat16),
    "wörds": np.array([[b"a\n", b""], [b"\0\xff", b"z"]], object),
}


def test_every_kind_of_tensor_comes_back():
    with tempfile.TemporaryFile() as file:
        writer = StoreWriter(file, math.inf)
        writer.put("call", TENSORS)
        writer.finish({"note": "kept"})
        store = StoreReader(file)
        for name, tensor in TENSORS.items():
            np.testing.assert_array_equal(store.get("call", name)[name], tensor, strict=True)
        assert (store.get("other"), store.header["note"]) == (None, "kept")


def test_it_stops_at_its_limit():
    with tempfile.TemporaryFile() as file, pytest.raises(TooLarge):
        StoreWriter(file, 100).put("call", {"x": np.zeros(100)})
