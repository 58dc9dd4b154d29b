//! Converts the channels of 2D images: palettes, alpha, and gray that is stored as RGB.

use ndarray::{Array4, Axis, s};
use num_traits::{AsPrimitive, Bounded};

use super::{Color, chunks::ChunkReader};
use crate::{
    error::{Result, ensure},
    image::{
        SampleType,
        voxel_buffer::{TypedArray, VoxelBuffer, with_values},
    },
};

/// The meaning of an image's channels.
pub enum ColorModel {
    /// Independent measurements, such as spectral bands, which are never converted.
    Raw,
    /// Gray or RGB, followed by alpha if the channel count is even.
    GrayOrRgb,
    /// One channel of indices into this palette.
    Indexed(Vec<Color>),
}

/// Converts a 2D image to the `expected` channel count, if no information is lost. A palette is
/// always expanded to RGB.
///
/// `color_error` is the message for a color image that would have to become gray.
pub fn convert_channels(
    chunks: ChunkReader,
    color_model: ColorModel,
    expected: Option<usize>,
    color_error: &'static str,
) -> ChunkReader {
    let chunks = match color_model {
        ColorModel::Raw => return chunks,
        ColorModel::GrayOrRgb => chunks,
        ColorModel::Indexed(palette) => {
            let mut chunks =
                chunks.map_chunks(3, move |block| Ok(expand_palette(&block, &palette)));
            chunks.sample_type = SampleType::U8;
            chunks
        }
    };
    let channels = chunks.shape[0];
    let Some(expected) = expected.filter(|&expected| expected != channels) else { return chunks };
    let color_count = channels - usize::from(channels.is_multiple_of(2));
    let target = if matches!(expected, 1 | 3) { expected } else { color_count };
    chunks.map_chunks(target, move |VoxelBuffer { values, scaling }| {
        let block =
            with_values!(values, pixels => convert_pixels(pixels, target, color_error)?.into());
        Ok(VoxelBuffer { scaling, ..block })
    })
}

/// Like [`convert_channels`], for an image whose alpha channel is kept as the last channel.
pub fn convert_channels_with_alpha(
    chunks: ChunkReader,
    expected: Option<usize>,
    color_error: &'static str,
) -> ChunkReader {
    let color_count = chunks.shape[0] - 1;
    let Some(target @ (1 | 3)) = expected.filter(|&count| count != color_count) else {
        return chunks;
    };
    chunks.map_chunks(target + 1, move |VoxelBuffer { values, scaling }| {
        let block = with_values!(values, pixels => {
            let colors = convert_pixels(pixels.slice(s![..-1, .., .., ..]).to_owned(), target, color_error)?;
            let alpha = pixels.slice(s![-1.., .., .., ..]);
            ndarray::concatenate(Axis(0), &[colors.view(), alpha]).expect("the sizes are equal").into()
        });
        Ok(VoxelBuffer { scaling, ..block })
    })
}

fn expand_palette(indices: &VoxelBuffer, palette: &[Color]) -> VoxelBuffer {
    with_values!(&indices.values, indices => {
        let (_, depth, height, width) = indices.dim();
        let sample = |(channel, z, y, x): (usize, _, _, _)| {
            let index: usize = indices[[0, z, y, x]].as_();
            palette.get(index).or(palette.last()).map_or(0, |color| color[channel])
        };
        Array4::from_shape_fn((3, depth, height, width), sample).into()
    })
}

fn convert_pixels<T>(mut pixels: Array4<T>, expected: usize, color_error: &str) -> Result<Array4<T>>
where
    T: AsPrimitive<f32> + Bounded + PartialEq,
{
    let (channels, depth, height, width) = pixels.dim();
    if channels.is_multiple_of(2) {
        // A float alpha is opaque if it is at least 1.
        let opaque_alpha = if size_of::<T>() == 4 { 1.0 } else { T::max_value().as_() };
        ensure!(
            pixels
                .index_axis(Axis(0), channels - 1)
                .iter()
                .all(|alpha| alpha.as_() >= opaque_alpha),
            Invalid,
            "the image has transparent pixels, whose values are ambiguous; flatten it onto a background"
        );
        pixels.slice_collapse(s![..-1, .., .., ..]);
    }
    if pixels.len_of(Axis(0)) == expected {
        return Ok(pixels);
    }
    let gray = pixels.index_axis(Axis(0), 0);
    ensure!(pixels.outer_iter().skip(1).all(|color| color == gray), Invalid, "{color_error}");
    Ok(gray.broadcast((expected, depth, height, width)).expect("only an axis is added").to_owned())
}

/// Converts 8-bit YCbCr, as JPEG defines it, to RGB in place.
pub fn ycbcr_to_rgb(block: &mut VoxelBuffer) {
    let TypedArray::U8(pixels) = &mut block.values else { return };
    let mut channels = pixels.outer_iter_mut();
    let (Some(a), Some(b), Some(c)) = (channels.next(), channels.next(), channels.next()) else {
        return;
    };
    ndarray::Zip::from(a).and(b).and(c).for_each(|a, b, c| {
        let (luma, blue, red) = (f32::from(*a) + 0.5, f32::from(*b) - 128.0, f32::from(*c) - 128.0);
        let shifts = [1.402 * red, -0.344_136 * blue - 0.714_136 * red, 1.772 * blue];
        [*a, *b, *c] = shifts.map(|shift| (luma + shift) as u8);
    });
}
