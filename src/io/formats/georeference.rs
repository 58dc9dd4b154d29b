//! Reads and writes the georeference of a 2D image: GeoTIFF tags, a world file or GDAL's
//! `.aux.xml`.

use std::{
    fmt, fs,
    io::Write,
    path::{Path, PathBuf},
};

use crate::{
    error::{PathContext, Result, error, join_display},
    system::filesystem::{append_suffix, write_atomically},
};

/// The distance in pixels by which two georeferences may differ.
const TOLERANCE_PIXELS: f64 = 0.05;
const MAX_SIDECAR_BYTES: u64 = 64 << 20;

const RASTER_TYPE_KEY: u16 = 1025;
const PIXEL_IS_POINT: u16 = 2;
/// The keys of a projected and of a geographic coordinate system.
const CRS_KEYS: [u16; 2] = [3072, 2048];
const USER_DEFINED_CRS: u16 = 32767;

#[derive(Clone, Debug)]
pub struct Georeference {
    /// In GDAL's order: x of the outer corner, x per column, x per row, and the same for y.
    transform: [f64; 6],
    /// `EPSG:` and a code, or well-known text.
    crs: Option<String>,
    /// Whether it comes from TIFF tags, which a TIFF label map copies.
    pub is_embedded: bool,
}

/// The values of a TIFF's georeferencing tags. A missing tag is empty.
pub struct GeoTiffTags {
    pub pixel_scale: Vec<f64>,
    pub tie_points: Vec<f64>,
    pub transformation: Vec<f64>,
    pub key_directory: Vec<u16>,
}

/// The conventional world file of an image, such as `a.tfw` for `a.tif`.
fn get_world_file_path(image: &Path) -> PathBuf {
    let extension = image.extension().unwrap_or_default().to_string_lossy().to_lowercase();
    let letters = [extension.chars().next(), extension.chars().last(), Some('w')];
    image.with_extension(letters.into_iter().flatten().collect::<String>())
}

fn read_sidecar(path: &Path) -> Result<Option<String>> {
    let is_present = path
        .metadata()
        .is_ok_and(|metadata| metadata.is_file() && metadata.len() <= MAX_SIDECAR_BYTES);
    is_present.then(|| fs::read_to_string(path).with_path(path)).transpose()
}

fn parse_coefficients(text: &str, path: &Path) -> Result<[f64; 6]> {
    let words = text.trim_start_matches('\u{feff}').split_whitespace();
    // Some programs write world files with decimal commas.
    let numbers: Option<Vec<f64>> =
        words.map(|word| word.trim_suffix(',').replace(',', ".").parse().ok()).collect();
    let coefficients = numbers.and_then(|numbers| numbers.first_chunk().copied());
    coefficients
        .ok_or_else(|| {
            error!(
                CorruptFile,
                "the file is not a valid georeference: expected six numbers; correct or remove it"
            )
        })
        .with_path(path)
}

impl Georeference {
    /// Returns `None` unless the tags give an affine transformation.
    pub fn from_geotiff(tags: &GeoTiffTags) -> Option<Georeference> {
        let mut transform =
            match (&tags.transformation[..], &tags.tie_points[..], &tags.pixel_scale[..]) {
                ([a, b, _, x, d, e, _, y, ..], ..) => [*x, *a, *b, *y, *d, *e],
                (_, [column, row, _, x, y, ..], [width, height, ..]) => {
                    [x - column * width, *width, 0.0, y + row * height, 0.0, -height]
                }
                _ => return None,
            };
        // After a header, each key has its identifier, location, count and value.
        let keys = tags.key_directory.as_chunks::<4>().0.get(1..).unwrap_or_default();
        let get_key =
            |identifier| keys.iter().find(|key| key[..2] == [identifier, 0]).map(|key| key[3]);
        if get_key(RASTER_TYPE_KEY) == Some(PIXEL_IS_POINT) {
            transform[0] -= (transform[1] + transform[2]) / 2.0;
            transform[3] -= (transform[4] + transform[5]) / 2.0;
        }
        let code = CRS_KEYS.into_iter().find_map(get_key).filter(|code| *code != USER_DEFINED_CRS);
        Some(Georeference {
            transform,
            crs: code.map(|code| format!("EPSG:{code}")),
            is_embedded: true,
        })
    }

    /// Reads the sidecars of `image`, and appends those that exist to `files`.
    pub fn from_sidecars(image: &Path, files: &mut Vec<PathBuf>) -> Result<Option<Georeference>> {
        let mut read_first = |candidates: &[PathBuf]| {
            for path in candidates {
                if let Some(text) = read_sidecar(path)? {
                    files.push(path.clone());
                    return Ok(Some((text, path.clone())));
                }
            }
            Ok::<_, crate::Error>(None)
        };
        let mut transform = None;
        let mut crs = None;
        if let Some((text, path)) = read_first(&[append_suffix(image, ".aux.xml")])? {
            let document = roxmltree::Document::parse(&text)
                .map_err(|error| {
                    error!(
                        CorruptFile,
                        source = error,
                        "the file is not valid XML ({error}); correct or remove it"
                    )
                })
                .with_path(&path)?;
            let get_text = |name| {
                document.root_element().children().find(|node| node.has_tag_name(name))?.text()
            };
            transform = get_text("GeoTransform")
                .map(|text| parse_coefficients(&text.replace(',', " "), &path))
                .transpose()?;
            crs = get_text("SRS").map(String::from);
        }
        let world_file = get_world_file_path(image);
        let uppercase = world_file
            .with_extension(world_file.extension().unwrap_or_default().to_ascii_uppercase());
        let candidates =
            [world_file, uppercase, append_suffix(image, "w"), image.with_extension("wld")];
        if transform.is_none()
            && let Some((text, path)) = read_first(&candidates)?
        {
            // A world file stores the center of the first pixel, not its corner.
            let [a, d, b, e, x, y] = parse_coefficients(&text, &path)?;
            transform = Some([x - (a + b) / 2.0, a, b, y - (d + e) / 2.0, d, e]);
        }
        let Some(transform) = transform else { return Ok(None) };
        if crs.is_none() {
            crs = read_first(&[image.with_extension("prj")])?.map(|(text, _)| text);
        }
        Ok(Some(Georeference { transform, crs, is_embedded: false }))
    }

    /// The world file and the `.aux.xml` of `image`.
    pub fn get_sidecar_paths(image: &Path) -> [PathBuf; 2] {
        [get_world_file_path(image), append_suffix(image, ".aux.xml")]
    }

    /// Writes the world file of `image` and, if the coordinate system is known, its `.aux.xml`.
    pub fn write_sidecars(&self, image: &Path) -> Result<()> {
        let [_, a, b, _, d, e] = self.transform;
        let [x, y] = self.pixel_to_world([0.5, 0.5]);
        let [world_file, auxiliary_file] = Georeference::get_sidecar_paths(image);
        write_atomically(&world_file, |file| {
            Ok(writeln!(file, "{}", join_display([a, d, b, e, x, y], "\n"))?)
        })?;
        let Some(crs) = &self.crs else { return Ok(()) };
        let crs = crs.trim().replace('&', "&amp;").replace('<', "&lt;");
        write_atomically(&auxiliary_file, |file| {
            Ok(writeln!(file, "<PAMDataset><SRS>{crs}</SRS></PAMDataset>")?)
        })
    }

    fn pixel_to_world(&self, [column, row]: [f64; 2]) -> [f64; 2] {
        let [x, a, b, y, d, e] = self.transform;
        [x + a * column + b * row, y + d * column + e * row]
    }

    fn get_epsg_code(&self) -> Option<&str> {
        self.crs.as_ref()?.strip_prefix("EPSG:")
    }

    /// Whether both georeferences map an image of `height`×`width` pixels to the same position.
    pub fn matches(&self, other: &Georeference, height: usize, width: usize) -> bool {
        let [_, a, b, _, d, e] = self.transform;
        let tolerance = TOLERANCE_PIXELS * a.hypot(d).min(b.hypot(e));
        let is_near = |corner: [usize; 2]| {
            let [first, second] = [self, other]
                .map(|georeference| georeference.pixel_to_world(corner.map(|index| index as f64)));
            (first[0] - second[0]).hypot(first[1] - second[1]) <= tolerance
        };
        self.get_epsg_code()
            .zip(other.get_epsg_code())
            .is_none_or(|(first, second)| first == second)
            && [[0, 0], [width, 0], [0, height]].into_iter().all(is_near)
    }
}

impl fmt::Display for Georeference {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let [x, a, b, y, d, e] = self.transform;
        write!(f, "{}×{} map units each, corner ({x}, {y})", a.hypot(d), b.hypot(e))?;
        self.get_epsg_code().map_or(Ok(()), |code| write!(f, " in EPSG:{code}"))
    }
}
