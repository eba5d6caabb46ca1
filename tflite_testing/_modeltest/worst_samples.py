"""Says where each output's worst samples come from, and draws those that are pictures."""

from dataclasses import replace

from tflite_testing._core.calls import Call
from tflite_testing._core.results import OutputResult, SampleError
from tflite_testing._inputs.pictures import thumbnail
from tflite_testing._inputs.plan import Plan


def with_sample_sources(output: OutputResult, plan: Plan) -> OutputResult:
    """A synthetic sample is worth a picture only where it shows a mismatch."""
    calls = {call.sample: call for call in plan.calls() if _is_among_worst(call, output)}

    def described(sample: SampleError) -> SampleError:
        call = calls[sample.index]
        if call.kind == "recorded" and plan.recorded:
            file, row = plan.recorded.origin(call.signature, call.sample)
            sample = replace(sample, place=file if row is None else f"{file}, row {row}")
        elif output.verdict != "mismatch":
            return sample
        return replace(sample, picture=next(filter(None, map(thumbnail, plan.inputs(call).values())), None))

    return replace(output, worst_samples=tuple(map(described, output.worst_samples)))


def _is_among_worst(call: Call, output: OutputResult) -> bool:
    is_own = call.ordinary and not call.again and call.signature == output.signature
    return is_own and any(call.sample == one.index for one in output.worst_samples)
