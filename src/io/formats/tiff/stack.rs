//! Maps TIFF pages to channels and slices, using the OME, ImageJ or tifffile description.

use std::collections::{HashMap, HashSet};

use super::page::TiffPage;
use crate::{
    error::{Result, ensure, error},
    geometry::{Spacing, checked_product, convert_lengths},
    image::voxel_buffer::corrupt_file_error,
    io::formats::{ReadMode, corruption::ensure_intact},
};

const MAX_PLANES: usize = 1 << 20;
/// The OME image name that marks a file written by slabwise with one mask per class.
pub const MASKS_NAME: &str = "slabwise masks";
const MULTIPLE_IMAGES_MESSAGE: &str =
    "the TIFF file contains several images; save each image as a separate file";

#[derive(Default)]
pub struct PageStack {
    /// The name (`Z`, `C` or `T`) and size of each axis that indexes the planes, slowest-varying
    /// first. It is empty if the file does not specify them.
    axes: Vec<(char, usize)>,
    /// The page of each plane.
    planes: Vec<TiffPage>,
    /// The (z, y, x) spacing and its unit.
    pub spacing: Option<Spacing<3>>,
    /// The height and width of a pixel, which a file may state without a slice spacing.
    pub pixel_size: Option<Spacing<2>>,
    /// Whether the description is tifffile's, and names no axes.
    is_unnamed_array: bool,
    /// Whether the channel axis is known to be one, rather than a writer's default name.
    has_certain_channels: bool,
    /// ImageJ's name for the unit, if the file is ImageJ's.
    pub imagej_unit: Option<String>,
    /// Whether a palette only affects how the intensities are displayed.
    pub palette_is_display_only: bool,
}

fn count_planes(axes: &[(char, usize)]) -> Result<usize> {
    let count =
        checked_product(axes.iter().map(|(_, size)| *size), MAX_PLANES).filter(|count| *count > 0);
    count.ok_or_else(|| {
        error!(
            LimitExceeded,
            "the TIFF description declares no planes, or more than the limit of {MAX_PLANES}; \
             save the image again"
        )
    })
}

impl PageStack {
    /// `resolution` is in pixels per unit of length, along y and x. `file_size` is in bytes.
    pub fn new(
        pages: &[TiffPage],
        description: &str,
        resolution: [f64; 2],
        file_size: u64,
    ) -> Result<PageStack> {
        let first = pages.iter().find(|page| !page.is_auxiliary).unwrap_or(&pages[0]);
        let has_same_format = |page: &&TiffPage| {
            page.format == first.format && page.is_auxiliary == first.is_auxiliary
        };
        let planes: Vec<TiffPage> = pages.iter().filter(has_same_format).copied().collect();
        let area = |page: &TiffPage| page.format.height * page.format.width;
        ensure!(
            pages.iter().all(|page| page.is_auxiliary || area(page) <= area(first)),
            Unsupported,
            "{MULTIPLE_IMAGES_MESSAGE}"
        );
        let mut stack = match description {
            text if text.contains("<OME") || text.contains(":OME ") => parse_ome(text, pages)?,
            text if text.starts_with("ImageJ=") => parse_imagej(text, planes, resolution)?,
            text => PageStack {
                axes: parse_tifffile_axes(text, &planes),
                planes,
                is_unnamed_array: text.starts_with("{\"shape\"") && !text.contains("\"axes\""),
                ..PageStack::default()
            },
        };
        // For files over 4 GiB, ImageJ writes an IFD only for the first plane. The pixels of the
        // other planes follow it contiguously.
        if let ([TiffPage { contiguous_offset: Some(start), format, .. }], planes) =
            (&stack.planes[..], count_planes(&stack.axes)?)
        {
            let start = *start;
            let plane_bytes =
                (format.height * format.width * format.samples_per_pixel * format.bits_per_sample
                    / 8) as u64;
            let stored_count = planes.min(((file_size - start) / plane_bytes) as usize) as u64;
            let plane = |index| stack.planes[0].with_contiguous_offset(start + index * plane_bytes);
            stack.planes = (0..stored_count).map(plane).collect();
        }
        let actual_count = stack.planes.len();
        let declared_count = count_planes(&stack.axes)?;
        ensure_intact(
            stack.axes.is_empty() || actual_count >= declared_count,
            format_args!(
                "the file has {actual_count} of the {declared_count} planes that its description \
                 declares"
            ),
        )?;
        Ok(stack)
    }

    pub fn first_page(&self) -> &TiffPage {
        &self.planes[0]
    }

    /// Whether it is one page with separate sample planes, from an array with unnamed axes.
    pub fn is_planar_array(&self) -> bool {
        self.is_unnamed_array && self.planes.len() == 1 && self.first_page().chunk_layout.is_planar
    }

    /// Returns the pages indexed by channel and then by depth. Time points become channels, or
    /// slices if time is the only axis. Planes without a named axis are channels only for a 2D
    /// model with that channel count.
    pub fn into_channel_planes(mut self, mode: ReadMode) -> Vec<Vec<TiffPage>> {
        if self.axes.is_empty() {
            let len = self.planes.len();
            let channel_count = len * self.first_page().format.samples_per_pixel;
            let are_channels = mode.get_rank() == Some(2)
                && mode.get_channel_count().is_none_or(|count| count == channel_count);
            self.axes.push((if are_channels { 'C' } else { 'Z' }, len));
        }
        self.axes.retain(|(_, size)| *size > 1);
        let expects_slices = match mode {
            ReadMode::ModelInput { channels, rank, .. } => (channels, rank) == (1, 3),
            ReadMode::Labels { rank } => rank != Some(2) && !self.has_certain_channels,
            ReadMode::Inspect => false,
        };
        match &mut self.axes[..] {
            [(name @ 'T', _)] => *name = 'Z',
            // By default, tifffile labels the slices of a volume as channels.
            [(name @ 'C', 5..)] if expects_slices => *name = 'Z',
            _ => {}
        }
        let mut groups = vec![vec![0]];
        for (name, len) in self.axes {
            let select_index = |planes: &[usize], index| {
                planes.iter().map(|plane| plane * len + index).collect::<Vec<_>>()
            };
            groups = match name {
                'Z' => groups
                    .iter()
                    .map(|group| {
                        group.iter().flat_map(|plane| plane * len..(plane + 1) * len).collect()
                    })
                    .collect(),
                _ => groups
                    .iter()
                    .flat_map(|group| (0..len).map(move |index| select_index(group, index)))
                    .collect(),
            };
        }
        groups
            .into_iter()
            .map(|group| group.into_iter().map(|index| self.planes[index]).collect())
            .collect()
    }
}

/// Returns the non-image axes of an array saved by tifffile, if it has several or names them.
fn parse_tifffile_axes(description: &str, planes: &[TiffPage]) -> Vec<(char, usize)> {
    #[derive(serde::Deserialize)]
    struct TifffileDescription {
        shape: Vec<usize>,
        axes: Option<String>,
        /// Whether only the first plane has a page.
        #[serde(default)]
        truncated: bool,
    }
    let Ok(TifffileDescription { shape, axes, truncated }) = serde_json::from_str(description)
    else {
        return vec![];
    };
    let covers_all_planes =
        |rank: &usize| checked_product(shape[..*rank].to_vec(), MAX_PLANES) == Some(planes.len());
    let rank = match truncated {
        true => shape.len().saturating_sub(2 + usize::from(planes[0].format.samples_per_pixel > 1)),
        false => (0..shape.len().saturating_sub(1)).find(covers_all_planes).unwrap_or(0),
    };
    let get_axis_name = |axis: usize| match axes.as_ref().and_then(|names| names.chars().nth(axis))
    {
        Some(name @ ('Z' | 'T' | 'C')) => name,
        Some('S') => 'C',
        _ if axis + 1 == rank => 'Z',
        _ => 'C',
    };
    (0..rank)
        .filter(|_| rank > 1 || axes.is_some() || truncated)
        .map(|axis| (get_axis_name(axis), shape[axis]))
        .collect()
}

fn parse_imagej(
    description: &str,
    planes: Vec<TiffPage>,
    resolution: [f64; 2],
) -> Result<PageStack> {
    let keys: HashMap<&str, &str> =
        description.lines().filter_map(|line| line.split_once('=')).collect();
    let get_count = |key| keys.get(key).and_then(|text| text.trim().parse().ok()).unwrap_or(1);
    let mut axes =
        vec![('T', get_count("frames")), ('Z', get_count("slices")), ('C', get_count("channels"))];
    // The channels of an RGB image are its samples.
    if planes[0].format.samples_per_pixel > 1
        && count_planes(&axes)? > planes.len().max(get_count("images"))
    {
        axes.pop();
    }
    if count_planes(&axes)? == 1 {
        axes = vec![('Z', get_count("images").max(planes.len()))];
    }
    let unit = keys.get("unit").map_or("", |text| text.trim());
    let get_unit = |axis| keys.get(axis).map_or(unit, |text| text.trim());
    let depth = keys.get("spacing").and_then(|text| text.trim().parse().ok()).unwrap_or(1.0f64);
    let steps = [depth.abs(), 1.0 / resolution[0], 1.0 / resolution[1]];
    let spacing = convert_lengths([
        (steps[0], get_unit("zunit")),
        (steps[1], get_unit("yunit")),
        (steps[2], unit),
    ]);
    let pixel_size = convert_lengths([(steps[1], get_unit("yunit")), (steps[2], unit)]);
    Ok(PageStack {
        axes,
        planes,
        spacing,
        pixel_size,
        imagej_unit: Some(unit.into()),
        palette_is_display_only: true,
        ..PageStack::default()
    })
}

fn parse_ome(description: &str, pages: &[TiffPage]) -> Result<PageStack> {
    let xml_error = |detail: &dyn std::fmt::Display| {
        corrupt_file_error(format!("the OME-XML is invalid: {detail}"))
    };
    let document =
        roxmltree::Document::parse(description.trim()).map_err(|error| xml_error(&error))?;
    let mut images = document.descendants().filter(|node| node.tag_name().name() == "Pixels");
    const MULTI_FILE_MESSAGE: &str = "the file is one of several files of an OME-TIFF, which is \
        not supported; save the image as one file, or as OME-Zarr";
    let pixels = images.next().ok_or_else(|| error!(Unsupported, "{MULTI_FILE_MESSAGE}"))?;
    let parse_attribute = |node: roxmltree::Node, name: &str| {
        node.attribute(name).and_then(|text| text.parse::<usize>().ok())
    };
    // Whole-slide files also contain small overview and label images, which are ignored.
    let width = |image| parse_attribute(image, "SizeX").unwrap_or(0);
    ensure!(
        images.all(|other| width(other) <= width(pixels) / 4),
        Unsupported,
        "{MULTIPLE_IMAGES_MESSAGE}"
    );

    let order = pixels.attribute("DimensionOrder").unwrap_or("XYZCT").chars().rev();
    let axis = |name| {
        let samples = if name == 'C' { pages[0].format.samples_per_pixel } else { 1 };
        (name, parse_attribute(pixels, &format!("Size{name}")).unwrap_or(1).div_ceil(samples))
    };
    let axes: Vec<(char, usize)> =
        order.filter(|name| "ZCT".contains(*name)).take(3).map(axis).collect();
    let mut planes: Vec<Option<&TiffPage>> =
        (0..count_planes(&axes)?).map(|index| pages.get(index)).collect();
    let mut assigned_count = 0;
    let mut file_ids = HashSet::new();
    for tiff_data in pixels.children().filter(|node| node.tag_name().name() == "TiffData") {
        // Each element names the file of its planes, and the root may name this file.
        let file_id =
            tiff_data.first_element_child().and_then(|id| id.text().or(id.attribute("FileName")));
        file_ids.extend(
            file_id.map(str::trim).into_iter().chain(document.root_element().attribute("UUID")),
        );
        ensure!(file_ids.len() <= 1, Unsupported, "{MULTI_FILE_MESSAGE}");
        let get_first_index = |name: &char| {
            parse_attribute(tiff_data, &format!("First{name}")).unwrap_or(0).min(MAX_PLANES)
        };
        let first = axes.iter().fold(0, |index, (name, len)| index * len + get_first_index(name));
        let page = parse_attribute(tiff_data, "IFD");
        let len =
            parse_attribute(tiff_data, "PlaneCount").or(page.map(|_| 1)).unwrap_or(pages.len());
        for (offset, plane) in planes.iter_mut().skip(first).take(len).enumerate() {
            *plane = page.unwrap_or(0).checked_add(offset).and_then(|index| pages.get(index));
            assigned_count += 1;
        }
        if assigned_count > planes.len() {
            return Err(xml_error(&"a plane has several pages"));
        }
    }
    let planes: Vec<TiffPage> = planes.into_iter().map_while(|page| page.copied()).collect();
    if planes.iter().any(|page| page.format != planes[0].format) {
        return Err(xml_error(&"planes differ in size or type"));
    }
    let get_physical_size = |name| {
        let key = format!("PhysicalSize{name}");
        let size = pixels.attribute(&*key).and_then(|text| text.parse().ok()).unwrap_or(f64::NAN);
        (size, pixels.attribute(&*format!("{key}Unit")).unwrap_or("µm"))
    };
    Ok(PageStack {
        axes,
        planes,
        spacing: convert_lengths(['Z', 'Y', 'X'].map(get_physical_size)),
        pixel_size: convert_lengths(['Y', 'X'].map(get_physical_size)),
        has_certain_channels: pixels.parent().and_then(|image| image.attribute("Name"))
            == Some(MASKS_NAME),
        palette_is_display_only: true,
        ..PageStack::default()
    })
}
