//! Connected components by union-find over run-length encoded rows.
//!
//! Memory therefore grows with the surface area of the components, not with their volume.

use std::ops::Range;

use ndarray::{Array3, ArrayView3, Axis, parallel::prelude::*, s};

use super::{ClassSets, LabelMap, with_labels};
use crate::{error::Result, system::memory::ScratchLimit};

/// The bytes per run: a [`VoxelRun`] and the size of its component.
const BYTES_PER_RUN: usize = size_of::<VoxelRun>() + size_of::<usize>();
/// The bytes per row: its run count, the index of its first run, and its slice of the runs.
const BYTES_PER_ROW: usize = 4 * size_of::<usize>();

/// Consecutive voxels of a row that belong to the same group.
#[derive(Clone, Default)]
pub struct VoxelRun {
    /// The z and y indices of the row.
    pub row: [usize; 2],
    pub columns: Range<usize>,
    group: u16,
    /// The index of the component's first run.
    pub component: usize,
}

fn find_root(runs: &mut [VoxelRun], mut index: usize) -> usize {
    while runs[index].component != index {
        runs[index].component = runs[runs[index].component].component;
        index = runs[index].component;
    }
    index
}

/// Returns the runs of all voxels whose group is not 0, each with its connected component.
///
/// Voxels of the same group are 6-connected, or 26-connected if `connects_diagonally`.
pub fn find_components<T: Copy + Sync>(
    array: ArrayView3<T>,
    get_group: impl Fn(T) -> u16 + Sync,
    connects_diagonally: bool,
    limit: ScratchLimit,
) -> Result<Vec<VoxelRun>> {
    let (depth, height, _) = array.dim();
    let get_row = |index: usize| array.slice(s![index / height, index % height, ..]);
    let count_runs = |index: usize| {
        let count_start = |(count, previous), &value: &T| {
            let group = get_group(value);
            (count + usize::from(group != 0 && group != previous), group)
        };
        get_row(index).iter().fold((0, 0), count_start).0
    };
    let run_counts: Vec<usize> = (0..depth * height).into_par_iter().map(count_runs).collect();
    let mut row_starts = vec![0];
    run_counts.iter().for_each(|count| row_starts.push(row_starts[row_starts.len() - 1] + count));
    let run_count = row_starts[depth * height];
    limit.check(
        run_count * BYTES_PER_RUN + depth * height * BYTES_PER_ROW,
        "connected components",
    )?;

    let mut runs = vec![VoxelRun::default(); run_count];
    let mut remaining = &mut runs[..];
    let row_runs: Vec<&mut [VoxelRun]> = run_counts
        .iter()
        .map(|&count| remaining.split_off_mut(..count).expect("the runs were counted above"))
        .collect();
    row_runs.into_par_iter().enumerate().filter(|(_, runs)| !runs.is_empty()).for_each(
        |(index, runs)| {
            let mut count = 0;
            let mut previous = 0;
            for (x, &value) in get_row(index).iter().enumerate() {
                let group = get_group(value);
                if group != 0 && group != previous {
                    runs[count] = VoxelRun {
                        row: [index / height, index % height],
                        columns: x..x,
                        group,
                        component: 0,
                    };
                    count += 1;
                }
                if group != 0 {
                    runs[count - 1].columns.end += 1;
                }
                previous = group;
            }
        },
    );

    let diagonal_offset = usize::from(connects_diagonally);
    let earlier_rows = &[[0, -1], [-1, 0], [-1, -1], [-1, 1]][..2 + 2 * diagonal_offset];
    for current in 0..runs.len() {
        runs[current].component = current;
        let VoxelRun { row: [z, y], columns: Range { start, end }, group, .. } = runs[current];
        for &[dz, dy] in earlier_rows {
            let y = y.checked_add_signed(dy).filter(|&y| y < height);
            let Some((z, y)) = z.checked_add_signed(dz).zip(y) else { continue };
            let row = row_starts[z * height + y]..row_starts[z * height + y + 1];
            let skipped_count =
                runs[row.clone()].partition_point(|run| run.columns.end + diagonal_offset <= start);
            for other in row.skip(skipped_count) {
                if runs[other].columns.start >= end + diagonal_offset {
                    break;
                }
                if runs[other].group == group {
                    let (a, b) = (find_root(&mut runs, current), find_root(&mut runs, other));
                    runs[a.max(b)].component = a.min(b);
                }
            }
        }
    }
    (0..runs.len()).for_each(|index| runs[index].component = find_root(&mut runs, index));
    Ok(runs)
}

fn fill_run<T: Copy>(
    array: &mut Array3<T>,
    VoxelRun { row: [z, y], columns, .. }: &VoxelRun,
    value: T,
) {
    array.slice_mut(s![*z, *y, columns.clone()]).fill(value);
}

/// Sets every voxel of `mask` that has no 6-connected path of unset voxels to the border.
pub fn fill_holes(mask: &mut Array3<bool>, limit: ScratchLimit) -> Result<()> {
    let runs = find_components(mask.view(), |is_set| u16::from(!is_set), false, limit)?;
    let last = [0, 1, 2].map(|axis| mask.len_of(Axis(axis)) - 1);
    let mut touches_border = vec![false; runs.len()];
    for VoxelRun { row: [z, y], columns, component, .. } in &runs {
        let ends = [[*z; 2], [*y; 2], [columns.start, columns.end - 1]];
        touches_border[*component] |=
            (0..3).any(|axis| ends[axis][0] == 0 || ends[axis][1] == last[axis]);
    }
    runs.iter()
        .filter(|run| !touches_border[run.component])
        .for_each(|run| fill_run(mask, run, true));
    Ok(())
}

impl LabelMap {
    /// For each group of labels in order, clears all but the largest component of their union.
    /// Uses 26-connectivity. Components that tie for largest are all kept.
    pub(crate) fn keep_largest_components(
        &mut self,
        mut groups: &[Vec<u16>],
        limit: ScratchLimit,
    ) -> Result<()> {
        while !groups.is_empty() {
            // Consecutive groups that share no label are processed in one pass.
            let mut group_lookup = vec![0; 1 << 16];
            let mut count = 0;
            while let Some(group) = groups.get(usize::from(count)).filter(|_| count < u16::MAX)
                && group.iter().all(|&label| group_lookup[usize::from(label)] == 0)
            {
                count += 1;
                group.iter().for_each(|&label| group_lookup[usize::from(label)] = count);
            }
            groups = &groups[count.into()..];
            self.replace_small_components(&group_lookup, |_| 0, limit)?;
        }
        Ok(())
    }

    /// Like [`LabelMap::keep_largest_components`], for a map of codes in `class_sets`. A voxel of a
    /// smaller component loses only the classes of the group.
    pub(crate) fn keep_largest_in_sets(
        &mut self,
        groups: &[Vec<u16>],
        class_sets: &mut ClassSets,
        limit: ScratchLimit,
    ) -> Result<()> {
        for group in groups {
            let mut group_lookup = vec![0; 1 << 16];
            let mut reduced_codes = vec![];
            for (code, mut classes) in class_sets.as_slice().to_vec().into_iter().enumerate() {
                group_lookup[code] = classes.iter().any(|class| group.contains(class)).into();
                classes.retain(|class| !group.contains(class));
                reduced_codes.push(class_sets.intern(&classes)?);
            }
            if matches!(self, LabelMap::U8(_)) && reduced_codes.iter().any(|code| *code > 255) {
                *self = LabelMap::U16(self.to_u16());
            }
            self.replace_small_components(&group_lookup, |code| reduced_codes[code], limit)?;
        }
        Ok(())
    }

    /// Applies `replace` to the values of every component but the largest of its group.
    /// `group_lookup` has the group of each value, or 0 for values that must not change.
    fn replace_small_components(
        &mut self,
        group_lookup: &[u16],
        replace: impl Fn(usize) -> u16,
        limit: ScratchLimit,
    ) -> Result<()> {
        with_labels!(self, array => {
            let runs = find_components(array.view(), |value| group_lookup[usize::from(value)], true, limit)?;
            let mut sizes = vec![0; runs.len()];
            let mut max_sizes = vec![0; 1 << 16];
            for run in &runs {
                sizes[run.component] += run.columns.len();
                let max_size = &mut max_sizes[usize::from(run.group)];
                *max_size = sizes[run.component].max(*max_size);
            }
            let is_small = |run: &&VoxelRun| sizes[run.component] < max_sizes[usize::from(run.group)];
            for VoxelRun { row: [z, y], columns, .. } in runs.iter().filter(is_small) {
                array.slice_mut(s![*z, *y, columns.clone()]).mapv_inplace(|value| replace(value.into()) as _);
            }
        });
        Ok(())
    }
}

#[test]
fn components_match_a_flood_fill() {
    let mut random = fastrand::Rng::with_seed(0);
    for connects_diagonally in [false, true].repeat(20) {
        let size = [0; 3].map(|_| random.usize(1..7));
        let groups = Array3::from_shape_simple_fn(size, || random.u16(..7).saturating_sub(4));
        let mut expected = Array3::from_shape_fn(size, |(z, y, x)| (z * 7 + y) * 7 + x);
        let voxels: Vec<[usize; 3]> =
            groups.indexed_iter().map(|(position, _)| position.into()).collect();
        let pairs = || voxels.iter().flat_map(|&a| voxels.iter().map(move |&b| (a, b)));
        let are_connected = |&(a, b): &([usize; 3], [usize; 3])| {
            let distances = [0, 1, 2].map(|axis| a[axis].abs_diff(b[axis]));
            let steps = if connects_diagonally {
                distances.into_iter().max()
            } else {
                Some(distances.iter().sum())
            };
            steps == Some(1) && groups[a] == groups[b]
        };
        let connected_pairs: Vec<_> = pairs().filter(are_connected).collect();
        while let Some(&(a, b)) = connected_pairs.iter().find(|&&(a, b)| expected[a] > expected[b])
        {
            expected[a] = expected[b];
        }
        let mut actual = Array3::from_elem(size, usize::MAX);
        let runs = find_components(
            groups.view(),
            |group| group,
            connects_diagonally,
            ScratchLimit::UNLIMITED,
        )
        .unwrap();
        runs.iter().for_each(|run| fill_run(&mut actual, run, run.component));
        for (a, b) in pairs().filter(|&(a, _)| groups[a] > 0) {
            assert_eq!(actual[a] == actual[b], expected[a] == expected[b], "{groups}");
        }
    }
}
