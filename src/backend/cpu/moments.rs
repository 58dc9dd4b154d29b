//! Per-channel mean and variance of a feature map, accumulated while it is written.

use pulp::Simd;

use super::{
    memory::RowPtr,
    simd::{CACHE_LINE_LEN, SimdVector, vector_offsets},
};
use crate::graph::{GlobalPool, Norm};

/// Per-channel sums. They are f64 because the variance of a nearly constant window suffers
/// catastrophic cancellation in f32.
#[derive(Clone, Default)]
pub struct ChannelMoments {
    /// The number of voxels in the entire feature map.
    voxel_count: usize,
    sums: Vec<f64>,
    square_sums: Vec<f64>,
}

/// The normalization statistics of one channel group.
#[derive(Clone, Copy)]
pub struct GroupStatistics {
    pub mean: f64,
    /// `sqrt(variance + epsilon)`.
    pub std_dev: f64,
}

impl ChannelMoments {
    pub fn new(channels: usize, voxel_count: usize) -> ChannelMoments {
        let zeros = vec![0.0; channels.next_multiple_of(CACHE_LINE_LEN)];
        ChannelMoments { voxel_count, sums: zeros.clone(), square_sums: zeros }
    }

    /// Accumulates a short row of `count` voxels, for `channels` channels from `first_channel`.
    ///
    /// # Safety
    /// `count` is at least 1, and `data` is readable for that many voxels, in full vectors.
    #[inline(always)]
    pub unsafe fn accumulate<S: Simd>(
        &mut self,
        simd: S,
        first_channel: usize,
        channels: usize,
        count: usize,
        RowPtr { data, stride }: RowPtr,
    ) {
        for c in vector_offsets::<S>(channels) {
            // Sum the differences from the middle voxel. They are small whenever cancellation is a
            // risk, so f32 is precise enough for them.
            // SAFETY: guaranteed by the caller.
            let pivot = unsafe { SimdVector::load(simd, data.add(count / 2 * stride + c)) };
            let [mut sum, mut square_sum] = [SimdVector::splat(simd, 0.0); 2];
            for voxel in 0..count {
                // SAFETY: guaranteed by the caller.
                let delta = unsafe { SimdVector::load(simd, data.add(voxel * stride + c)) } - pivot;
                sum = sum + delta;
                square_sum = delta.mul_add(delta, square_sum);
            }
            let sums = &mut self.sums[first_channel + c..][..S::F32_LANES];
            let square_sums = &mut self.square_sums[first_channel + c..][..S::F32_LANES];
            for lane in 0..S::F32_LANES {
                let (pivot, sum) = (f64::from(pivot.lanes()[lane]), f64::from(sum.lanes()[lane]));
                let total = sum + count as f64 * pivot;
                sums[lane] += total;
                square_sums[lane] += f64::from(square_sum.lanes()[lane]) + pivot * (sum + total);
            }
        }
    }

    pub fn merge(mut self, other: ChannelMoments) -> ChannelMoments {
        self.sums.iter_mut().zip(other.sums).for_each(|(sum, addend)| *sum += addend);
        self.square_sums.iter_mut().zip(other.square_sums).for_each(|(sum, addend)| *sum += addend);
        self
    }

    pub fn global_pool(&self, pool: GlobalPool, channel: usize) -> f32 {
        match pool {
            GlobalPool::Mean => (self.sums[channel] / self.voxel_count as f64) as f32,
            GlobalPool::RootMeanSquare => {
                (self.square_sums[channel].abs() / self.voxel_count as f64).sqrt() as f32
            }
        }
    }

    /// Returns, for each channel, the statistics of its group.
    pub fn group_statistics(
        &self,
        norm: Norm,
        channels: usize,
    ) -> impl Iterator<Item = GroupStatistics> {
        let group_size = channels / norm.groups;
        (0..norm.groups).flat_map(move |group| {
            let mean = |totals: &[f64]| {
                totals[group * group_size..][..group_size].iter().sum::<f64>()
                    / (group_size * self.voxel_count) as f64
            };
            let variance =
                (mean(&self.square_sums) - mean(&self.sums).powi(2)).clamp(0.0, f64::INFINITY);
            std::iter::repeat_n(
                GroupStatistics {
                    mean: mean(&self.sums),
                    std_dev: (variance + f64::from(norm.epsilon)).sqrt(),
                },
                group_size,
            )
        })
    }
}
