//! PSNR and SSIM against reference values.

use image::{Rgb, Rgb32FImage, RgbImage};
use proptest::prelude::*;
use tnet_engine::metrics::{Score, SsimVariant, compute_ciede2000, compute_psnr, compute_ssim};
use tnet_engine::random::Random;

use crate::support::create_scene;

const SSIM_VARIANTS: [SsimVariant; 3] = [SsimVariant::Uniform, SsimVariant::Gaussian, SsimVariant::Downsampled];

/// Size, PSNR and each variant's SSIM of [`create_test_pair`], from scikit-image 0.26 with `data_range=1`.
/// Gaussian is `gaussian_weights=True, sigma=1.5, use_sample_covariance=False`, and downsampled is that after
/// PyTorch's `adaptive_avg_pool2d`.
const REFERENCE_SCORES: [([u32; 2], f64, [Option<f64>; 3]); 7] = [
    ([7, 7], 16.5674759, [Some(0.66514358), None, None]),
    ([11, 12], 17.2556603, [Some(0.65275564), Some(0.63238119), Some(0.63238119)]),
    ([38, 9], 18.3872984, [Some(0.69622543), None, None]),
    ([39, 40], 18.6656249, [Some(0.72510816), Some(0.70334355), Some(0.70334355)]),
    ([131, 67], 18.1452382, [Some(0.72029469), Some(0.69571867), Some(0.69571867)]),
    ([403, 385], 18.1530710, [Some(0.71989028), Some(0.69543309), Some(0.89311734)]),
    // 640 / 256 is 2.5, which rounds to 2 under ties-to-even.
    ([640, 641], 18.1516776, [Some(0.72000214), Some(0.69553742), Some(0.88180895)]),
];

fn create_test_pair([width, height]: [u32; 2]) -> (RgbImage, RgbImage) {
    let noise =
        |key, x, y, channel| (Random::from_key(key).get_bits_at(u64::from(3 * (y * width + x) + channel)) >> 59) as u32;
    let ground_truth = |x, y, channel| (3 * x + 2 * y + 50 * channel) % 200 + noise(1, x, y, channel);
    let prediction = |x, y, channel| ground_truth(x, y, channel) * 3 / 4 + 40 + noise(2, x, y, channel);
    let image = |value: &dyn Fn(u32, u32, u32) -> u32| {
        RgbImage::from_fn(width, height, |x, y| Rgb([0, 1, 2].map(|channel| value(x, y, channel) as u8)))
    };
    (image(&prediction), image(&ground_truth))
}

#[test]
fn scores_match_scikit_image() {
    for (size, expected_psnr, expected_ssims) in REFERENCE_SCORES {
        let (prediction, ground_truth) = create_test_pair(size);
        assert!((compute_psnr(&prediction, &ground_truth) - expected_psnr).abs() < 1e-6, "{size:?}");
        for (variant, expected) in SSIM_VARIANTS.into_iter().zip(expected_ssims) {
            let actual = compute_ssim(&prediction, &ground_truth, variant);
            assert_eq!(actual.is_some(), expected.is_some(), "{size:?} {variant:?}");
            assert!(
                actual.zip(expected).is_none_or(|(actual, expected)| (actual - expected).abs() < 1e-7),
                "{size:?} {variant:?} {actual:?}"
            );
        }
    }
}

#[test]
fn colour_difference_matches_scikit_image() {
    let create_noise = |key| {
        let samples = (0..3 * 200 * 200).map(|index| (Random::from_key(key).get_bits_at(index) >> 56) as u8);
        RgbImage::from_raw(200, 200, samples.collect()).unwrap()
    };
    // The mean of `deltaE_ciede2000(rgb2lab(prediction), rgb2lab(ground_truth))`.
    let cases = [
        (create_test_pair([7, 7]), 14.2112410),
        (create_test_pair([39, 40]), 8.7569790),
        (create_test_pair([403, 385]), 9.7468481),
        ((create_noise(1), create_noise(2)), 44.8055593),
    ];
    for ((prediction, ground_truth), expected) in cases {
        let actual = compute_ciede2000(&prediction, &ground_truth);
        assert!((actual - expected).abs() < 1e-4, "{actual}, not {expected}");
        assert_eq!(compute_ciede2000(&ground_truth, &ground_truth), 0.0);
    }
}

#[test]
fn floats_are_scored_unclamped() {
    let (prediction, ground_truth) = create_test_pair([131, 67]);
    let floats = prediction.iter().map(|&value| f32::from(value) / 128.0 - 0.5).collect();
    let score =
        Score::compute_all(&Rgb32FImage::from_raw(131, 67, floats).unwrap(), &ground_truth, SsimVariant::Uniform);
    assert!((score.psnr - 13.8102165).abs() < 1e-6 && (score.ssim.unwrap() - 0.5864482).abs() < 1e-7, "{score:?}");
    assert!((score.ciede2000.unwrap() - 15.9145052).abs() < 1e-4, "{score:?}");
}

#[test]
fn maximum_error_does_not_overflow() {
    let [black, white] = [0, 255].map(|level| RgbImage::from_pixel(300, 300, Rgb([level; 3])));
    assert_eq!(compute_psnr(&black, &white), 0.0);
    assert_eq!(compute_ssim(&white, &white, SsimVariant::Uniform), Some(1.0));
    assert!((compute_ssim(&black, &white, SsimVariant::Uniform).unwrap() - 1e-4 / 1.0001).abs() < 1e-10);
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 48, rng_seed: prop::test_runner::RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::default() })]

    #[test]
    fn ssim_is_invariant_to_argument_order_rotation_and_sample_type(
        seed in 0..1000u64,
        width in 11..110u32,
        height in 11..40u32,
    ) {
        let (first, second) = (create_scene(seed, width, height), create_scene(seed + 1, width, height));
        let rotated = [&second, &first].map(image::imageops::rotate90);
        let floats = image::DynamicImage::from(first.clone()).into_rgb32f();
        for variant in SSIM_VARIANTS {
            let score = compute_ssim(&first, &second, variant).unwrap();
            prop_assert!((score - compute_ssim(&rotated[0], &rotated[1], variant).unwrap()).abs() < 1e-12);
            prop_assert!((score - compute_ssim(&floats, &second, variant).unwrap()).abs() < 1e-6);
            prop_assert!((compute_ssim(&first, &first, variant).unwrap() - 1.0).abs() < 1e-12);
        }
    }
}
