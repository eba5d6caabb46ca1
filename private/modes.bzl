"""The conversion modes and delegates. A test checks that these lists match those in _options/conversion.py."""

load(":checks.bzl", "choice", "refuse", "words")
load(":frameworks.bzl", "FRAMEWORKS", "TENSORFLOW")

CONVERSION_MODES = ["with-flex", "forward-compat", "", "mlir-quant"]
DELEGATES = ["", "xnnpack"]
MODE_ALIASES = {"default": "", "flex": "with-flex", "none": ""}
_TENSORFLOW_MODES = ["with-flex", "forward-compat"]
_DELEGATE_ALIASES = {"default": "", "flex": "", "none": ""}

def _chosen(argument, value, known, aliases):
    if value == None:
        return known
    items = value if type(value) in ("list", "tuple") else words(argument, value) or [""]
    if not items:
        refuse(argument, "an empty list would test nothing. Leave the attribute out to test them all.")
    return {choice(argument, item, known, aliases): None for item in items}.keys()

def parse_modes(conversion_modes, framework = TENSORFLOW):
    """Returns the distinct modes that a `conversion_modes` attribute names, or all the framework's modes for `None`."""
    if "xnnpack" in str(conversion_modes).lower():
        refuse("conversion_modes", 'xnnpack is a delegate, not a conversion mode. Write delegates = ["xnnpack"].')
    modes = _chosen("conversion_modes", conversion_modes, CONVERSION_MODES, MODE_ALIASES)
    usable = [mode for mode in modes if framework == TENSORFLOW or mode not in _TENSORFLOW_MODES]
    if conversion_modes != None and usable != modes:
        refuse("conversion_modes", '%r is a mode of TensorFlow\'s converter. The modes for %s are "default" and "mlir-quant".' % (
            [mode for mode in modes if mode not in usable][0],
            FRAMEWORKS[framework]["title"],
        ))
    return usable

def parse_delegates(delegates):
    """Returns the distinct delegates that a `delegates` attribute names, or all delegates for `None`."""
    return _chosen("delegates", delegates, DELEGATES, _DELEGATE_ALIASES)
