//! Runs a model on decoded images, at the model's working size.

use std::borrow::Cow;
use std::sync::Arc;
use std::time::{Duration, Instant};

use image::{Rgb32FImage, RgbImage};

use super::batch::ModelSummary;
use super::conditioning::{Conditioning, MAX_WORKING_AREA_RATIO, compute_exposure_gain};
use super::dispatch::{DeviceObserver, Dispatcher};
use super::engine::{Engine, StageOutputs};
use super::haze_map::{HazeMap, render_haze_map};
use super::upsample::Correction;
use crate::backend::{Device, DeviceOptions};
use crate::graph::HostSample;
use crate::media::{ContentMask, IntegerSample, Pixels, copy_samples, create_image_buffer};
use crate::model::{Outputs, Weights};
use crate::{Error, Result};

/// How a [`Dehazer`] applies its model.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Options {
    /// 0 changes nothing, and 1 gives the network's result. At most [`Options::MAX_STRENGTH`].
    pub strength: f32,
    /// Run the network at full resolution, even if the weights specify a working size.
    pub full_resolution: bool,
    /// Restore the input's mean luma, with a tone curve that clips nothing.
    pub keep_brightness: bool,
}

impl Options {
    /// The maximum strength.
    pub const MAX_STRENGTH: f32 = 4.0;

    /// Returns an error if the strength is out of range.
    pub fn check(self) -> Result<()> {
        if (0.0..=Self::MAX_STRENGTH).contains(&self.strength) {
            return Ok(());
        }
        Err(Error::Usage(format!("strength must be from 0 to {}, not {}", Self::MAX_STRENGTH, self.strength)))
    }
}

impl Default for Options {
    fn default() -> Self {
        Self { strength: 1.0, full_resolution: false, keep_brightness: false }
    }
}

/// The device and timing of one inference.
#[derive(Clone, Debug, Default)]
pub struct Run {
    /// The device's name: `cpu` or `cuda:N`.
    pub device: String,
    /// The time from decoded input to dehazed pixels, excluding any wait for memory that other threads hold.
    pub time: Duration,
    /// The reason for the CPU fallback, if the image failed on the GPU.
    pub redone_because: Option<String>,
    wait_time: Duration,
}

/// Removes haze. Several threads may use one at once. On a GPU, their small images of equal size are batched.
pub struct Dehazer {
    pub(super) dispatcher: Arc<Dispatcher>,
    pub(super) summary: ModelSummary,
    working_size: Option<usize>,
    normalise_exposure: bool,
    pub(super) strength: f32,
    pub(super) keep_brightness: bool,
}

impl Dehazer {
    /// The built-in model on the fastest device for the workload, as in [`Dehazer::open`].
    pub fn built_in() -> Result<Self> {
        Self::open(&DeviceOptions::default(), &Weights::built_in()?, Options::default())
    }

    /// Loads `weights` onto `device`. If `auto` selected a GPU that has no memory for them, the CPU is used.
    pub fn new(device: &Device, weights: &Weights, options: Options) -> Result<Self> {
        options.check()?;
        Ok(Self::from_dispatcher(Dispatcher::new(device, weights)?, weights, options))
    }

    /// Opens the device that `device_options` select, and loads `weights` onto it.
    ///
    /// Under `auto` it starts on the CPU, and opens a GPU once the pending or the completed work takes the CPU longer
    /// than a GPU's start-up.
    pub fn open(device_options: &DeviceOptions, weights: &Weights, options: Options) -> Result<Self> {
        Self::open_with_observer(device_options, weights, options, Box::new(|_| {}))
    }

    /// Like [`Dehazer::open`], and calls `observer` with each device that is selected.
    #[doc(hidden)]
    pub fn open_with_observer(
        device_options: &DeviceOptions,
        weights: &Weights,
        options: Options,
        observer: DeviceObserver,
    ) -> Result<Self> {
        options.check()?;
        Ok(Self::from_dispatcher(Dispatcher::open(device_options, weights, observer)?, weights, options))
    }

    fn from_dispatcher(dispatcher: Dispatcher, weights: &Weights, options: Options) -> Self {
        let working_size = weights.working_size.filter(|_| !options.full_resolution);
        Self {
            dispatcher: Arc::new(dispatcher),
            summary: ModelSummary::new(weights, options),
            working_size,
            normalise_exposure: weights.normalise_exposure,
            strength: options.strength,
            keep_brightness: options.keep_brightness,
        }
    }

    /// Returns a dehazer that shares this one's device and weights. `working_size` overrides this one's.
    #[doc(hidden)]
    pub fn with_options(&self, options: Options, working_size: Option<usize>) -> Result<Self> {
        options.check()?;
        Ok(Self {
            dispatcher: self.dispatcher.clone(),
            summary: self.summary.with_options(options, working_size),
            working_size: working_size.or(self.working_size).filter(|_| !options.full_resolution),
            normalise_exposure: self.normalise_exposure,
            keep_brightness: options.keep_brightness,
            strength: options.strength,
        })
    }

    /// The number of photos to process concurrently.
    pub(crate) fn count_workers(&self) -> usize {
        let thread_count = self.device().options().threads.unwrap_or_else(rayon::current_num_threads);
        // One extra worker hides disk and GPU latency.
        thread_count + usize::from(thread_count > 1)
    }

    /// The device that it currently runs on.
    pub fn device(&self) -> &Device {
        self.dispatcher.get_device()
    }

    /// Declares that `count` images follow, so that `auto` can open a GPU before the first of them.
    #[doc(hidden)]
    pub fn set_pending_image_count(&self, count: u64) {
        self.dispatcher.set_pending_image_count(count);
    }

    /// Dehazes `pixels` in place, except for bars and transparent pixels. After an error they are unchanged.
    pub fn dehaze(&self, pixels: &mut Pixels) -> Result<Run> {
        Ok(self.dehaze_and_inspect(pixels, |_, _, _| {})?.0)
    }

    /// Like [`Dehazer::dehaze`], and also estimates the input's transmission, which no option but the resolution affects.
    pub fn dehaze_with_haze_map(&self, pixels: &mut Pixels) -> Result<(Run, HazeMap)> {
        self.dehaze_and_inspect(pixels, render_haze_map)
    }

    /// Calls `inspect` before the correction is applied.
    fn dehaze_and_inspect<T>(
        &self,
        pixels: &mut Pixels,
        inspect: impl FnOnce(&Pixels, &ContentMask, &Correction) -> T,
    ) -> Result<(Run, T)> {
        let (start, mut run) = (Instant::now(), Run::default());
        let mask = ContentMask::detect(pixels);
        let correction = self.compute_corrections(pixels, &mask, Outputs::Last, &mut run)?.swap_remove(0);
        let inspection = inspect(pixels, &mask, &correction);
        if self.strength > 0.0 {
            correction.apply(pixels, &mask, self.strength, self.keep_brightness);
        }
        Ok((Run { time: start.elapsed().saturating_sub(run.wait_time), ..run }, inspection))
    }

    /// The pixels that `infer` would write for this image.
    pub fn dehaze_rgb8(&self, hazy: &RgbImage) -> Result<RgbImage> {
        let [width, height] = [hazy.width(), hazy.height()].map(|length| length as usize);
        let copy: RgbImage = create_image_buffer(width, height, copy_samples(hazy));
        let mut pixels = Pixels::from(copy);
        self.dehaze(&mut pixels)?;
        Ok(pixels.into_rgb8())
    }

    /// Calls `transform` on each stage's result in turn, neither clamped nor rounded.
    #[doc(hidden)]
    pub fn map_unclamped_stages<T>(&self, hazy: &Pixels, transform: impl Fn(Rgb32FImage) -> T) -> Result<Vec<T>> {
        let mask = ContentMask::detect(hazy);
        let stages = self.compute_float_corrections(hazy, &mask, Outputs::EveryStage, &mut Run::default())?;
        Ok(stages.iter().map(|stage| transform(stage.apply_unclamped(hazy, &mask, self.strength))).collect())
    }

    /// Calls `transform` on each stage's result in turn. The last result is that of [`Dehazer::dehaze`].
    #[doc(hidden)]
    pub fn map_stages<T>(&self, hazy: &Pixels, transform: impl Fn(Pixels) -> T) -> Result<Vec<T>> {
        let mask = ContentMask::detect(hazy);
        let stages = self.compute_corrections(hazy, &mask, Outputs::EveryStage, &mut Run::default())?;
        let results = stages.iter().map(|stage| {
            let mut result = hazy.clone();
            stage.apply(&mut result, &mask, self.strength, self.keep_brightness);
            transform(result)
        });
        Ok(results.collect())
    }

    /// Returns the size to which the image is downsampled for the network, or `None` if it is not downsampled.
    pub(super) fn compute_working_size(&self, width: usize, height: usize) -> Option<[usize; 2]> {
        let (working_size, area) = (self.working_size? as f64, width as f64 * height as f64);
        let reference = (width.min(height) as f64).max((area / MAX_WORKING_AREA_RATIO).sqrt());
        let scale_length = |length: usize| ((length as f64 * working_size / reference).round() as usize).max(1);
        (reference > working_size).then(|| [width, height].map(scale_length))
    }

    /// Returns the gain that the network's input needs. `normalise` scales the white level of `rgb` to 1.
    pub(super) fn select_exposure_gain<S: Copy>(&self, rgb: &[S], normalise: impl Fn(S) -> f32) -> f32 {
        if self.normalise_exposure { compute_exposure_gain(rgb, normalise) } else { 1.0 }
    }

    fn compute_corrections(
        &self,
        pixels: &Pixels,
        mask: &ContentMask,
        outputs: Outputs,
        run: &mut Run,
    ) -> Result<Vec<Correction>> {
        let size @ [width, height] = mask.bounds.size();
        let is_plain = pixels.is_srgb8() && mask.is_rectangular() && !pixels.wraps && !size.contains(&0);
        // A grey image's result is the luma of the network's output, which must not be rounded first.
        if is_plain && self.compute_working_size(width, height).is_none() && !pixels.is_content_achromatic(mask) {
            let mut hazy = pixels.as_rgb8().map_or_else(|| Cow::Owned(pixels.to_srgb(u8::from_normalised)), Cow::from);
            if size != [pixels.width(), pixels.height()] {
                hazy = mask.iterate_valid_pixels(&hazy, 3).flatten().copied().collect();
            }
            if self.select_exposure_gain(&hazy, u8::to_normalised) == 1.0 {
                return Ok(self.run_image(size, &hazy, outputs, run)?.into_iter().map(Correction::Bytes).collect());
            }
        }
        self.compute_float_corrections(pixels, mask, outputs, run)
    }

    fn compute_float_corrections(
        &self,
        pixels: &Pixels,
        mask: &ContentMask,
        outputs: Outputs,
        run: &mut Run,
    ) -> Result<Vec<Correction>> {
        let size = mask.bounds.size();
        if pixels.width() == 0 || pixels.height() == 0 {
            return Err(Error::Usage("the image has no pixels".into()));
        }
        if size.contains(&0) {
            // The network runs on one pixel, to give the number of stages and the device.
            let stages = self.run_image([1, 1], &[0u8; 3], outputs, run)?;
            return Ok(stages.iter().map(|_| Correction::Identity).collect());
        }
        let working_size = self.compute_working_size(size[0], size[1]);
        if working_size.is_none() {
            self.check_float_image_size(size)?;
        }
        let mut hazy = mask.resize_content(pixels, working_size.unwrap_or(size));
        hazy.iter_mut().for_each(|value| *value = value.clamp(0.0, 1.0));
        let gain = self.select_exposure_gain(&hazy, |value| value / mask.white_level) / mask.white_level;
        let wraps = pixels.wraps && size[0] == pixels.width();
        let conditioning = Conditioning { gain, wraps };
        let input = conditioning.create_input(&hazy);
        let stages = self.run_image::<f32>(get_image_size(&input), &input, outputs, run)?;
        let create_correction = |output: Vec<f32>| match working_size {
            Some(_) => Ok(Correction::Affine { map: conditioning.fit_map(&hazy, &output)?, wraps }),
            None => Ok(Correction::Floats(conditioning.restore_output(&hazy, output))),
        };
        stages.into_iter().map(create_correction).collect()
    }

    /// Rejects an image that is too large for the CPU, before it is converted to floats. A GPU may still fall back.
    fn check_float_image_size(&self, [width, height]: [usize; 2]) -> Result<()> {
        let network = &self.prepare_engine([width, height]).network;
        if network.device().is_gpu() { Ok(()) } else { network.check_image_size::<f32>(width, height) }
    }

    pub(super) fn run_image<S: HostSample>(
        &self,
        size: [usize; 2],
        hazy: &[S],
        outputs: Outputs,
        run: &mut Run,
    ) -> Result<Vec<Vec<S>>> {
        Ok(self.run_images(size, &[hazy], outputs, run)?.swap_remove(0))
    }

    /// The engine for the next image, which has `size`.
    pub(super) fn prepare_engine(&self, size: [usize; 2]) -> &Engine {
        self.dispatcher.prepare_engine(size)
    }

    /// Runs the network on `images`, which all have `size`. Under `auto`, repeats on the CPU any that overflows fp16
    /// or the GPU's memory.
    pub(super) fn run_images<S: HostSample>(
        &self,
        size: [usize; 2],
        images: &[&[S]],
        outputs: Outputs,
        run: &mut Run,
    ) -> Result<Vec<StageOutputs<S>>> {
        let engine = self.prepare_engine(size);
        let device = engine.network.device();
        run.device = device.name();
        let results = engine.run(size, images, outputs, &mut run.wait_time);
        self.dispatcher.record_completed(size, images.len() as u64);
        let apply_fallback = |(result, image): (Result<StageOutputs<S>>, &&[S])| {
            run.redone_because = Some(match result {
                _ if !device.has_cpu_fallback() => return result,
                Err(Error::NotFinite) => format!("the result on {} was not finite", device.name()),
                Err(error) if error.is_out_of_memory() => format!("{} has too little memory", device.name()),
                _ => return result,
            });
            self.dispatcher.run_on_cpu(|cpu| {
                run.device = cpu.network.device().name();
                cpu.run(size, &[image], outputs, &mut run.wait_time).swap_remove(0)
            })
        };
        results.into_iter().zip(images).map(apply_fallback).collect()
    }
}

pub(super) fn get_image_size(image: &Rgb32FImage) -> [usize; 2] {
    [image.width() as usize, image.height() as usize]
}
