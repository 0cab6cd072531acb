import math

import numpy as np
import pytest
from PIL import Image
from skimage.metrics import peak_signal_noise_ratio, structural_similarity
from support import create_clear_image, create_hazy_image

from tnet_engine import UsageError, psnr, ssim

PEAKS = {np.uint8: 255, np.uint16: 65535, np.float32: 1, np.float64: 1}


@pytest.mark.parametrize("ground_truth_type", PEAKS)
@pytest.mark.parametrize("prediction_type", PEAKS)
def test_metrics_match_scikit_image(prediction_type, ground_truth_type):
    images = create_hazy_image() / 255 * 0.999, create_clear_image() / 255 * 0.999
    prediction, ground_truth = (
        (image * PEAKS[dtype]).astype(dtype)[::-1]
        for image, dtype in zip(images, [prediction_type, ground_truth_type], strict=True)
    )
    reference = ground_truth / PEAKS[ground_truth_type], prediction / PEAKS[prediction_type]
    gaussian = {"gaussian_weights": True, "use_sample_covariance": False}
    assert psnr(prediction, ground_truth) == pytest.approx(peak_signal_noise_ratio(*reference, data_range=1), abs=1e-5)
    for variant, options in [("uniform", {}), ("gaussian", gaussian)]:
        expected = structural_similarity(*reference, data_range=1, channel_axis=2, **options)
        assert ssim(prediction, ground_truth, variant=variant) == pytest.approx(expected, abs=1e-6)


def test_greyscale_matches_scikit_image():
    hazy, clear = create_hazy_image()[..., 0], create_clear_image()[..., 0]
    assert psnr(hazy, clear) == pytest.approx(peak_signal_noise_ratio(clear, hazy))
    assert ssim(hazy, clear) == pytest.approx(structural_similarity(clear, hazy))


@pytest.mark.parametrize("metric", [psnr, ssim])
def test_paths_pillow_images_and_batches_match_arrays(tmp_path, metric):
    hazy, clear = (np.stack([create(0), create(1)]) for create in [create_hazy_image, create_clear_image])
    Image.fromarray(hazy[0]).save(tmp_path / "hazy.png")
    assert metric(tmp_path / "hazy.png", Image.fromarray(clear[0])) == metric(hazy[0], clear[0])
    assert metric(hazy, clear) == (metric(hazy[0], clear[0]) + metric(hazy[1], clear[1])) / 2


def test_identical_images_and_nan_predictions():
    clear = create_clear_image()
    assert (psnr(clear, clear), ssim(clear, clear)) == (math.inf, pytest.approx(1))
    assert all(math.isnan(metric(clear * np.nan, clear)) for metric in [psnr, ssim])


def test_invalid_arguments_raise_usage_error():
    clear = create_clear_image()
    cases = [
        (lambda: psnr(clear, clear[1:]), "equal size"),
        (lambda: psnr(clear * 1.0, clear * 1.0), r"ground_truth .* \[0, 1\]"),
        (lambda: ssim(clear[:6], clear[:6]), "smaller than the SSIM window"),
        (lambda: ssim(clear, clear, variant="box"), "gaussian"),
    ]
    for call, message in cases:
        with pytest.raises(UsageError, match=message):
            call()
