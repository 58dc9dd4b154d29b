//! Nearest-point search with a sparse, separable Euclidean distance transform.
//!
//! It visits only the planes, rows and columns that contain a point. Its cost is bounded by the
//! size of their bounding box, regardless of the number of points.

use rayon::prelude::*;

use super::points::SurfacePoint;
use crate::{error::Result, system::thread_pool::check_cancelled};

/// The lower envelope of parabolas `height + (spacing · (x − position))²`.
struct LowerEnvelope {
    spacing: f64,
    /// The (position, height) of each parabola on the envelope, by ascending position.
    parabolas: Vec<(f64, f64)>,
    /// The parabola that was lowest in the previous call of `evaluate`.
    current_index: usize,
}

impl LowerEnvelope {
    fn new(spacing: f64) -> LowerEnvelope {
        LowerEnvelope { spacing, parabolas: vec![], current_index: 0 }
    }

    /// Rebuilds the envelope from (position, height) pairs in ascending order of position.
    fn reset(&mut self, parabolas: impl Iterator<Item = (i32, f64)>) {
        self.parabolas.clear();
        self.current_index = 0;
        let squared_spacing = self.spacing * self.spacing;
        for (position, height) in parabolas {
            let position = f64::from(position);
            while let [.., (first, first_height), (middle, middle_height)] = self.parabolas[..] {
                // The middle parabola is never the lowest if its neighbors intersect below it.
                let left_gap = middle - first;
                let right_gap = position - middle;
                if (left_gap + right_gap) * (middle_height - squared_spacing * left_gap * right_gap)
                    <= right_gap * first_height + left_gap * height
                {
                    break;
                }
                self.parabolas.pop();
            }
            self.parabolas.push((position, height));
        }
    }

    /// Returns the envelope's value at `x`, which must not decrease between calls.
    fn evaluate(&mut self, x: i32) -> f64 {
        let value = |(position, height): (f64, f64)| {
            height + (self.spacing * (f64::from(x) - position)).powi(2)
        };
        let mut min_value = value(self.parabolas[self.current_index]);
        while let Some(next) = self
            .parabolas
            .get(self.current_index + 1)
            .map(|parabola| value(*parabola))
            .filter(|next| *next <= min_value)
        {
            (min_value, self.current_index) = (next, self.current_index + 1);
        }
        min_value
    }
}

/// The points that have the same y and x.
struct PointColumn<'a> {
    y: i32,
    x: i32,
    /// The points' coordinates, packed with x in the highest bits, then y, then z, and sorted.
    keys: &'a [u64],
}

fn decode_z(key: u64) -> i32 {
    i32::from(key as u16)
}

/// Returns the squared distance from each point of `from`, which must be sorted, to the nearest
/// point of `to`, which must not be empty.
pub fn compute_squared_distances(
    from: &[SurfacePoint],
    to: &[SurfacePoint],
    spacing: [f64; 3],
) -> Result<Vec<f64>> {
    let key = |[z, y, x]: [i32; 3]| (x as u64) << 36 | (y as u64) << 16 | z as u64;
    let mut keys: Vec<u64> = to.iter().map(|point| key(point.coordinates())).collect();
    keys.par_sort_unstable();
    let to_column = |keys| {
        let first: &u64 = <[u64]>::first(keys).expect("no group is empty");
        PointColumn { y: (first >> 16 & 0xf_ffff) as i32, x: (first >> 36) as i32, keys }
    };
    let columns: Vec<PointColumn> =
        keys.chunk_by(|a, b| a >> 16 == b >> 16).map(to_column).collect();
    let yz_planes: Vec<&[PointColumn]> = columns.chunk_by(|a, b| a.x == b.x).collect();

    // Rows are processed in blocks, which bounds the table between the y pass and the x pass.
    let max_block_rows = ((1 << 19) / yz_planes.len()).max(64);
    let rows: Vec<&[SurfacePoint]> =
        from.chunk_by(|a, b| a.coordinates()[..2] == b.coordinates()[..2]).collect();
    let planes = rows.chunk_by(|a, b| a[0].coordinates()[0] == b[0].coordinates()[0]);
    let blocks: Vec<&[&[SurfacePoint]]> =
        planes.flat_map(|plane| plane.chunks(max_block_rows)).collect();
    let create_scratch =
        || (vec![], LowerEnvelope::new(spacing[1]), LowerEnvelope::new(spacing[2]));
    let process_block =
        |(table, along_y, along_x): &mut (Vec<f64>, LowerEnvelope, LowerEnvelope),
         rows: &[&[SurfacePoint]]| {
            let z = rows[0][0].coordinates()[0];
            let ys: Vec<_> = rows.iter().map(|row| row[0].coordinates()[1]).collect();
            let along_z = |PointColumn { y, keys, .. }: &PointColumn| {
                let next = keys.partition_point(|key| decode_z(*key) < z);
                let gap = |index: usize| (decode_z(keys[index.min(keys.len() - 1)]) - z).abs();
                (*y, (f64::from(gap(next).min(gap(next.saturating_sub(1)))) * spacing[0]).powi(2))
            };
            table.clear();
            for yz_plane in &yz_planes {
                along_y.reset(yz_plane.iter().map(along_z));
                table.extend(ys.iter().map(|&y| along_y.evaluate(y)));
            }
            let mut distances = Vec::with_capacity(rows.iter().map(|row| row.len()).sum());
            for (index, row) in rows.iter().enumerate() {
                let heights = table[index..].iter().step_by(rows.len());
                along_x.reset(yz_planes.iter().map(|yz_plane| yz_plane[0].x).zip(heights.copied()));
                distances.extend(row.iter().map(|point| along_x.evaluate(point.coordinates()[2])));
            }
            check_cancelled().map(|()| distances)
        };
    Ok(blocks
        .into_par_iter()
        .map_init(create_scratch, process_block)
        .collect::<Result<Vec<_>>>()?
        .concat())
}
