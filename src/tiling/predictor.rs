//! The engine's interface to a network, and the network's optional deferred last layer.

use ndarray::ArrayView4;

use crate::error::Result;

/// Computes the logits of one window.
///
/// ```
/// use ndarray::{Array4, ArrayView4};
///
/// /// Outputs one logit, which is positive where the image exceeds 100.
/// struct Bright(Array4<f32>);
///
/// impl slabwise::Predictor for Bright {
///     fn predict(&mut self, window: ArrayView4<'_, f32>) -> slabwise::Result<ArrayView4<'_, f32>> {
///         self.0 = &window - 100.0;
///         Ok(self.0.view())
///     }
/// }
///
/// let image = Array4::from_shape_fn((1, 1, 40, 300), |(_, _, _, x)| x as u16);
/// let tiling = slabwise::Tiling::new(&[32, 32])?;
/// let labels = tiling.segment(&image, &mut Bright(Array4::default([0; 4])), slabwise::Decision::Threshold(0.0))?;
/// assert_eq!(labels.to_u16().sum(), 40 * 199);
/// # Ok::<(), slabwise::Error>(())
/// ```
pub trait Predictor {
    /// `window` has the shape (channels, depth, height, width), with depth 1 in 2D. The result
    /// has the shape (classes, depth, height, width). Both may have any strides; a result whose
    /// classes are adjacent in memory blends fastest.
    fn predict(&mut self, window: ArrayView4<'_, f32>) -> Result<ArrayView4<'_, f32>>;
}

/// A network's final per-voxel linear layer. It commutes with blending, flipping and linear
/// resampling, so it can be applied after them.
#[derive(Clone, Debug)]
pub struct Head {
    class_count: usize,
    /// For each panel of `PANEL_WIDTH` classes: the bias, then the weights of each input feature.
    panels: Vec<Vec<[f32; PANEL_WIDTH]>>,
}

/// The number of classes whose sums are accumulated in registers at the same time.
const PANEL_WIDTH: usize = 64;

impl Head {
    /// `weights` is a row-major matrix with axes (feature, class).
    pub fn new(weights: Vec<f32>, bias: Vec<f32>) -> Head {
        let class_count = bias.len();
        let build_panel = |first: usize| {
            let pad_row =
                |row: &[f32]| std::array::from_fn(|n| *row.get(first + n).unwrap_or(&0.0));
            [&bias[..]].into_iter().chain(weights.chunks(class_count)).map(pad_row).collect()
        };
        Head {
            class_count,
            panels: (0..class_count).step_by(PANEL_WIDTH).map(build_panel).collect(),
        }
    }

    pub fn class_count(&self) -> usize {
        self.class_count
    }

    /// Computes the logits of one voxel from its `features`, using `logits` as the output buffer.
    #[inline(always)]
    pub fn apply<'a>(&self, features: &[f32], logits: &'a mut Vec<f32>) -> &'a [f32] {
        logits.clear();
        for panel in &self.panels {
            let mut sums = panel[0];
            for (feature, weights) in features.iter().zip(&panel[1..]) {
                for n in 0..PANEL_WIDTH {
                    sums[n] += feature * weights[n];
                }
            }
            logits.extend_from_slice(&sums);
        }
        logits.truncate(self.class_count);
        logits
    }
}
