"""The op-test matrix: tiny models with known answers, in every conversion mode and under every delegate."""

load("//private:op_tests.bzl", _tflite_op_test_suite = "tflite_op_test_suite")
load(
    "//private:zip_tests.bzl",
    _delegate_suffix = "delegate_suffix",
    _gen_zip_test = "gen_zip_test",
    _gen_zipped_test_file = "gen_zipped_test_file",
    _generated_test_conversion_modes = "generated_test_conversion_modes",
    _generated_test_delegates = "generated_test_delegates",
    _generated_test_models = "generated_test_models",
    _generated_test_models_all = "generated_test_models_all",
    _merged_test_models = "merged_test_models",
)

tflite_op_test_suite = _tflite_op_test_suite
delegate_suffix = _delegate_suffix
gen_zip_test = _gen_zip_test
gen_zipped_test_file = _gen_zipped_test_file
generated_test_conversion_modes = _generated_test_conversion_modes
generated_test_delegates = _generated_test_delegates
generated_test_models = _generated_test_models
generated_test_models_all = _generated_test_models_all
merged_test_models = _merged_test_models
