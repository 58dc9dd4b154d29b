//! The traits through which the engine reads images and writes labels, one region at a time.

use ndarray::{ArrayBase, ArrayView3, ArrayViewMut4, Data, Ix4, s};
use num_traits::AsPrimitive;

use crate::{error::Result, geometry::AxisOrder};

/// An image that can be read a region at a time, from many threads.
///
/// It is implemented for every numeric ndarray with the axes (channel, depth, height, width). A 2D
/// image has depth 1.
pub trait Source: Sync {
    /// The number of channels.
    fn channels(&self) -> usize;

    /// The depth, height and width.
    fn size(&self) -> [usize; 3];

    /// Fills `region`, of shape (channels, depth, height, width), with the values whose first
    /// voxel is at `start`. The region is always inside the image.
    fn read(&self, start: [usize; 3], region: ArrayViewMut4<'_, f32>) -> Result<()>;
}

impl<S: Data<Elem: AsPrimitive<f32> + Sync> + Sync> Source for ArrayBase<S, Ix4> {
    fn channels(&self) -> usize {
        self.dim().0
    }

    fn size(&self) -> [usize; 3] {
        let (_, depth, height, width) = self.dim();
        [depth, height, width]
    }

    fn read(&self, [z, y, x]: [usize; 3], mut region: ArrayViewMut4<'_, f32>) -> Result<()> {
        let (_, depth, height, width) = region.dim();
        let stored = self.slice(s![.., z..z + depth, y..y + height, x..x + width]);
        for (mut target, source) in region.rows_mut().into_iter().zip(stored.rows()) {
            target.zip_mut_with(&source, |target, source| *target = source.as_());
        }
        Ok(())
    }
}

/// Receives labels one region at a time. The engine writes every voxel exactly once.
pub trait Sink {
    /// Writes `labels`, of shape (depth, height, width), with their first voxel at `start`.
    fn write(&mut self, start: [usize; 3], labels: ArrayView3<'_, u16>) -> Result<()>;
}

/// Applies a function of (channel index, value) to each value that is read from a source.
pub(crate) struct MappedSource<S, F>(pub S, pub F);

impl<S, F> Source for MappedSource<S, F>
where
    S: std::ops::Deref<Target: Source> + Sync,
    F: Fn(usize, f32) -> f32 + Sync,
{
    fn channels(&self) -> usize {
        self.0.channels()
    }

    fn size(&self) -> [usize; 3] {
        self.0.size()
    }

    fn read(&self, start: [usize; 3], mut region: ArrayViewMut4<'_, f32>) -> Result<()> {
        self.0.read(start, region.view_mut())?;
        for (channel, mut values) in region.outer_iter_mut().enumerate() {
            values.mapv_inplace(|value| self.1(channel, value));
        }
        Ok(())
    }
}

/// Concatenates the channels of two sources of the same size.
pub(crate) struct ConcatSource<S>(pub S, pub S);

impl<S: std::ops::Deref<Target: Source> + Sync> Source for ConcatSource<S> {
    fn channels(&self) -> usize {
        self.0.channels() + self.1.channels()
    }

    fn size(&self) -> [usize; 3] {
        self.0.size()
    }

    fn read(&self, start: [usize; 3], region: ArrayViewMut4<'_, f32>) -> Result<()> {
        let (first, second) = region.split_at(ndarray::Axis(0), self.0.channels());
        self.0.read(start, first).and_then(|()| self.1.read(start, second))
    }
}

/// Permutes and flips the spatial axes of a source.
pub(crate) struct PermutedSource(pub Box<dyn Source + Send>, pub AxisOrder);

impl Source for PermutedSource {
    fn channels(&self) -> usize {
        self.0.channels()
    }

    fn size(&self) -> [usize; 3] {
        self.1.permute(self.0.size())
    }

    fn read(&self, start: [usize; 3], region: ArrayViewMut4<'_, f32>) -> Result<()> {
        let unflipped_start = std::array::from_fn(|axis| match self.1.flipped[axis] {
            true => self.size()[axis] - start[axis] - region.shape()[axis + 1],
            false => start[axis],
        });
        self.0.read(self.1.inverse().permute(unflipped_start), self.1.inverse().view(region))
    }
}
