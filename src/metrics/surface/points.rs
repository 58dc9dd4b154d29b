//! Finds the surfaces of all classes in one pass over a label map.

use std::{
    array,
    ops::Range,
    sync::atomic::{AtomicUsize, Ordering},
};

use ndarray::ArrayView3;
use num_traits::PrimInt;
use rayon::prelude::*;

use crate::system::memory::ScratchLimit;

/// An upper bound on the bytes per point while distances are computed: the point in a growing list
/// and in the concatenated list, its copy in the k-d tree, its distance, and its (distance, area).
pub const BYTES_PER_POINT: usize = 56;

/// The kind of point that represents a surface.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum SurfaceElement {
    /// A voxel of the class that shares a face with a voxel outside the class, or with the border.
    Voxel,
    /// A voxel corner whose eight adjacent voxels are partly inside and partly outside the class.
    Corner,
}

/// The maximum depth, height and width whose corner coordinates fit in a [`SurfacePoint`].
pub const MAX_IMAGE_SIZE: [usize; 3] = [(1 << 16) - 1, (1 << 20) - 1, (1 << 20) - 1];

/// Packed z, y and x coordinates and, for a corner, a mask of the adjacent voxels that are in the
/// class. Points sort in row-major order.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct SurfacePoint(u64);

impl SurfacePoint {
    pub fn new([z, y, x]: [usize; 3], neighbor_mask: u8) -> SurfacePoint {
        SurfacePoint((z << 48 | y << 28 | x << 8) as u64 | u64::from(neighbor_mask))
    }

    pub fn coordinates(self) -> [i32; 3] {
        [self.0 >> 48, self.0 >> 28 & 0xf_ffff, self.0 >> 8 & 0xf_ffff].map(|n| n as i32)
    }

    pub fn neighbor_mask(self) -> u8 {
        self.0 as u8
    }
}

/// One class's points in ascending order, in the chunks that parallel tasks produced.
pub type PointChunks = Vec<Vec<SurfacePoint>>;

pub struct SurfaceExtractor<'a> {
    pub element: SurfaceElement,
    /// Whether the map is a 2D image, whose top and bottom faces are not surface.
    pub is_2d: bool,
    /// For each label, the indices of the classes that contain it.
    pub classes_by_label: &'a [Vec<usize>],
    pub class_count: usize,
    pub scratch_limit: ScratchLimit,
}

/// The label rows adjacent to one row of points. A row outside the map is `None`.
struct NeighborRows<'a, T, const N: usize>([Option<&'a [T]>; N]);

impl<T: Copy + Eq + Into<usize>, const N: usize> NeighborRows<'_, T, N> {
    fn label(&self, row: usize, x: usize) -> Option<usize> {
        self.0[row]?.get(x).map(|&label| label.into())
    }

    /// Calls `visit` with each x in `range` that may be on a surface. Positions whose neighbors all
    /// have the same label are skipped, using vectorized comparisons in the `marks` buffer.
    #[inline(always)]
    fn scan_candidates(
        &self,
        range: Range<usize>,
        marks: &mut Vec<u8>,
        mut visit: impl FnMut(usize),
    ) {
        let Some(first) = self.0[0].filter(|_| self.0.iter().all(Option::is_some)) else {
            return range.for_each(visit);
        };
        let start = range.start.max(1);
        let end = range.end.min(first.len() - 1).max(start);
        (range.start..start).for_each(&mut visit);
        if start < end {
            let labels = &first[start..end];
            marks.clear();
            marks.extend(
                labels.iter().zip(&first[start + 1..]).map(|(label, next)| u8::from(label != next)),
            );
            for row in self.0.into_iter().flatten() {
                let neighbors = labels.iter().zip(&row[start - 1..]).zip(&row[start..]);
                for (mark, ((label, previous), aligned)) in marks.iter_mut().zip(neighbors) {
                    *mark |= u8::from(label != previous) | u8::from(label != aligned);
                }
            }
            marks.resize(marks.len().next_multiple_of(8), 0);
            for (index, mark_bytes) in marks.as_chunks().0.iter().enumerate() {
                let mut bits = u64::from_le_bytes(*mark_bytes);
                while bits != 0 {
                    visit(start + 8 * index + bits.trailing_zeros() as usize / 8);
                    bits &= bits - 1;
                }
            }
        }
        (end..range.end).for_each(visit);
    }
}

/// Returns a range that contains all non-zero labels of `row`, or `None` if there are none.
fn find_foreground_range<T: PrimInt>(row: &[T]) -> Option<Range<usize>> {
    const CHUNK_LENGTH: usize = 64;
    let has_foreground =
        |chunk: &[T]| !chunk.iter().fold(T::zero(), |bits, &label| bits | label).is_zero();
    let first = row.chunks(CHUNK_LENGTH).position(has_foreground)?;
    let last = row.chunks(CHUNK_LENGTH).rposition(has_foreground)?;
    Some(first * CHUNK_LENGTH..row.len().min((last + 1) * CHUNK_LENGTH))
}

impl SurfaceExtractor<'_> {
    /// Returns the surface points of each class, and adds their number to `point_count`. Once that
    /// exceeds the scratch limit, further points are counted but not stored. `map` must be
    /// contiguous and no larger than [`MAX_IMAGE_SIZE`].
    pub fn extract<T: PrimInt + Into<usize> + Sync>(
        &self,
        map: ArrayView3<T>,
        point_count: &AtomicUsize,
    ) -> Vec<PointChunks> {
        let max_points = self.scratch_limit.available_bytes / BYTES_PER_POINT;
        let (depth, height, width) = map.dim();
        let extra_position = usize::from(self.element == SurfaceElement::Corner);
        let plane_count = if self.is_2d { 1 } else { depth + extra_position };
        let rows_per_plane = height + extra_position;
        let index = |[z, y]: [usize; 2]| {
            let z = if self.is_2d { 0 } else { z };
            (z < depth && y < height && width > 0).then(|| z * height + y)
        };
        let labels = map.to_slice().expect("the rows are contiguous");
        let row = |position| index(position).map(|index| &labels[index * width..][..width]);
        let occupied = |row: &[T]| {
            if self.classes_by_label[0].is_empty() {
                find_foreground_range(row)
            } else {
                Some(0..width)
            }
        };
        let occupied: Vec<_> = labels.par_chunks(width.max(1)).map(occupied).collect();
        let rows_per_task =
            (plane_count * rows_per_plane).div_ceil(8 * rayon::current_num_threads()).max(16);
        let extract_rows = |rows: Vec<usize>| {
            let mut points = vec![vec![]; self.class_count];
            let mut marks = vec![];
            for (z, y) in
                rows.into_iter().map(|index| (index / rows_per_plane, index % rows_per_plane))
            {
                let (previous_z, previous_y) = (z.wrapping_sub(1), y.wrapping_sub(1));
                let keeps_points = point_count.load(Ordering::Relaxed) <= max_points;
                let mut row_point_count = 0;
                let mut add = |class: usize, x, neighbor_mask| {
                    row_point_count += 1;
                    if keeps_points {
                        points[class].push(SurfacePoint::new([z, y, x], neighbor_mask));
                    }
                };
                let range = |rows: &[[usize; 2]]| {
                    let ranges =
                        rows.iter().filter_map(|&position| occupied[index(position)?].clone());
                    ranges.reduce(|a, b| a.start.min(b.start)..a.end.max(b.end))
                };
                if self.element == SurfaceElement::Voxel {
                    let Some(range) = range(&[[z, y]]) else { continue };
                    let rows = NeighborRows(
                        [[z, y], [z, previous_y], [z, y + 1], [previous_z, y], [z + 1, y]].map(row),
                    );
                    rows.scan_candidates(range, &mut marks, |x| {
                        self.visit_voxel(&rows, x, &mut add)
                    });
                } else {
                    let positions =
                        [[previous_z, previous_y], [previous_z, y], [z, previous_y], [z, y]];
                    let (Some(range), rows) = (range(&positions), NeighborRows(positions.map(row)))
                    else {
                        continue;
                    };
                    rows.scan_candidates(range.start..range.end + 1, &mut marks, |x| {
                        self.visit_corner(&rows, x, &mut add)
                    });
                }
                point_count.fetch_add(row_point_count, Ordering::Relaxed);
            }
            points
        };
        let mut task_points: Vec<_> = (0..plane_count * rows_per_plane)
            .into_par_iter()
            .chunks(rows_per_task)
            .map(extract_rows)
            .collect();
        let take_chunks = |class: usize| {
            task_points.iter_mut().map(|points| std::mem::take(&mut points[class])).collect()
        };
        (0..self.class_count).map(take_chunks).collect()
    }

    fn class_contains(&self, class: usize, label: Option<usize>) -> bool {
        label.is_some_and(|label| self.classes_by_label[label].contains(&class))
    }

    #[inline(always)]
    fn visit_voxel<T: Copy + Eq + Into<usize>>(
        &self,
        rows: &NeighborRows<T, 5>,
        x: usize,
        add: &mut impl FnMut(usize, usize, u8),
    ) {
        let center_label = rows.label(0, x);
        for &class in center_label.map_or(&[][..], |label| &self.classes_by_label[label]) {
            let is_outside_class = |(row, x)| {
                let label = rows.label(row, x);
                label != center_label && !self.class_contains(class, label)
            };
            if [(0, x.wrapping_sub(1)), (0, x + 1), (1, x), (2, x), (3, x), (4, x)]
                .into_iter()
                .any(is_outside_class)
            {
                add(class, x, 0);
            }
        }
    }

    /// Adds the corner at `x` to each class whose surface it is on. Bit 4z + 2y + x of the neighbor
    /// mask is the voxel at (z, y, x) in the 2×2×2 block around the corner.
    #[inline(always)]
    fn visit_corner<T: Copy + Eq + Into<usize>>(
        &self,
        rows: &NeighborRows<T, 4>,
        x: usize,
        add: &mut impl FnMut(usize, usize, u8),
    ) {
        let cube: [_; 8] = array::from_fn(|bit| rows.label(bit / 2, (x + bit % 2).wrapping_sub(1)));
        if cube.iter().all(|label| *label == cube[0]) {
            return;
        }
        for (bit, label) in
            cube.iter().enumerate().filter(|(bit, label)| !cube[..*bit].contains(label))
        {
            for &class in label.map_or(&[][..], |label| &self.classes_by_label[label]) {
                let neighbor_mask = (0..8)
                    .fold(0, |mask, n| mask | u8::from(self.class_contains(class, cube[n])) << n);
                // A region is visited once per distinct label in the block; only the first counts.
                if neighbor_mask != u8::MAX && neighbor_mask.trailing_zeros() as usize == bit {
                    add(class, x, neighbor_mask);
                }
            }
        }
    }
}
