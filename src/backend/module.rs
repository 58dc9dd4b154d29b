//! The adapter from a candle module to a predictor.

use candle_core::{DType, Device, Tensor};
use candle_nn::Module;
use ndarray::ArrayView4;

use crate::{
    error::{Result, ensure},
    geometry::pad_to_3d,
    tiling::Predictor,
};

/// A [`Predictor`] that runs a [`candle_nn::Module`] on any candle device.
///
/// The module receives f32 tensors with a batch size of 1.
pub struct ModulePredictor<M> {
    module: M,
    device: Device,
    rank: usize,
    output: Vec<f32>,
}

impl<M: Module> ModulePredictor<M> {
    /// Wraps a module that maps (1, channels, height, width) to (1, classes, height, width).
    pub fn new_2d(module: M, device: &Device) -> Self {
        ModulePredictor { module, device: device.clone(), rank: 2, output: vec![] }
    }

    /// Wraps a module that maps (1, channels, depth, height, width) to
    /// (1, classes, depth, height, width).
    pub fn new_3d(module: M, device: &Device) -> Self {
        ModulePredictor { rank: 3, ..Self::new_2d(module, device) }
    }
}

impl<M: Module> Predictor for ModulePredictor<M> {
    fn predict(&mut self, window: ArrayView4<'_, f32>) -> Result<ArrayView4<'_, f32>> {
        let (channels, depth, ..) = window.dim();
        ensure!(
            self.rank == 3 || depth == 1,
            Invalid,
            "a 2D module requires a window with two axes, but the window has depth {depth}; \
             use a 2D window or ModulePredictor::new_3d"
        );
        let dims = [&[1, channels], &window.shape()[4 - self.rank..]].concat();
        let input = Tensor::from_iter(window.iter().copied(), &self.device)?.reshape(&dims[..])?;
        let output = self.module.forward(&input)?;
        ensure!(
            output.rank() == dims.len() && output.dims()[0] == 1,
            Invalid,
            "the module returned shape {:?} for an input of shape {dims:?}; \
             the output must keep the batch axis of size 1 and the number of spatial axes",
            output.dims()
        );
        let [d, h, w] = pad_to_3d(&output.dims()[2..], 1);
        self.output = output.to_dtype(DType::F32)?.flatten_all()?.to_vec1()?;
        Ok(ArrayView4::from_shape([output.dims()[1], d, h, w], &self.output)
            .expect("the tensor's element count matches its shape"))
    }
}
