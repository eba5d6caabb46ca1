"""What the patterns of several faults share."""

from tflite_testing._known_bugs.terms import Term

ADDS = "Add AddV2 BiasAdd"
ARITHMETIC = f"{ADDS} Sub Mul RealDiv Div"
ACTIVATIONS = "Relu Relu6 Maximum Minimum"
PRODUCTS = "MatMul BatchMatMul BatchMatMulV2 BatchMatMulV3 Einsum"
CONVOLUTIONS = "Conv2D DepthwiseConv2dNative Conv2DBackpropInput Conv3D"
BINARY_KERNELS = (
    "ADD SUB MUL DIV POW MAXIMUM MINIMUM SQUARED_DIFFERENCE FLOOR_DIV FLOOR_MOD ATAN2 BITWISE_XOR RIGHT_SHIFT "
    "EQUAL NOT_EQUAL LESS LESS_EQUAL GREATER GREATER_EQUAL LOGICAL_AND LOGICAL_OR"
)


def constant(term: Term) -> Term | None:
    """Its first operand that is one."""
    return next((one for one in term.operands if one.is_constant), None)


def varying(term: Term) -> Term:
    """Its first operand that is no constant."""
    return next((one for one in term.operands if not one.is_constant), term)


def has_constant(term: Term, *numbers: float) -> bool:
    """An operand that is one of these numbers throughout."""
    return any(one.is_all(number) for one in term.operands for number in numbers)


def is_widened(term: Term) -> bool:
    """Whether a constant operand makes the result larger than the other operand, or gives it more axes."""
    if (fixed := constant(term)) is None:
        return False
    other = varying(term)
    pairs = zip(reversed(fixed.shape), reversed(other.shape), strict=False)
    return fixed.rank > other.rank or any(size != 1 and theirs in (1, None) for size, theirs in pairs)


def behind(term: Term, ops: str) -> Term:
    """What comes before a run of these ops, whose other operands are constants."""
    while term.is_a(ops) and sum(not one.is_constant for one in term.operands) == 1:
        term = varying(term)
    return term
