"""The conversion modes and delegates. A test checks that these lists match those in _options/conversion.py."""

load(":checks.bzl", "choice", "refuse", "words")

CONVERSION_MODES = ["with-flex", "forward-compat", "", "mlir-quant"]
DELEGATES = ["", "xnnpack"]
MODE_ALIASES = {"default": "", "flex": "with-flex", "none": ""}
_DELEGATE_ALIASES = {"default": "", "flex": "", "none": ""}

def _chosen(argument, value, known, aliases):
    if value == None:
        return known
    items = value if type(value) in ("list", "tuple") else words(argument, value) or [""]
    if not items:
        refuse(argument, "an empty list would test nothing. Leave the attribute out to test them all.")
    return {choice(argument, item, known, aliases): None for item in items}.keys()

def parse_modes(conversion_modes):
    """Returns the distinct modes that a `conversion_modes` attribute names, or all modes for `None`."""
    if "xnnpack" in str(conversion_modes).lower():
        refuse("conversion_modes", 'xnnpack is a delegate, not a conversion mode. Write delegates = ["xnnpack"].')
    return _chosen("conversion_modes", conversion_modes, CONVERSION_MODES, MODE_ALIASES)

def parse_delegates(delegates):
    """Returns the distinct delegates that a `delegates` attribute names, or all delegates for `None`."""
    return _chosen("delegates", delegates, DELEGATES, _DELEGATE_ALIASES)
