"""Tensor lists, which the converter rewrites as one tensor with an extra axis."""

from typing import Any

import tensorflow as tf
from _device_faults import GPU_UPDATE, MICRO_SIZE
from _movement import operand, setting

from tflite_testing.op_test import FOLDED, Input, Parameters, grid, op_test

ELEMENTS = [[], [3], [2, 3]]
DTYPES = [tf.float32, tf.int32]
LENGTH = 4


def items(p: Parameters) -> Input:
    return operand(p, [LENGTH, *p.element])


def as_list(tensor: Any) -> Any:
    return tf.raw_ops.TensorListFromTensor(tensor=tensor, element_shape=element_shape(tensor))


def element_shape(tensor: Any) -> Any:
    return tf.constant([-1 if size is None else size for size in tensor.shape[1:]], tf.int32)


def stacked(handle: Any, like: Any) -> Any:
    return tf.raw_ops.TensorListStack(input_handle=handle, element_shape=element_shape(like), element_dtype=like.dtype)


def item_at(handle: Any, index: Any, like: Any) -> Any:
    return tf.raw_ops.TensorListGetItem(
        input_handle=handle, index=index, element_shape=element_shape(like), element_dtype=like.dtype
    )


@op_test(
    "tensor_list_get_item",
    grid(element=ELEMENTS, dtype=DTYPES, index=[0, 3], fed=[False, True]),
    grid(element=[[3]], dtype=[tf.int64, tf.bool], index=[2], fed=[True]),
    inputs=lambda p: [items(p), setting(p, p.index)],
    kernels="GATHER",
)
def get_item(p: Parameters, x: Any, index: Any) -> Any:
    return item_at(as_list(x), index, x)


@op_test(
    "tensor_list_set_item",
    grid(element=ELEMENTS, dtype=DTYPES, index=[0, 2, 3], fed=[False]),
    grid(element=ELEMENTS, dtype=DTYPES, index=[0, 3], fed=[True]),
    grid(element=ELEMENTS, index=[2], fed=[False, True], in_place=[True]),
    inputs=lambda p: [items(p), setting(p, p.index), operand(p, p.element)],
    kernels=lambda p: "DYNAMIC_UPDATE_SLICE" if p.in_place else "CONCATENATION",
    converter=lambda p: {"_experimental_enable_dynamic_update_slice": bool(p.in_place)},
)
def set_item(p: Parameters, x: Any, index: Any, item: Any) -> Any:
    return stacked(tf.raw_ops.TensorListSetItem(input_handle=as_list(x), index=index, item=item), x)


@op_test(
    "tensor_list_concat",
    grid(element=[[3], [2, 3], [1, 2, 2]], dtype=DTYPES),
    inputs=lambda p: [items(p)],
    kernels="CONCATENATION|RESHAPE",
)
def concat_items(p: Parameters, x: Any) -> Any:
    return tf.raw_ops.TensorListConcatV2(
        input_handle=as_list(x),
        element_shape=element_shape(x),
        leading_dims=tf.zeros([0], tf.int64),
        element_dtype=x.dtype,
    ).tensor


@op_test(
    "tensor_list_length",
    grid(element=ELEMENTS, dtype=DTYPES, later_length=[None, 7], pushed=[False, True]),
    inputs=lambda p: [
        operand(p, [LENGTH, *p.element], resized=p.later_length and [p.later_length, *p.element]),
        operand(p, p.element) if p.pushed else None,
    ],
    kernels=lambda p: "SHAPE" if p.later_length else FOLDED,
)
def list_length(p: Parameters, x: Any, item: Any) -> Any:
    handle = tf.raw_ops.TensorListPushBack(input_handle=as_list(x), tensor=item) if p.pushed else as_list(x)
    return tf.raw_ops.TensorListLength(input_handle=handle)


@op_test(
    "tensor_list_resize",
    grid(element=ELEMENTS, dtype=DTYPES, length=[2, 7], fed=[False, True]),
    grid(element=[[3]], length=[0, LENGTH], fed=[True]),
    inputs=lambda p: [items(p), setting(p, p.length)],
    kernels=lambda p: "IF" if p.fed else "SLICE" if p.length < LENGTH else "CONCATENATION",
)
def resize_list(p: Parameters, x: Any, length: Any) -> Any:
    return stacked(tf.raw_ops.TensorListResize(input_handle=as_list(x), size=length), x)


@op_test(
    "tensor_list_dynamic_shape",
    grid(shape=[[4, 3]], resized=[[6, 3], [4, 5], [2, 1]], dtype=DTYPES),
    grid(shape=[[3, 2, 2]], resized=[[5, 1, 2]], dtype=DTYPES),
    inputs=lambda p: [operand(p)],
    kernels="WHILE",
)
def running_totals(p: Parameters, x: Any) -> Any:
    """Fills a list whose length and element shape are known only at run time."""
    length, source = tf.shape(x)[0], as_list(x)

    def step(index: Any, total: Any, totals: Any) -> Any:
        total += item_at(source, index, x)
        return index + 1, total, tf.raw_ops.TensorListSetItem(input_handle=totals, index=index, item=total)

    empty = tf.raw_ops.TensorListReserve(element_shape=tf.shape(x)[1:], num_elements=length, element_dtype=x.dtype)
    _, _, totals = tf.while_loop(lambda index, *_: index < length, step, [0, tf.zeros_like(x[0]), empty])
    return stacked(totals, x)


KNOWN_FAILURES = [
    GPU_UPDATE("tensor_list_set_item fed=True index=2"),
    MICRO_SIZE("tensor_list_set_item dtype=tf.float32 fed=True"),
]
