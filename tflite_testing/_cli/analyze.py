"""Shows the ops, tensors, signatures, size and cost of a TFLite model, or how it differs from another model.

usage: tflite-testing analyze MODEL [FLAGS]
"""

import sys
from pathlib import Path

from absl.flags import FlagValues

from tflite_testing._cli import flags as flag_tools
from tflite_testing._core.errors import ModelError, RequestError
from tflite_testing._core.files import caller_path
from tflite_testing._options.parsing import parse_choice
from tflite_testing._tflite import bundle
from tflite_testing._workers.pool import Workers

FORMATS = ("text", "mlir", "json")


def define_flags(flags: FlagValues) -> None:
    flag_tools.string(flags, "format", "The output format: text, json (versioned) or mlir (needs TensorFlow).", "text")
    flag_tools.boolean(
        flags,
        "gpu_compatibility",
        "Also run the model on LiteRT's GPU accelerator, and list the unsupported ops. Text format only.",
    )
    flag_tools.boolean(
        flags, "instructions", "Also count the instructions, heap and costliest ops of a call, on an emulated Arm CPU."
    )
    flag_tools.string(flags, "arm_cpu", "The core that --instructions emulates, by its QEMU name. Default: cortex-a76.")
    flag_tools.string(flags, "against", "Show only what has changed since this earlier model. Text or json format.")


def model_argument(arguments: list[str], subcommand: str) -> Path:
    """Returns the model path, which must be the subcommand's only positional argument."""
    if not arguments:
        raise RequestError(f"Name the model: tflite-testing {subcommand} model.tflite")
    flag_tools.refuse_arguments(arguments[1:])
    if (path := caller_path(arguments[0])).is_file() and bundle.is_bundle(path):
        others = [role for role in bundle.Bundle(path).models if role != bundle.DECODER]
        if others:
            print(f"Note: The bundle's other models count only towards its size: {', '.join(others)}.", file=sys.stderr)
    return path


def run(flags: FlagValues, arguments: list[str]) -> int:
    path = model_argument(arguments, "analyze")
    against = flag_tools.path(flags, "against")
    format_name = parse_choice(flags.format.strip().lower(), FORMATS, "--format: there is no format")
    if flags.gpu_compatibility and (against or format_name != "text"):
        raise RequestError(
            "--gpu_compatibility needs the text format and a single model. Remove --format and --against."
        )
    if against and format_name == "mlir":
        raise RequestError("--against has no mlir format. Use --format=text or --format=json.")
    if flags.instructions and (against or format_name == "mlir"):
        raise RequestError("--instructions needs the text or json format and a single model. Remove --against or mlir.")
    if flags.arm_cpu and not flags.instructions:
        raise RequestError("--arm_cpu applies only to --instructions. Add that flag.")
    with Workers(echo_logs=flags.verbose) as workers:
        if flags.instructions:
            print(_render_with_cost(path, format_name, workers, flags.arm_cpu), flush=True)
        else:
            print(_render_analysis(path, against, format_name, workers).rstrip("\n"), flush=True)
        if flags.gpu_compatibility:
            print(f"\n{_gpu_compatibility(path, workers)}")
    return 0


def _render_analysis(path: Path, against: Path | None, format_name: str, workers: Workers) -> str:
    from tflite_testing._core.strict_json import dumps
    from tflite_testing._frameworks.tensorflow.analyzer import render_mlir
    from tflite_testing._inspect import difference, json_format, text_format
    from tflite_testing._inspect.model import InspectedModel

    if against:
        changes = difference.difference(InspectedModel.read(against), InspectedModel.read(path), workers)
        return dumps(changes) if format_name == "json" else difference.render(changes, str(against), str(path))
    model = InspectedModel.read(path)
    if format_name == "json":
        return dumps(json_format.describe(model, workers))
    return render_mlir(workers.worker(), model) if format_name == "mlir" else text_format.render(model, workers)


def _render_with_cost(path: Path, format_name: str, workers: Workers, arm_cpu: str | None) -> str:
    from tflite_testing._core.strict_json import dumps
    from tflite_testing._inspect import costs, json_format, text_format
    from tflite_testing._inspect.model import InspectedModel
    from tflite_testing._options.table import DeviceOptions, TargetOptions

    model = InspectedModel.read(path)
    meter = costs.CostMeter(model, workers, DeviceOptions(targets=TargetOptions(arm_cpu=arm_cpu)))
    try:
        if format_name == "json":
            return dumps(json_format.describe(model, workers) | {"cost": costs.describe_cost(meter)})
        return f"{text_format.render(model, workers)}\n\n{costs.render_cost(meter)}"
    except costs.CannotMeasure as reason:
        raise ModelError("run", f"The instructions cannot be counted. {reason}") from None


def _gpu_compatibility(path: Path, workers: Workers) -> str:
    from tflite_testing._devices.gpu import Gpu
    from tflite_testing._inspect.device_trial import try_on
    from tflite_testing._tflite.flatbuffer import Flatbuffer

    trial = try_on(Gpu(), Flatbuffer.read(path), workers)
    return "\n  ".join((f"GPU compatibility: {trial.headline}", *trial.details))
