//! Compares surface extraction and nearest-point search with brute-force references.

use std::array;

use ndarray::{Array3, indices};

use super::*;

#[test]
fn kd_tree_and_distance_transform_match_brute_force() {
    let mut rng = fastrand::Rng::with_seed(1);
    for _ in 0..200 {
        let size = [0; 3].map(|_| [1, 3, 12, 300][rng.usize(..4)]);
        let spacing = [0; 3].map(|_| 0.2 + 5.0 * rng.f64());
        let [from, to] = [0; 2].map(|_| {
            let count = rng.usize(1..300);
            let mut points: Vec<_> = (0..count)
                .map(|_| SurfacePoint::new(size.map(|length| rng.usize(..length)), 0))
                .collect();
            points.sort();
            points.dedup();
            points
        });
        let squared_distance = |a: SurfacePoint, b: &SurfacePoint| -> f64 {
            (0..3)
                .map(|n| (f64::from(a.coordinates()[n] - b.coordinates()[n]) * spacing[n]).powi(2))
                .sum()
        };
        for search in
            [kd_tree::compute_squared_distances, distance_transform::compute_squared_distances]
        {
            let actual = search(&from, &to, spacing).unwrap();
            assert_eq!(actual.len(), from.len());
            for (actual, &point) in actual.into_iter().zip(&from) {
                let expected =
                    to.iter().map(|other| squared_distance(point, other)).fold(f64::MAX, f64::min);
                assert!((actual - expected).abs() <= 1e-12 * expected, "{actual}, not {expected}");
            }
        }
    }
}

/// Returns a class's surface points, computed directly from their definition.
fn extract_reference_surface(
    is_in_class: impl Fn([isize; 3]) -> bool,
    size: [usize; 3],
    extractor: &SurfaceExtractor,
) -> Vec<SurfacePoint> {
    let mut grid_size = size.map(|length| length + 1);
    if extractor.is_2d {
        grid_size[0] = 1;
    }
    let is_in_class =
        |[z, y, x]: [isize; 3]| is_in_class([if extractor.is_2d { 0 } else { z }, y, x]);
    let point = |position: (usize, usize, usize)| {
        let position: [usize; 3] = position.into();
        let is_neighbor_in_class =
            |offset: [isize; 3]| is_in_class(array::from_fn(|n| position[n] as isize + offset[n]));
        let face = |face: usize| {
            is_neighbor_in_class(array::from_fn(
                |n| if n == face / 2 { [-1, 1][face % 2] } else { 0 },
            ))
        };
        let neighbor_mask: u8 = (0..8)
            .map(|bit| u8::from(is_neighbor_in_class([2, 1, 0].map(|n| (bit >> n & 1) - 1))) << bit)
            .sum();
        match extractor.element {
            SurfaceElement::Voxel => (is_neighbor_in_class([0; 3]) && !(0..6).all(face))
                .then(|| SurfacePoint::new(position, 0)),
            SurfaceElement::Corner => (neighbor_mask != 0 && neighbor_mask != 255)
                .then(|| SurfacePoint::new(position, neighbor_mask)),
        }
    };
    indices(grid_size).into_iter().filter_map(point).collect()
}

#[test]
fn extraction_matches_the_reference_for_overlapping_regions() {
    let mut rng = fastrand::Rng::with_seed(2);
    let classes_by_label = [vec![], vec![0], vec![0, 1], vec![1, 2]];
    for iteration in 0..120 {
        let is_2d = iteration % 3 == 0;
        let width = [1, 31, 32, 33, 64, 65, 100, 130][rng.usize(..8)];
        let size = [if is_2d { 1 } else { rng.usize(1..6) }, rng.usize(1..6), width];
        let mut map = Array3::from_elem(size, rng.u8(..4));
        for _ in 0..rng.usize(..6) {
            let [z, y, x] = size.map(|length| {
                let start = rng.usize(..length);
                start..rng.usize(start..length) + 1
            });
            map.slice_mut(ndarray::s![z, y, x]).fill(rng.u8(..4));
        }
        for element in [SurfaceElement::Voxel, SurfaceElement::Corner] {
            let extractor = SurfaceExtractor {
                element,
                is_2d,
                classes_by_label: &classes_by_label,
                class_count: 3,
                scratch_limit: crate::system::memory::ScratchLimit::UNLIMITED,
            };
            for (class, actual) in
                extractor.extract(map.view(), &Default::default()).iter().enumerate()
            {
                let label = |position: [isize; 3]| map.get(position.map(|n| n as usize));
                let is_in_class = |position| {
                    label(position)
                        .is_some_and(|&value| classes_by_label[usize::from(value)].contains(&class))
                };
                assert_eq!(
                    actual.concat(),
                    extract_reference_surface(is_in_class, size, &extractor),
                    "{element:?} of {size:?}"
                );
            }
        }
    }
}
