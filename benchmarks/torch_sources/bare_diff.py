"""Converts a .pt2 file of one input, and makes the calls that `tflite-testing diff` makes of PyTorch and LiteRT.

python bare_diff.py MODEL RUNS
"""

import sys

import litert_torch
import numpy as np
import torch
from ai_edge_litert.interpreter import Interpreter, OpResolverType


def main(source: str, runs: int) -> None:
    torch.set_num_threads(1)
    program = torch.export.load(source)
    module, ((example,), _) = program.module(), program.example_inputs
    model = bytes(litert_torch.convert(module, (example,)).model_content())

    def sample(index: int) -> np.ndarray:
        return np.random.default_rng(index).uniform(-1, 1, example.shape).astype(np.float32) * (index < runs)

    with torch.no_grad():
        expected = [module(torch.from_numpy(sample(index))).numpy() for index in range(runs + 1)]
    for resolver in (OpResolverType.BUILTIN_WITHOUT_DEFAULT_DELEGATES, OpResolverType.AUTO):
        for first in range(runs + 1):
            runner = Interpreter(model_content=model, experimental_op_resolver_type=resolver).get_signature_runner()
            for index in (first, (first + 1) % runs) if first < runs else (first,):
                np.testing.assert_allclose(runner(args_0=sample(index))["output_0"], expected[index], atol=1e-3)


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]))
