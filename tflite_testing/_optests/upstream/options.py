"""Upstream's classes of options, which op test files read and set."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any
from zipfile import ZipFile

from tflite_testing._optests.upstream.converting import convert_saved_model


@dataclass(eq=False)
class MultiGenState:
    """What the sets of one merged archive share."""

    archive: ZipFile | None = None
    test_name: str | None = None
    label_base_path: str | None = None
    zip_manifest: list[str] = field(default_factory=list)
    parameter_count: int = 0


@dataclass(eq=False)
class Options:
    """One attribute for each of the generator's flags, and those that only an op test file sets."""

    output_path: str | None = None
    zip_to_output: str | None = None
    run_with_flex: bool = False
    make_forward_compat_test: bool = False
    mlir_quantizer: bool = False
    skip_high_dimension_inputs: bool = False
    known_bugs_are_errors: bool = False
    ignore_converter_errors: bool = False
    save_graphdefs: bool = False
    make_edgetpu_tests: bool = False
    make_tf_ptq_tests: bool = False
    hlo_aware_conversion: bool = True
    no_tests_limit: bool = False

    known_bugs: dict[str, Any] = field(default_factory=dict)
    no_conversion_report: bool = False
    tflite_convert_function: Callable[..., Any] | None = field(default_factory=lambda: convert_saved_model)
    expected_ops_in_converted_model: list[str] = field(default_factory=list)
    enable_dynamic_update_slice: bool = False
    unfold_batchmatmul: bool = False
    experimental_low_bit_qat: bool = False
    experimental_unsafe_single_batch_rank_reduction: bool = False
    multi_gen_state: MultiGenState | None = None
