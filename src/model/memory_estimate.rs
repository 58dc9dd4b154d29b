//! Estimates the host memory that inference on an image needs, from the image's metadata.

use super::spec::ModelSpec;
use crate::{
    error::Result,
    io::ImageMetadata,
    preprocess::{PreprocessEstimate, estimate_preprocessing},
    tiling::{Preset, SlabBudget, WindowGrid},
};

/// The memory requirements of one image, as a function of the slab limit.
#[derive(Clone)]
pub struct MemoryEstimate {
    window_grid: WindowGrid,
    slab_budget: SlabBudget,
    preprocessing: PreprocessEstimate,
    /// The size of the input window, the probability buffer and the inverse mapping's tables.
    buffer_bytes: usize,
    /// The number of forward passes per window, which exceeds 1 with mirroring.
    pub view_count: usize,
    /// Whether the network may have to be recompiled with a smaller window.
    pub may_reduce_window: bool,
}

/// The memory and the work of a sweep with a given slab limit.
pub struct SweepEstimate {
    /// The peak memory of preprocessing and sweeping.
    pub peak_bytes: usize,
    pub strip_count: usize,
    pub window_count: usize,
}

impl MemoryEstimate {
    /// Estimates a sweep with a slab of at most `limit_bytes`.
    pub fn for_slab_limit(&self, limit_bytes: usize) -> SweepEstimate {
        let plan = self.window_grid.plan_strips(SlabBudget { limit_bytes, ..self.slab_budget });
        let sweep_bytes = self.non_slab_bytes().saturating_add(plan.slab_bytes);
        SweepEstimate {
            peak_bytes: self.preprocessing.peak_bytes.max(sweep_bytes),
            strip_count: plan.strip_count(),
            window_count: plan.window_count,
        }
    }

    /// Returns the memory that a sweep uses in addition to the slab.
    pub fn non_slab_bytes(&self) -> usize {
        self.preprocessing.retained_bytes + self.buffer_bytes
    }
}

impl ModelSpec {
    /// Returns the slab budget of an image that has `original_size` in its file and
    /// `preprocessed_size` after preprocessing.
    pub(super) fn compute_slab_budget(
        &self,
        limit_bytes: usize,
        original_size: [usize; 3],
        preprocessed_size: [usize; 3],
    ) -> SlabBudget {
        let count_voxels =
            |size: [usize; 3]| size.iter().map(|length| *length as f64).product::<f64>();
        let label_copies = if self.output.label_lookup.is_some() { 2.0 } else { 1.0 };
        SlabBudget {
            limit_bytes,
            // An f32 sum per channel, an f32 weight and a u16 label.
            bytes_per_slab_voxel: 4 * self.blended_channel_count + 4 + 2,
            bytes_per_finalized_voxel: label_copies * 2.0 * count_voxels(original_size)
                / count_voxels(preprocessed_size),
        }
    }

    /// Returns the same error as inference would if the image's geometry does not suit the model.
    pub fn estimate_memory(
        &self,
        metadata: &ImageMetadata,
        with_probabilities: bool,
    ) -> Result<MemoryEstimate> {
        let recipe = &self.recipe;
        let tiling = &recipe.tiling;
        let geometry = recipe.resolve_input_geometry(metadata)?;
        let image_channel_count = recipe.channel_count + usize::from(recipe.is_cascade());
        let preprocessing = estimate_preprocessing(
            &recipe.transforms,
            image_channel_count,
            metadata.size,
            geometry,
        )?;
        let order = geometry.network_view;
        let window_channel_count =
            image_channel_count + recipe.framework.count_previous_stage_labels();
        let window_bytes = 4 * window_channel_count * tiling.window.iter().product::<usize>();
        let [_, height, width] = metadata.size;
        // Probabilities are written one plane at a time, for the rows that one window covers.
        let row_count = height.min(
            (order.inverse().permute(tiling.window)[1] * height).div_ceil(preprocessing.size[1]),
        );
        let probability_bytes = usize::from(with_probabilities)
            * 8
            * (self.output.channel_count + 1)
            * row_count
            * width;
        let axis_table_bytes = 200 * metadata.size.iter().chain(&preprocessing.size).sum::<usize>();
        Ok(MemoryEstimate {
            window_grid: WindowGrid::new(tiling, preprocessing.size, order),
            slab_budget: self.compute_slab_budget(0, metadata.size, preprocessing.size),
            buffer_bytes: window_bytes + probability_bytes + axis_table_bytes,
            view_count: tiling.list_views(order).len(),
            may_reduce_window: tiling.preset == Preset::Mmseg
                && (0..3).any(|axis| order.permute(preprocessing.size)[axis] < tiling.window[axis]),
            preprocessing,
        })
    }
}
