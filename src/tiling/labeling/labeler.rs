//! Computes the label of a slab voxel, or of a point interpolated in a cell of eight voxels.

use super::decision::{LANES, SimdArgmax, select_argmax_labels};
use crate::{
    error::{Result, ensure},
    geometry::Tap,
    tiling::{
        ChannelSets, Decision, Head, OutputActivation,
        accumulate::dispatch_simd,
        slab_row::{Finalizer, SlabRow},
    },
};

/// The rule that converts blended values to labels and probabilities.
#[derive(Clone, Copy)]
pub struct Labeler<'a> {
    pub decision: Decision,
    pub head: Option<&'a Head>,
    pub activation: OutputActivation,
    /// Whether `activation` is applied before interpolation instead of after it.
    pub interpolates_probabilities: bool,
    /// Whether an argmax selects the last of equal channels instead of the first.
    pub last_tie_wins: bool,
    /// If given, a threshold yields the code of all the channels above it instead of one label.
    pub channel_sets: Option<&'a ChannelSets>,
}

impl From<Decision> for Labeler<'_> {
    fn from(decision: Decision) -> Self {
        let activation = if decision == Decision::Argmax {
            OutputActivation::Softmax
        } else {
            OutputActivation::Sigmoid
        };
        Labeler {
            decision,
            head: None,
            activation,
            interpolates_probabilities: false,
            last_tie_wins: false,
            channel_sets: None,
        }
    }
}

/// The values of one cell corner, after the head and the activation have been applied as needed.
#[derive(Default)]
struct CachedCorner {
    /// The address of the slab values from which `values` was computed; the cache key.
    source_address: usize,
    values: Vec<f32>,
}

/// Scratch buffers for a cell whose corners have different labels. They must not be reused after
/// the slab changes, because `corner_cache` is keyed by address.
#[derive(Default)]
pub struct BoundaryScratch {
    corner_cache: [CachedCorner; 8],
    /// The channels that can be selected somewhere in the cell, in ascending order.
    candidates: Vec<usize>,
    /// The candidates' values, indexed by group of `LANES` candidates, corner and lane.
    candidate_corners: Vec<[[f32; LANES]; 8]>,
    min_values: Vec<f32>,
    max_values: Vec<f32>,
    /// The decision threshold, on the same scale as `candidate_corners`.
    threshold: f32,
    interpolated: Vec<f32>,
}

impl<'a> Labeler<'a> {
    #[inline(always)]
    fn compute_logits<'b>(&self, values: &'b [f32], buffer: &'b mut Vec<f32>) -> &'b [f32] {
        match self.head {
            Some(head) => head.apply(values, buffer),
            None => values,
        }
    }

    /// Whether labels are selected differently from [`Decision::select_label`].
    #[inline(always)]
    fn has_custom_selection(&self) -> bool {
        self.last_tie_wins || self.channel_sets.is_some()
    }

    /// Selects a voxel's stored value from (channel, value) candidates in ascending channel order.
    #[inline(always)]
    fn select_label(
        &self,
        decision: Decision,
        channels: impl Iterator<Item = (usize, f32)>,
    ) -> u16 {
        match (decision, self.channel_sets) {
            (Decision::Threshold(threshold), Some(sets)) => sets.encode(
                channels.filter(|(_, value)| *value > threshold).map(|(channel, _)| channel),
            ),
            (Decision::Argmax, _) if self.last_tie_wins => {
                let best = channels.reduce(|best, next| if next.1 >= best.1 { next } else { best });
                best.map_or(0, |(channel, _)| channel as u16)
            }
            _ => decision.select_among(channels),
        }
    }

    #[inline(always)]
    fn label_voxels(&self, values: &[f32], labels: &mut [u16]) {
        if self.decision == Decision::Argmax && self.head.is_none() && !self.last_tie_wins {
            return select_argmax_labels(values, labels);
        }
        let mut buffer = vec![];
        for (values, label) in values.chunks_exact(values.len() / labels.len()).zip(labels) {
            let logits = self.compute_logits(values, &mut buffer);
            *label = match self.has_custom_selection() {
                true => self.select_label(self.decision, logits.iter().copied().enumerate()),
                false => self.decision.select_label(logits),
            };
        }
    }

    /// Creates the finalizer that labels voxels of `channel_count` values. `keeps_values` must be
    /// true if points between the voxels, or probabilities, will be computed.
    pub(crate) fn create_finalizer(
        self,
        channel_count: usize,
        keeps_values: bool,
    ) -> Result<Finalizer<'a>> {
        let class_count = self.head.map_or(channel_count, Head::class_count);
        ensure!(
            class_count <= u16::MAX.into(),
            LimitExceeded,
            "the network has {class_count} classes, which exceeds the limit of 65535 labels"
        );
        ensure!(
            class_count > 1 || self.decision != Decision::Argmax,
            Invalid,
            "the network has a single output channel, whose argmax is always 0; use \
             `decide=\"threshold\"`"
        );
        Ok(Finalizer {
            normalizes: keeps_values || self.head.is_some() || self.decision != Decision::Argmax,
            keeps_values,
            write_labels: Box::new(move |values, labels| {
                dispatch_simd(
                    #[inline(always)]
                    || self.label_voxels(values, labels),
                )
            }),
        })
    }

    /// Returns the label of every point in a cell, if its eight corners have the same label and it
    /// is not on the edge of a crop (`is_partial`). Otherwise prepares `scratch` for
    /// [`Labeler::interpolate_label`] and returns `None`.
    #[inline(always)]
    pub(crate) fn try_uniform_label(
        &self,
        rows: &[SlabRow; 4],
        x: [usize; 2],
        is_partial: bool,
        scratch: &mut BoundaryScratch,
    ) -> Option<u16> {
        let label = rows[0].labels[x[0]];
        if !is_partial && rows.iter().all(|row| x.iter().all(|&corner| row.labels[corner] == label))
        {
            return Some(label);
        }
        self.find_candidates(rows, x, scratch);
        None
    }

    /// Returns the label of a point in the cell last passed to [`Labeler::try_uniform_label`].
    #[inline(always)]
    pub(crate) fn interpolate_label(&self, scratch: &BoundaryScratch, taps: [Tap; 3]) -> u16 {
        let decision = match self.decision {
            Decision::Argmax => Decision::Argmax,
            Decision::Threshold(_) => Decision::Threshold(scratch.threshold),
        };
        let BoundaryScratch { candidates, candidate_corners: corners, .. } = scratch;
        let value = |corners: &[[f32; LANES]; 8], lane: usize| {
            Tap::trilinear(taps, &std::array::from_fn(|corner| corners[corner][lane]))
        };
        if decision != Decision::Argmax || candidates.len() <= 3 || self.last_tie_wins {
            let interpolate_candidate =
                |(index, &channel)| (channel, value(&corners[index / LANES], index % LANES));
            return self
                .select_label(decision, candidates.iter().enumerate().map(interpolate_candidate));
        }
        let mut argmax = SimdArgmax::EMPTY;
        for (index, corners) in corners.iter().enumerate() {
            argmax.update(index * LANES, &std::array::from_fn(|lane| value(corners, lane)));
        }
        candidates[argmax.best_index()] as u16
    }

    /// Returns the label of the point at `taps`. Points outside a crop are background.
    #[inline(always)]
    pub(crate) fn label_at(
        &self,
        rows: &[SlabRow; 4],
        taps: [Tap; 3],
        scratch: &mut BoundaryScratch,
    ) -> u16 {
        if taps.iter().any(Tap::is_zero) {
            return 0;
        }
        let uniform_label =
            self.try_uniform_label(rows, taps[2].index, taps.iter().any(Tap::is_partial), scratch);
        uniform_label.unwrap_or_else(|| self.interpolate_label(scratch, taps))
    }

    /// Returns the class probabilities of the point at `taps`.
    #[inline(always)]
    pub(crate) fn probabilities_at<'b>(
        &self,
        rows: &[SlabRow; 4],
        taps: [Tap; 3],
        BoundaryScratch { corner_cache, interpolated, .. }: &'b mut BoundaryScratch,
    ) -> &'b [f32] {
        let corners = self.compute_corner_values(rows, taps[2].index, corner_cache);
        interpolated.clear();
        interpolated.extend(
            (0..corners[0].len()).map(|c| Tap::trilinear(taps, &corners.map(|values| values[c]))),
        );
        if taps.iter().any(Tap::is_zero) {
            interpolated[0] = f32::from(self.decision == Decision::Argmax);
        } else if !self.interpolates_probabilities {
            self.activation.apply(interpolated);
        } else if self.decision == Decision::Argmax {
            // Renormalizes, because the weights sum to less than 1 on the edge of a crop.
            let scale = 1.0 / Tap::trilinear(taps, &[1.0; 8]);
            interpolated.iter_mut().for_each(|value| *value *= scale);
        }
        interpolated
    }

    /// Returns the values to interpolate at the eight corners of a cell.
    #[inline(always)]
    fn compute_corner_values<'b>(
        &self,
        rows: &[SlabRow<'b>; 4],
        x: [usize; 2],
        corner_cache: &'b mut [CachedCorner; 8],
    ) -> [&'b [f32]; 8] {
        let channel_count = rows[0].values.len() / rows[0].labels.len();
        let slab_values: [&[f32]; 8] = std::array::from_fn(|n| {
            &rows[n / 2].values[x[n % 2] * channel_count..][..channel_count]
        });
        if self.head.is_none() && !self.interpolates_probabilities {
            return slab_values;
        }
        for (corner, values) in slab_values.into_iter().enumerate() {
            // The previous cell's upper corners in x are this cell's lower corners.
            if corner % 2 == 0 && corner_cache[corner + 1].source_address == values.as_ptr().addr()
            {
                corner_cache.swap(corner, corner + 1);
            }
            let CachedCorner { source_address, values: buffer } = &mut corner_cache[corner];
            if std::mem::replace(source_address, values.as_ptr().addr()) != *source_address {
                match self.head {
                    Some(head) => _ = head.apply(values, buffer),
                    None => values.clone_into(buffer),
                }
                if self.interpolates_probabilities {
                    self.activation.apply(buffer);
                }
            }
        }
        corner_cache.each_ref().map(|corner| &corner.values[..])
    }

    /// Finds the channels that can be selected in a cell. A channel is excluded if its maximum over
    /// the corners is below another channel's minimum (argmax) or below the threshold.
    #[inline(always)]
    fn find_candidates(&self, rows: &[SlabRow; 4], x: [usize; 2], scratch: &mut BoundaryScratch) {
        let BoundaryScratch {
            corner_cache,
            candidates,
            candidate_corners,
            min_values,
            max_values,
            threshold,
            ..
        } = scratch;
        let corners = self.compute_corner_values(rows, x, corner_cache);
        corners[0].clone_into(min_values);
        corners[0].clone_into(max_values);
        for corner in &corners[1..] {
            for ((low, high), &value) in
                min_values.iter_mut().zip(max_values.iter_mut()).zip(*corner)
            {
                *low = if value < *low { value } else { *low };
                *high = if value > *high { value } else { *high };
            }
        }
        let cutoff = match self.decision {
            Decision::Argmax => min_values[usize::from(Decision::Argmax.select_label(min_values))],
            Decision::Threshold(output) => {
                *threshold = output;
                if self.interpolates_probabilities {
                    self.activation.apply(std::slice::from_mut(threshold));
                }
                *threshold
            }
        };
        // Branch-free filter: each channel is written, and is overwritten unless it is a candidate.
        candidates.resize(max_values.len(), 0);
        let mut count = 0;
        for (channel, &high) in max_values.iter().enumerate() {
            candidates[count] = channel;
            count += usize::from(high >= cutoff);
        }
        candidates.truncate(count);
        candidate_corners.resize(count.div_ceil(LANES), [[0.0; LANES]; 8]);
        if let Some(last) = candidate_corners.last_mut() {
            // Unused lanes repeat the first candidate, and lose the tie to it by their higher
            // index.
            *last = corners.map(|corner| [corner[candidates[0]]; LANES]);
        }
        for (index, &channel) in candidates.iter().enumerate() {
            for (lanes, corner) in candidate_corners[index / LANES].iter_mut().zip(corners) {
                lanes[index % LANES] = corner[channel];
            }
        }
    }
}
