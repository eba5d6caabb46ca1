"""TFLite Micro, as a host build with its reference kernels."""
