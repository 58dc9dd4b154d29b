//! Nearest-point search with a k-d tree, whose cost is independent of the gaps between points.

use std::array;

use rayon::prelude::*;

use super::points::SurfacePoint;
use crate::{error::Result, system::thread_pool::check_cancelled};

const MAX_LEAF_POINTS: usize = 16;

/// The minimum and maximum coordinates, inclusive.
type BoundingBox = [[i32; 3]; 2];

pub fn compute_bounding_box(points: impl Iterator<Item = [i32; 3]>) -> BoundingBox {
    points.fold([[i32::MAX; 3], [0; 3]], |[low, high], point| {
        [array::from_fn(|n| low[n].min(point[n])), array::from_fn(|n| high[n].max(point[n]))]
    })
}

/// A balanced tree in which each node's points are split in half between its children. `nodes`
/// has their bounding boxes in pre-order: a node, its left subtree, then its right subtree.
struct KdTree {
    points: Vec<[i32; 3]>,
    nodes: Vec<BoundingBox>,
    spacing: [f64; 3],
}

fn build_nodes(points: &mut [[i32; 3]], nodes: &mut [BoundingBox], spacing: [f64; 3]) {
    let [low, high] = compute_bounding_box(points.iter().copied());
    nodes[0] = [low, high];
    if nodes.len() == 1 {
        return;
    }
    let extent = |axis: &usize| f64::from(high[*axis] - low[*axis]) * spacing[*axis];
    let axis = (0..3).max_by(|a, b| extent(a).total_cmp(&extent(b))).unwrap_or(0);
    let half = points.len() / 2;
    points.select_nth_unstable_by_key(half, |point| point[axis]);
    let subtree_size = nodes.len() / 2;
    let (left_points, right_points) = points.split_at_mut(half);
    let (left_nodes, right_nodes) = nodes[1..].split_at_mut(subtree_size);
    if half > 1 << 13 {
        rayon::join(
            || build_nodes(left_points, left_nodes, spacing),
            || build_nodes(right_points, right_nodes, spacing),
        );
    } else {
        build_nodes(left_points, left_nodes, spacing);
        build_nodes(right_points, right_nodes, spacing);
    }
}

/// The closest point found so far.
struct NearestPoint {
    point: [i32; 3],
    squared_distance: f64,
}

impl KdTree {
    fn squared_length(&self, offset: [i32; 3]) -> f64 {
        let [z, y, x] = array::from_fn(|n| f64::from(offset[n]) * self.spacing[n]);
        z * z + y * y + x * x
    }

    fn squared_distance(&self, a: [i32; 3], b: [i32; 3]) -> f64 {
        self.squared_length(array::from_fn(|n| a[n] - b[n]))
    }

    /// Searches the subtree of `points` and `nodes`, and updates `best` if a point is closer to
    /// `query`.
    fn search_nearest(
        &self,
        points: &[[i32; 3]],
        nodes: &[BoundingBox],
        query: [i32; 3],
        best: &mut NearestPoint,
    ) {
        if nodes.len() == 1 {
            for &point in points {
                let squared_distance = self.squared_distance(point, query);
                if squared_distance < best.squared_distance {
                    *best = NearestPoint { point, squared_distance };
                }
            }
            return;
        }
        let (left_points, right_points) = points.split_at(points.len() / 2);
        let (left_nodes, right_nodes) = nodes[1..].split_at(nodes.len() / 2);
        let squared_distance_to_box = |[low, high]: BoundingBox| {
            self.squared_length(array::from_fn(|n| {
                (low[n] - query[n]).max(query[n] - high[n]).max(0)
            }))
        };
        let mut children = [
            (squared_distance_to_box(left_nodes[0]), left_points, left_nodes),
            (squared_distance_to_box(right_nodes[0]), right_points, right_nodes),
        ];
        if children[1].0 < children[0].0 {
            children.swap(0, 1);
        }
        for (lower_bound, points, nodes) in children {
            if lower_bound < best.squared_distance {
                self.search_nearest(points, nodes, query, best);
            }
        }
    }
}

/// Returns the squared distance from each point of `from` to the nearest point of `to`, which must
/// not be empty.
pub fn compute_squared_distances(
    from: &[SurfacePoint],
    to: &[SurfacePoint],
    spacing: [f64; 3],
) -> Result<Vec<f64>> {
    let mut points: Vec<_> = to.iter().map(|point| point.coordinates()).collect();
    let mut nodes = vec![
        BoundingBox::default();
        2 * to.len().div_ceil(MAX_LEAF_POINTS).next_power_of_two() - 1
    ];
    build_nodes(&mut points, &mut nodes, spacing);
    let tree = KdTree { points, nodes, spacing };
    let mut distances = vec![0.0; from.len()];
    distances.par_chunks_mut(1024).zip(from.par_chunks(1024)).try_for_each(
        |(distances, from)| {
            // Each search starts from the previous result, which is usually close and prunes most
            // nodes.
            let mut best = NearestPoint { point: tree.points[0], squared_distance: 0.0 };
            for (squared, point) in distances.iter_mut().zip(from) {
                best.squared_distance = tree.squared_distance(best.point, point.coordinates());
                tree.search_nearest(&tree.points, &tree.nodes, point.coordinates(), &mut best);
                *squared = best.squared_distance;
            }
            check_cancelled()
        },
    )?;
    Ok(distances)
}
