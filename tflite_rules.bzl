"""Rules to convert a model to TFLite, test that it matches its source, and check it against a contract."""

load("//private:contract_test.bzl", _tflite_contract_test = "tflite_contract_test")
load("//private:devices.bzl", _tflite_device = "tflite_device")
load("//private:fuzz_test.bzl", _tflite_fuzz_test = "tflite_fuzz_test")
load("//private:llm_test.bzl", _tflite_llm_test = "tflite_llm_test")
load("//private:make_tflite_files.bzl", _make_tflite_files = "make_tflite_files")
load("//private:model_test.bzl", _tflite_model_test = "tflite_model_test")

make_tflite_files = _make_tflite_files
tflite_contract_test = _tflite_contract_test
tflite_device = _tflite_device
tflite_fuzz_test = _tflite_fuzz_test
tflite_llm_test = _tflite_llm_test
tflite_model_test = _tflite_model_test
