"""Runs a graph through the planned sequences in a worker, and compares each step's logits with the source's."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np

from tflite_testing._compare.thresholds import RELATIVE_TOLERANCE
from tflite_testing._compare.values import absolute_error, largest, without_masks
from tflite_testing._devices.host.devices import Xnnpack
from tflite_testing._llm.checks.graph import Decoder, Graphs, Rollout, TokenCall
from tflite_testing._llm.checks.plan import TokenSequence, fill_cache

# The engine's kernels round differently, so it may pick a token whose logit trails by this many times the typical error
# against the source. Much of that error comes from the weights, which both share, so the lead also has a fixed limit.
_TIE_FACTOR, _MAX_TIE = 4, 2.0


@dataclass(frozen=True)
class StepResult:
    """How one step's logits compare with the source's.

    Attributes:
      sequence: The index of the step's sequence.
      error: The largest error of a logit.
      tolerance: What the rule for floats allows for that.
      lead_error: The error in the lead of the source's first choice over its second.
      losses: The negative log probabilities of the true next token, for the source and for the graph. A step that
        does not measure quality has None.
    """

    sequence: int
    call: TokenCall
    error: float
    tolerance: float
    lead_error: float
    kl: float
    agrees: bool
    losses: tuple[float, float] | None

    @property
    def is_within_tolerance(self) -> bool:
        return self.error <= self.tolerance


@dataclass(frozen=True)
class Quality:
    """The means over the steps that measure quality. `kl` is the divergence from the source's predictions, in nats."""

    tokens: int
    kl: float
    top1_agreement: float
    perplexity: float
    source_perplexity: float

    @classmethod
    def of(cls, steps: list[StepResult]) -> "Quality":
        measured = [(step.kl, step.agrees, *step.losses) for step in steps if step.losses]
        kl, agreement, source_loss, loss = np.mean(measured, axis=0).tolist()
        return cls(len(measured), kl, agreement, float(np.exp(min(loss, 700))), float(np.exp(source_loss)))

    @property
    def perplexity_increase(self) -> float:
        return self.perplexity / self.source_perplexity - 1


def open_rollout(graphs: Graphs, pad_token: int) -> Rollout:
    """Loads a model as the engine runs it on a CPU, which is with XNNPACK."""
    return Rollout(graphs, pad_token, *(Xnnpack().load(model).invoke for model in graphs.models))


def compare_logits(rollout: Rollout, sequences: list[TokenSequence], expected: list[Path]) -> list[StepResult]:
    """Runs the sequences. `expected` has a .npy file for each, with the source's logits at its steps."""
    results = []
    for index, (sequence, path) in enumerate(zip(sequences, expected, strict=True)):
        rows = zip(sequence.steps, np.load(path, "r"), rollout.steps(sequence.tokens, sequence.calls), strict=True)
        for call, right, actual in rows:
            target = sequence.tokens[call.start + 1] if sequence.measures_quality else None
            results.append(_compare(index, call, np.asarray(right), actual, target))
    return results


def _compare(index: int, call: TokenCall, expected: np.ndarray, actual: np.ndarray, target: int | None) -> StepResult:
    error, scale = float(absolute_error(expected, actual).max()), largest(np.abs(without_masks(expected)))
    if not np.isfinite(error):
        actual = np.zeros_like(actual)  # The step is a finding, and the other figures stay numbers.
    right, own = _log_softmax(expected), _log_softmax(actual)
    kl = float(np.sum(np.exp(right) * (right - own)))
    lead_error = float(np.ptp((actual - expected)[np.argpartition(expected, -2)[-2:]]))
    losses = None if target is None else (-float(right[target]), -float(own[target]))
    agrees = bool(expected.argmax() == actual.argmax())
    return StepResult(index, call, error, RELATIVE_TOLERANCE * scale, lead_error, max(kl, 0.0), agrees, losses)


def _log_softmax(logits: np.ndarray) -> np.ndarray:
    shifted = np.maximum(logits.astype(np.float64) - logits.max(), -1e9)
    return shifted - np.log(np.exp(shifted).sum())


def tie_margin(steps: list[StepResult]) -> float:
    """Returns how near two logits of a graph must be for another kernel to choose the second."""
    typical = float(np.sqrt(np.mean([step.lead_error**2 for step in steps])))
    return max(min(_TIE_FACTOR * typical, _MAX_TIE), *(step.tolerance for step in steps))


def greedy_answer(
    rollout: Rollout,
    decoder: Decoder,
    prompt: list[int],
    length: int,
    stops: frozenset[int],
    suppressed: tuple[int, ...],
    margin: float,
) -> list[list[int]]:
    """Generates up to `length` tokens, or until one of `stops`.

    Returns for each step the first choice, followed by the tokens whose logits are within `margin` of it.
    """
    list(rollout.steps(prompt, fill_cache(decoder, 0, len(prompt) - 1)))
    token, choices = prompt[-1], []
    for position in range(len(prompt) - 1, len(prompt) - 1 + length):
        logits = rollout.run(TokenCall(decoder.decode, position), [token])
        logits[list(suppressed)] = -np.inf
        token = int(logits.argmax())
        close = np.flatnonzero(logits >= logits[token] - margin).tolist()
        choices.append([token, *(other for other in close if other != token)])
        if token in stops:
            break
    return choices
