"""Finds the prefill and decode signatures of a language model, and calls them as LiteRT-LM does."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from tflite_testing._core.errors import RequestError
from tflite_testing._core.files import check_model_file
from tflite_testing._core.findings import Fact
from tflite_testing._core.prose import first_few
from tflite_testing._core.tensors import Signature, Tensors, TensorSpec, is_integer, numpy_dtype
from tflite_testing._tflite import bundle
from tflite_testing._tflite.flatbuffer import Flatbuffer

Invoke = Callable[[str, Tensors], Tensors]

_MASKED = -0.7  # The engine hides a position with this fraction of the largest float, to leave room for the scores.
_AS_EXPORTED = "Give a model that litert-torch has exported for the CPU or the GPU, with a fixed cache length."


@dataclass(frozen=True)
class Graphs:
    """The TFLite models of one file: the `main` one, and an `embedder` if that takes embeddings in place of tokens."""

    main: Flatbuffer
    embedder: Flatbuffer | None = None

    @classmethod
    def read(cls, path: Path) -> "Graphs":
        check_model_file(path, "TFLite model")
        if not bundle.is_bundle(path):
            return cls(Flatbuffer.read(path))
        whole = bundle.Bundle(path)
        roles = [bundle.DECODER, *({bundle.EMBEDDER} & whole.models.keys())]
        return cls(*(Flatbuffer.from_bundle(whole, role) for role in roles))

    @property
    def models(self) -> list[Flatbuffer]:
        return [self.main, self.embedder] if self.embedder else [self.main]


@dataclass(frozen=True)
class TokenSignature:
    """A signature that takes `length` tokens. `roles` names its other inputs than the `caches`, by what they are."""

    key: str
    length: int
    cache_length: int
    roles: dict[str, str]
    caches: dict[str, tuple[int | None, ...] | None]
    logits: str | None


@dataclass(frozen=True)
class Decoder:
    """A decode signature, and the prefill signatures that share its cache, shortest first."""

    decode: TokenSignature
    prefills: tuple[TokenSignature, ...]


@dataclass(frozen=True)
class TokenCall:
    """One call of a signature on `count` tokens from the position `start`. A prefill signature pads the rest."""

    signature: TokenSignature = field(repr=False)
    start: int
    count: int = 1
    is_step: bool = False

    @property
    def place(self) -> Fact:
        return Fact("at_position", position=self.start, signature=self.signature.key)


def find_decoders(graphs: Graphs) -> list[Decoder]:
    """Returns the decoders of a model, one for each length of cache. Raises RequestError if it is no language model."""
    name, signatures = graphs.main.name, graphs.main.signatures()
    with_cache = [signature for signature in signatures.values() if signature.inputs.keys() & signature.outputs.keys()]
    found = [_token_signature(name, signature) for signature in with_cache]
    prefills = [signature for signature in found if "prefill" in signature.key.lower() or not signature.logits]
    prefills.sort(key=lambda signature: signature.length)
    decoders = [
        Decoder(decode, tuple(prefill for prefill in prefills if prefill.caches == decode.caches))
        for decode in found
        if decode.length == 1 and decode not in prefills
    ]
    if not decoders:
        raise RequestError(
            f"{name} is not a language model with a cache: none of its signatures ({first_few(list(signatures), 5)}) "
            "takes one token, returns its caches under their inputs' names, and gives logits. Test it with `diff`."
        )
    if "embeddings" in decoders[0].decode.roles and graphs.embedder is None:
        raise RequestError(f"{name} takes embeddings, and has no embedder. Give the whole .litertlm file.")
    return sorted(decoders, key=lambda decoder: decoder.decode.cache_length)


def _token_signature(name: str, signature: Signature) -> TokenSignature:
    caches = {key: spec.shape for key, spec in signature.inputs.items() if key in signature.outputs}
    roles: dict[str, str] = {}
    for key, spec in signature.inputs.items():
        if spec.shape is None or None in spec.shape or spec.quantization:
            kind = "is quantized" if spec.quantization else "has a dynamic shape"
            raise RequestError(f"The input {key} of {name} {kind}, which `llm` does not support. {_AS_EXPORTED}")
        if key not in caches and ((role := _role(key.lower(), spec)) is None or roles.setdefault(role, key) != key):
            raise RequestError(f"`llm` does not know how to fill the input {key} of {name}. {_AS_EXPORTED}")
    for needed in (("tokens", "embeddings"), ("positions",), ("mask",)):
        if roles.keys().isdisjoint(needed):
            raise RequestError(f"The signature {signature.key} of {name} takes no {needed[0]}. {_AS_EXPORTED}")
    others = [key for key in signature.outputs if key not in caches]
    logits = next((key for key in others if "logit" in key.lower() or len(others) == 1), None)
    length, cache_length = ((signature.inputs[roles[role]].shape or (0,))[-1] or 0 for role in ("positions", "mask"))
    return TokenSignature(signature.key, length, cache_length, roles, caches, logits)


def _role(name: str, spec: TensorSpec) -> str | None:
    if "mask" in name:
        return None if "local" in name else "mask"
    if is_integer(spec.dtype):
        return "positions" if "pos" in name else "extent" if "param" in name else "tokens"
    return "embeddings" if name in ("embeddings", "inputs_embeds") else None


class Rollout:
    """Runs calls of one language model, and carries its cache from each to the next.

    `invoke` runs the main model, and `embed` the embedder.
    """

    def __init__(self, graphs: Graphs, pad_token: int, invoke: Invoke, embed: Invoke | None = None) -> None:
        self._signatures, self._pad_token = graphs.main.signatures(), pad_token
        self._invoke, self._embed = invoke, embed
        embedders = graphs.embedder.signatures().values() if graphs.embedder else ()
        self._embedders = [(signature.key, spec) for signature in embedders for spec in signature.inputs.values()]
        self.cache: Tensors = {}

    def steps(self, tokens: Sequence[int], calls: Sequence[TokenCall]) -> Iterator[np.ndarray]:
        """Makes the calls from an empty cache, and yields the logits of each step."""
        self.cache = {}
        for call in calls:
            logits = self.run(call, tokens[call.start : call.start + call.count])
            if call.is_step:
                yield logits

    def run(self, call: TokenCall, tokens: Sequence[int]) -> np.ndarray:
        """Makes one call, and returns its logits, which are empty if it has none."""
        signature, specs = call.signature, self._signatures[call.signature.key].inputs
        inputs = {name: self._input(role, specs[name], call, tokens) for role, name in signature.roles.items()}
        cache = self.cache or {name: _zeros(specs[name]) for name in signature.caches}
        outputs = self._invoke(signature.key, inputs | cache)
        self.cache = {name: outputs[name] for name in signature.caches}
        return outputs[signature.logits].astype(np.float32).ravel() if signature.logits else np.empty(0)

    def _input(self, role: str, spec: TensorSpec, call: TokenCall, tokens: Sequence[int]) -> np.ndarray:
        values, end = _zeros(spec), call.start + call.count
        if role == "tokens":
            values[...] = [*tokens, *[self._pad_token] * (call.signature.length - call.count)]
        elif role == "embeddings":
            values[..., : call.count, :] = [self._embedding(token) for token in tokens]
        elif role == "positions":
            values[..., : call.count] = range(call.start, end)
        elif role == "extent":
            values[..., :3] = call.start, end, end
        else:
            visible = np.zeros(values.shape, bool)
            visible[..., : call.count, :] = np.arange(values.shape[-1]) <= np.arange(call.start, end)[:, None]
            if spec.dtype == "bool":
                return visible
            values[~visible] = _MASKED * np.finfo(values.dtype).max
        return values

    def _embedding(self, token: int) -> np.ndarray:
        assert self._embed is not None
        key, spec = min(self._embedders, key=lambda embedder: _zeros(embedder[1]).size)
        (rows,) = self._embed(key, {spec.name: (tokens := _zeros(spec) + token)}).values()
        return rows.reshape(tokens.size, -1)[0]


def _zeros(spec: TensorSpec) -> np.ndarray:
    return np.zeros([size or 1 for size in spec.shape or ()], numpy_dtype(spec.dtype))
