"""Images and their folders, as people save them."""

from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from tflite_testing._core.errors import RequestError
from tflite_testing._core.tensors import Signature, TensorSpec
from tflite_testing._inputs.labels import find_labels
from tflite_testing._inputs.recorded import Recorded

GREY = np.kron(np.array([[0, 50, 100], [150, 200, 250]]), np.ones((8, 8))).astype(np.uint8)
# What a camera stores under each orientation, for an upright scene.
STORED = {
    1: GREY,
    2: GREY[:, ::-1],
    3: GREY[::-1, ::-1],
    4: GREY[::-1],
    5: GREY.T,
    6: np.rot90(GREY),
    7: GREY[::-1, ::-1].T,
    8: np.rot90(GREY, -1),
}


def save(path, image=GREY, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    (Image.fromarray(image) if isinstance(image, np.ndarray) else image).save(path, **options)
    return path


def open_recorded(*paths, channels=3, labels=None, **others):
    shapes = {"x": (1, None, None, channels), **others}
    signature = Signature("main", {name: TensorSpec(name, "float32", shape) for name, shape in shapes.items()}, {})
    return Recorded(paths, [signature], "inputs", "input_data", labels=labels)


def assert_reads_as(path, expected, tolerance=0):
    for channels in (1, 3):
        found = open_recorded(path, channels=channels).get("main", 0)["x"][0]
        assert found.shape == (*expected.shape, channels)
        assert np.abs(found.astype(float) - expected[..., None]).mean() <= tolerance


def notes_of(recorded):
    return " ".join(recorded.file_notes())


@pytest.fixture(params=["folder", "file by file"])
def given(request):
    """The paths that stand for some folders: themselves, or all their files, as Bazel passes them."""
    if request.param == "folder":
        return lambda *folders: folders
    return lambda *folders: [path for folder in folders for path in sorted(folder.rglob("*")) if path.is_file()]


@pytest.mark.parametrize("suffix", ["jpg", "png", "webp", "tiff"])
@pytest.mark.parametrize("orientation", STORED)
def test_every_exif_orientation_is_applied(tmp_path, suffix, orientation):
    exif = Image.Exif()
    exif[0x0112] = orientation
    assert_reads_as(save(tmp_path / f"a.{suffix}", STORED[orientation], exif=exif), GREY, 2)


def test_damaged_exif_is_ignored(tmp_path):
    for suffix in ("png", "jpg"):
        assert_reads_as(save(tmp_path / f"a.{suffix}", exif=b"Exif\0\0nonsense"), GREY, 2)


@pytest.mark.parametrize(
    ("name", "mode"),
    [
        *((f"a.{suffix}", "RGB") for suffix in ("BMP", "WebP", "gif", "tif", "ppm", "tga", "jp2", "pcx", "jfif")),
        *(("a.png", mode) for mode in ("P", "LA", "RGBA")),
        *(("a.tiff", mode) for mode in ("CMYK", "YCbCr", "LAB", "I", "F")),
        ("a.jpg", "CMYK"),
    ],
)
def test_formats_and_modes(tmp_path, name, mode):
    image = Image.fromarray(GREY)
    save(tmp_path / name, image.convert("RGB").convert(mode) if mode == "LAB" else image.convert(mode))
    assert_reads_as(tmp_path, GREY, 2)


@pytest.mark.parametrize(("name", "dtype"), [("a.png", "<u2"), ("a.pgm", "<i4"), ("a.tif", "<u2"), ("a.tif", ">u2")])
def test_16_bits_are_scaled_and_keep_their_precision(tmp_path, name, dtype):
    values = GREY.astype(int) * 257 + 100
    assert_reads_as(save(tmp_path / name, values.astype(dtype)), values / 257, 1e-4)


def test_floats_are_scaled_if_their_white_is_plain(tmp_path):
    assert_reads_as(save(tmp_path / "a.tif", np.float32(GREY / 255)), GREY, 1e-4)
    with pytest.raises(RequestError, match=r"a\.tif has values from -1 to 1\.5, so it is unclear"):
        assert_reads_as(save(tmp_path / "a.tif", np.float32(GREY / 100 - 1)), GREY)


@pytest.mark.parametrize(("ink", "background"), [(0, "white"), (255, "black")])
@pytest.mark.parametrize("mode", ["RGBA", "LA", "P"])
def test_a_drawing_on_a_transparent_background_stays_visible(tmp_path, mode, ink, background):
    alpha = np.where(GREY > 100, 255, 0).astype(np.uint8)
    if mode == "P":
        (image := Image.fromarray(alpha // 255)).putpalette([ink] * 6)
        path = save(tmp_path / "a.png", image, transparency=0)
    else:
        path = save(tmp_path / "a.png", np.dstack([np.full_like(GREY, ink)] * (len(mode) - 1) + [alpha]))
    assert_reads_as(path, alpha if ink else 255 - alpha)
    assert f"Transparent areas were filled with {background}" in notes_of(open_recorded(path))
    np.testing.assert_array_equal(open_recorded(path, channels=4).get("main", 0)["x"][0, ..., 3], alpha)


def test_no_file_is_left_out_in_all_zeros(tmp_path, given):
    for name, form in (("no suffix", "JPEG"), ("scan.2024", "BMP"), ("wrong.png", "WEBP"), (".cache/a.png", "PNG")):
        save(tmp_path / name, format=form)
    save(tmp_path / "film.gif", save_all=True, append_images=[Image.fromarray(255 - GREY)])
    others = {"README": b"P1 is the first part", "labels.csv": b"BMI,age\n", "model.h5": b"\x89HDF\r\n\x1a\n", "z": b""}
    for name, content in others.items():
        (tmp_path / name).write_bytes(content)
    recorded = open_recorded(*given(tmp_path))
    assert recorded.count("main") == 4
    assert all(word in notes_of(recorded) for word in (*others, "a.png", "first of several frames was read: 1 image"))


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("photo.HEIC", b"\0\0\0\x18ftypheic" + bytes(40)),
        ("photo", b"\0\0\0\x18ftypheic" + bytes(40)),
        ("photo.dng", b"II*\0"),
        ("figure.svg", b"<svg/>"),
        ("figure.eps", b"%!PS-Adobe-3.0 EPSF-3.0\n%%BoundingBox: 0 0 8 8\n%%EndComments\nshowpage\n"),
        ("figure.png", b"%!PS-Adobe-3.0 EPSF-3.0\n%%BoundingBox: 0 0 8 8\n%%EndComments\nshowpage\n"),
        ("cut.bmp", b"BM"),
    ],
)
def test_an_image_that_cannot_be_read_is_an_error_that_names_it(tmp_path, given, name, content):
    save(tmp_path / "a.png")
    (tmp_path / name).write_bytes(content)
    with pytest.raises(RequestError, match=rf"{name}\b.*Pillow (does not decode|cannot read)"):
        open_recorded(*given(tmp_path)).get("main", 1)


@pytest.mark.parametrize(
    ("name", "shape"), [("mean.npy", (3,)), ("mean.npy", (16, 24, 3)), ("x.npy", (1, 16, 24, 3)), ("stats.npz", (5,))]
)
def test_a_stray_array_does_not_displace_the_images(tmp_path, given, name, shape):
    for number in range(3):
        save(tmp_path / f"{number}.png")
    (np.save if name.endswith("npy") else np.savez)(tmp_path / name, np.zeros(shape))
    recorded = open_recorded(*given(tmp_path))
    assert recorded.count("main") == 3 and recorded.image_layouts("main") and name in notes_of(recorded)


def test_a_stray_image_does_not_displace_the_arrays_and_two_sets_are_refused(tmp_path, given):
    np.save(tmp_path / "samples.npy", np.zeros((5, 16, 24, 3)))
    save(tmp_path / "plot.png")
    recorded = open_recorded(*given(tmp_path))
    assert recorded.count("main") == 5 and "plot.png" in notes_of(recorded)
    save(tmp_path / "other.png")
    with pytest.raises(RequestError, match=r"both images and arrays for x, such as .*other\.png and .*samples\.npy"):
        open_recorded(*given(tmp_path))


def test_arrays_beside_images_give_other_inputs_and_labels(tmp_path, given):
    for number in range(3):
        save(tmp_path / f"{number}.png")
    np.savez(tmp_path / "rest.npz", age=[[7], [8], [9]], truth=[2, 0, 1])
    recorded = open_recorded(*given(tmp_path), labels="truth", age=(1, 1))
    assert recorded.get("main", 2)["age"] == 9 and find_labels(recorded, "main", "truth").get(2) == 1
    assert not notes_of(recorded)


def readings_of(*paths):
    recorded = open_recorded(*paths)
    readings = find_labels(recorded, "main", None).readings()
    return ([int(labels.get(index)) for index in range(recorded.count("main"))] for labels in readings)


def test_a_class_is_the_first_folder_under_the_root(tmp_path, given, monkeypatch):
    for name in ("cat/1.png", "cat/day/2.png", "cat/night/3.png", "dog/day/4.png", "dog/night/far/5.png"):
        save(tmp_path / "data/test" / name)
    for folders in (["data"], ["data/test"], ["data/test/cat", "data/test/dog"]):
        assert next(readings_of(*given(*(tmp_path / folder for folder in folders)))) == [0, 0, 0, 1, 1]
    monkeypatch.chdir(tmp_path / "data/test/cat")
    assert next(readings_of(*given(Path("..")))) == [0, 0, 0, 1, 1]


def test_several_roots_may_hold_the_same_classes(tmp_path, given):
    for name in ("old/cat/1.png", "old/dog/2.png", "set/new/cat/3.png", "set/new/dog/4.png"):
        save(tmp_path / name)
    assert [0, 1, 0, 1] in readings_of(*given(tmp_path / "old", tmp_path / "set/new"))


def test_an_image_beside_the_class_folders_has_no_label(tmp_path):
    for name in ("cat/1.png", "dog/2.png", "preview.png"):
        save(tmp_path / name)
    with pytest.raises(RequestError, match=r"preview\.png is not in a class's folder"):
        next(readings_of(tmp_path))
