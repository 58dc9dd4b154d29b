//! Interpolation and padding along one axis.

/// One output position, as a weighted sum of two input positions.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Tap {
    pub index: [usize; 2],
    pub weight: [f32; 2],
}

impl Tap {
    /// A tap with zero weights, whose result is 0.
    pub const ZERO: Tap = Tap { index: [0; 2], weight: [0.0; 2] };

    /// Returns the tap that copies the input at `index`.
    pub fn from_index(index: usize) -> Tap {
        Tap { index: [index; 2], weight: [1.0, 0.0] }
    }

    /// Returns the linear tap at `position`, which is clamped to an axis of `size`.
    pub fn linear(position: f64, size: usize) -> Tap {
        let position = position.clamp(0.0, (size - 1) as f64);
        let low = position as usize;
        let fraction = (position - low as f64) as f32;
        Tap { index: [low, low + usize::from(fraction > 0.0)], weight: [1.0 - fraction, fraction] }
    }

    #[inline(always)]
    pub fn is_zero(&self) -> bool {
        self.weight == [0.0; 2]
    }

    /// Whether the weights sum to less than 1, because an input position was cropped away.
    #[inline(always)]
    pub fn is_partial(&self) -> bool {
        self.weight[0] + self.weight[1] < 1.0 - 1e-6
    }

    /// Returns the taps that copy an axis of `size` unchanged.
    pub fn identity(size: usize) -> Vec<Tap> {
        (0..size).map(Tap::from_index).collect()
    }

    /// Whether `taps` copy the first positions of their input in order.
    pub fn is_identity(taps: &[Tap]) -> bool {
        taps.iter().enumerate().all(|(index, tap)| *tap == Tap::from_index(index))
    }

    /// Returns the smallest range that contains all input positions of `taps`.
    pub fn span(taps: &[Tap]) -> std::ops::Range<usize> {
        let indices = || taps.iter().flat_map(|tap| tap.index);
        indices().min().unwrap_or(0)..indices().max().map_or(0, |last| last + 1)
    }

    /// Interpolates between the values at eight `corners`, which are in row-major order.
    #[inline(always)]
    pub fn trilinear([z, y, x]: [Tap; 3], corners: &[f32; 8]) -> f32 {
        let edge = |n: usize| {
            y.lerp(z.lerp(corners[n], corners[n + 4]), z.lerp(corners[n + 2], corners[n + 6]))
        };
        x.lerp(edge(0), edge(1))
    }

    /// Returns the weighted sum of the values at the tap's two positions.
    #[inline(always)]
    pub fn lerp(&self, low: f32, high: f32) -> f32 {
        self.weight[0] * low + self.weight[1] * high
    }
}

/// The method that computes a value between two input positions.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Interpolation {
    Linear,
    /// Nearest neighbor. A tie selects the higher index.
    Nearest,
    /// Like `Nearest`, but with positions computed in f32, as in PyTorch.
    NearestF32,
    /// Nearest neighbor. A tie selects the even index, counted from the end if `is_reversed`.
    NearestEven {
        is_reversed: bool,
    },
}

pub const LINEAR: [Interpolation; 3] = [Interpolation::Linear; 3];

impl Interpolation {
    #[inline(always)]
    pub fn tap(self, position: f64, size: usize) -> Tap {
        let last = (size - 1) as f64;
        let position = match self {
            Interpolation::Linear => position,
            Interpolation::Nearest | Interpolation::NearestF32 => (position + 0.5).floor(),
            Interpolation::NearestEven { is_reversed: false } => position.round_ties_even(),
            Interpolation::NearestEven { is_reversed: true } => {
                last - (last - position).round_ties_even()
            }
        };
        Tap::linear(position, size)
    }

    /// Returns the taps that resize an axis with its outer edges aligned (`align_corners=False`).
    pub fn resize_taps(self, source_size: usize, target_size: usize) -> Vec<Tap> {
        let position = |index: usize| match self {
            Interpolation::NearestF32 => {
                f64::from(source_size as f32 / target_size as f32 * (index as f32 + 0.5) - 0.5)
            }
            _ => half_pixel_source_position(index, source_size, target_size),
        };
        (0..target_size).map(|index| self.tap(position(index), source_size)).collect()
    }
}

/// Returns the source position of the output `position`, when the outer edges are aligned.
pub fn half_pixel_source_position(position: usize, source_size: usize, target_size: usize) -> f64 {
    source_size as f64 / target_size as f64 * (position as f64 + 0.5) - 0.5
}

/// The values that are used beyond the ends of an axis.
#[derive(
    Clone,
    Copy,
    Debug,
    Default,
    PartialEq,
    Eq,
    serde::Deserialize,
    strum::EnumMessage,
    strum::VariantArray,
)]
#[strum(serialize_all = "lowercase")]
#[serde(rename_all = "lowercase")]
pub enum Padding {
    /// Pad with zeros
    #[default]
    Zero,
    /// Repeat the edge value
    Replicate,
    /// Reflect at the edge, without repeating the edge value
    Reflect,
    /// Wrap around to the opposite edge
    Circular,
}

impl Padding {
    /// Returns the index on an axis of `size` that supplies the value at `position`, or `None` for
    /// zero padding.
    pub(crate) fn source_index(self, position: isize, size: usize) -> Option<usize> {
        let last = size as isize - 1;
        let source = match self {
            Padding::Zero => position,
            Padding::Replicate => position.clamp(0, last),
            Padding::Reflect => last - (position.rem_euclid((2 * last).max(1)) - last).abs(),
            Padding::Circular => position.rem_euclid(last + 1),
        };
        (0..=last).contains(&source).then_some(source as usize)
    }
}
