"""Plans the calls of a test: steps through the text for quality, and sequences that reach every part of the cache."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass

from tflite_testing._llm.checks.graph import Decoder, TokenCall, TokenSignature

_STEPS_AFTER_PREFILL, _LAST_STEPS = 2, 4


@dataclass(frozen=True)
class TokenSequence:
    """Calls that start from an empty cache. If it `measures_quality`, `tokens` ends with the last step's target."""

    tokens: tuple[int, ...]
    calls: tuple[TokenCall, ...]
    measures_quality: bool = False

    @property
    def steps(self) -> list[TokenCall]:
        return [call for call in self.calls if call.is_step]

    @property
    def for_source(self) -> tuple[list[int], list[int]]:
        """The tokens that the source reads at once, and the positions at which its logits are wanted."""
        return list(self.tokens[: self.calls[-1].start + 1]), [call.start for call in self.steps]


def plan_sequences(
    decoders: list[Decoder], text: list[int], start: list[int], steps: int, max_positions: int | None
) -> list[TokenSequence]:
    """Returns the sequences of a test, each of which begins with the tokens `start` and goes on with the `text`.

    Quality is measured by decode alone, so that its figures do not depend on a file's prefill lengths. The other
    sequences repeat the text until the cache is full.
    """
    decode, sequences, remaining = decoders[-1].decode, [], text
    room = min(decode.cache_length, max_positions or decode.cache_length)
    while steps and len(start) + len(remaining) > 1:
        tokens = (*start, *remaining)[: min(room, steps) + 1]
        sequences.append(TokenSequence(tokens, tuple(_steps(decode, 0, len(tokens) - 1)), measures_quality=True))
        remaining, steps = remaining[len(tokens) - len(start) :], steps - (len(tokens) - 1)
    for decoder in decoders:
        room = min(decoder.decode.cache_length, max_positions or decoder.decode.cache_length)
        tokens = tuple(itertools.islice(itertools.chain(start, itertools.cycle(text)), room))
        sequences += [TokenSequence(tokens[: calls[-1].start + 1], tuple(calls)) for calls in _cover(decoder, room)]
    return sequences


def _cover(decoder: Decoder, room: int) -> Iterator[list[TokenCall]]:
    """Yields sequences in which each prefill signature runs full and partly full, and the last fills the cache."""
    calls: list[TokenCall] = []
    position = 0
    for prefill in decoder.prefills:
        for wanted in (prefill.length, prefill.length // 2 + 1):
            if calls and position + prefill.length + _STEPS_AFTER_PREFILL > room:
                yield calls
                calls, position = [], 0
            count = min(wanted, room - 1)
            end = min(position + count + _STEPS_AFTER_PREFILL, room)
            calls += [TokenCall(prefill, position, count), *_steps(decoder.decode, position + count, end)]
            position = end
    last = max(room - _LAST_STEPS, position)
    yield [*calls, *fill_cache(decoder, position, last), *_steps(decoder.decode, last, room)]


def fill_cache(decoder: Decoder, position: int, end: int) -> list[TokenCall]:
    """Returns few calls that write the positions up to `end`.

    A prefill signature writes its padding too, so it runs only where all of its length fits into the cache.
    """
    calls = []
    while position < end:
        room = decoder.decode.cache_length - position
        fitting = [prefill for prefill in decoder.prefills if prefill.length <= room] or [decoder.decode]
        signature = next((prefill for prefill in fitting if prefill.length >= end - position), fitting[-1])
        count, last_start = min(signature.length, end - position), decoder.decode.cache_length - signature.length
        if position < last_start < position + count < end:
            count = last_start - position  # Stop where one more call fits, and so spare many calls of decode.
        calls.append(TokenCall(signature, position, count))
        position += count
    return calls


def _steps(decode: TokenSignature, start: int, end: int) -> list[TokenCall]:
    return [TokenCall(decode, position, is_step=True) for position in range(start, end)]
