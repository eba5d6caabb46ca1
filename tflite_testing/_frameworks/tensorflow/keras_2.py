"""Loads files that Keras 2 wrote, with the tf-keras package.

Keras 3 rejects some of these files and computes others differently, as it does those with hard_sigmoid.
"""

import contextlib
import json
import zipfile
from importlib import metadata
from pathlib import Path
from typing import Any

from tflite_testing._core.errors import RequestError
from tflite_testing._frameworks.tensorflow.formats import Format
from tflite_testing._workers.add_ons import KERAS_2, NotInEnvironment, find_add_on, import_add_on


def is_for_tf_keras(kind: Format, path: Path) -> bool:
    """Says whether Keras 2 wrote the file and tf-keras is available to load it, installing tf-keras if needed.

    Raises RequestError if the install fails, or if tf-keras is missing and Keras 3 would compute the model differently.
    """
    config = None
    with contextlib.suppress(OSError, ValueError, KeyError, zipfile.BadZipFile):  # Loading reports a damaged file.
        if kind in (Format.KERAS, Format.HDF5) and _read_metadata(kind, path, "keras_version").startswith("2."):
            config = _read_metadata(kind, path, "model_config")
    if config is None:
        return False
    try:
        find_add_on(KERAS_2)
    except NotInEnvironment as error:
        if '"hard_sigmoid"' in config and not metadata.version("keras").startswith("2."):
            raise RequestError(
                f"{path} is a Keras 2 file with hard_sigmoid, which Keras 3 computes with another slope. {error}"
            ) from None
        return False
    return True


def load(kind: Format, path: Path, custom_objects: dict[str, Any], is_trusted: bool) -> Any:
    """Loads a Keras 2 model with tf-keras. A file that contains Python code is rejected unless it `is_trusted`."""
    # The safe mode of tf-keras does not cover HDF5 files.
    if kind is Format.HDF5 and not is_trusted and _has_lambda(json.loads(_read_metadata(kind, path, "model_config"))):
        raise ValueError("A Lambda layer needs safe_mode=False.")
    keras = import_add_on(KERAS_2)
    return keras.saving.load_model(str(path), custom_objects, compile=False, safe_mode=not is_trusted)


def _read_metadata(kind: Format, path: Path, key: str) -> str:
    """Reads the "keras_version" or the "model_config" from a Keras file."""
    if kind is Format.KERAS:
        with zipfile.ZipFile(path) as archive:
            if key == "model_config":
                return archive.read("config.json").decode()
            return json.loads(archive.read("metadata.json"))[key]
    import h5py

    with h5py.File(path) as file:
        return value.decode() if isinstance(value := file.attrs[key], bytes) else value


def _has_lambda(config: Any) -> bool:
    if isinstance(config, dict):
        return config.get("class_name") == "Lambda" or _has_lambda(list(config.values()))
    return isinstance(config, list) and any(map(_has_lambda, config))
