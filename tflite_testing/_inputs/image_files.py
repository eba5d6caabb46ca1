"""Recognizes image files, and decodes them as an image viewer shows them: upright, and on an opaque background."""

import contextlib
import struct
import warnings
from collections.abc import Iterator
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np

from tflite_testing._core.errors import RequestError
from tflite_testing._core.files import check_model_file

WHITE = 255
MODES = {1: "L", 3: "RGB", 4: "RGBA"}

# The changes that decoding can make to an image, in the words of the note that reports them.
_ROTATED = "Rotated or flipped by the EXIF orientation"
ON_WHITE = "Transparent areas were filled with white"
ON_BLACK = "Transparent areas were filled with black, since the drawing is light"
_FIRST_FRAME = "Only the first of several frames was read"

# Pillow identifies the first five but cannot decode them. EPS would start Ghostscript, and IPTC may wrap an EPS file.
_EXCLUDED_FORMATS = ("BUFR", "GRIB", "HDF5", "MPEG", "WMF", "EPS", "IPTC")
_PNG_AND_JPEG_SUFFIXES = (".png", ".jpg", ".jpeg")
# Pillow would read only the thumbnail of a camera's raw file.
_RAW_SUFFIXES = (".arw", ".cr2", ".cr3", ".dng", ".nef", ".orf", ".pef", ".raf", ".rw2")
# These count as images even if Pillow cannot read them, so that they raise an error and are not silently skipped.
_IMAGE_SUFFIXES = (
    *(*_PNG_AND_JPEG_SUFFIXES, ".avif", ".heic", ".heif", ".hif", ".jxl", ".exr", ".dcm", ".mpo"),
    *(".svg", ".eps", ".wmf", ".emf", *_RAW_SUFFIXES),
)
_MAGIC_NUMBERS = (b"\x89PNG", b"\xff\xd8\xff", b"\xff\x0a", b"\0\0\0\x0cJXL ")  # PNG, JPEG and JPEG XL.
_HEIF_BRANDS = (b"ftypheic", b"ftypheix", b"ftypmif1", b"ftypmsf1", b"ftypavif")

_ORIENTATION_TAG = 0x0112
_TO_UPRIGHT = {
    2: "FLIP_LEFT_RIGHT",
    3: "ROTATE_180",
    4: "FLIP_TOP_BOTTOM",
    5: "TRANSPOSE",
    6: "ROTATE_270",
    7: "TRANSVERSE",
    8: "ROTATE_90",
}
_LIGHT_DRAWING = 0.75 * WHITE  # A drawing that is lighter than this would fade into a white background.
_WHITE_IN_16_BITS = 65535


def is_image(path: Path) -> bool:
    """Checks whether a file is meant to be an image, by its suffix or else by its content. It may be unreadable."""
    suffix = path.suffix.lower()
    if suffix in _IMAGE_SUFFIXES:
        return True
    try:
        pillow = _pillow()
    except RequestError:  # A README beside arrays needs no Pillow.
        return False
    if pillow.registered_extensions().get(suffix) in _formats():
        return True
    if not path.is_file():  # Reading a pipe would block.
        return False
    with path.open("rb") as file:
        head = file.read(16)
        if head.startswith(_MAGIC_NUMBERS) or head[4:12] in _HEIF_BRANDS:
            return True
        # Formats without a magic number would match unrelated binary files.
        formats = [name for name in _formats() if _has_magic_number(name, head)]
        with contextlib.suppress(Exception), warnings.catch_warnings():  # Pillow's plugins raise many types.
            warnings.simplefilter("ignore")
            return bool(formats and pillow.open(file, formats=formats))
    return False


def decode(path: Path, channels: int, width: int | None, height: int | None, flag: str) -> tuple[np.ndarray, list[str]]:
    """Decodes an image file into [height, width, channels] pixels from 0 to 255, and lists the changes made to it.

    The image is resized bilinearly, without cropping. A `width` or `height` of None keeps the file's own.
    With 4 channels, transparency is kept as the alpha channel. `flag` names the option in errors.
    """
    check_model_file(path, f"{flag} file")
    pillow, changes = _pillow(), []
    with _opened(path, flag) as image:
        # MPO and PSD files have several frames, but the first is the whole image.
        if image.format not in ("MPO", "PSD") and getattr(image, "is_animated", False):
            changes.append(_FIRST_FRAME)
        image.load()
        has_16_bits = image.mode.startswith("I;16") or (image.mode == "I" and image.format in ("PNG", "PPM"))
        if method := _TO_UPRIGHT.get(_orientation(image)):
            image = image.transpose(pillow.Transpose[method])
            changes.append(_ROTATED)
        resizing = (width or image.width, height or image.height), pillow.Resampling.BILINEAR
        if image.mode.startswith(("I", "F")):  # Converting would clip such values to 8 bits, and not scale them.
            values = np.asarray(image).astype(np.float32)
            white = _WHITE_IN_16_BITS if has_16_bits else _white_level(values, image.mode, f"{flag}: {path}")
            grey = np.asarray(pillow.fromarray(values * np.float32(WHITE / white)).resize(*resizing))
            changes.append(f"Deeper than 8 bits, with {white:,} taken as white")
            return np.dstack([grey, grey, grey, np.full_like(grey, WHITE)][:channels]), changes
        if image.mode == "LAB":  # Pillow converts LAB only to RGB.
            image = image.convert("RGB")
        if channels != 4 and (image.mode.endswith(("A", "a", "P")) or "transparency" in image.info):
            image, filled = _on_background(image.convert("RGBA"))
            changes += filled
        return np.atleast_3d(image.convert(MODES[channels]).resize(*resizing)), changes


def _pillow() -> ModuleType:
    try:
        from PIL import Image
    except ImportError:
        raise RequestError("Reading images needs Pillow. Add it to the environment.") from None
    return Image


def _formats() -> list[str]:
    """Returns the names of the Pillow formats that are safe to decode."""
    _pillow().init()
    return [name for name in _pillow().ID if name not in _EXCLUDED_FORMATS]


def _has_magic_number(name: str, head: bytes) -> bool:
    accepts = _pillow().OPEN[name][1]
    with contextlib.suppress(IndexError, struct.error):  # The file is shorter than the magic number.
        return bool(accepts and accepts(head))
    return False


@contextlib.contextmanager
def _opened(path: Path, flag: str) -> Iterator[Any]:
    """Opens an image with Pillow, and turns any error in opening or decoding it into a RequestError."""
    advice = "Convert it to PNG or JPEG, or remove it."
    if path.suffix.lower() in _RAW_SUFFIXES:
        raise RequestError(f"{flag}: {path} is a camera's raw file, which Pillow cannot read. {advice}")
    try:
        with warnings.catch_warnings(), path.open("rb") as file:
            warnings.simplefilter("ignore")  # Pillow warns only about metadata and size.
            yield _pillow().open(file, formats=_formats())
    except (RequestError, MemoryError):
        raise
    except Exception as error:  # Pillow's plugins raise many types.
        is_unknown = isinstance(error, _pillow().UnidentifiedImageError)
        why = "it is damaged, or Pillow does not decode its format" if is_unknown else str(error).rstrip(".")
        if path.suffix.lower() in _PNG_AND_JPEG_SUFFIXES:
            raise RequestError(
                f"{flag}: {path} is not a valid PNG or JPEG file ({why}). Replace or remove it."
            ) from None
        raise RequestError(f"{flag}: cannot read the image {path}: {why}. {advice}") from None


def _orientation(image: Any) -> int:
    """Returns an image's EXIF orientation, or 1 (upright) if its metadata is missing or damaged."""
    try:
        return int(image.getexif().get(_ORIENTATION_TAG, 1))
    except (SyntaxError, TypeError, ValueError, OSError, struct.error):
        return 1


def _white_level(values: np.ndarray, mode: str, where: str) -> int:
    """Infers from the values of a 32-bit image whether 1, 255 or 65,535 is white, which the file does not state."""
    low, high = values.min(), values.max()
    # For each possible white level, the value that the brightest pixel must reach.
    min_peaks = {1: 0, WHITE: 16, _WHITE_IN_16_BITS: 4096} if mode == "F" else {WHITE: 0, _WHITE_IN_16_BITS: WHITE}
    for white, min_peak in min_peaks.items():
        if low >= 0 and min_peak <= high <= white:
            return white
    raise RequestError(
        f"{where} has values from {low:g} to {high:g}, so it is unclear which are black and white. "
        "Save the samples as arrays, scaled as the model expects."
    )


def _on_background(image: Any) -> tuple[Any, list[str]]:
    """Fills the transparent areas of an RGBA image with white or black, and returns it with the change made.

    Simply dropping the alpha channel would turn a black drawing into a black square.
    """
    alpha = image.getchannel("A")
    min_alpha, max_alpha = alpha.getextrema()
    if min_alpha == WHITE or max_alpha == 0:  # Some programs fill an unused alpha channel with zeros.
        return image, []
    shades = image.convert("L").histogram(alpha)
    is_light = np.average(range(WHITE + 1), weights=shades) > _LIGHT_DRAWING
    background = _pillow().new("RGBA", image.size, "black" if is_light else "white")
    return _pillow().alpha_composite(background, image), [ON_BLACK if is_light else ON_WHITE]
