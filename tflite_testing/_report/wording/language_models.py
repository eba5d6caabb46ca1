"""The sentences of `llm`: about a language model's graph, its quality, and its bundle in LiteRT-LM."""

import math
import shlex
from collections.abc import Mapping, Sequence

from tflite_testing._core.prose import counted, first_few, one_line

_FIGURES = {
    "kl": ("The mean KL divergence from the source", ".3g", "max_kl"),
    "top1_agreement": ("Top-1 agreement with the source", ".1%", "min_top1_agreement"),
    "perplexity_increase": ("The rise of the perplexity over the source's", ".1%", "max_perplexity_increase"),
}
_UPDATE = "To accept the new figures, run with --update_baseline, or `bazel run` the test's .update target."
_SHOWN = 60  # Characters of a text.


def language_verdict(failed: Sequence[str], count: int) -> str:
    if not failed:
        return f"PASS: {'the' if count == 1 else 'every'} model passes every check."
    return f"FAIL: {first_few(list(map(one_line, failed)), 6)}" + (
        f" ({len(failed)} of {count})." if count > 1 else "."
    )


def quality_table(rows: Sequence[tuple[str, int, Mapping[str, float]]]) -> str:
    cells = [[f"On {counted(int(rows[0][2]['tokens']), 'token')}", "Size", "KL", "Top-1", "Perplexity", "Source's"]]
    for label, size, quality in rows:
        figures = [f"{size / 1e6:,.1f} MB", f"{quality['kl']:.2g}", f"{quality['top1_agreement']:.1%}"]
        perplexities = (quality[name] for name in ("perplexity", "source_perplexity"))
        cells.append(
            [one_line(label), *figures, *(f"{value:.2f}" if value < 1e6 else f"{value:.2g}" for value in perplexities)]
        )
    first, *widths = (max(map(len, column)) for column in zip(*cells, strict=True))
    return "\n".join("  ".join([row[0].ljust(first), *map(str.rjust, row[1:], widths)]) for row in cells)


def short_text() -> str:
    return "The text is too short to measure quality, so the default text follows it."


def signatures_not_run(keys: Sequence[str]) -> str:
    return f"Not tested: {first_few(keys, 5)}, which neither prefill nor decode."


def cache_past_positions(cache_length: int, positions: int) -> str:
    return (
        f"The cache holds {cache_length:,} tokens, but the source takes only {positions:,}, so the rest is not tested."
    )


def no_bundle() -> str:
    return "A .tflite file has no tokenizer or chat template. To test those too, give the .litertlm file."


# The graph


def at_position(position: int, signature: str) -> str:
    return f"{signature} at position {position}"


def logits_are_right(
    in_float: bool, steps: int, signatures: Sequence[str], positions: int, error: float, tolerance: float
) -> str:
    return (
        f"Graph: {'in float, its' if in_float else 'the'} logits match the source's at {counted(steps, 'step')} over "
        f"{positions:,} positions, with {', '.join(signatures)} (worst error {error:.2g}, tolerance {tolerance:.2g})."
    )


def wrong_logits(
    in_float: bool,
    wrong: int,
    steps: int,
    first: str,
    after: str | None,
    error: float,
    tolerance: float,
    cause: str | None,
) -> str:
    subject = "Run in float with the original weights, the model's logits" if in_float else "The logits"
    amount = f"an error of {error:.2g} (tolerance: {tolerance:.2g})" if math.isfinite(error) else "NaN or infinity"
    text = (
        f"{subject} differ from the source's at {wrong:,} of {counted(steps, 'step')}.\n"
        f"The first wrong step is {first}{f', after {after}' if after else ''}, with {amount}."
    )
    return f"{text}\n{cause}" if cause else text


def nonfinite_logits(step: str) -> str:
    return f"The logits have NaN or infinity, first in {step}."


def first_wrong_module(module: str, cause: str) -> str:
    return f"The first wrong layer is {module}. {cause}"


def wrong_after_last_module(module: str) -> str:
    return (
        f"On builtin kernels, every layer up to {module or 'the last'} is right. So the bug is in XNNPACK, or in what "
        "follows that layer, such as a scale or a soft cap of the logits."
    )


def module_is_wrong() -> str:
    return "The layer before it is right, so check its weights and its settings."


def operand_is_wrong(of: str) -> str:
    return f"It goes wrong before {of}, in the ops that compute that layer's input."


def swapped_caches(what: str, cache: str, other: str) -> str:
    return f"Caches are swapped: its {what} are returned as {other}, and belong in {cache}."


def cache_not_written(cache: str, position: int) -> str:
    return f"Its projections are right, but {cache} lacks the new values at position {position}. Check the position."


def wrong_rotation(cache: str) -> str:
    return (
        f"Its projections are right, but the new keys in {cache} are wrong. Check the rotary embedding: its base, its "
        "scaling and the position that it gets."
    )


def wrong_cache_entry(cache: str, position: int, signature: str) -> str:
    return (
        f"This step's keys and values are right, but {cache} is wrong at position {position}, which {signature} "
        "should have written. Check that signature, and that each cache is read from its own input."
    )


def wrong_attention() -> str:
    return "Its projections and caches are right. Check the mask, the scores' scale and the queries' rotation."


def other_vocabulary(size: int, expected: int) -> str:
    return (
        f"The file comes from another checkpoint: it gives {size:,} logits, and the source has {expected:,} tokens. "
        "Give the checkpoint that the file was converted from."
    )


def other_checkpoint(own: int, count: int, checkpoint: str) -> str:
    return (
        f"The file comes from another checkpoint: {own:,} of its {count:,} weight matrices match those of "
        f"{checkpoint}.\n"
        "Give the checkpoint that it was converted from. If your quantizer changes weights on purpose, as GPTQ does, "
        "set audit = False (--noaudit)."
    )


# The audit


def weights_are_right(count: int, worst: float) -> str:
    return f"Weights: {counted(count, 'quantized constant')}, each within rounding (worst error {worst:.2f} LSB)."


def kernels_are_right(count: int) -> str:
    return f"Kernels: {counted(count, 'quantized op')}, each within its rounding of the float op on XNNPACK."


def first_of(first: str, count: int) -> str:
    return f"{first}\nThe audit found {count - 1:,} more like it." if count > 1 else first


def graph_not_audited() -> str:
    return "The audit is off, so the graph is not verified: quality figures cannot tell a small bug from rounding."


def graph_not_verified(reason: str) -> str:
    return (
        f"The graph is not verified, since it could not be compared with a float model: {reason}.\nGive the float file "
        "that it was quantized from as reference_tflite_model. To test quality alone, set audit = False (--noaudit)."
    )


def left_out_of_audit(omission: str) -> str:
    return f"Not audited: {omission}."


# Quality


def quality_past_limit(figure: str, value: float, limit: float) -> str:
    title, form, option = _FIGURES[figure]
    return f"{title} is {value:{form}} (limit: {limit:{form}}). Use more bits or smaller blocks, or change {option}."


def quality_fell(figure: str, value: float, recorded: float, limit: float) -> str:
    title, form, _ = _FIGURES[figure]
    return f"{title} is {value:{form}}, and the baseline has {recorded:{form}} (limit: {limit:{form}}).\n{_UPDATE}"


def no_quality_baseline(path: str, has_other_text: bool) -> str:
    problem = "was recorded on another text, or another number of steps" if has_other_text else "lacks this model"
    return f"The baseline {path} {problem}.\n{_UPDATE}"


# The bundle


def bundle_works(texts: int, prompts: int, has_template: bool) -> str:
    what = "chats" if has_template else "prompts"
    return f"Bundle: LiteRT-LM has the source's stop tokens, and its tokens for {texts} texts and {prompts} {what}."


def answers_are_right(count: int, example: Sequence[str]) -> str:
    question, answer = map(_quoted, example)
    return (
        f"Answers: LiteRT-LM gives the graph's greedy answer to {counted(count, 'prompt')}, as in {question}: {answer}"
    )


def differs_at_token(at: int, expected: Sequence[int], actual: Sequence[int]) -> str:
    return f"From token {at}, the source has {list(expected)}, and LiteRT-LM has {list(actual)}."


def wrong_tokenizer(text: str, difference: str) -> str:
    return f"The bundle's tokenizer splits {_quoted(text)} differently from the source's.\n{difference}"


def missing_stop_token(token: int, text: str) -> str:
    return f"The bundle does not stop at the source's stop token {token} ({_quoted(text)}), so its answers run on."


def stops_at_text(tokens: Sequence[int], text: str) -> str:
    return f"The bundle stops at {_quoted(text)} ({list(tokens)}), which is ordinary text, so its answers are cut off."


def extra_start_token(token: int, text: str) -> str:
    return (
        f"LiteRT-LM puts the bundle's start token (BOS) {token} ({_quoted(text)}) before a prompt that is complete "
        "without it, so the model reads one token more than the source does."
    )


def missing_start_token(token: int, actual: int | None) -> str:
    own = "none" if actual is None else actual
    return f"The source starts a prompt with the token {token} (BOS), but the bundle's start token is {own}."


def wrong_prompt(expected: str, actual: str, at: int) -> str:
    start = max(at - _SHOWN // 3, 0)
    return (
        f"The bundle's chat template gives another prompt than the source's, from character {at}.\n"
        f"Source:    {_quoted(expected[start:])}\nLiteRT-LM: {_quoted(actual[start:])}"
    )


def wrong_answer(question: str, expected: str, actual: str) -> str:
    return (
        f"LiteRT-LM's greedy answer to {_quoted(question)} is not the graph's, so the engine runs the graph in another "
        f"way. Check the bundle's other settings, such as its suppressed tokens.\n"
        f"Graph:     {expected!r}\nLiteRT-LM: {actual!r}"
    )


def no_prompt_fits(cache_length: int) -> str:
    return f"No answer was tested, since no prompt fits into the cache of {cache_length} tokens. Export a longer one."


def repair_settings(checkpoint: str, path: str) -> str:
    words = [f"--model={checkpoint}", f"--tflite_model={path}", "--output_file=repaired.litertlm"]
    return (
        "Workaround, tested: give the bundle the source's chat template, start token and stop tokens, in the form that "
        f"LiteRT-LM needs. The weights stay as they are.\ntflite-testing convert {shlex.join(words)}"
    )


def _quoted(text: str) -> str:
    return repr(text) if len(text) <= _SHOWN else f"{text[:_SHOWN]!r}..."
