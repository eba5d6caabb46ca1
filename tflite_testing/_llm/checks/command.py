"""Runs `llm`: converts the checkpoint or takes the user's files, tests each, and reports the results."""

import json
import os
import tempfile
from collections.abc import Iterator
from dataclasses import asdict
from pathlib import Path

from tflite_testing._convert.status import read_status
from tflite_testing._core.bazel_protocol import requested_junit_path, write_junit
from tflite_testing._core.errors import ConversionFailed, RequestError
from tflite_testing._core.files import write_text
from tflite_testing._core.findings import PASSING, Fact, Finding, verdict
from tflite_testing._core.prose import one_line, with_hanging_indent
from tflite_testing._core.strict_json import dumps, plain
from tflite_testing._llm import conversion
from tflite_testing._llm.checkpoint import Checkpoint
from tflite_testing._llm.checks.gates import QualityBaseline
from tflite_testing._llm.checks.graph import Graphs, find_decoders
from tflite_testing._llm.checks.language_test import LanguageTest
from tflite_testing._llm.checks.subject import FileResult
from tflite_testing._llm.checks.text import read_text
from tflite_testing._llm.options import DEFAULT_RECIPES, FLOAT, ExportOptions, LanguageModelOptions, parse_recipe
from tflite_testing._options.conversion import Recipe
from tflite_testing._report.junit import JunitCase, junit_xml
from tflite_testing._report.stored_reports import LLM_FORMAT, LLM_JSON, LLM_VERSION
from tflite_testing._report.wording import describe
from tflite_testing._tflite import bundle
from tflite_testing._tflite.numerics import is_rounded


def run_language_test(options: LanguageModelOptions, echo_logs: bool) -> bool:
    """Runs the whole test, prints its result as it goes, and returns whether it passed."""
    report, quality = _withdraw_report(options.report_dir), options.quality
    facts = [read_status(path) for path in options.conversion_status]
    text, recipes = read_text(quality.text), _recipes(options)
    if quality.update_baseline and quality.baseline is None:
        raise RequestError("--update_baseline needs the file to write: add --baseline=FILE.")
    baseline = QualityBaseline(quality.baseline, quality.update_baseline) if quality.baseline else None
    for path in filter(None, (*options.tflite_model, options.reference_tflite_model)):
        _check_file(path, is_reference=path is options.reference_tflite_model)
    results = []
    with Checkpoint(options.checkpoint.as_source(), echo_logs) as checkpoint, tempfile.TemporaryDirectory() as scratch:
        conversion.require_valid(list(recipes.values()))
        test, source = LanguageTest(checkpoint, options, text, Path(scratch), echo_logs), checkpoint.facts
        print(f"Source: {one_line(str(checkpoint.folder))} ({one_line(source.architecture)}; {source.versions})")
        print(f"Text:   {one_line(text.name)}", flush=True)
        notes = [describe(Fact("short_text"))] if test.is_text_extended else []
        for note in dict.fromkeys([*notes, *(note for fact in facts for note in fact.notes)]):
            print(f"Note: {note}")
        for result, file in _files(checkpoint, options, recipes, Path(scratch), echo_logs):
            if file:
                test.check(result, file, None if quality.update_baseline else baseline)
            print("", *_lines(result), sep="\n", flush=True)
            results.append(result)
    failed = [result.label for result in results if verdict(result.findings) not in PASSING]
    qualities = {result.label: result.quality for result in results if result.quality}
    if rows := [(result.label, result.size, asdict(result.quality)) for result in results if result.quality]:
        print("", describe(Fact("quality_table", rows=rows)), sep="\n")
    if baseline and quality.update_baseline and not failed:
        baseline.write(qualities, test.digest)
        print(f"Wrote {baseline.path}.")
    print("", describe(Fact("language_verdict", failed=failed, count=len(results))), sep="\n")
    _write_reports(report, results)
    return not failed


def _recipes(options: LanguageModelOptions) -> dict[str, Recipe | None]:
    """Returns the recipes to apply, by label. There are none if the user's files are tested as they are."""
    if options.tflite_model and options.export != ExportOptions():
        raise RequestError("--prefill_lengths and --cache_length are for a conversion. Remove them, or --tflite_model.")
    if options.quantization_recipe and len(options.tflite_model) > 1:
        raise RequestError("--quantization_recipe quantizes one float file, but --tflite_model names several.")
    names = options.quantization_recipe or (() if options.tflite_model else DEFAULT_RECIPES)
    return {recipe.name if recipe else FLOAT: recipe for recipe in map(parse_recipe, names)}


def _check_file(path: Path, is_reference: bool) -> None:
    """Raises RequestError for a file that cannot be used, before any slow step."""
    find_decoders(graphs := Graphs.read(path))
    if is_reference and any(map(is_rounded, graphs.models)):
        raise RequestError(f"--reference_tflite_model is {path}, which is quantized. Give the float model.")


def _files(
    checkpoint: Checkpoint, options: LanguageModelOptions, recipes: dict[str, Recipe | None], folder: Path, echo: bool
) -> Iterator[tuple[FileResult, Path | None]]:
    """Yields each file to test with its empty result, or a result with a finding if the file could not be made."""
    if not recipes:
        paths = list(dict.fromkeys(options.tflite_model))
        are_distinct = len({path.stem for path in paths}) == len(paths)
        yield from ((FileResult(path.stem if are_distinct else str(path)), path) for path in paths)
        return
    try:
        (source,) = options.tflite_model or [conversion.export(checkpoint, options.export, folder)]
    except ConversionFailed as failure:
        yield FileResult("conversion", findings=[Finding("convert", "convert", failure.message)]), None
        return
    output = folder / f"quantized{bundle.SUFFIX if bundle.is_bundle(source) else '.tflite'}"
    for label, recipe in recipes.items():
        try:
            notes = conversion.write_converted(source, recipe, output, echo) if recipe else []
        except ConversionFailed as failure:
            yield FileResult(label, findings=[Finding("convert", "convert", failure.message)]), None
        else:
            yield FileResult(label, notes=list(notes)), output if recipe else source


def _lines(result: FileResult) -> list[str]:
    lines = [f"ok   {describe(check)}" for check in result.checks]
    lines += [f"Note: {describe(note)}" for note in result.notes]
    lines += [f"FAIL ({finding.kind}): {describe(finding.fact)}" for finding in result.findings]
    lines += [describe(result.workaround)] if result.workaround else []
    return [f"{one_line(result.label)}:", *("  " + with_hanging_indent(line).replace("\n", "\n  ") for line in lines)]


def _withdraw_report(folder: Path | None) -> Path | None:
    """Removes an earlier run's report, and returns where to write this one. Raises RequestError for another's file."""
    if not (name := folder or os.environ.get("TEST_UNDECLARED_OUTPUTS_DIR")):
        return None
    if (path := Path(name, LLM_JSON)).exists():
        if f'"format": {json.dumps(LLM_FORMAT)},'.encode() not in path.read_bytes():
            raise RequestError(f"{path} was not written by tflite-testing. Give another --report_dir.")
        path.unlink()
    return path


def _write_reports(path: Path | None, results: list[FileResult]) -> None:
    if junit := requested_junit_path():
        cases = []
        for result in results:
            failure = "\n".join(describe(finding.fact) for finding in result.findings)
            cases.append(JunitCase(result.label, failure=failure or None, output="\n".join(_lines(result))))
        write_junit(junit, junit_xml(os.environ.get("TEST_TARGET", "llm"), cases))
    if path:
        overall = verdict([finding for result in results for finding in result.findings])
        models = list(map(_as_json, results))
        content = {"format": LLM_FORMAT, "version": LLM_VERSION, "verdict": overall, "models": models}
        write_text(path, dumps(plain(content)) + "\n")


def _as_json(result: FileResult) -> dict[str, object]:
    return {
        "name": result.label,
        "verdict": verdict(result.findings),
        "bytes": result.size,
        "quality": result.quality and asdict(result.quality),
        "checks": list(map(describe, result.checks)),
        "notes": list(map(describe, result.notes)),
        "findings": [{"kind": finding.kind, "message": describe(finding.fact)} for finding in result.findings],
        "workaround": result.workaround and describe(result.workaround),
    }
