"""Known bugs in the quantizers, and in the kernels for quantized tensors."""

from tflite_testing._known_bugs.known_bug import (
    BINARY_KERNELS,
    CONVERTER,
    RUNTIME,
    KnownBug,
    TensorNode,
    constant_operand,
    variable_operand,
)
from tflite_testing._options.conversion import BUILTIN, XNNPACK

_QUANTIZER = "ai-edge-quantizer 0.10.*"
_MASK_SCALE = 1e30
READS_STRAY_MEMORY = "dynamic-depthwise-single-scale"


def _has_a_saturated_bias(node: TensorNode) -> bool:
    bias = node[-1]
    return bias.dtype == "int32" and bool(bias.scale) and any(abs(value) >= 2**31 - 1 for value in bias.numbers)


def _differ_in_quantization(*nodes: TensorNode) -> bool:
    return len({(node.scale, node.zero_point) for node in nodes}) > 1


def _has_a_tiny_range(node: TensorNode) -> bool:
    coarsest = max((operand.scale for operand in node.operands), default=0)
    return 0 < node.scale * 2**12 < coarsest ** (2 if node.op == "SQUARED_DIFFERENCE" else 1)


def _gains_axes_from_one_value(node: TensorNode) -> bool:
    constant = constant_operand(node) if node.scale and node.is_a(BINARY_KERNELS) else None
    return constant is not None and constant.size == 1 and constant.rank > variable_operand(node).rank


KNOWN_BUGS = [
    KnownBug(
        "int8-scatter-fills-code-zero",
        "int8 SCATTER_ND fills with the integer 0 instead of the zero point",
        "On int8 tensors, SCATTER_ND fills the elements that no index addresses with the integer 0. The real value 0 "
        "is the zero point, so those elements are wrong.",
        "Keep the layer in float, with --float_layers.",
        "SCATTER_ND",
        lambda node: node.scale,
        release=RUNTIME,
    ),
    KnownBug(
        "int8-diagonal-fills-code-zero",
        "int8 MATRIX_DIAG fills with the integer 0 instead of the zero point",
        "On int8 tensors, MATRIX_DIAG fills the elements off the diagonal with the integer 0. The real value 0 is the "
        "zero point, so those elements are wrong.",
        "Multiply by an identity matrix instead, or keep the layer in float with --float_layers.",
        "MATRIX_DIAG",
        lambda node: node.scale,
        release=RUNTIME,
    ),
    KnownBug(
        "int8-codes-copied-between-scales",
        "Quantized values are copied to a tensor with a different scale",
        "The quantizer gives each input and output of MATRIX_SET_DIAG, ONE_HOT and REVERSE_V2 its own scale, but the "
        "kernels copy the integers without rescaling them.",
        "Keep the layer in float, with --float_layers.",
        "MATRIX_SET_DIAG ONE_HOT REVERSE_V2",
        lambda node: (
            node.scale and _differ_in_quantization(node, *(operand for operand in node.operands if operand.scale))
        ),
        release=CONVERTER,
    ),
    KnownBug(
        "int8-computed-filter",
        "An int8 convolution with a non-constant filter fails or returns wrong values",
        "The quantizer treats a non-constant filter as an activation, and gives it a zero point. CONV_2D rejects that "
        "zero point, and DEPTHWISE_CONV_2D and TRANSPOSE_CONV ignore it.",
        "Keep the layer in float, with --float_layers.",
        "CONV_2D DEPTHWISE_CONV_2D TRANSPOSE_CONV FULLY_CONNECTED",
        lambda node: node[1].zero_point and not node[1].is_constant,
        release=CONVERTER,
        symptoms="mismatch|run|crash",
    ),
    KnownBug(
        "int8-division-by-small-number",
        "int8 DIV fails if a divisor rounds to zero",
        "A divisor within half a quantization step of zero is quantized to zero, and the kernel then fails the whole "
        "inference with an error.",
        "Keep the divisor at least one quantization step away from zero, or keep the layer in float with "
        "--float_layers.",
        "DIV",
        lambda node: node.scale,
        release=RUNTIME,
        symptoms="run",
        error="zero_point",
    ),
    KnownBug(
        "int8-division-overflows",
        "int8 DIV is wrong if its output has a large scale",
        "The kernel shifts its 32-bit quotient by more bits than it has, so a small quotient comes out as a large one.",
        "Keep the layer in float, with --float_layers.",
        "DIV",
        lambda node: node.scale,
        release=RUNTIME,
        symptoms="mismatch|crash",
    ),
    KnownBug(
        "int8-reverse-sequence",
        "REVERSE_SEQUENCE is quantized although it has no int8 kernel",
        "The quantizer gives REVERSE_SEQUENCE int8 tensors. LiteRT does not support those, and fails to prepare the "
        "op.",
        "Keep the layer in float, with --float_layers.",
        "REVERSE_SEQUENCE",
        lambda node: node.scale,
        release=CONVERTER,
        symptoms="run",
        error="reverse_sequence",
    ),
    KnownBug(
        "int8-comparison-scale",
        "int8 comparisons are wrong for scales of 1 or more, and imprecise for small scales",
        "The comparison kernels rescale both inputs to steps of 1/256, with a multiplier that must be below 1. If an "
        "input's range is 255 or more, they may return the opposite answer. If the range is below 1, they treat nearby "
        "values as equal.",
        "Keep the layer in float, with --float_layers.",
        "EQUAL NOT_EQUAL LESS LESS_EQUAL GREATER GREATER_EQUAL",
        lambda node: node[0].scale and not 1 / 256 <= max(node[0].scale, node[1].scale) < 1,
        release=RUNTIME,
        symptoms="mismatch|crash",
    ),
    KnownBug(
        "int8-product-of-one-value",
        "int8 REDUCE_PROD does not rescale if every reduced axis has size 1",
        "If every reduced axis has size 1, the kernel copies the input's integers to the output, although the output "
        "has a different scale.",
        "Squeeze those axes instead of reducing them, or keep the layer in float with --float_layers.",
        "REDUCE_PROD",
        lambda node: node.scale and node.size == node[0].size and _differ_in_quantization(node, node[0]),
        release=RUNTIME,
    ),
    KnownBug(
        "int8-product-of-many-values",
        "int8 REDUCE_PROD underflows to zero",
        "The kernel rounds the running product after each factor. One small factor can round it to 0, and it then "
        "stays 0 however large the other factors are.",
        "Keep the layer in float, with --float_layers.",
        "REDUCE_PROD",
        lambda node: node.scale and node[0].size >= 4 * node.size,
        release=RUNTIME,
    ),
    KnownBug(
        "int8-concat-after-lrn",
        "A concatenation fails to convert to int8 after an LRN with a dynamic last axis",
        "The MLIR quantizer leaves the output of the local response normalization (LRN) in float, but quantizes the "
        "concatenation's other inputs. It then rejects the CONCATENATION for mixing types.",
        "Give the last axis a fixed size, with input_layer_shape.",
        "ConcatV2",
        lambda node: node.operand("LRN") and node.is_dynamic,
        release=CONVERTER,
        symptoms="convert",
        error="same element type",
    ),
    KnownBug(
        "quantizer-rounds-mask",
        "An attention mask of -inf or the lowest float is quantized",
        "ai-edge-quantizer gives a tensor that holds the mask a huge or infinite scale, or ignores those values in "
        "calibration. The kernel then aborts, or the mask is lost.",
        "Quantize with `tflite-testing convert --quantization=int8`, which keeps the ops from a constant mask to its "
        "softmax in float. If the mask is an input, list those ops in --float_layers.",
        "",
        lambda node: any(tensor.scale > _MASK_SCALE for tensor in (node, *node.operands)),
        release=_QUANTIZER,
        symptoms="crash|run|mismatch",
        only_on=f"{BUILTIN}|{XNNPACK}",
    ),
    KnownBug(
        "int8-result-without-range",
        "An int8 op fails or overflows if its output range is tiny compared with its input ranges",
        "An output that was always zero during calibration gets a tiny scale, which gives the kernel a huge "
        "multiplier. SQUARED_DIFFERENCE then aborts, MUL and RELU6 overflow, and XNNPACK rejects a convolution.",
        "Use a representative dataset on which the op's output varies, or keep the layer in float with --float_layers.",
        "",
        _has_a_tiny_range,
        release=RUNTIME,
        symptoms="crash|run|mismatch",
        only_on=f"{BUILTIN}|{XNNPACK}",
    ),
    KnownBug(
        "xnnpack-int8-constant-adds-axes",
        "XNNPACK loses an axis that a quantized constant adds by broadcasting",
        "The output of a quantized ADD or SUB keeps the shape of the non-constant input, instead of being broadcast. "
        "This happens if the constant has one element and a higher rank than that input, and the op is next to an "
        "activation or a similar op.",
        "Make the constant a scalar, then reshape the result.",
        "",
        lambda node: any(map(_gains_axes_from_one_value, [node, *node.operands])),
        release=RUNTIME,
        symptoms="mismatch|run",
        only_on=XNNPACK,
    ),
    KnownBug(
        "old-quantizer-padding-value",
        "The old quantizer leaves the padding value of PADV2 in float",
        "The old (non-MLIR) quantizer quantizes the input of PADV2 but leaves its padding value in float32, so LiteRT "
        "fails to prepare the model.",
        "Use the MLIR quantizer, which is the default for int8.",
        "PADV2",
        lambda node: node.scale and not node[2].scale,
        release=CONVERTER,
        symptoms="run",
    ),
    KnownBug(
        "old-quantizer-clips-sums",
        "The old quantizer clips a SUM to the range of its input",
        "The old (non-MLIR) quantizer gives the output of SUM the same scale as its input, so any sum outside the "
        "input's range is clipped.",
        "Use the MLIR quantizer, or take the mean and multiply it by the number of elements.",
        "SUM",
        lambda node: node.scale and not _differ_in_quantization(node, node[0]),
        release=CONVERTER,
    ),
    KnownBug(
        "old-quantizer-select",
        "The old quantizer gives the two branches of a SELECT different scales",
        "The old (non-MLIR) quantizer gives the two branches of SELECT different scales. The kernel copies their "
        "integers without rescaling, so the values from one branch are wrong.",
        "Use the MLIR quantizer, or combine the branches by multiplying them with a mask.",
        "SELECT SELECT_V2",
        lambda node: node.scale and _differ_in_quantization(node, node[1], node[2]),
        release=CONVERTER,
    ),
    KnownBug(
        "xnnpack-subnormal-scale",
        "XNNPACK crashes if an input was always zero during calibration",
        "The old (non-MLIR) quantizer gives an input that is always zero a subnormal scale. XNNPACK then crashes with "
        "SIGSEGV while tensors are allocated.",
        "Use a representative dataset in which that input varies.",
        "",
        lambda node: 0 < node.scale < 1e-37,
        release=RUNTIME,
        symptoms="crash",
        only_on=XNNPACK,
    ),
    KnownBug(
        "not-equal-stays-in-float",
        "NOT_EQUAL stays in float in a full-integer model",
        "Even if only int8 ops are allowed, the MLIR quantizer leaves NOT_EQUAL in float, and reports no error.",
        "Use `logical_or(x < y, x > y)` instead of `x != y`.",
        "NOT_EQUAL",
        lambda node: node[0].dtype == "float32",
        release=CONVERTER,
        symptoms="kernels",
    ),
    KnownBug(
        READS_STRAY_MEMORY,
        "A dynamic-range depthwise convolution with a single scale returns garbage",
        "With float inputs and int8 weights, the kernel reads a scale for each channel. If the weights have only one, "
        "it reads past its end, so the result changes from run to run. Some int8 exports of YOLOv10 have such ops.",
        "Quantize the weights per channel, which is the converter's default.",
        "DEPTHWISE_CONV_2D",
        lambda node: node[0].dtype == "float32" and node[1].scale_count == 1 < node[1].shape[-1],
        release=RUNTIME,
    ),
    KnownBug(
        "quantizer-saturates-bias",
        "ai-edge-quantizer saturates the bias of a channel whose weights are nearly zero",
        "A bias has the scale of the input times that of the weights. Where a batch norm has left a channel's weights "
        "nearly zero, the bias does not fit in int32, and ai-edge-quantizer clips it. timm's ResNet-18 has seven.",
        "Quantize with `tflite-testing convert`, which widens the scale of those weights.",
        "CONV_2D DEPTHWISE_CONV_2D FULLY_CONNECTED TRANSPOSE_CONV",
        _has_a_saturated_bias,
        release=_QUANTIZER,
    ),
    KnownBug(
        "quantizer-matmul-per-channel",
        "int8 BATCH_MATMUL with a constant returns zeros",
        "ai-edge-quantizer gives the constant a scale for each channel. With int8 activations the kernel reads only a "
        "single scale, and finds 0.",
        "Quantize with `tflite-testing convert --quantization=int8`, which gives that constant a single scale.",
        "BATCH_MATMUL",
        lambda node: node.dtype == "int8" and any(operand.scale_count > 1 for operand in node.operands),
        release=_QUANTIZER,
    ),
    KnownBug(
        "quantizer-zero-block-scale",
        "ai-edge-quantizer gives a nearly empty block of weights the scale 0",
        "The scale of a block is a float16, which underflows if all its weights are below about 2e-7. XNNPACK then "
        "refuses the model.",
        "Quantize with `tflite-testing convert`, which gives such a block zeros and a usable scale.",
        "FULLY_CONNECTED EMBEDDING_LOOKUP",
        lambda node: any((operand.block_scales == 0).any() for operand in node.operands),
        release=_QUANTIZER,
        symptoms="mismatch|run",
        only_on=f"{BUILTIN}|{XNNPACK}",
        error="unsupported scale value",
    ),
]
