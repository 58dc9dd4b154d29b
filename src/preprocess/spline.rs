//! Resizing with an interpolating cubic B-spline, as SciPy's `zoom` does with replicated edges.
//!
//! The coefficients of a spline depend on a complete line, so this transform is computed eagerly.
//! Each axis is processed as the slower axis of a matrix, which lets the loops be vectorized.

use ndarray::{Array2, Array4, ArrayView2, ArrayViewMut2, Axis, Zip, parallel::prelude::*, s};

use super::memory_usage::MemoryUsage;
use crate::{
    error::{Result, error},
    geometry::half_pixel_source_position,
    image::Source,
};

/// The number of copies of each edge value. The influence of more is below the precision of f32.
const EDGE_PADDING: usize = 12;
/// The pole of the cubic B-spline prefilter, √3 − 2.
const POLE: f32 = -0.267_949_2;
/// The number of lines that are filtered together, so that their coefficients stay in the L2 cache.
const LINES_PER_BATCH: usize = 64;

/// Resizes each column of `input` to the length of the columns of `output`.
fn resize_columns(
    input: ArrayView2<f32>,
    mut output: ArrayViewMut2<f32>,
    scratch: &mut Vec<[f32; LINES_PER_BATCH]>,
) {
    let (input_len, output_len) = (input.nrows(), output.nrows());
    if input_len == output_len {
        return output.assign(&input);
    }
    scratch.resize(input_len + 2 * EDGE_PADDING, [0.0; LINES_PER_BATCH]);
    let batches = input
        .axis_chunks_iter(Axis(1), LINES_PER_BATCH)
        .zip(output.axis_chunks_iter_mut(Axis(1), LINES_PER_BATCH));
    for (input, mut output) in batches {
        let lines =
            ArrayViewMut2::from_shape((scratch.len(), LINES_PER_BATCH), scratch.as_flattened_mut());
        lines
            .expect("the scratch buffer has this shape")
            .slice_mut(s![EDGE_PADDING..EDGE_PADDING + input_len, ..input.ncols()])
            .assign(&input);
        let (first, last) = (scratch[EDGE_PADDING], scratch[EDGE_PADDING + input_len - 1]);
        scratch[..EDGE_PADDING].fill(first);
        scratch[EDGE_PADDING + input_len..].fill(last);
        // A forward and a backward pass invert the spline's kernel, [1, 4, 1] / 6.
        apply_recursive_filter(scratch.iter_mut());
        apply_recursive_filter(scratch.iter_mut().rev());
        for (position, mut row) in output.rows_mut().into_iter().enumerate() {
            let source_position =
                half_pixel_source_position(position, input_len, output_len) + EDGE_PADDING as f64;
            let (low, t) = (source_position as usize, source_position.fract() as f32);
            let (outer, inner) = (|t: f32| t.powi(3), |t: f32| 4.0 + t * t * (3.0 * t - 6.0));
            let weights = [outer(1.0 - t), inner(t), inner(1.0 - t), outer(t)];
            let mut sums = [0.0; LINES_PER_BATCH];
            for (line, weight) in scratch[low - 1..].iter().zip(weights) {
                sums.iter_mut().zip(line).for_each(|(sum, value)| *sum += weight / 6.0 * value);
            }
            row.assign(&ndarray::aview1(&sums[..input.ncols()]));
        }
    }
}

/// Applies a first-order recursive filter with unit gain, in place.
fn apply_recursive_filter<'a>(mut lines: impl Iterator<Item = &'a mut [f32; LINES_PER_BATCH]>) {
    let Some(&mut mut previous) = lines.next() else { return };
    for line in lines {
        previous
            .iter_mut()
            .zip(&*line)
            .for_each(|(previous, value)| *previous = value + POLE * (*previous - value));
        *line = previous;
    }
}

fn try_allocate_array(shape: [usize; 4]) -> Result<Array4<f32>> {
    let values = bytemuck::try_zeroed_vec(shape.iter().product()).map_err(|()| {
        error!(
            OutOfMemory,
            "the resampled image does not fit in memory; check the spacing of the file"
        )
    })?;
    Ok(Array4::from_shape_vec(shape, values).expect("there is a value per voxel"))
}

/// The minimum and maximum value, indexed by channel and by slice along the separate axis.
type ValueRanges = Array2<[f32; 2]>;

fn extend_range(range: &mut [f32; 2], [low, high]: [f32; 2]) {
    *range = [
        if low < range[0] { low } else { range[0] },
        if high > range[1] { high } else { range[1] },
    ];
}

/// Estimates the memory of [`resize`].
pub fn estimate_memory(
    channels: usize,
    input_size: [usize; 3],
    [depth, height, width]: [usize; 3],
) -> MemoryUsage {
    let plane_values =
        if depth == input_size[0] { 0 } else { channels * input_size[0] * height * width };
    let thread_count = rayon::current_num_threads().min(input_size[0]);
    let scratch_values = thread_count * (channels * input_size[1] + height) * input_size[2];
    let output_values = channels * depth * height * width;
    MemoryUsage {
        retained_bytes: output_values * size_of::<f32>(),
        peak_bytes: (output_values + plane_values + scratch_values) * size_of::<f32>(),
    }
}

/// Resizes each channel to `size`, and clips it to the value range of its input. With a
/// `separate_axis`, whose size must not change, each slice along it is clipped to its own range.
pub fn resize(
    source: &dyn Source,
    size @ [_, height, width]: [usize; 3],
    separate_axis: Option<usize>,
) -> Result<Array4<f32>> {
    const EMPTY_RANGE: [f32; 2] = [f32::INFINITY, f32::NEG_INFINITY];
    let channels = source.channels();
    let input_size = source.size();
    let create_empty_ranges = || {
        ValueRanges::from_elem(
            (channels, separate_axis.map_or(1, |axis| input_size[axis])),
            EMPTY_RANGE,
        )
    };
    let mut planes = try_allocate_array([channels, input_size[0], height, width])?;
    let create_buffers = || {
        let plane = Array4::zeros((channels, 1, input_size[1], input_size[2]));
        (plane, Array2::zeros((height, input_size[2])), vec![])
    };
    let output_planes = planes.axis_iter_mut(Axis(1)).into_par_iter().enumerate();
    let ranges = output_planes.map_init(
        create_buffers,
        |(plane, resized_columns, scratch), (z, mut resized)| {
            source.read([z, 0, 0], plane.view_mut())?;
            let mut ranges = create_empty_ranges();
            for (channel, output) in resized.outer_iter_mut().enumerate() {
                let input = plane.slice(s![channel, 0, .., ..]);
                let lines = if separate_axis == Some(1) { input.reversed_axes() } else { input };
                let (mut low, mut high) = (lines.row(0).to_owned(), lines.row(0).to_owned());
                for line in lines.rows() {
                    low.zip_mut_with(&line, |low, &value| {
                        *low = if value < *low { value } else { *low }
                    });
                    high.zip_mut_with(&line, |high, &value| {
                        *high = if value > *high { value } else { *high }
                    });
                }
                for (n, (&low, &high)) in low.iter().zip(&high).enumerate() {
                    extend_range(
                        &mut ranges[[channel, separate_axis.map_or(0, |axis| [z, n, n][axis])]],
                        [low, high],
                    );
                }
                resize_columns(input, resized_columns.view_mut(), scratch);
                resize_columns(resized_columns.t(), output.reversed_axes(), scratch);
            }
            Ok::<_, crate::Error>(ranges)
        },
    );
    let ranges = ranges.try_reduce(create_empty_ranges, |mut merged, plane_ranges| {
        merged.zip_mut_with(&plane_ranges, |range, &plane_range| extend_range(range, plane_range));
        Ok(merged)
    })?;

    let mut resized = planes;
    if size[0] != input_size[0] {
        let planes = std::mem::replace(
            &mut resized,
            try_allocate_array([channels, size[0], height, width])?,
        );
        for (input, mut output) in planes.outer_iter().zip(resized.outer_iter_mut()) {
            let pairs = Zip::from(input.axis_iter(Axis(1))).and(output.axis_iter_mut(Axis(1)));
            pairs.into_par_iter().for_each_init(Vec::new, |scratch, (input, output)| {
                resize_columns(input, output, scratch)
            });
        }
    }
    for (mut values, ranges) in resized.outer_iter_mut().zip(ranges.rows()) {
        let slices =
            values.axis_iter_mut(Axis(separate_axis.unwrap_or(0))).into_par_iter().enumerate();
        slices.for_each(|(index, mut slice)| {
            let [low, high] = ranges[index % ranges.len()];
            slice.mapv_inplace(|x| {
                if x < low {
                    low
                } else if x > high {
                    high
                } else {
                    x
                }
            });
        });
    }
    Ok(resized)
}

#[test]
fn spline_matches_scipy_zoom() {
    // scipy.ndimage.zoom([0, 9, 1, 1, 4.], 7 / 5, order=3, mode="nearest", grid_mode=True)
    let expected = [-0.77059, 6.08755, 7.94091, 1.00000, 0.05034, 2.54454, 4.15657];
    for axis in 0..3 {
        let size_along_axis = |len: usize| std::array::from_fn(|n| if n == axis { len } else { 1 });
        let [d, h, w] = size_along_axis(5);
        let line = Array4::from_shape_vec((1, d, h, w), vec![0.0, 9.0, 1.0, 1.0, 4.0]).unwrap();
        for (actual, expected) in
            resize(&line, size_along_axis(7), None).unwrap().iter().zip(expected)
        {
            assert!((actual - f32::clamp(expected, 0.0, 9.0)).abs() < 1e-5, "{actual}, {expected}");
        }
    }
}
