"""The names that users gave their layers, behind those that TensorFlow and the converter make of them."""

import re

_CALL_PREFIX = re.compile(r"(Stateful)?PartitionedCall(_\d+)?/")
# The kernels that are not named as the TensorFlow op that they come from.
_SOURCE_OPS = {
    "AVERAGE_POOL_2D": "AvgPool",
    "CONCATENATION": "Concat",
    "DEPTHWISE_CONV_2D": "DepthwiseConv2dNative",
    "DIV": "RealDiv",
    "FULLY_CONNECTED": "MatMul",
    "LOGISTIC": "Sigmoid",
    "MAX_POOL_2D": "MaxPool",
    "TRANSPOSE_CONV": "Conv2DBackpropInput",
}


def layer_name(node: str) -> str:
    """Inlining puts the names of the calls before a node's own."""
    return _CALL_PREFIX.sub("", node)


def layer_of_tensor(tensor: str, kernel: str) -> str:
    """The converter names a tensor after all the nodes that it fused; the one that does the kernel's job fits best."""
    nodes = layer_name(tensor).split(";")
    return next((node for node in nodes if does_the_job(re.sub(r".*/|_\d+$", "", node), kernel)), nodes[0])


def does_the_job(tensorflow_op: str, kernel: str) -> bool:
    return tensorflow_op == kernel or _family(tensorflow_op) == _family(
        _SOURCE_OPS.get(kernel, kernel.removeprefix("Flex"))
    )


def _family(op: str) -> str:
    """One word for CONV_2D and Conv2D, for AddV2 and BiasAdd, for MatMul and BatchMatMulV2."""
    return re.sub(r"^(batch|bias|reduce)|v\d$", "", op.replace("_", "").lower())
