//! Converts a voxel's network outputs to a label or to probabilities.

use std::array;

/// How blended logits become a label.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Decision {
    /// The label is the channel with the largest value. A tie selects the lowest channel.
    Argmax,
    /// Each channel is a separate region, made of the voxels whose value exceeds this threshold:
    /// usually 0 for logits and 0.5 for probabilities. Channel `c` has the label `c + 1`.
    Threshold(f32),
}

impl Decision {
    /// Selects the label from (channel, value) candidates, given in ascending channel order.
    #[inline(always)]
    pub(crate) fn select_among(self, channels: impl Iterator<Item = (usize, f32)>) -> u16 {
        let (mut label, mut best) = (0, f32::NEG_INFINITY);
        match self {
            Decision::Argmax => channels.for_each(|(channel, value)| {
                label = if value > best { channel } else { label };
                best = if value > best { value } else { best };
            }),
            Decision::Threshold(threshold) => {
                channels.for_each(|(channel, value)| {
                    label = if value > threshold { channel + 1 } else { label }
                });
            }
        }
        label as u16
    }

    /// Selects the label from the `values` of all channels.
    #[inline(always)]
    pub(crate) fn select_label(self, values: &[f32]) -> u16 {
        match (self, values.last_chunk()) {
            (Decision::Argmax, Some(last)) if values.len() >= MIN_VECTORIZED_CHANNELS => {
                let mut argmax = SimdArgmax::EMPTY;
                for (index, lanes) in values.as_chunks().0.iter().enumerate() {
                    argmax.update(index * LANES, lanes);
                }
                argmax.update(values.len() - LANES, last);
                argmax.best_index() as u16
            }
            _ => self.select_among(values.iter().copied().enumerate()),
        }
    }
}

pub(crate) const LANES: usize = 8;
/// From this many channels on, an argmax is faster along the channels than across voxels.
const MIN_VECTORIZED_CHANNELS: usize = 3 * LANES;

/// Writes the argmax of each voxel of `values`, whose axes are (voxel, channel).
#[inline(always)]
pub(crate) fn select_argmax_labels(values: &[f32], labels: &mut [u16]) {
    let channel_count = values.len() / labels.len();
    if channel_count >= MIN_VECTORIZED_CHANNELS || labels.len() < LANES {
        for (values, label) in values.chunks_exact(channel_count).zip(labels) {
            *label = Decision::Argmax.select_label(values);
        }
        return;
    }
    // Each lane is one voxel. The last group may overlap the previous one. Plain loops are used
    // because `array::from_fn` is not inlined here, and would lose the SIMD instructions.
    let last_start = labels.len() - LANES;
    for start in (0..labels.len()).step_by(LANES).map(|start| start.min(last_start)) {
        let mut voxels = [&values[..channel_count]; LANES];
        for (lane, voxel) in voxels.iter_mut().enumerate() {
            *voxel = &values[(start + lane) * channel_count..][..channel_count];
        }
        let mut argmax = SimdArgmax::EMPTY;
        for channel in 0..channel_count {
            let mut lanes = [0.0; LANES];
            for (value, voxel) in lanes.iter_mut().zip(voxels) {
                *value = voxel[channel];
            }
            argmax.update(channel, &lanes);
        }
        labels[start..][..LANES]
            .copy_from_slice(&argmax.base_indices.map(|channel| channel as u16));
    }
}

/// A running argmax that processes `LANES` values at a time.
pub(crate) struct SimdArgmax {
    max_values: [f32; LANES],
    /// For each lane, the index of the first element of the vector that contained its maximum.
    base_indices: [u32; LANES],
}

impl SimdArgmax {
    pub const EMPTY: SimdArgmax =
        SimdArgmax { max_values: [f32::NEG_INFINITY; LANES], base_indices: [0; LANES] };

    /// Adds `values`, whose first element has index `base_index`. Indices must ascend across calls.
    #[inline(always)]
    pub fn update(&mut self, base_index: usize, values: &[f32; LANES]) {
        let is_greater: [bool; LANES] = array::from_fn(|lane| values[lane] > self.max_values[lane]);
        self.base_indices =
            array::from_fn(
                |n| if is_greater[n] { base_index as u32 } else { self.base_indices[n] },
            );
        self.max_values =
            array::from_fn(|n| if is_greater[n] { values[n] } else { self.max_values[n] });
    }

    /// Returns the index of the maximum. A tie selects the lowest index.
    #[inline(always)]
    pub fn best_index(&self) -> usize {
        let best =
            self.max_values.into_iter().fold(f32::NEG_INFINITY, |a, b| if b > a { b } else { a });
        let position = |n: usize| {
            if self.max_values[n] == best { self.base_indices[n] + n as u32 } else { u32::MAX }
        };
        (0..LANES).map(position).fold(u32::MAX, u32::min) as usize
    }
}

/// The function that converts network outputs to probabilities.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum OutputActivation {
    Softmax,
    Sigmoid,
    /// The outputs are already probabilities, scaled to this (min, max) range.
    Range(f32, f32),
}

impl OutputActivation {
    #[inline(always)]
    pub(crate) fn apply(self, values: &mut [f32]) {
        match self {
            OutputActivation::Softmax => {
                let max_value = values.iter().copied().fold(f32::NEG_INFINITY, f32::max);
                values.iter_mut().for_each(|value| *value = (*value - max_value).exp());
                let scale = 1.0 / values.iter().sum::<f32>();
                values.iter_mut().for_each(|value| *value *= scale);
            }
            OutputActivation::Sigmoid => {
                values.iter_mut().for_each(|x| *x = 1.0 / (1.0 + (-*x).exp()))
            }
            OutputActivation::Range(low, high) => {
                values.iter_mut().for_each(|x| *x = (*x - low) / (high - low))
            }
        }
    }

    /// Returns the output value that maps to `probability`, for an independent channel.
    pub fn invert(self, probability: f32) -> f32 {
        match self {
            OutputActivation::Range(low, high) => low + probability * (high - low),
            _ => (probability / (1.0 - probability)).ln(),
        }
    }
}
