import os
import pickle
import warnings
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import tifffile
from numpy.testing import assert_allclose, assert_array_equal
from PIL import Image, ImageCms
from support import create_hazy_image, run_command

import tnet_engine
from tnet_engine import Dehazer, dehaze

# Smaller than the working size; larger than it; and large enough to run on another thread.
SIZES = [(40, 56), (130, 171), (520, 530)]


@pytest.fixture(scope="module")
def dehazer():
    return Dehazer(device="cpu")


def run_infer(source, *options, suffix=".png"):
    output = source.with_name(f"expected{suffix}")
    run_command("infer", source, "-o", output, "--quiet", "--device=cpu", *options)
    return output


def assert_identical(actual, expected):
    assert_array_equal(actual, expected, strict=True)


@pytest.mark.parametrize("size", SIZES)
def test_array_path_and_pillow_image_match_infer(tmp_path, size):
    hazy, path = create_hazy_image(0, *size), tmp_path / "hazy.png"
    Image.fromarray(hazy).save(path)
    expected = np.asarray(Image.open(run_infer(path)))
    assert not np.array_equal(expected, hazy)
    for image in [hazy, path, str(path), Image.open(path)]:
        assert_identical(np.asarray(dehaze(image, device="cpu")), expected)
    assert_identical(hazy, create_hazy_image(0, *size))


@pytest.mark.parametrize(
    ("options", "flags"),
    [
        ({"strength": 0.4}, ["--strength=0.4"]),
        ({"keep_brightness": True}, ["--keep-brightness"]),
        ({"normalise_exposure": False}, ["--normalise-exposure=false"]),
        ({"full_resolution": True}, ["--full-resolution"]),
        ({"stages": 2, "working_size": 48}, ["--stages=2", "--working-size=48"]),
        ({"threads": 1, "weights": "built-in"}, ["--threads=1"]),
    ],
)
def test_options_match_flags(tmp_path, options, flags):
    hazy, path = create_hazy_image(1, 110, 120) // 4, tmp_path / "hazy.png"
    Image.fromarray(hazy).save(path)
    assert_identical(dehaze(hazy, device="cpu", **options), np.asarray(Image.open(run_infer(path, *flags))))


@pytest.mark.parametrize("size", SIZES[:2])
def test_uint16_matches_infer_and_floats_match_uint16(tmp_path, dehazer, size):
    hazy = create_hazy_image(2, *size) * np.uint16(256) + np.random.default_rng(0).integers(256, dtype=np.uint16)
    tifffile.imwrite(tmp_path / "hazy.tif", hazy)
    expected = tifffile.imread(run_infer(tmp_path / "hazy.tif", suffix=".tif"))
    assert_identical(dehazer(hazy), expected)
    assert_identical(dehazer(tmp_path / "hazy.tif"), expected)
    assert_identical(dehazer(hazy.astype(">u2")), expected.astype(">u2"))
    for dtype in [np.float32, np.float64]:
        assert_identical(dehazer((hazy / 65535).astype(dtype)), (expected / np.float32(65535)).astype(dtype))


@pytest.mark.parametrize("normalise_exposure", [False, True])
@pytest.mark.parametrize("divisor", [1, 4, 16])
def test_floats_match_uint8_and_float_tiff_at_any_exposure(tmp_path, divisor, normalise_exposure):
    # At divisors 4 and 16, the 16-bit samples fit in 14 and 12 bits, which must not change the white level.
    hazy = create_hazy_image(2) // divisor
    floats = hazy / np.float32(255)
    dehazer = Dehazer(device="cpu", normalise_exposure=normalise_exposure)
    actual = dehazer(floats)
    assert_allclose(actual * 255, dehazer(hazy), rtol=0, atol=1.1)
    tifffile.imwrite(tmp_path / "hazy.tif", floats, photometric="rgb")
    dehazer.dehaze_file(tmp_path / "hazy.tif", tmp_path / "clear.tif")
    assert_allclose(actual, tifffile.imread(tmp_path / "clear.tif"), rtol=0, atol=1e-5)


@pytest.mark.parametrize("mode", ["L", "LA", "RGBA", "P", "I;16"])
def test_pillow_mode_matches_infer(tmp_path, dehazer, mode):
    image, path = Image.fromarray(create_hazy_image(3)), tmp_path / "hazy.png"
    image = Image.fromarray(np.asarray(image.convert("L")) * np.uint16(257)) if mode == "I;16" else image.convert(mode)
    if mode.endswith("A"):
        image.putalpha(Image.linear_gradient("L").resize(image.size))
    image.save(path, **({"transparency": image.getpixel((0, 0))} if mode == "P" else {}))
    expected, actual = Image.open(run_infer(path)), dehazer(Image.open(path))
    assert actual.mode == expected.mode == ("RGBA" if mode == "P" else mode)
    assert_identical(np.asarray(actual), np.asarray(expected))
    assert_identical(dehazer(path), np.asarray(expected))
    if mode != "P":
        assert_identical(dehazer(np.asarray(image)), np.asarray(expected))


def test_pillow_cmyk_matches_infer(tmp_path, dehazer):
    Image.fromarray(create_hazy_image(3)).convert("CMYK").save(tmp_path / "hazy.tif")
    expected = Image.open(run_infer(tmp_path / "hazy.tif"))
    assert_identical(np.asarray(dehazer(Image.open(tmp_path / "hazy.tif"))), np.asarray(expected))


@pytest.mark.parametrize("suffix", [".png", ".tif", ".webp"])
def test_pillow_orientation_and_profile_match_infer(tmp_path, dehazer, suffix):
    srgb_profile = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    # Swapping two primaries gives a profile that is far from sRGB.
    profile = srgb_profile.replace(b"rXYZ", b"?XYZ").replace(b"gXYZ", b"rXYZ").replace(b"?XYZ", b"gXYZ")
    hazy, path, exif = create_hazy_image(4), tmp_path / f"hazy{suffix}", Image.Exif()
    exif[0x0112] = 6
    Image.fromarray(hazy).save(path, icc_profile=profile, exif=exif, lossless=True)
    actual = dehazer(Image.open(path))
    assert (actual.size, actual.info["icc_profile"]) == (hazy.shape[:2], profile)
    assert_identical(np.asarray(actual), np.asarray(Image.open(run_infer(path))))
    assert not np.array_equal(actual, dehazer(np.rot90(hazy, -1)))


@pytest.mark.parametrize("seed", range(24))
def test_any_memory_layout_matches_contiguous_images(dehazer, seed):
    generator = np.random.default_rng(seed)
    dtype = [np.uint8, np.uint16, np.float32][seed % 3]
    shape = generator.integers([1, 1, 1, 1], [4, 24, 24, 5])
    steps, axis_order = generator.choice([1, 1, -1, 2, -3], 4), generator.permutation(4)
    values = generator.random((shape * abs(steps))[axis_order]) * (1 if dtype == np.float32 else np.iinfo(dtype).max)
    # An odd offset makes the wider types unaligned.
    offset = seed % 2
    storage = np.frombuffer(bytes(offset) + values.astype(dtype).tobytes(), dtype, offset=offset).reshape(values.shape)
    batch = storage.transpose(axis_order.argsort())[tuple(slice(None, None, step) for step in steps)]
    assert_identical(dehazer(batch), np.stack([dehazer(image.copy()) for image in batch]))


def test_broadcast_and_empty_batches(dehazer):
    hazy = create_hazy_image()
    assert_identical(dehazer(np.broadcast_to(hazy, (3, *hazy.shape))), np.stack([dehazer(hazy)] * 3))
    assert dehazer(hazy[None][:0]).shape == (0, *hazy.shape)


@pytest.mark.parametrize(
    ("image", "message"),
    [
        (np.zeros((3, 8, 8), np.uint8), "channels last"),
        (np.zeros(8, np.uint8), "shape"),
        (np.zeros((0, 8, 3), np.uint8), "no pixels"),
        (np.zeros((8, 8, 3), np.int64), "dtype int64"),
        (np.full((8, 8, 3), 200.0), r"\[0, 1\]"),
        (np.full((8, 8, 3), -1.0), r"\[0, 1\]"),
        (np.stack([np.zeros((8, 8, 3)), np.full((8, 8, 3), np.nan)]), "NaN"),
        (np.broadcast_to(np.uint8(0), (10**5, 10**5, 3)), "limits"),
        (Image.new("F", (8, 8)), "mode F"),
    ],
)
def test_invalid_image_raises_usage_error(dehazer, image, message):
    with pytest.raises(tnet_engine.UsageError, match=message):
        dehazer(image)


@pytest.mark.parametrize(
    "options",
    [
        {"strength": 5},
        {"strength": float("nan")},
        {"device": "tpu"},
        {"threads": 0},
        {"stages": -1},
        {"memory": 0},
        {"working_size": 64, "full_resolution": True},
    ],
)
def test_invalid_option_raises_value_error_that_names_it(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        Dehazer(**options)


def test_failures_have_specific_types(tmp_path, dehazer):
    (tmp_path / "corrupt.png").write_bytes(b"\x89PNG\r\n\x1a\n")
    for path in [tmp_path / "missing.png", tmp_path / "corrupt.png"]:
        for call in [dehazer, Dehazer]:
            with pytest.raises(tnet_engine.FileError, match=path.name):
                call(path)
    with pytest.raises(TypeError, match="NoneType"):
        dehazer(None)
    with pytest.raises(tnet_engine.DeviceError):
        Dehazer(device="cuda:999")
    with pytest.raises(tnet_engine.OutOfMemoryError, match="memory") as failure:
        dehaze(create_hazy_image(0, 400, 400), device="cpu", full_resolution=True, memory=1 << 20)
    assert pickle.loads(pickle.dumps(failure.value)).args == failure.value.args


def test_dehaze_file_matches_infer_and_preserves_existing_output(tmp_path, dehazer):
    source, output = tmp_path / os.fsdecode(b"hazy \xff.png"), tmp_path / "clear.jpg"
    Image.fromarray(create_hazy_image()).save(source)
    output.write_bytes(b"existing")
    with pytest.raises(tnet_engine.OutputExistsError):
        dehazer.dehaze_file(source, output)
    assert output.read_bytes() == b"existing"
    dehazer.dehaze_file(source, output, overwrite=True, quality=80)
    assert output.read_bytes() == run_infer(source, "--quality=80", suffix=".jpg").read_bytes()


def test_dehaze_file_warns_about_conversion_at_call_site(tmp_path, dehazer):
    Image.fromarray(create_hazy_image()).convert("CMYK").save(tmp_path / "hazy.tif")
    with pytest.warns(tnet_engine.EngineWarning, match="CMYK") as records:
        dehazer.dehaze_file(tmp_path / "hazy.tif", tmp_path / "clear.tif")
    assert records[0].filename == __file__


def test_pickle_embeds_weights_and_options(tmp_path):
    run_command("export", "-o", tmp_path / "model.safetensors", "--stages=2")
    with warnings.catch_warnings(action="error"):
        original = Dehazer(tmp_path / "model.safetensors", strength=0.5, device="cpu")
    (tmp_path / "model.safetensors").unlink()
    # A dark image also depends on the weights' exposure setting.
    for hazy in [create_hazy_image(), create_hazy_image() // 5]:
        assert_identical(pickle.loads(pickle.dumps(original))(hazy), original(hazy))
        assert_identical(original(hazy), dehaze(hazy, stages=2, strength=0.5, device="cpu"))


@pytest.mark.parametrize("threads", [1, 3])
def test_concurrent_calls_match_sequential_calls(threads):
    dehazer = Dehazer(device="cpu", threads=threads)
    images = [create_hazy_image(seed, 20 + seed, 30) for seed in range(16)]
    with ThreadPoolExecutor(6) as executor:
        for actual, image in zip(executor.map(dehazer, images), images, strict=True):
            assert_identical(actual, dehazer(image))
