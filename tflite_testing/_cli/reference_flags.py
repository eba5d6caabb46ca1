"""The flags that decide a reference's answers, shared by a model test and the build action that runs ahead of it."""

from absl.flags import FlagValues

from tflite_testing._base.options import DeviceOptions, InputOptions, ModelOptions, RunOptions, SourceOptions
from tflite_testing._cli import conversion_flags, option_flags
from tflite_testing._reference.request import ReferenceRequest


def define(flags: FlagValues) -> None:
    option_flags.define(flags, SourceOptions, ModelOptions, RunOptions, InputOptions, DeviceOptions)
    conversion_flags.define(flags)


def read(
    flags: FlagValues, source: SourceOptions | None = None, models: ModelOptions | None = None
) -> ReferenceRequest:
    """`source` and `models` take the place of their flags."""
    return ReferenceRequest(
        source=source or option_flags.read_source(flags),
        inputs=option_flags.read(flags, InputOptions),
        run=option_flags.read(flags, RunOptions),
        models=models or option_flags.read(flags, ModelOptions),
        device=option_flags.read(flags, DeviceOptions),
    )
