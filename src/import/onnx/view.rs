//! Describes reshaped and transposed ONNX tensors as views of a graph node's feature map.
//!
//! The graph never changes the memory layout of a feature map. A transformer's tokens, heads and
//! attention windows are all views of one, and an operator on a view is lowered to an operation on
//! the underlying feature map. Here a "dimension" belongs to a view, and an "axis" to a
//! feature map.

use crate::{
    error::{Result, error},
    graph::TensorShape,
};

/// Axes 0 to 2 of a feature map are depth, height and width.
pub const CHANNEL_AXIS: usize = 3;
/// Every item of a fixed-size batch is processed identically, so the graph computes only one.
pub const BATCH_AXIS: usize = 4;

/// One value per feature map axis: depth, height, width, channel and batch.
pub type Coordinates = [usize; 5];

/// `len` positions along one axis of a feature map, `stride` apart.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct StridedRange {
    pub axis: usize,
    pub stride: usize,
    pub len: usize,
}

/// Iterates over the coordinates of nested `ranges`. The last range varies fastest.
pub fn iter_coordinates(ranges: &[StridedRange]) -> impl Iterator<Item = Coordinates> {
    (0..ranges.iter().map(|range| range.len).product()).map(move |mut index: usize| {
        let mut coordinates = [0; 5];
        for range in ranges.iter().rev() {
            coordinates[range.axis] += index % range.len * range.stride;
            index /= range.len;
        }
        coordinates
    })
}

/// Removes ranges of length 1, and merges adjacent ranges that together form one range.
fn merge_ranges(ranges: impl IntoIterator<Item = StridedRange>) -> Vec<StridedRange> {
    let mut merged: Vec<StridedRange> = vec![];
    for range in ranges.into_iter().filter(|range| range.len > 1) {
        match merged.last_mut() {
            Some(outer) if outer.axis == range.axis && outer.stride == range.stride * range.len => {
                *outer = StridedRange { len: outer.len * range.len, ..range };
            }
            _ => merged.push(range),
        }
    }
    merged
}

/// Returns the ranges that cover a complete axis: one range, or none if `len` is 1.
pub fn full_axis_ranges(axis: usize, len: usize) -> Vec<StridedRange> {
    merge_ranges([StridedRange { axis, stride: 1, len }])
}

/// The order in which an ONNX tensor lists the axes of a feature map.
#[derive(Clone, Copy)]
pub struct AxisLayout {
    pub batch_size: usize,
    /// The number of spatial axes: 2 or 3.
    pub spatial_rank: usize,
    pub channels_last: bool,
}

impl AxisLayout {
    /// Returns the feature map axis of each dimension.
    pub fn axes(self) -> Vec<usize> {
        let mut axes: Vec<_> = [BATCH_AXIS].into_iter().chain(3 - self.spatial_rank..3).collect();
        axes.insert(if self.channels_last { axes.len() } else { 1 }, CHANNEL_AXIS);
        axes
    }

    pub fn axis_lengths(
        self,
        TensorShape { channels, size: [d, h, w] }: TensorShape,
    ) -> Coordinates {
        [d, h, w, channels, self.batch_size]
    }

    pub fn create_view(self, shape: TensorShape) -> TensorView {
        let lengths = self.axis_lengths(shape);
        TensorView::new(
            self.axes().into_iter().map(|axis| full_axis_ranges(axis, lengths[axis])).collect(),
        )
    }
}

/// A graph node together with the view in which the ONNX model uses it.
#[derive(Clone)]
pub struct FeatureMap {
    pub node_id: usize,
    pub view: TensorView,
}

/// An arrangement of a feature map in the shape `dims`, which contains each value exactly once.
#[derive(Clone, Debug, PartialEq)]
pub struct TensorView {
    pub dims: Vec<usize>,
    ranges: Vec<StridedRange>,
}

impl TensorView {
    /// Creates a view from the ranges of each dimension.
    pub fn new(dim_ranges: Vec<Vec<StridedRange>>) -> TensorView {
        let dims = dim_ranges
            .iter()
            .map(|ranges| ranges.iter().map(|range| range.len).product())
            .collect();
        TensorView { dims, ranges: merge_ranges(dim_ranges.into_iter().flatten()) }
    }

    /// Returns the view with the shape `dims`, which must have the same element count.
    pub fn reshaped(&self, dims: Vec<usize>) -> TensorView {
        TensorView { dims, ranges: self.ranges.clone() }
    }

    /// Returns the ranges of each dimension, or an error if `dims` does not split the
    /// ranges evenly.
    pub fn dim_ranges(&self) -> Result<Vec<Vec<StridedRange>>> {
        let mut remaining = self.ranges.clone();
        let mut take_ranges = |mut len: usize| {
            let mut ranges = vec![];
            while len > 1 {
                let range = remaining.pop()?;
                let inner = StridedRange { len: range.len.min(len), ..range };
                (range.len.is_multiple_of(inner.len) && len.is_multiple_of(inner.len))
                    .then_some(())?;
                let outer = StridedRange {
                    stride: range.stride * inner.len,
                    len: range.len / inner.len,
                    ..range
                };
                remaining.extend(merge_ranges([outer]));
                ranges.insert(0, inner);
                len /= inner.len;
            }
            Some(ranges)
        };
        let dim_ranges: Option<Vec<_>> =
            self.dims.iter().rev().map(|&len| take_ranges(len)).collect();
        let dim_ranges = dim_ranges.ok_or_else(|| {
            error!(
                Unsupported,
                "the shape {:?} does not split the axes of the feature map evenly", self.dims
            )
        })?;
        Ok(dim_ranges.into_iter().rev().collect())
    }

    pub fn transposed(&self, order: &[usize]) -> Result<TensorView> {
        let dim_ranges = self.dim_ranges()?;
        Ok(TensorView::new(order.iter().map(|&dim| dim_ranges[dim].clone()).collect()))
    }

    /// Returns whether the dimensions `dims` cover exactly the feature map's channels, in order.
    pub fn are_channels(&self, dims: std::ops::Range<usize>, channels: usize) -> Result<bool> {
        Ok(merge_ranges(self.dim_ranges()?[dims].concat())
            == full_axis_ranges(CHANNEL_AXIS, channels))
    }
}

#[test]
fn window_partition_and_its_inverse_restore_the_view() {
    let layout = AxisLayout { batch_size: 2, spatial_rank: 2, channels_last: true };
    let image_view = layout.create_view(TensorShape { channels: 5, size: [1, 6, 8] });
    let windows =
        image_view.reshaped(vec![2, 2, 3, 2, 4, 5]).transposed(&[0, 1, 3, 2, 4, 5]).unwrap();
    let tokens = windows.reshaped(vec![8, 12, 5]);
    let dim_ranges = tokens.dim_ranges().unwrap();
    assert_eq!(iter_coordinates(&dim_ranges[0]).nth(7), Some([0, 3, 4, 0, 1]));
    assert_eq!(iter_coordinates(&dim_ranges[1]).nth(6), Some([0, 1, 2, 0, 0]));
    assert!(tokens.are_channels(2..3, 5).unwrap());
    let restored = tokens.reshaped(vec![2, 2, 2, 3, 4, 5]).transposed(&[0, 1, 3, 2, 4, 5]).unwrap();
    assert_eq!(restored.reshaped(image_view.dims.clone()), image_view);
    assert!(image_view.reshaped(vec![96 * 5 / 3, 3]).dim_ranges().is_err());
}
