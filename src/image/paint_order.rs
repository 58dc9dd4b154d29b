//! Selects one label for each set of overlapping classes.

use rayon::prelude::*;

use super::{ClassSets, RowSource, rows_per_band};
use crate::error::Result;

/// Returns the label of each code in `class_sets`, which is the class that is last in `paint_order`.
/// The default order is by descending voxel count in `codes`, so that no region erases a region
/// that it contains. `label_count` includes the background.
pub fn build_label_lookup(
    codes: &dyn RowSource,
    size: [usize; 3],
    class_sets: &ClassSets,
    label_count: usize,
    paint_order: Option<&[u16]>,
) -> Result<Vec<u16>> {
    let order = match paint_order {
        Some(order) => order.into(),
        None => sort_classes_by_size(codes, size, class_sets, label_count)?,
    };
    let get_rank = |class: &u16| order.iter().position(|painted| painted == class);
    let get_top_class =
        |classes: &Vec<u16>| classes.iter().copied().max_by_key(get_rank).unwrap_or(0);
    Ok(class_sets.as_slice().iter().map(get_top_class).collect())
}

/// Returns the classes in descending order of voxel count. Ties are in ascending class order.
fn sort_classes_by_size(
    codes: &dyn RowSource,
    size: [usize; 3],
    class_sets: &ClassSets,
    label_count: usize,
) -> Result<Vec<u16>> {
    let row_count = size[0] * size[1];
    let value_bytes = codes.sample_type().byte_size();
    let band_rows = rows_per_band(size[2] * value_bytes);
    let count_band = |band: usize| {
        let mut counts = vec![0u64; label_count];
        let bytes = codes.read_rows(band * band_rows..row_count.min((band + 1) * band_rows))?;
        for code in bytes.chunks_exact(value_bytes).filter(|code| code.iter().any(|byte| *byte > 0))
        {
            let code = u16::from_le_bytes([code[0], code.get(1).copied().unwrap_or(0)]);
            class_sets.get_classes(code).iter().for_each(|class| counts[usize::from(*class)] += 1);
        }
        Ok::<_, crate::Error>(counts)
    };
    let counts = (0..row_count.div_ceil(band_rows)).into_par_iter().map(count_band).try_reduce(
        || vec![0; label_count],
        |first, second| Ok(first.iter().zip(second).map(|(a, b)| a + b).collect()),
    )?;
    let mut order: Vec<u16> = (1..label_count).map(|class| class as u16).collect();
    order.sort_by_key(|class| std::cmp::Reverse(counts[usize::from(*class)]));
    Ok(order)
}
