//! Stores predicted labels until they are written: in memory, or in a temporary file.

use std::{borrow::Cow, fs::File, ops::Range, path::Path};

use ndarray::{ArrayView3, s};
use positioned_io::{ReadAt, WriteAt};

use crate::{
    error::Result,
    image::{LabelMap, RowSource, SampleType, Sink},
};

pub enum LabelStorage {
    InMemory(LabelMap),
    OnDisk(LabelSpillFile),
}

impl LabelStorage {
    /// Whether a label map of `size` is large enough to be spilled to disk by default.
    pub fn should_spill(size: [usize; 3]) -> bool {
        size.iter().product::<usize>() > 1 << 28
    }

    /// Creates an all-background map, on disk in `spill_directory` if that is given.
    pub fn new(size: [usize; 3], spill_directory: Option<&Path>) -> Result<LabelStorage> {
        let Some(spill_directory) = spill_directory else {
            return LabelMap::try_zeros(size).map(LabelStorage::InMemory);
        };
        let file = tempfile::tempfile_in(spill_directory)?;
        file.set_len(2 * size.iter().product::<usize>() as u64)?;
        Ok(LabelStorage::OnDisk(LabelSpillFile { file, size, has_u16_labels: false }))
    }

    pub fn as_sink(&mut self) -> &mut dyn Sink {
        match self {
            LabelStorage::InMemory(map) => map,
            LabelStorage::OnDisk(file) => file,
        }
    }

    pub fn as_row_source(&self) -> &dyn RowSource {
        match self {
            LabelStorage::InMemory(map) => map,
            LabelStorage::OnDisk(file) => file,
        }
    }

    pub fn into_in_memory(self) -> Option<LabelMap> {
        if let LabelStorage::InMemory(map) = self { Some(map) } else { None }
    }
}

/// A file with two planes: the low byte of every label, then the high byte. All-zero runs are not
/// written, so on file systems with sparse files they use no disk space.
pub struct LabelSpillFile {
    file: File,
    size: [usize; 3],
    has_u16_labels: bool,
}

impl LabelSpillFile {
    fn row_offset(&self, byte_index: usize, row: usize) -> u64 {
        let [depth, height, width] = self.size;
        ((byte_index * depth * height + row) * width) as u64
    }
}

impl Sink for LabelSpillFile {
    fn write(&mut self, [z, y, x]: [usize; 3], labels: ArrayView3<'_, u16>) -> Result<()> {
        let (depth, height, width) = labels.dim();
        let rows_per_write = if width == self.size[2] { height.max(1) } else { 1 };
        for (k, j) in
            (0..depth).flat_map(|k| (0..height).step_by(rows_per_write).map(move |j| (k, j)))
        {
            let run = labels.slice(s![k, j..j + rows_per_write, ..]);
            let bits = run.fold(0, |bits, label| bits | label);
            self.has_u16_labels |= bits > 255;
            for byte_index in (0..2).filter(|byte_index| bits.to_le_bytes()[*byte_index] > 0) {
                let bytes = run.as_standard_layout().mapv(|label| label.to_le_bytes()[byte_index]);
                let offset = self.row_offset(byte_index, (z + k) * self.size[1] + y + j) + x as u64;
                self.file
                    .write_all_at(offset, bytes.as_slice().expect("the layout is standard"))?;
            }
        }
        Ok(())
    }
}

impl RowSource for LabelSpillFile {
    fn sample_type(&self) -> SampleType {
        if self.has_u16_labels { SampleType::U16 } else { SampleType::U8 }
    }

    fn read_rows(&self, rows: Range<usize>) -> Result<Cow<'_, [u8]>> {
        let read = |byte_index| {
            let mut bytes = vec![0; rows.len() * self.size[2]];
            self.file
                .read_exact_at(self.row_offset(byte_index, rows.start), &mut bytes)
                .map(|()| bytes)
        };
        Ok(match self.has_u16_labels {
            true => read(0)?.into_iter().zip(read(1)?).flat_map(<[u8; 2]>::from).collect(),
            false => read(0)?.into(),
        })
    }
}

#[test]
fn spill_file_returns_the_same_rows_as_memory() {
    let mut random = fastrand::Rng::with_seed(2);
    let directory = tempfile::tempdir().unwrap();
    for max_label in [1, 255, 256, 65535] {
        let mut storages =
            [None, Some(directory.path())].map(|path| LabelStorage::new([3, 4, 5], path).unwrap());
        for (start, shape) in
            [([0, 0, 0], [2, 3, 5]), ([0, 3, 1], [3, 1, 3]), ([2, 0, 2], [1, 3, 3])]
        {
            let sample_label = || [0, max_label, random.u16(..=max_label)][random.usize(..3)];
            let labels = ndarray::Array3::from_shape_simple_fn(shape, sample_label);
            storages
                .iter_mut()
                .for_each(|storage| storage.as_sink().write(start, labels.view()).unwrap());
        }
        let [in_memory, on_disk] =
            storages.each_ref().map(|storage| storage.as_row_source().read_rows(1..12).unwrap());
        assert_eq!(in_memory, on_disk);
    }
}
