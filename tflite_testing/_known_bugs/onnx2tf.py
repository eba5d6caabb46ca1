"""Known bugs of onnx2tf, the converter for ONNX. The patterns are over the ops of the converted model."""

from tflite_testing._known_bugs.known_bug import KnownBug

_RELEASE = "onnx2tf 2.6.*"

KNOWN_BUGS = [
    KnownBug(
        "onnx2tf-scales-on-wrong-axis",
        "A dynamic-range model with a convolution does not load",
        "onnx2tf gives the filter of CONV_2D one scale for each input channel, where the kernel needs one for each "
        "output channel.",
        "Quantize onnx2tf's float32 file with `tflite-testing convert --quantization=dynamic`.",
        "CONV_2D",
        lambda node: node[1].scale and not node.scale,
        release=_RELEASE,
        symptoms="run",
        error="quantized_dimension",
    ),
    KnownBug(
        "onnx2tf-float16-activations",
        "A float16 model of onnx2tf does not load on the builtin kernels",
        "onnx2tf makes every tensor float16, and not only the weights. Most builtin kernels do not take that type, so "
        "the model loads only where a delegate takes those ops.",
        "Round only the weights of onnx2tf's float32 file, with `tflite-testing convert --quantization=float16`.",
        "",
        lambda node: node.dtype == "float16" and not node.is_constant,
        release=_RELEASE,
        symptoms="run",
        error="(?i)type",
    ),
]
