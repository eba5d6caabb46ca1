"""Reproduces the known bugs of litert-torch, with nothing but PyTorch, litert-torch and LiteRT.

    python testing/torch_bugs.py [NAME ...]

Each bug has an example under its name in docs/generated/known_bugs.md. It is converted and run as written, which fails,
and with the workaround, which must return what PyTorch returns for the example as written. The exit code is 1 while a
bug shows, and 2 if a workaround fails.
"""

import os
import sys
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import nn
from torch.nn import functional as F


class Example(NamedTuple):
    """A function or module with a bug, and an equivalent one without."""

    inputs: list[torch.Tensor]
    as_written: Callable[..., Any]
    workaround: Callable[..., Any]


class Call(nn.Module):
    def __init__(self, function: Callable[..., Any]) -> None:
        super().__init__()
        self.function = function

    def forward(self, *inputs: torch.Tensor) -> Any:
        return self.function(*inputs)


def normal(*shape: int, seed: int = 0) -> torch.Tensor:
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


class RunningSum(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.register_buffer("total", torch.zeros(3))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.total.add_(x) * 2


def transposed_layers(is_contiguous: bool) -> nn.Module:
    layers = [nn.Linear(16, 16, bias=False) for _ in range(24)]
    for seed, layer in enumerate(layers):
        weight = (normal(16, 16, seed=seed) / 4).t()
        layer.weight.data = weight.contiguous() if is_contiguous else weight
    return nn.Sequential(*layers)


def attention_with_zero_rows(x: torch.Tensor, mask: torch.Tensor) -> torch.Tensor:
    seen = mask.any(-1, keepdim=True)
    return F.scaled_dot_product_attention(x, x, x, mask | ~seen) * seen


# Its workaround has another interface, so it is compared over two calls, and is not among the EXAMPLES.
LOST_STATE = Example([normal(3)], RunningSum(), lambda x, total: ((total + x) * 2, total + x))

EXAMPLES = {
    "torch-nearest-takes-other-pixels": Example(
        [normal(1, 2, 7, 8)],
        lambda x: F.interpolate(x, (13, 4)),
        lambda x: x.index_select(2, torch.arange(13) * 7 // 13)[..., ::2],
    ),
    "torch-attention-masked-row": Example(
        [normal(1, 2, 4, 8), torch.ones(4, 4, dtype=torch.bool).tril(-1)],
        lambda x, mask: F.scaled_dot_product_attention(x, x, x, mask),
        attention_with_zero_rows,
    ),
    "torch-strided-constant-replaced": Example([normal(2, 16)], transposed_layers(False), transposed_layers(True)),
    "torch-sort-does-not-load": Example(
        [normal(3, 5)], lambda x: x.sort(1).values, lambda x: x.gather(1, x.topk(5, 1, largest=False).indices)
    ),
    "torch-scatter-add-does-not-load": Example(
        [normal(2, 3), torch.tensor([[0, 1, 0, 2], [2, 2, 1, 0]]), normal(2, 4, seed=1)],
        lambda x, index, source: x.scatter_add(1, index, source),
        lambda x, index, source: x + ((index[..., None] == torch.arange(3)) * source[..., None]).sum(-2),
    ),
}


def arrays(results: Any) -> list[np.ndarray]:
    return [result.detach().numpy() for result in (results if isinstance(results, tuple | list) else [results])]


def converted(function: Callable[..., Any], inputs: list[torch.Tensor]) -> Callable[..., list[np.ndarray]]:
    """Converts a function, and returns one that runs the result on LiteRT's builtin kernels."""
    import litert_torch
    from ai_edge_litert.interpreter import Interpreter, OpResolverType

    model = litert_torch.convert(Call(function).eval(), tuple(value.clone() for value in inputs)).model_content()
    kernels = OpResolverType.BUILTIN_WITHOUT_DEFAULT_DELEGATES
    runner = Interpreter(model_content=bytes(model), experimental_op_resolver_type=kernels).get_signature_runner()

    def run(*values: Any) -> list[np.ndarray]:
        details = runner.get_input_details()
        outputs = runner(**{name: np.asarray(values[int(name[5:])], details[name]["dtype"]) for name in details})
        return [outputs[f"output_{index}"] for index in range(len(outputs))]

    return run


def difference(expected: list[np.ndarray], actual: list[np.ndarray]) -> str | None:
    for wanted, got in zip(expected, actual, strict=True):
        if wanted.shape != got.shape:
            return f"PyTorch gives the shape {wanted.shape}, and LiteRT {got.shape}"
        if (wrong := ~np.isclose(got, wanted, rtol=1e-3, atol=1e-5, equal_nan=True)).any():
            return f"PyTorch gives {wanted[wrong][:4]} where LiteRT gives {got[wrong][:4]}"
    return None


def failure_of(function: Callable[..., Any], example: Example) -> str | None:
    """Returns how the conversion of a function differs from the example as written, or None if it does not."""
    expected = arrays(example.as_written(*(value.clone() for value in example.inputs)))
    try:
        return difference(expected, converted(function, example.inputs)(*example.inputs))
    except Exception as error:
        return f"{type(error).__name__}: {str(error).strip().splitlines()[0]}"


def failures_of_lost_state() -> tuple[str | None, str | None]:
    (x,), module, explicit = LOST_STATE
    as_written, workaround = converted(module, [x]), converted(explicit, [x, x])
    module(x), as_written(x)
    expected, (_, total) = arrays(module(x)), workaround(x, torch.zeros(3))
    return difference(expected, as_written(x)), difference(expected, workaround(x, total)[:1])


def main(names: list[str]) -> int:
    os.environ["LITERT_TORCH_SHOW_PROGRESS"] = "n"
    known, status = ["buffer-update-dropped", *EXAMPLES], 0
    if unknown := set(names) - set(known):
        sys.exit(f"No bug is named {', '.join(sorted(unknown))}. Choose from: {', '.join(known)}")
    for name in names or known:
        if example := EXAMPLES.get(name):
            bug, workaround = failure_of(example.as_written, example), failure_of(example.workaround, example)
        else:
            bug, workaround = failures_of_lost_state()
        print(f"{name}\n  as written: {bug or 'right'}\n  workaround: {workaround or 'right'}", flush=True)
        status = max(status, 2 if workaround else int(bool(bug)))
    return status


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
