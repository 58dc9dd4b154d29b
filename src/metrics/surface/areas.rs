//! The surface area at a voxel corner, for each of the 256 in/out patterns of its eight voxels.
//!
//! The voxel centers are the vertices of a cube, and the surface passes through the midpoint of
//! each edge whose endpoints differ, as in marching cubes. Two ambiguities are resolved so that the
//! areas match DeepMind's surface-distance. On a face with a checkerboard pattern, the vertices
//! that are in the minority in the cube stay disconnected. A non-planar polygon uses the
//! triangulation that has the largest area in a unit cube.

use std::{array, sync::LazyLock};

/// The midpoint of a cube edge, with its coordinates doubled so that they are integers.
type EdgeMidpoint = [i32; 3];
/// A triangle's normal vector, whose length is eight times the triangle's area.
type Normal = [i32; 3];

/// Returns the closed polygons that separate the vertices in `vertex_mask` from the others.
fn find_polygons(vertex_mask: u8) -> Vec<Vec<EdgeMidpoint>> {
    let is_set = |vertex: usize| vertex_mask >> vertex & 1 == 1;
    let midpoint =
        |a: usize, b: usize| array::from_fn(|n| ((a >> (2 - n) & 1) + (b >> (2 - n) & 1)) as i32);
    let mut edges: Vec<[EdgeMidpoint; 2]> = vec![];
    for (normal_bit, [u, v]) in [(1, [2, 4]), (2, [1, 4]), (4, [1, 2])] {
        for face in [0, normal_bit] {
            let face_vertex = |n: usize| face + [0, u, u + v, v][n % 4];
            for first in (4..8).filter(|&n| is_set(face_vertex(n)) && !is_set(face_vertex(n - 1))) {
                let last = (first..).find(|&n| !is_set(face_vertex(n + 1))).unwrap_or(first);
                edges.push([
                    midpoint(face_vertex(first - 1), face_vertex(first)),
                    midpoint(face_vertex(last), face_vertex(last + 1)),
                ]);
            }
        }
    }
    let mut polygons = vec![];
    while let Some([start, mut end]) = edges.pop() {
        let mut polygon = vec![start];
        while let Some(next) = edges.iter().position(|edge| edge.contains(&end)) {
            polygon.push(end);
            let [a, b] = edges.swap_remove(next);
            end = if a == end { b } else { a };
        }
        polygons.push(polygon);
    }
    polygons
}

fn sum_triangle_areas(triangles: &[Normal], [a, b, c]: [f64; 3]) -> f64 {
    let face_areas = [b * c, a * c, a * b];
    let squared = |normal: &Normal| {
        (0..3).map(|n| (f64::from(normal[n]) * face_areas[n]).powi(2)).sum::<f64>()
    };
    triangles.iter().map(|normal| squared(normal).sqrt() / 8.0).sum()
}

/// Returns the triangulation of `polygon` that has the largest area.
fn triangulate(polygon: &[EdgeMidpoint]) -> Vec<Normal> {
    let [first, .., last] = polygon else { return vec![] };
    let with_apex = |apex: usize| {
        let [u, v]: [EdgeMidpoint; 2] =
            [polygon[apex], *last].map(|to| array::from_fn(|n| to[n] - first[n]));
        let normal =
            array::from_fn(|n| u[(n + 1) % 3] * v[(n + 2) % 3] - u[(n + 2) % 3] * v[(n + 1) % 3]);
        [triangulate(&polygon[..=apex]), triangulate(&polygon[apex..]), vec![normal]].concat()
    };
    let triangulations = (1..polygon.len() - 1).map(with_apex);
    triangulations
        .max_by(|a, b| sum_triangle_areas(a, [1.0; 3]).total_cmp(&sum_triangle_areas(b, [1.0; 3])))
        .unwrap_or_default()
}

static TRIANGLES: LazyLock<[Vec<Normal>; 256]> = LazyLock::new(|| {
    array::from_fn(|neighbor_mask| {
        let minority_mask =
            if neighbor_mask.count_ones() > 4 { !neighbor_mask } else { neighbor_mask } as u8;
        find_polygons(minority_mask).iter().flat_map(|polygon| triangulate(polygon)).collect()
    })
});

/// Returns the area for each neighbor mask. Bit 4z + 2y + x of the mask is the voxel at (z, y, x)
/// in the 2×2×2 block around the corner.
pub fn compute_area_table(spacing: [f64; 3]) -> [f64; 256] {
    array::from_fn(|neighbor_mask| sum_triangle_areas(&TRIANGLES[neighbor_mask], spacing))
}

/// surface-distance uses the reverse bit order. Its 2D contour lengths equal our areas at depth 1.
#[test]
fn areas_and_contour_lengths_match_surface_distance() {
    let text = include_str!("../../../tests/data/scores/areas.json");
    for (spacing, expected) in serde_json::from_str::<Vec<(Vec<f64>, Vec<f64>)>>(text).unwrap() {
        let table = compute_area_table(crate::geometry::pad_to_3d(&spacing, 1.0));
        assert_eq!(expected.len(), 1 << (1 << spacing.len()));
        for (code, expected) in (0..=u8::MAX).zip(expected) {
            let neighbor_mask = if spacing.len() == 3 { code } else { code * 17 }.reverse_bits();
            let actual = table[usize::from(neighbor_mask)];
            assert!(
                (actual - expected).abs() <= 1e-12 * expected,
                "{code}: {actual}, not {expected}"
            );
        }
    }
}
