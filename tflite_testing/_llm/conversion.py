"""Converts a checkpoint to a float bundle, and writes quantized copies of that as .litertlm or .tflite files."""

import shutil
from collections.abc import Iterator
from pathlib import Path

from tflite_testing._convert.job import convert
from tflite_testing._core.converter_log import scrub
from tflite_testing._core.errors import ConversionFailed, Crash, RequestError
from tflite_testing._core.files import check_model_file, write_bytes
from tflite_testing._core.prose import counted
from tflite_testing._frameworks.table import OpenSource
from tflite_testing._llm.chat_settings import settings_for
from tflite_testing._llm.checkpoint import Checkpoint
from tflite_testing._llm.options import ExportOptions
from tflite_testing._options.conversion import ConversionOptions, Recipe
from tflite_testing._options.table import InputOptions, SourceOptions
from tflite_testing._quantize.recipes import rules_for
from tflite_testing._tflite import bundle
from tflite_testing._tflite.constants import block_scales
from tflite_testing._tflite.flatbuffer import Flatbuffer
from tflite_testing._tflite.numerics import is_rounded
from tflite_testing._workers.add_ons import QUANTIZER, find_add_on
from tflite_testing._workers.worker import Worker


def require_valid(recipes: list[Recipe | None]) -> None:
    """Raises RequestError for an invalid recipe, so that a typo does not cost a conversion."""
    with Worker() as worker:
        for recipe in filter(None, recipes):
            find_add_on(QUANTIZER)
            worker.call(_read_recipe, recipe)


def _read_recipe(recipe: Recipe) -> None:
    rules_for(ConversionOptions(recipe=recipe))  # The rules stay in the worker, which has imported their types.


def export(checkpoint: Checkpoint, options: ExportOptions, folder: Path) -> Path:
    """Converts the checkpoint, and returns the path of a float bundle in `folder` whose settings let it chat."""
    lengths = options.settled(checkpoint.facts.max_positions)
    try:
        exported = checkpoint.call("export", (folder / "export").absolute(), *lengths)
    except Crash as crash:
        raise ConversionFailed(f"The exporter {crash}.", scrub(checkpoint.worker.log()), crashed=True) from None
    except ConversionFailed as failure:
        log = scrub(checkpoint.worker.log() + failure.log)
        raise ConversionFailed(scrub(failure.message), log, said=failure.said) from None
    repair(checkpoint, exported, path := folder / f"float{bundle.SUFFIX}")
    shutil.rmtree(exported.parent)
    checkpoint.worker.close()  # The exporter patches transformers, and keeps its memory.
    return path


def repair(checkpoint: Checkpoint, source: Path, output: Path) -> None:
    """Writes a copy of a bundle with the chat template, the start token and the stop tokens of the checkpoint."""
    whole = bundle.Bundle(source)
    if whole.settings is None:
        raise RequestError(f"{source} has no section for a chat template and special tokens. Export it again.")
    settings = checkpoint.call("edit_settings", bytes(whole.read(whole.settings)), *settings_for(checkpoint))
    whole.write(output, {whole.settings: settings})


def write_converted(source: Path, recipe: Recipe | None, output: Path, echo_logs: bool = False) -> list[str]:
    """Writes a bundle or a TFLite model, quantized by a recipe if there is one, and returns notes about that.

    The output is a bundle if it has the suffix of one.
    """
    check_model_file(source, "TFLite model")
    whole = bundle.Bundle(source) if bundle.is_bundle(source) else None
    wants_bundle, notes = output.suffix.lower() == bundle.SUFFIX, list[str]()
    if wants_bundle and whole is None:
        raise RequestError(f"{source} has no tokenizer to put into {output}. Give a .litertlm file, or none.")
    if whole and not wants_bundle and bundle.EMBEDDER in whole.models:
        raise RequestError(f"{source} has a separate embedder, which one .tflite file cannot hold. Write a .litertlm.")

    def quantized(model: Flatbuffer) -> bytes:
        if is_rounded(model):
            raise RequestError(f"{source} is quantized already. Give its float model, or leave out the recipe.")
        with Worker(echo_logs=echo_logs) as worker:
            opened = OpenSource(SourceOptions(model.path))
            conversion = convert(worker, opened, ConversionOptions(recipe=recipe), InputOptions())
        notes.extend([*conversion.facts.notes, *_notes_on_blocks(Flatbuffer.read(conversion.model))])
        return conversion.model

    if whole and wants_bundle:
        roles = [role for role in (bundle.DECODER, bundle.EMBEDDER) if role in whole.models and recipe]
        whole.write(output, {whole.models[role]: quantized(Flatbuffer.from_bundle(whole, role)) for role in roles})
    else:
        model = Flatbuffer.read(source)
        write_bytes(output, quantized(model) if recipe else model.content)
    return notes


def _notes_on_blocks(model: Flatbuffer) -> Iterator[str]:
    """Yields a note if some weights have blocks, and others have smaller blocks or none."""
    sizes = {}
    for subgraph in range(model.subgraph_count):
        for tensor in (tensor for tensor in model.constants(subgraph).values() if tensor.is_quantized):
            scales = block_scales(model, subgraph, tensor)
            sizes[tensor.buffer] = tensor.stored_size // scales.stored_size if scales else 0
    for size in sorted(set(sizes.values()))[:-1]:
        layers = counted(list(sizes.values()).count(size), "layer")
        how = f"blocks of {size}" if size else "one scale for each channel"
        yield f"Blocks of {max(sizes.values())} weights are not used in {layers}, which got {how} instead."
