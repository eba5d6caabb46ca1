"""A PyTorch model as the reference, saved by `torch.export.save` after `eval()`. It takes pictures channels first."""

import functools

import numpy as np
import torch


@functools.cache
def _model() -> torch.nn.Module:
    return torch.export.load("model.pt2").module()


def run(inputs: dict[str, np.ndarray]) -> np.ndarray:
    (image,) = inputs.values()
    with torch.no_grad():
        return _model()(torch.tensor(image).permute(0, 3, 1, 2)).numpy()
