//! Decompresses streams, and compresses them in parallel.

use std::{
    borrow::Cow,
    fs,
    io::{self, BufRead, Read, Write},
    path::Path,
};

use flate2::{
    Compression, Crc,
    bufread::{GzDecoder, ZlibDecoder},
    write::DeflateEncoder,
};
use rayon::prelude::*;

use super::FileFormat;
use crate::{
    error::{PathContext, Result},
    io::output_image::OutputImage,
    system::{filesystem::write_atomically, thread_pool::check_cancelled},
};

/// A gzip header for the deflate method, with no file name, no timestamp and an unknown OS.
const GZIP_HEADER: [u8; 10] = [0x1f, 0x8b, 8, 0, 0, 0, 0, 0, 0, 255];
const ZLIB_HEADER: [u8; 2] = [0x78, 0x5e];
/// An empty deflate block that is marked as the last.
const FINAL_DEFLATE_BLOCK: [u8; 2] = [3, 0];
/// A low level, because speed matters more than file size.
pub const DEFLATE_LEVEL: Compression = Compression::new(2);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum CompressionKind {
    Uncompressed,
    Gzip,
    Zlib,
    Bzip2,
    #[cfg_attr(not(feature = "zarr"), expect(dead_code))]
    Zstd,
}

impl CompressionKind {
    /// Returns `Gzip` if `compressed` starts with a gzip header, and otherwise `fallback`.
    pub fn detect_gzip_or(
        fallback: CompressionKind,
        compressed: &mut impl BufRead,
    ) -> io::Result<CompressionKind> {
        Ok(if compressed.fill_buf()?.starts_with(&GZIP_HEADER[..3]) {
            CompressionKind::Gzip
        } else {
            fallback
        })
    }

    /// Returns an upper bound on the decompressed bytes per compressed byte.
    pub fn max_ratio(self) -> u64 {
        match self {
            CompressionKind::Uncompressed => 1,
            CompressionKind::Gzip | CompressionKind::Zlib => 1032,
            CompressionKind::Bzip2 | CompressionKind::Zstd => 1 << 26,
        }
    }

    pub fn create_decoder<'a>(
        self,
        compressed: impl BufRead + 'a,
    ) -> io::Result<Box<dyn Read + 'a>> {
        Ok(match self {
            CompressionKind::Uncompressed => Box::new(compressed),
            CompressionKind::Gzip => {
                Box::new(MultiMemberGzipReader(Some(GzDecoder::new(compressed))))
            }
            CompressionKind::Zlib => Box::new(ZlibDecoder::new(compressed)),
            CompressionKind::Bzip2 => Box::new(bzip2::bufread::MultiBzDecoder::new(compressed)),
            CompressionKind::Zstd => Box::new(zstd::Decoder::with_buffer(compressed)?),
        })
    }
}

/// Reads concatenated gzip members. Like gzip, and unlike flate2's `MultiGzDecoder`, it ignores
/// padding after the last member.
struct MultiMemberGzipReader<R>(Option<GzDecoder<R>>);

impl<R: BufRead> Read for MultiMemberGzipReader<R> {
    fn read(&mut self, destination: &mut [u8]) -> io::Result<usize> {
        while let Some(member) = &mut self.0 {
            let len = member.read(destination)?;
            if len > 0 || destination.is_empty() {
                return Ok(len);
            }
            let has_next_member = member.get_mut().fill_buf()?.first() == Some(&GZIP_HEADER[0]);
            self.0 = self
                .0
                .take()
                .filter(|_| has_next_member)
                .map(|finished| GzDecoder::new(finished.into_inner()));
        }
        Ok(0)
    }
}

/// Calls `produce` for `0..count` in parallel batches, and passes the results to `consume` in index
/// order.
pub fn par_map_ordered<T: Send>(
    count: usize,
    produce: impl Fn(usize) -> Result<T> + Sync,
    mut consume: impl FnMut(T) -> Result<()>,
) -> Result<()> {
    let batch_size = 8 * rayon::current_num_threads();
    (0..count).step_by(batch_size).try_for_each(|first| {
        check_cancelled()?;
        let items = (first..count.min(first + batch_size)).into_par_iter().map(&produce);
        items.collect::<Result<Vec<T>>>()?.into_iter().try_for_each(&mut consume)
    })
}

/// The running checksums for a gzip trailer (CRC-32) and a zlib trailer (Adler-32).
struct Checksums {
    crc: Crc,
    /// The low and high 16-bit sums of Adler-32.
    adler: [u64; 2],
}

impl Checksums {
    fn compute(bytes: &[u8], compression: CompressionKind) -> Checksums {
        let mut crc = Crc::new();
        let mut adler = simd_adler32::Adler32::new();
        crc.update(bytes);
        adler.write(if compression == CompressionKind::Zlib { bytes } else { &[] });
        Checksums { crc, adler: [adler.finish() & 0xffff, adler.finish() >> 16].map(u64::from) }
    }

    fn append(&mut self, next: &Checksums) {
        const PRIME: u64 = 65521;
        let [a, b] = self.adler;
        let len = u64::from(next.crc.amount());
        let carry = a + PRIME - 1;
        self.adler =
            [carry + next.adler[0], b + next.adler[1] + len * carry].map(|sum| sum % PRIME);
        self.crc.combine(&next.crc);
    }
}

/// Writes `header` and then `voxels`, as one stream.
pub fn write_voxels(
    header: &[u8],
    voxels: OutputImage,
    compression: CompressionKind,
    destination: &mut dyn Write,
) -> Result<()> {
    let read_block =
        |index: usize| index.checked_sub(1).map_or(Ok(header.into()), |n| voxels.read_band(n));
    write_blocks(1 + voxels.band_count(), read_block, compression, destination)
}

/// Writes the blocks `0..count` uncompressed, as gzip or as zlib. The blocks are compressed in
/// parallel, flushed to a byte boundary and joined into one deflate stream, because some readers
/// accept only a single gzip member.
pub fn write_blocks<'a>(
    count: usize,
    read_block: impl Fn(usize) -> Result<Cow<'a, [u8]>> + Sync,
    compression: CompressionKind,
    destination: &mut dyn Write,
) -> Result<()> {
    if compression == CompressionKind::Uncompressed {
        return par_map_ordered(count, read_block, |bytes| Ok(destination.write_all(&bytes)?));
    }
    let compress = |index| {
        let bytes = read_block(index)?;
        let mut encoder = DeflateEncoder::new(vec![], DEFLATE_LEVEL);
        encoder.write_all(&bytes).and_then(|()| encoder.flush())?;
        Ok((std::mem::take(encoder.get_mut()), Checksums::compute(&bytes, compression)))
    };
    let mut total = Checksums::compute(&[], compression);
    let is_gzip = compression == CompressionKind::Gzip;
    destination.write_all(if is_gzip { &GZIP_HEADER } else { &ZLIB_HEADER })?;
    par_map_ordered(count, compress, |(bytes, checksums)| {
        total.append(&checksums);
        Ok(destination.write_all(&bytes)?)
    })?;
    let trailer = match is_gzip {
        true => [total.crc.sum(), total.crc.amount()].map(u32::to_le_bytes).concat(),
        false => ((total.adler[1] << 16 | total.adler[0]) as u32).to_be_bytes().into(),
    };
    Ok(destination.write_all(&[&FINAL_DEFLATE_BLOCK[..], &trailer].concat())?)
}

/// The voxel data file of a detached header.
pub struct DetachedData {
    pub file_name: String,
    pub byte_count: u64,
}

/// Writes `voxels` to a sibling file if `path` is a detached header, and otherwise returns `None`.
pub fn write_detached_data(
    path: &Path,
    voxels: OutputImage,
    compression: CompressionKind,
) -> Result<Option<DetachedData>> {
    let Some(data_path) = FileFormat::detached_data_path(path) else { return Ok(None) };
    write_atomically(&data_path, |file| {
        write_voxels(&[], voxels, compression, file)?;
        // Remove an existing header, so that it can never describe the new voxels.
        fs::remove_file(path)
            .or_else(|error| if path.exists() { Err(error.into()) } else { Ok(()) })
    })
    .with_path(&data_path)?;
    Ok(Some(DetachedData {
        file_name: data_path.file_name().unwrap_or_default().to_string_lossy().into(),
        byte_count: data_path.metadata()?.len(),
    }))
}

#[test]
fn parallel_compression_round_trips_through_single_member_decoders() {
    use crate::{image::LabelMap, io::ImageMetadata};
    let mut random = fastrand::Rng::with_seed(1);
    for size in [[1, 1, 1], [1, 1024, 1024], [3, 1100, 1001]] {
        let random_value = |(z, _, _)| if z == 0 { random.u8(..) } else { random.u8(..3) };
        let values = ndarray::Array3::from_shape_fn(size, random_value);
        let expected = [b"head", values.as_slice().unwrap()].concat();
        let metadata = &ImageMetadata::new_2d("a".as_ref(), size);
        let content = &LabelMap::U8(values);
        let [gzip, zlib] = [CompressionKind::Gzip, CompressionKind::Zlib].map(|compression| {
            let mut compressed = vec![];
            write_voxels(
                b"head",
                OutputImage { metadata, content, class_names: &[], is_for_nnunet: false },
                compression,
                &mut compressed,
            )
            .unwrap();
            compressed
        });
        for reader in
            [&mut GzDecoder::new(&gzip[..]) as &mut dyn Read, &mut ZlibDecoder::new(&zlib[..])]
        {
            let mut decompressed = vec![];
            reader.read_to_end(&mut decompressed).unwrap();
            assert!(decompressed == expected, "{size:?}");
        }
    }
}
