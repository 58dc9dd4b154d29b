//! Segmentations that have one binary channel per class.

use ndarray::{Array3, Array4, Axis};

use super::{
    ClassSets, LabelMap, Source, ValueTable, rows_per_band, voxel_buffer::try_allocate_zeros,
};
use crate::error::{Result, ensure};

/// Encodes the channels of `source` as sets of classes, in which channel `c` is class `c + 1`. A
/// one-hot array whose first channel is the background becomes an ordinary label map.
///
/// `foreground_count` is the number of classes or regions that are scored, if that is known.
/// Voxels with the value `nodata` get no class.
pub fn encode_channels(
    source: &dyn Source,
    foreground_count: Option<usize>,
    nodata: Option<f32>,
) -> Result<(LabelMap, ValueTable)> {
    let size @ [depth, height, width] = source.size();
    let channel_count = source.channels();
    ensure!(
        channel_count < u16::MAX.into(),
        LimitExceeded,
        "the mask has {channel_count} channels, which exceeds the limit of 65,534"
    );
    let mut codes = Array3::from_shape_vec(size, try_allocate_zeros::<u16>(size.iter().product())?)
        .expect("there is a value per voxel");
    let mut class_sets = ClassSets::new(channel_count);
    let mut has_nodata = false;
    let band_rows = rows_per_band(16 * channel_count * width);
    for (z, y) in (0..depth).flat_map(|z| (0..height).step_by(band_rows).map(move |y| (z, y))) {
        let mut band = Array4::zeros((channel_count, 1, band_rows.min(height - y), width));
        source.read([z, y, 0], band.view_mut())?;
        let mut band_codes = codes.slice_mut(ndarray::s![z, y..y + band.len_of(Axis(2)), ..]);
        for (class, channel) in (1..).zip(band.outer_iter()) {
            // Caches the last pair (old code, new code): adjacent voxels mostly have equal classes.
            let mut last_transition: Option<[u16; 2]> = None;
            for (code, &value) in
                band_codes.iter_mut().zip(&channel).filter(|(_, value)| **value != 0.0)
            {
                if Some(value) == nodata || *code == u16::MAX {
                    (*code, has_nodata) = (u16::MAX, true);
                    continue;
                }
                ensure!(
                    value == 1.0 || value == 255.0,
                    Invalid,
                    "the mask has {channel_count} channels and contains the value {value}; expected a \
                     label map with one channel, or one channel per class with the values 0 and 1"
                );
                *code = match last_transition {
                    Some([from, to]) if from == *code => to,
                    _ => last_transition.insert([*code, class_sets.add_class(*code, class)?])[1],
                };
            }
        }
    }
    let nodata = has_nodata.then_some(u16::MAX);
    let is_one_hot = !class_sets.has_overlap() && !codes.iter().any(|code| *code == 0);
    if is_one_hot && foreground_count != Some(channel_count) {
        codes.mapv_inplace(|code| if Some(code) == nodata { code } else { code - 1 });
        return Ok((LabelMap::U16(codes), ValueTable { nodata, ..ValueTable::default() }));
    }
    let table =
        ValueTable { class_sets: Some(class_sets), channel_count: Some(channel_count), nodata };
    Ok((LabelMap::U16(codes), table))
}
