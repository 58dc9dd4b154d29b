//! Assigns the outputs of all fused operations to ranges of one arena, which is allocated once.

use std::{cmp::Reverse, ops::Range};

use super::fusion::FusedOp;

/// Assigns the output of `fused_ops[i]` an arena range of `sizes[i]` elements.
pub fn allocate_outputs(fused_ops: &[FusedOp], sizes: &[usize]) -> Vec<Range<usize>> {
    allocate_buffers(
        fused_ops.iter().enumerate().map(|(index, op)| op.dependencies().chain([index])),
        sizes,
    )
}

/// Assigns each buffer an arena range of `sizes[buffer]` elements, largest first at the lowest
/// free offset. `accesses` lists, for each time step, the buffers that are read or written.
/// Buffers whose lifetimes overlap get disjoint ranges.
pub fn allocate_buffers(
    accesses: impl Iterator<Item: Iterator<Item = usize>>,
    sizes: &[usize],
) -> Vec<Range<usize>> {
    let mut first_use = vec![usize::MAX; sizes.len()];
    let mut last_use = vec![0; sizes.len()];
    for (time, buffers) in accesses.enumerate() {
        for buffer in buffers {
            first_use[buffer] = first_use[buffer].min(time);
            last_use[buffer] = time;
        }
    }
    let mut largest_first: Vec<usize> = (0..sizes.len()).collect();
    largest_first.sort_by_key(|&buffer| Reverse(sizes[buffer]));

    let mut ranges = vec![0..0; sizes.len()];
    for buffer in largest_first {
        let overlaps_in_time = |&other: &usize| {
            first_use[other] <= last_use[buffer] && first_use[buffer] <= last_use[other]
        };
        let mut occupied: Vec<_> =
            (0..sizes.len()).filter(overlaps_in_time).map(|b| &ranges[b]).collect();
        occupied.sort_by_key(|range| range.start);
        let mut start = 0;
        for range in occupied {
            if start + sizes[buffer] > range.start {
                start = start.max(range.end);
            }
        }
        ranges[buffer] = start..start + sizes[buffer];
    }
    ranges
}

/// Returns the number of elements in the smallest arena that contains all `ranges`.
pub fn arena_size(ranges: &[Range<usize>]) -> usize {
    ranges.iter().map(|range| range.end).max().unwrap_or(0)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::graph::{fusion::fuse_graph, synthetic::RandomGraphBuilder};

    #[test]
    fn a_chain_needs_only_two_buffers() {
        let mut net = RandomGraphBuilder::new(1, 2, [2, 2, 2]);
        (0..9).fold(0, |last, _| net.add_conv3x3(last, 2));
        let ranges = allocate_outputs(&fuse_graph(&net.graph), &[10; 10]);
        assert_eq!(ranges.iter().map(|range| range.end).max(), Some(20));
    }

    #[test]
    fn no_buffer_is_overwritten_before_its_last_use() {
        for seed in 0..200 {
            let fused_ops = fuse_graph(&RandomGraphBuilder::random_network(seed).graph);
            let sizes: Vec<_> =
                fused_ops.iter().map(|op| op.shape.channels * op.shape.voxel_count()).collect();
            let ranges = allocate_outputs(&fused_ops, &sizes);
            for (consumer, op) in fused_ops.iter().enumerate() {
                for producer in op.dependencies() {
                    let live_range = &ranges[producer];
                    let is_disjoint = |range: &Range<usize>| {
                        range.end <= live_range.start || live_range.end <= range.start
                    };
                    assert!(ranges[producer + 1..=consumer].iter().all(is_disjoint), "seed {seed}");
                }
            }
        }
    }
}
