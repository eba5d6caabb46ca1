"""Known bugs of litert-torch, the converter for PyTorch."""

from tflite_testing._known_bugs.known_bug import KnownBug

RELEASE = "litert-torch 0.10.*"
LOST_STATE = "buffer-update-dropped"

KNOWN_BUGS = [
    KnownBug(
        LOST_STATE,
        "The update of a buffer is dropped",
        "litert-torch turns every buffer into a constant, and removes the ops that write to it, with no warning.",
        "Make the state an argument of forward and return its new value, and test with feedback.",
        "copy_",
        lambda _: False,  # The test finds this without a pattern, from the source's variables.
        release=RELEASE,
    ),
]
