"""A LiteRT delegate, written with ctypes, that runs Flex ops on the installed TensorFlow's CPU kernels.

Since TensorFlow 2.20, no pip package can run a model with Flex ops. A passing test shows that the conversion is
correct, attributes included. It does not test a device's Flex library, which has fewer ops than TensorFlow. Each node
is a call into Python, so the delegate is for checking values and not for measuring speed.

v1 control flow and v1 reference variables are unsupported, and a Flex op cannot read a variable or a table that a
builtin op created. `benchmarks/flex_oracle.py` compares this delegate with the native one of TensorFlow 2.19.
"""
