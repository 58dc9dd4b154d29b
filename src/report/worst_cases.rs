//! Renders figures of the cases with the lowest Dice, for the HTML report.
//!
//! A case is rendered while its label maps are in memory, and is evicted when worse cases arrive.

use std::{
    array,
    io::Cursor,
    ops::Range,
    sync::{Mutex, MutexGuard},
};

use base64::{Engine, prelude::BASE64_STANDARD};
use image::{
    Pixel, RgbImage,
    codecs::{
        jpeg::JpegEncoder,
        png::{CompressionType, FilterType, PngEncoder},
    },
};
use ndarray::{Array2, Zip};
use serde::{Deserialize, Serialize};

use super::overlay::{
    SliceIndex, SliceView, ViewPlane, concat_horizontal, count_differences, draw_labels,
};
use crate::{
    error::Result,
    image::{LabelMap, Source},
    io::{Color, ImageMetadata, label_color},
    metrics::CaseScores,
    system::thread_pool::lock_ignoring_poison,
};

const MAX_CASE_COUNT: usize = 6;
/// The number of pixels along a panel's longer side.
const PANEL_PIXELS: usize = 360;
/// The colors of false negatives, false positives and voxels with the wrong foreground class. They
/// are saturated colors that no class uses, and differ in brightness as well as in hue.
pub const ERROR_COLORS: [Color; 3] = [[0, 0, 255], [255, 255, 0], [255, 0, 255]];

#[derive(Clone, Serialize, Deserialize)]
pub struct Figure {
    caption: String,
    /// The ground truth, prediction and error panels, as one encoded image.
    #[serde(rename = "source")]
    data_url: String,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct CaseFigures {
    pub name: String,
    /// The mean Dice over the foreground classes in either map, regardless of the convention.
    pub dice: f64,
    #[serde(rename = "pictures")]
    pub figures: Vec<Figure>,
    /// The error message, if the requested image could not be shown behind the labels.
    #[serde(rename = "fault")]
    pub image_error: Option<String>,
}

/// The figures of the worst cases so far, in ascending order of Dice.
#[derive(Default)]
pub struct WorstCases(Mutex<Vec<CaseFigures>>);

/// Returns (class ID, Dice) for each foreground class that occurs in either map.
pub fn compute_dice_by_class(case: &CaseScores) -> Vec<(u16, f64)> {
    (case.by_class.range(1..))
        .filter(|(_, scores)| !scores.counts.is_absent())
        .map(|(class, scores)| (*class, scores.counts.dice_terms().value()))
        .collect()
}

fn compute_mean_dice(case: &CaseScores) -> f64 {
    let dice_by_class = compute_dice_by_class(case);
    dice_by_class.iter().map(|(_, dice)| dice).sum::<f64>() / dice_by_class.len() as f64
}

impl WorstCases {
    pub fn lock_cases(&self) -> MutexGuard<'_, Vec<CaseFigures>> {
        lock_ignoring_poison(&self.0)
    }

    /// Returns the names of the worst of `cases` that have no figures yet.
    pub fn find_missing<'a>(&self, cases: &'a [CaseScores]) -> Vec<&'a str> {
        let ranked = cases.iter().map(|case| (compute_mean_dice(case), case.name.as_str()));
        let mut ranked: Vec<_> = ranked.filter(|(dice, _)| *dice < 1.0).collect();
        ranked.sort_by(|a, b| a.0.total_cmp(&b.0).then(a.1.cmp(b.1)));
        let entries = self.lock_cases();
        let worst = ranked.into_iter().take(MAX_CASE_COUNT).map(|(_, name)| name);
        worst.filter(|name| entries.iter().all(|entry| entry.name != *name)).collect()
    }

    /// Reuses `entries` from an earlier report, for the worst cases that have no figures yet and
    /// whose mean Dice is unchanged.
    pub fn restore(&self, entries: Vec<CaseFigures>, cases: &[CaseScores]) {
        let missing = self.find_missing(cases);
        for entry in entries.into_iter().filter(|entry| missing.contains(&entry.name.as_str())) {
            if cases
                .iter()
                .any(|case| case.name == entry.name && compute_mean_dice(case) == entry.dice)
            {
                self.insert(entry);
            }
        }
    }

    /// Whether the case is among the worst so far.
    pub fn is_among_worst(&self, case: &CaseScores) -> bool {
        let dice = compute_mean_dice(case);
        let is_worse = |last: &CaseFigures| (dice, &case.name) < (last.dice, &last.name);
        dice < 1.0 && self.lock_cases().get(MAX_CASE_COUNT - 1).is_none_or(is_worse)
    }

    /// Renders `maps`, the scored prediction and ground truth, over `image` if there is one. If
    /// `image` is an error, its message is shown in the report.
    pub fn render_case(
        &self,
        case: &CaseScores,
        metadata: &ImageMetadata,
        maps: [&LabelMap; 2],
        image: Result<Option<&dyn Source>>,
    ) -> Result<()> {
        let image_error = image.as_ref().err().map(ToString::to_string);
        let image = image.unwrap_or(None);
        let counts = count_differences(maps[0], Some(maps[1]));
        let mut figures = vec![];
        for plane in ViewPlane::list_planes(metadata) {
            let slice = plane.find_max_count_slice(&counts);
            for FigureRegion { region, caption } in select_regions(plane, slice, maps) {
                let max_length = plane.physical_size(&region).into_iter().fold(0.0, f64::max);
                let scale = PANEL_PIXELS as f64 / max_length;
                let view = SliceView::new(plane, slice.in_view, region, scale);
                let data_url =
                    encode_data_url(&render_comparison(&view, maps, image)?, image.is_some())?;
                figures.push(Figure { caption, data_url });
            }
        }
        self.insert(CaseFigures {
            name: case.name.clone(),
            dice: compute_mean_dice(case),
            figures,
            image_error,
        });
        Ok(())
    }

    /// Adds or replaces a case's figures, and keeps only the `MAX_CASE_COUNT` worst cases.
    fn insert(&self, entry: CaseFigures) {
        let mut entries = self.lock_cases();
        entries.retain(|other| other.name != entry.name);
        entries.push(entry);
        entries.sort_by(|a, b| a.dice.total_cmp(&b.dice).then_with(|| a.name.cmp(&b.name)));
        entries.truncate(MAX_CASE_COUNT);
    }
}

/// The part of a slice that one figure shows.
struct FigureRegion {
    /// The ranges of rows and of columns.
    region: [Range<usize>; 2],
    caption: String,
}

/// Selects the regions to show. For a volume, it is the bounding box of the slice's labels, with a
/// margin. For a 2D image, it is the full image and, if that is strongly downscaled, the tile with
/// the most errors at full resolution.
fn select_regions(plane: ViewPlane, slice: SliceIndex, maps: [&LabelMap; 2]) -> Vec<FigureRegion> {
    let sizes = [plane.size[1], plane.size[2]];
    let max_length = plane.physical_size(&plane.full_region()).into_iter().fold(0.0, f64::max);
    let scale = 2.0 * PANEL_PIXELS as f64 / max_length;
    let overview = SliceView::new(plane, slice.in_view, plane.full_region(), scale);
    let [predicted, ground_truth] = maps.map(|map| overview.sample_labels(map));
    let to_slice_position = |(y, x): (usize, usize)| {
        [y * sizes[0] / ground_truth.nrows(), x * sizes[1] / ground_truth.ncols()]
    };
    let label_pairs = || {
        predicted
            .indexed_iter()
            .zip(&ground_truth)
            .map(|((position, a), b)| (to_slice_position(position), *a, *b))
    };
    if !plane.name.is_empty() {
        let compute_labeled_range = |n: usize| {
            let labeled_positions =
                || label_pairs().filter(|(_, a, b)| a | b > 0).map(|(position, ..)| position[n]);
            let margin = sizes[n].div_ceil(8);
            let low = labeled_positions().min();
            let high = labeled_positions().max();
            low.unwrap_or(0).saturating_sub(margin)
                ..high.map_or(sizes[n], |high| sizes[n].min(high + 1 + margin))
        };
        let caption = format!("{} slice {}", plane.name, slice.in_file);
        return vec![FigureRegion { region: array::from_fn(compute_labeled_range), caption }];
    }
    let mut regions =
        vec![FigureRegion { region: plane.full_region(), caption: "full image".into() }];
    if max_length > 1.5 * PANEL_PIXELS as f64 {
        let mut error_counts = Array2::<u32>::zeros(sizes.map(|size| size.div_ceil(PANEL_PIXELS)));
        label_pairs().for_each(|(position, a, b)| {
            error_counts[position.map(|index| index / PANEL_PIXELS)] += u32::from(a != b)
        });
        let worst_tile: [usize; 2] = error_counts
            .indexed_iter()
            .max_by_key(|&(_, count)| count)
            .map_or((0, 0), |(tile, _)| tile)
            .into();
        let [y, x] = array::from_fn(|n| {
            (worst_tile[n] * PANEL_PIXELS).min(sizes[n].saturating_sub(PANEL_PIXELS))
        });
        let region = [y..sizes[0].min(y + PANEL_PIXELS), x..sizes[1].min(x + PANEL_PIXELS)];
        regions.push(FigureRegion { region, caption: format!("detail from column {x}, row {y}") });
    }
    regions
}

/// Renders the ground truth, the prediction and their errors side by side.
fn render_comparison(
    view: &SliceView,
    maps: [&LabelMap; 2],
    image: Option<&dyn Source>,
) -> Result<RgbImage> {
    let [predicted, ground_truth] = maps.map(|map| view.sample_labels(map));
    let background = view.render_background(image, &(&predicted | &ground_truth))?;
    let opacity = if image.is_some() { 0.3 } else { 0.6 };
    // Kinds 1 to 3 index `ERROR_COLORS`. Kind 4 is correct foreground, gray if there is no image.
    let classify_error = |&predicted: &u16, &ground_truth: &u16| match (predicted, ground_truth) {
        _ if predicted == ground_truth => 4 * u16::from(ground_truth > 0 && image.is_none()),
        (0, _) => 1,
        (_, 0) => 2,
        _ => 3,
    };
    let errors = Zip::from(&predicted).and(&ground_truth).map_collect(classify_error);
    // The error panel's background is grayscale, so that the error colors stand out on any image.
    let mut grayscale = background.clone();
    grayscale.pixels_mut().for_each(|pixel| pixel.0 = [pixel.to_luma().0[0] / 4 * 3; 3]);
    let get_error_color =
        |kind: u16| ERROR_COLORS.get(usize::from(kind) - 1).copied().unwrap_or([80; 3]);
    Ok(concat_horizontal(&[
        draw_labels(&background, &ground_truth, opacity, label_color),
        draw_labels(&background, &predicted, opacity, label_color),
        draw_labels(&grayscale, &errors, 0.75, get_error_color),
    ]))
}

/// Encodes as JPEG if the figure shows an image, whose noise would make a PNG five times as large.
fn encode_data_url(figure: &RgbImage, has_image: bool) -> Result<String> {
    let mut file = Cursor::new(vec![]);
    let (format, result) = match has_image {
        true => ("jpeg", figure.write_with_encoder(JpegEncoder::new_with_quality(&mut file, 80))),
        false => (
            "png",
            figure.write_with_encoder(PngEncoder::new_with_quality(
                &mut file,
                CompressionType::Level(6),
                FilterType::NoFilter,
            )),
        ),
    };
    result.map_err(std::io::Error::other)?;
    Ok(format!("data:image/{format};base64,{}", BASE64_STANDARD.encode(file.into_inner())))
}
