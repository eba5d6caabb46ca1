"""The former home of `measure_self_noise`."""

from tflite_testing._reference.sensitivity import SelfNoise, measure_self_noise

__all__ = ["SelfNoise", "measure_self_noise"]
