"""Tiny text GraphDefs, written without TensorFlow."""


def one_op_graph(op, dtype="DT_FLOAT"):
    """`result` = op(`x`), where x has the shape [1, 16]."""
    shape = "shape { dim { size: 1 } dim { size: 16 } }"
    return (
        f'node {{ name: "x" op: "Placeholder" attr {{ key: "dtype" value {{ type: {dtype} }} }}\n'
        f'  attr {{ key: "shape" value {{ {shape} }} }} }}\n'
        f'node {{ name: "result" op: "{op}" input: "x" attr {{ key: "T" value {{ type: {dtype} }} }} }}\n'
    )


def padded_bools():
    """Converts to PAD version 5, which older runtimes lack."""
    widths = "tensor { dtype: DT_INT32 tensor_shape { dim { size: 2 } dim { size: 2 } } int_val: 1 }"
    constant = (
        'node { name: "widths" op: "Const" attr { key: "dtype" value { type: DT_INT32 } }\n'
        f'  attr {{ key: "value" value {{ {widths} }} }} }}\n'
    )
    return constant + one_op_graph("Pad", "DT_BOOL").replace('input: "x"', 'input: "x" input: "widths"')
