//! The operands of graph operations: buffers, shapes and parameter slices.

use std::ops::Range;

use serde::{Deserialize, Serialize};

/// Channels per block of the nChw16c activation layout.
pub const CHANNEL_BLOCK_SIZE: usize = 16;
/// The number of 3x3 layers in a dense block. Each outputs one channel block.
pub const DENSE_LAYERS: usize = 4;
pub const NORM_EPSILON: f32 = 1e-5;
pub const NORM_MOMENTUM: f32 = 0.1;

/// An index into [`Graph::buffers`](super::Graph::buffers).
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Id(pub usize);

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Shape {
    pub images: usize,
    pub channels: usize,
    pub height: usize,
    pub width: usize,
}

impl Shape {
    pub fn new(images: usize, channels: usize, height: usize, width: usize) -> Self {
        Self { images, channels, height, width }
    }

    /// Channel blocks in one image.
    pub fn channel_block_count(self) -> usize {
        self.channels.div_ceil(CHANNEL_BLOCK_SIZE)
    }

    /// Pixels in one image.
    pub fn area(self) -> usize {
        self.height * self.width
    }

    /// Pixels in all images.
    pub fn pixel_count(self) -> usize {
        self.images * self.area()
    }

    /// The number of elements, excluding the padding of the last channel block.
    pub fn element_count(self) -> usize {
        self.pixel_count() * self.channels
    }

    pub fn with_channels(self, channels: usize) -> Self {
        Self { channels, ..self }
    }
}

/// The host data type of one channel of one pixel.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Sample {
    /// 0..=255 represents 0..=1. Results are clamped and rounded.
    U8,
    /// Results are not clamped.
    F32,
}

impl Sample {
    pub fn bytes(self) -> usize {
        match self {
            Self::U8 => 1,
            Self::F32 => 4,
        }
    }
}

/// The Rust type of a [`Sample`].
pub trait HostSample: bytemuck::Pod + Send + Sync {
    const SAMPLE: Sample;
}

impl HostSample for u8 {
    const SAMPLE: Sample = Sample::U8;
}

impl HostSample for f32 {
    const SAMPLE: Sample = Sample::F32;
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Buffer {
    /// nChw16c, or `[image][channel block][y][x][16]`, in the back end's precision. Padding channels are zero.
    Activations(Shape),
    /// Statistics and softmax terms, fp32 on every back end.
    Floats(usize),
    /// `[image][y][x][channel]`, the host layout.
    Pixels(Shape, Sample),
}

impl Buffer {
    /// The size in bytes on a back end that stores activations in `element_bytes` bytes per element.
    pub fn bytes(self, element_bytes: usize) -> usize {
        match self {
            Self::Activations(shape) => {
                shape.pixel_count() * shape.channel_block_count() * CHANNEL_BLOCK_SIZE * element_bytes
            }
            Self::Floats(count) => count * 4,
            Self::Pixels(shape, sample) => shape.element_count() * sample.bytes(),
        }
    }
}

/// A range of the flat fp32 parameter vector. Its gradient is the same range of the gradient vector.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Param {
    pub offset: usize,
    pub len: usize,
}

impl Param {
    pub fn range(self) -> Range<usize> {
        self.offset..self.offset + self.len
    }
}

/// A convolution's weights and geometry. With `pad = (kernel - 1) / 2`, along each axis:
///
/// - ordinary: `output[y] += weight[k] * input[y * stride + k - pad]`
/// - transposed: `output[y * stride + k - pad] += weight[k] * input[y]`
///
/// `kernel` is 1 or 3, and `stride` is 1 or, for 3x3 alone, 2.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Filter {
    /// `[outputs][inputs][ky][kx]`, or `[inputs][outputs][ky][kx]` if transposed.
    pub weight: Param,
    pub bias: Option<Param>,
    pub inputs: usize,
    pub outputs: usize,
    pub kernel: usize,
    pub stride: usize,
    pub transposed: bool,
}

impl Filter {
    /// The convolution that computes this one's input gradient, using the same weights.
    pub fn adjoint(self) -> Self {
        Self { bias: None, inputs: self.outputs, outputs: self.inputs, transposed: !self.transposed, ..self }
    }

    pub fn tap_count(self) -> usize {
        self.kernel * self.kernel
    }

    /// The offset in the parameter vector of the taps from channel `input` to channel `output`.
    pub fn taps_offset(self, output: usize, input: usize) -> usize {
        let pair = if self.transposed { input * self.outputs + output } else { output * self.inputs + input };
        self.weight.offset + pair * self.tap_count()
    }
}

/// A residual dense block's weights. Its channels are a multiple of [`CHANNEL_BLOCK_SIZE`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct DenseBlock {
    /// 3x3 with bias and ReLU. Each reads the input and all earlier layers' outputs, and writes one channel block.
    pub layers: [Filter; DENSE_LAYERS],
    /// 1x1 with bias, over the input and all four layers' outputs. Its result is added to the input.
    pub fusion: Filter,
}

/// Batch norm parameters, each with one value per channel.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct BatchNorm {
    pub gain: Param,
    pub bias: Param,
    pub running_mean: Param,
    pub running_variance: Param,
}

/// A factor on a buffer's channels.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Factor {
    One,
    Scalar(Param),
    PerChannel(Param),
}

impl Factor {
    /// The offset of `channel`'s factor in the parameter vector.
    pub fn offset(self, channel: usize) -> Option<usize> {
        match self {
            Self::One => None,
            Self::Scalar(param) => Some(param.offset),
            Self::PerChannel(param) => Some(param.offset + channel),
        }
    }
}

/// The elementwise epilogue of an operation: `output = if relu_mask > 0 { result + accumulate } else { 0 }`.
///
/// `accumulate` sums the gradient terms of a buffer that has several consumers. `relu_mask` is a ReLU's output, so the
/// stored gradient of such a buffer is always with respect to the pre-activation.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Epilogue {
    pub output: Id,
    pub accumulate: Option<Id>,
    pub relu_mask: Option<Id>,
}

impl From<Id> for Epilogue {
    fn from(output: Id) -> Self {
        Self { output, accumulate: None, relu_mask: None }
    }
}

/// The channels that [`Op::ImportPixels`](super::Op::ImportPixels) concatenates before those of the pixels. A prefix
/// has as many channels as the pixels, and the concatenation must fit in one channel block.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ConcatPrefix {
    None,
    /// A copy of the rescaled pixels.
    Duplicate,
    Buffer(Id),
}

/// The loss as a function of the difference `d`. All but `LogL1` are elementwise.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum LossFunction {
    /// `|d|`, with derivative 0 at 0.
    L1,
    /// `d² / 2` within ±1, `|d| - 1/2` outside.
    SmoothL1,
    /// `d²`.
    Squared,
    /// `s ln(1 + m / s)` for each image, where `m` is its mean `|d|` and `s` is [`LossFunction::LOG_L1_SCALE`].
    /// Like a mean of PSNRs, it depends on the relative change of each image's error.
    LogL1,
}

impl LossFunction {
    /// Below this mean error, `LogL1` tends to `L1`.
    pub const LOG_L1_SCALE: f32 = 0.02;
}

/// One term of the loss: `weight` times the mean of `function` over all elements or images.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct LossTerm {
    pub prediction: Id,
    pub target: Id,
    pub function: LossFunction,
    pub weight: f32,
}

/// The query, key and value of position attention, or their gradients. The inputs may alias.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Qkv {
    pub query: Id,
    pub key: Id,
    pub value: Id,
}
