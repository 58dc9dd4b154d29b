//! Recompiles a network with a smaller window for images that are smaller than the recipe's
//! window, as the mmseg preset requires.

use super::{
    compiled::{CompiledNetwork, PreparedNetwork},
    loader::ModelDefinition,
};
use crate::{backend::Backend, error::Result};

/// Keeps the model's definition in memory, and caches the most recently recompiled network.
pub(super) struct ReducedWindowCache {
    definition: ModelDefinition,
    backend: Backend,
    /// The network's input size along each spatial axis; `None` for a dynamic axis.
    fixed_size: Vec<Option<usize>>,
    cached_network: Option<CompiledNetwork>,
}

impl ReducedWindowCache {
    pub fn new(definition: ModelDefinition, backend: &Backend) -> ReducedWindowCache {
        ReducedWindowCache {
            fixed_size: definition.network.input_size(),
            definition,
            backend: backend.clone(),
            cached_network: None,
        }
    }

    /// Returns the window for an image of `image_size`, or `None` if it equals the window of
    /// `base`. Only dynamic axes are reduced.
    pub fn compute_window(
        &self,
        base: &CompiledNetwork,
        image_size: [usize; 3],
    ) -> Option<Vec<usize>> {
        let base_window = base.input_shape.size;
        let first_axis = 3 - base.spec.recipe.rank;
        let reduce_axis = |axis: usize| {
            self.fixed_size[axis - first_axis].unwrap_or(base_window[axis].min(image_size[axis]))
        };
        let window: Vec<usize> = (first_axis..3).map(reduce_axis).collect();
        (window != base_window[first_axis..]).then_some(window)
    }

    /// Returns the equivalent of `base` for `window`, and compiles it unless it is cached.
    pub fn get_or_compile(
        &mut self,
        base: &CompiledNetwork,
        window: Vec<usize>,
    ) -> Result<&mut CompiledNetwork> {
        let first_axis = 3 - base.spec.recipe.rank;
        // A cached network with another window is freed before the new one is compiled.
        let cached = self.cached_network.take();
        if let Some(network) =
            cached.filter(|network| network.input_shape.size[first_axis..] == window)
        {
            return Ok(self.cached_network.insert(network));
        }
        let clamp_to_window = |stride: [usize; 3]| {
            stride[first_axis..].iter().zip(&window).map(|(a, b)| *a.min(b)).collect()
        };
        self.definition.settings.stride = base.spec.recipe.tiling.stride.map(clamp_to_window);
        self.definition.settings.window = Some(window);
        let mut network = PreparedNetwork::new(&base.spec.path, self.definition.clone())?
            .compile(&self.backend)?;
        // The memory plan assumes that its batch size does not exceed that of `base`.
        while network.engine.batch_size() > base.engine.batch_size()
            && network.engine.reduce_batch_size()?
        {}
        Ok(self.cached_network.insert(network))
    }
}
