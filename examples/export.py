"""Writes an example as a SavedModel: python -m examples.export resnet18 /tmp/resnet18"""

import argparse
import functools
import importlib
import sys
from pathlib import Path

from examples.network import Network, tf
from examples.weights import published_weights
from tflite_testing._core.errors import RequestError

EXAMPLES = ("resnet18", "minilm", "distilgpt2")


def export(name: str, directory: Path) -> None:
    example = importlib.import_module(f"examples.{name}")
    network = Network(published_weights(example.REPOSITORY, example.SHA256))
    forward = tf.function(functools.partial(example.forward, network), autograph=False)
    signature = forward.get_concrete_function(*example.INPUTS)
    module = tf.Module()
    module.weights = network.variables
    tf.saved_model.save(module, str(directory), signatures=signature)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("name", choices=EXAMPLES)
    parser.add_argument("directory", type=Path)
    arguments = parser.parse_args()
    try:
        export(arguments.name, arguments.directory)
    except RequestError as error:
        sys.exit(str(error))


if __name__ == "__main__":
    main()
