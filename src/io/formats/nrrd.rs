//! Reads and writes attached and detached NRRD files, including 3D Slicer's segment fields.

use std::{array, io::Write, path::Path};

use super::{
    FormatMetadata, LazyImage, compression,
    compression::CompressionKind,
    format_metadata::{HeaderUnit, NrrdMetadata, NrrdSpace},
    raw::RawVoxelData,
    text_header::{
        HeaderFields, HeaderLineReader, format_numbers, pad_to_vector, parse_number_list,
        resolve_data_file,
    },
};
use crate::{
    error::{Result, ensure, error, join_display},
    geometry::{Grid, GridAxes, LPS_SIGNS, Spacing, Vector, convert_lengths, cross, length},
    image::SampleType,
    io::{
        ImageMetadata, label_color,
        output_image::OutputImage,
        segments::{Segment, SegmentTable},
    },
    system::filesystem::write_atomically,
};

/// Marks label maps written by slabwise, which unlike 3D Slicer's are never cropped.
const COMPLETE_GRID_KEY: &str = "complete grid:=";

/// The supported values of `space`. The first is ITK's default.
const SPACES: [NrrdSpace; 3] = [
    NrrdSpace { name: "left-posterior-superior", signs: LPS_SIGNS },
    NrrdSpace { name: "right-anterior-superior", signs: [1.0; 3] },
    NrrdSpace { name: "left-anterior-superior", signs: [-1.0, 1.0, 1.0] },
];

/// The `|`-separated names of each type. NumPy's names are accepted too, with or without `_t`.
const DATA_TYPES: [(SampleType, &str); 10] = [
    (SampleType::I8, "signed char"),
    (SampleType::U8, "unsigned char|uchar"),
    (SampleType::I16, "short|short int|signed short|signed short int"),
    (SampleType::U16, "unsigned short|ushort|unsigned short int"),
    (SampleType::I32, "int|signed int"),
    (SampleType::U32, "unsigned int|uint"),
    (SampleType::I64, "long long|longlong|long long int|signed long long|signed long long int"),
    (SampleType::U64, "unsigned long long|ulonglong|unsigned long long int"),
    (SampleType::F32, "float"),
    (SampleType::F64, "double"),
];

fn read_header(lines: &mut HeaderLineReader) -> Result<HeaderFields> {
    ensure!(
        lines.read_line()?.is_some_and(|line| line.starts_with("NRRD")),
        CorruptFile,
        "the file is not a valid NRRD image: expected a first line that starts with NRRD; check \
         that the extension matches the format"
    );
    let mut fields = HeaderFields::default();
    while let Some(line) = lines.read_line()?.filter(|line| !line.is_empty()) {
        match line.split_once(':') {
            // A custom key/value pair keeps `:=` in its key, so that it cannot shadow a standard
            // field.
            Some((name, value)) if !name.starts_with('#') => match value.strip_prefix('=') {
                Some(value) => fields.insert(&format!("{name}:="), value),
                None => fields.insert(name, value),
            },
            _ => {}
        }
    }
    Ok(fields)
}

/// Returns the world-space step of each axis, or `None` for a channel axis.
fn read_directions(fields: &HeaderFields, rank: usize) -> Result<Vec<Option<Vector>>> {
    let kinds = fields.get_text("kinds").unwrap_or("").to_lowercase();
    let kinds: Vec<&str> = kinds.split_whitespace().collect();
    let is_spatial = |axis: usize| {
        kinds.get(axis).is_none_or(|kind| matches!(*kind, "domain" | "space" | "???" | "none"))
    };
    let mut spatial_count = 0;
    let mut next_step = |axis: usize, get_direction: &dyn Fn(usize) -> Option<Vector>| {
        get_direction(spatial_count)
            .filter(|_| is_spatial(axis) && spatial_count < 3)
            .inspect(|_| spatial_count += 1)
    };
    let Some(text) = fields.get_text("space directions") else {
        let spacings = fields.parse_numbers::<f64>("spacings", rank)?.unwrap_or(vec![1.0; rank]);
        let axis_aligned_step = |axis: usize, world: usize| {
            let size = if spacings[axis].is_nan() { 1.0 } else { spacings[axis] };
            Some(array::from_fn(|index| if index == world { size } else { 0.0 }))
        };
        return Ok((0..rank)
            .map(|axis| next_step(axis, &|world| axis_aligned_step(axis, world)))
            .collect());
    };
    let normalized = text.to_lowercase().replace("none", "(nan)");
    let vectors: Option<Vec<Vec<f64>>> =
        normalized.split_terminator(')').map(parse_number_list).collect();
    let vectors = vectors.filter(|vectors| vectors.len() == rank).ok_or_else(|| {
        error!(
            CorruptFile,
            "the header field 'space directions' is invalid: expected one entry for each of \
             {rank} axes, got '{text:.80}'; correct the header"
        )
    })?;
    let get_direction =
        |axis: usize| Some(pad_to_vector(&vectors[axis])).filter(|vector| !vector[0].is_nan());
    Ok((0..rank).map(|axis| next_step(axis, &|_| get_direction(axis))).collect())
}

/// Returns the segment table, if the file is a 3D Slicer segmentation.
fn read_segments(fields: &HeaderFields) -> Result<Option<SegmentTable>> {
    let mut segments = vec![];
    while let key = format!("Segment{}", segments.len())
        && let Some(name) = fields.get_text(&format!("{key}_Name:=|{key}_ID:="))
    {
        // Before Slicer 4.11, each segment had a separate layer and no label value.
        let layer = fields.parse_number(&format!("{key}_Layer:="))?;
        let value = fields.parse_number(&format!("{key}_LabelValue:="))?;
        let layer = layer.unwrap_or(if value.is_some() { 0 } else { segments.len() });
        segments.push(Segment { name: name.into(), layer, value: value.unwrap_or(1) });
    }
    let is_segmentation = !segments.is_empty()
        || fields.get_text("Segmentation_ReferenceImageExtentOffset:=").is_some();
    let covers_image = fields.get_text(COMPLETE_GRID_KEY).is_some();
    Ok(is_segmentation.then(|| SegmentTable { segments, covers_image, ..SegmentTable::default() }))
}

fn read_unit(fields: &HeaderFields) -> Result<Option<HeaderUnit>> {
    let text = fields.get_text("space units|units").unwrap_or_default();
    let mut names: Vec<&str> = text
        .split(['"', ' '])
        .filter(|name| !matches!(*name, "" | "???" | "pixel" | "pixels" | "px"))
        .collect();
    names.dedup();
    match (&names[..], names.first().and_then(|name| convert_lengths([(1.0, *name)]))) {
        ([], _) => Ok(None),
        ([name], Some(Spacing { lengths: [factor], unit: converted_unit })) => {
            Ok(Some(HeaderUnit { name: (*name).into(), factor, converted_unit }))
        }
        _ => Err(error!(
            Unsupported,
            "the units {text:.80} are not supported; save the image with one unit of length for \
             all axes, such as mm"
        )),
    }
}

/// Computes the origin from `axis mins`, as ITK does. Axes are cell-centered by default.
fn read_axis_mins(fields: &HeaderFields, directions: &[Option<Vector>]) -> Result<Vector> {
    let minimums = fields.parse_numbers::<f64>("axis mins", directions.len())?.unwrap_or_default();
    let centers: Vec<&str> =
        fields.get_text("centers|centerings").unwrap_or_default().split_whitespace().collect();
    let to_coordinate = |(axis, (minimum, direction)): (usize, (&f64, &Option<Vector>))| {
        let step: f64 = direction.as_ref()?.iter().sum();
        Some(minimum + if centers.get(axis) == Some(&"node") { 0.0 } else { step / 2.0 })
    };
    let origin: Vec<f64> =
        minimums.iter().zip(directions).enumerate().filter_map(to_coordinate).collect();
    Ok(if origin.iter().any(|coordinate| coordinate.is_nan()) {
        [0.0; 3]
    } else {
        pad_to_vector(&origin)
    })
}

/// `steps` has the world-space steps of one to three axes, fastest-varying axis first.
fn build_grid(size: [usize; 3], steps: &[Vector], origin: Vector, signs: Vector) -> Result<Grid> {
    let x = steps.first().copied().unwrap_or([1.0, 0.0, 0.0]);
    let y = steps.get(1).copied().unwrap_or([0.0, 1.0, 0.0]);
    let normal = cross(x, y).map(|part| part / length(cross(x, y)));
    Grid::from_signed_axes(signs, size, [steps.get(2).copied().unwrap_or(normal), y, x], origin)
}

pub fn open(path: &Path) -> Result<LazyImage> {
    let mut lines = HeaderLineReader::open(path)?;
    let fields = read_header(&mut lines)?;
    let sizes = fields.parse_sizes("dimension", "sizes")?;
    let directions = read_directions(&fields, sizes.len())?;
    let mut shape = [1usize; 4];
    let mut layout = vec![];
    let mut steps = vec![];
    for (size, direction) in sizes.into_iter().zip(directions.iter().copied()) {
        steps.extend(direction);
        let axis = if direction.is_some() { 4 - steps.len() } else { 0 };
        shape[axis] = shape[axis].saturating_mul(size);
        layout.extend((size > 1 && layout.last() != Some(&axis)).then_some(axis));
    }
    let missing: Vec<usize> = (0..4).filter(|axis| !layout.contains(axis)).collect();
    let layout: Vec<usize> = missing.into_iter().chain(layout.into_iter().rev()).collect();
    let layout = layout.try_into().map_err(|_| {
        error!(
            Unsupported,
            "the image has channel axes both before and after its spatial axes; save it with one \
             channel axis"
        )
    })?;

    let get_lowercase = |name| fields.get_text(name).unwrap_or("").to_lowercase();
    let type_name = get_lowercase("type");
    let encoding = get_lowercase("encoding");
    let matches_type_name = |(sample_type, names): &&(SampleType, &str)| {
        type_name.trim_end_matches("_t") == sample_type.numpy_name()
            || names.split('|').any(|name| name == type_name)
    };
    let &(sample_type, _) = DATA_TYPES.iter().find(matches_type_name).ok_or_else(|| {
        error!(
            Unsupported,
            "NRRD data type '{type_name:.80}' is not supported; save the image as integers or \
             floats"
        )
    })?;
    let (compression, is_text) = match &*encoding {
        "raw" => (CompressionKind::Uncompressed, false),
        "gzip" | "gz" => (CompressionKind::Gzip, false),
        "bzip2" | "bz2" => (CompressionKind::Bzip2, false),
        "ascii" | "text" | "txt" => (CompressionKind::Uncompressed, true),
        _ => {
            return Err(error!(
                Unsupported,
                "the NRRD encoding '{encoding:.80}' is not supported; save the image as raw or gzip"
            ));
        }
    };
    ensure!(
        is_text
            || sample_type.byte_size() == 1
            || matches!(&*get_lowercase("endian"), "little" | "big"),
        CorruptFile,
        "the header does not specify a byte order; add a line such as 'endian: little'"
    );
    let skip_bytes = fields.parse_number::<i64>("byte skip")?.unwrap_or(0);
    ensure!(
        skip_bytes >= -1,
        CorruptFile,
        "the header field 'byte skip' is invalid: expected at least -1, got {skip_bytes}; \
         correct the header"
    );
    let data_path = fields
        .get_text("data file")
        .map_or(Ok(path.into()), |name| resolve_data_file(path, name))?;
    if fields.get_text("data file").is_some() {
        lines = HeaderLineReader::open(&data_path)?;
    }
    for _ in 0..fields.parse_number::<u64>("line skip")?.unwrap_or(0) {
        lines.read_line()?.ok_or_else(|| {
            error!(
                CorruptFile,
                "the file ends within the lines that 'line skip' skips; save the image again"
            )
        })?;
    }
    let raw = RawVoxelData {
        compression,
        is_text,
        skip_bytes: skip_bytes.try_into().ok(),
        big_endian: get_lowercase("endian") == "big",
        layout,
        ..RawVoxelData::new(data_path, lines.position(), sample_type, shape)
    };

    let space = get_lowercase("space");
    let initials =
        |name: &str| name.split('-').filter_map(|word| word.get(..1)).collect::<String>();
    let matches_space = |NrrdSpace { name, .. }: &NrrdSpace| {
        space.starts_with(name) || space.starts_with(&initials(name))
    };
    let space = SPACES.into_iter().find(matches_space).unwrap_or(SPACES[0]);
    let origin = match fields.parse_numbers("space origin", 1)? {
        Some(origin) => pad_to_vector(&origin),
        None => read_axis_mins(&fields, &directions)?,
    };
    let header_unit = read_unit(&fields)?;
    let (factor, unit) =
        header_unit.as_ref().map(|unit| (unit.factor, unit.converted_unit)).unzip();
    let convert = |lengths: Vector| lengths.map(|length| length * factor.unwrap_or(1.0));
    let steps: Vec<Vector> = steps.into_iter().map(convert).collect();
    let [_, size @ ..] = shape;
    let grid = build_grid(size, &steps, convert(origin), space.signs)?.with_unit(unit);
    let mut metadata = ImageMetadata::new_volume(path, grid, steps.len() < 3);
    let spacings = fields.parse_numbers::<f64>("spacings", directions.len())?;
    let has_spacings = spacings.is_some_and(|spacings| {
        spacings.iter().zip(&directions).all(|(spacing, step)| step.is_none() || !spacing.is_nan())
    });
    metadata.has_spacing = has_spacings || fields.get_text("space directions").is_some();
    metadata.has_orientation = metadata.has_spacing;
    metadata.nodata = fields.parse_number("nodata:=")?;
    metadata.segments = read_segments(&fields)?;
    metadata.format_metadata = FormatMetadata::Nrrd(NrrdMetadata { space, unit: header_unit });
    LazyImage::from_raw(metadata, raw)
}

/// Formats 3D Slicer's segment fields for every class except the background.
fn format_segment_fields(
    class_names: &[String],
    [depth, height, width]: [usize; 3],
) -> Vec<String> {
    let format_segment = |(label, name): (usize, &String)| {
        let keys = [
            ("ID", format!("Segment_{label}")),
            ("Name", name.replace('\\', "\\\\").replace('\n', "\\n").replace('\r', " ")),
            ("NameAutoGenerated", "0".into()),
            (
                "Color",
                join_display(
                    label_color(label as u16)
                        .map(|component| format!("{:.4}", f32::from(component) / 255.0)),
                    " ",
                ),
            ),
            ("ColorAutoGenerated", "0".into()),
            ("LabelValue", label.to_string()),
            ("Layer", "0".into()),
            ("Extent", format!("0 {} 0 {} 0 {}", width - 1, height - 1, depth - 1)),
            ("Tags", "|".into()),
        ];
        keys.map(|(key, value)| format!("Segment{}_{key}:={value}", label - 1))
    };
    let common = [
        "Segmentation_ContainedRepresentationNames:=Binary labelmap|",
        "Segmentation_MasterRepresentation:=Binary labelmap",
        "Segmentation_ReferenceImageExtentOffset:=0 0 0",
    ];
    let common = common.into_iter().map(String::from).chain([format!("{COMPLETE_GRID_KEY}true")]);
    let common = common.filter(|_| class_names.len() > 1);
    class_names.iter().enumerate().skip(1).flat_map(format_segment).chain(common).collect()
}

pub fn write(output: OutputImage, path: &Path) -> Result<()> {
    let OutputImage { metadata, content, class_names, .. } = output;
    let (NrrdSpace { name: space, signs }, unit) = match &metadata.format_metadata {
        FormatMetadata::Nrrd(NrrdMetadata { space, unit }) => (*space, unit.as_ref()),
        _ => (SPACES[0], None),
    };
    // ITK ignores NRRD units. A label map therefore keeps the unit only if its image is NRRD too,
    // and otherwise uses millimeters.
    let grid = metadata.grid_or_default()?;
    let unit = unit.filter(|_| grid.unit.is_some());
    let GridAxes { mut steps, mut origin } =
        if unit.is_some() { grid } else { grid.to_millimeters() }.to_signed_axes(signs);
    // ITK accepts a 2D file only if its space is 2D.
    let rank = if metadata.has_planar_geometry()? && signs == LPS_SIGNS { 2 } else { 3 };
    steps.reverse();
    origin[rank..].fill(0.0);
    let factor = unit.map_or(1.0, |unit| unit.factor);
    let format_vector = |lengths: &Vector| {
        format!("({})", format_numbers(&lengths.map(|length| length / factor)[..rank], ","))
    };
    let format_per_axis = |spatial: &dyn Fn(usize) -> String, class_axis_value: &str| {
        join_display(
            (0..rank).map(spatial).chain(content.class_count().map(|_| class_axis_value.into())),
            " ",
        )
    };
    let data_type =
        DATA_TYPES.iter().find(|(sample_type, _)| *sample_type == content.sample_type());
    let type_name = data_type.map_or("", |(_, names)| names);
    let class_count = content.class_count().unwrap_or(0);
    let mut lines = vec![
        "NRRD0004".into(),
        format!("type: {}", type_name.split('|').next().unwrap_or_default()),
        format!("dimension: {}", rank + class_count.min(1)),
        if rank == 2 { "space dimension: 2".into() } else { format!("space: {space}") },
        format!(
            "sizes: {}",
            format_per_axis(&|n| metadata.size[2 - n].to_string(), &class_count.to_string())
        ),
        format!(
            "space directions: {}",
            format_per_axis(&|axis| format_vector(&steps[axis]), "none")
        ),
        format!("kinds: {}", format_per_axis(&|_| "domain".into(), "list")),
        "endian: little".into(),
        "encoding: gzip".into(),
        format!("space origin: {}", format_vector(&origin)),
    ];
    if !metadata.has_spacing && !metadata.has_orientation && metadata.grid().is_some() {
        lines.retain(|line| !line.starts_with("space"));
    }
    let unit = unit.map(|unit| format!("\"{}\"", unit.name));
    lines.extend(unit.map(|unit| format!("space units: {}", join_display(vec![unit; rank], " "))));
    lines.extend(content.get_nodata().map(|value| format!("nodata:={value}")));
    lines.extend(format_segment_fields(class_names, metadata.size));
    let detached = compression::write_detached_data(path, output, CompressionKind::Gzip)?;
    lines.push(
        detached.as_ref().map_or(String::new(), |data| format!("data file: {}", data.file_name)),
    );
    write_atomically(path, |file| {
        writeln!(file, "{}", lines.join("\n"))?;
        detached.map_or_else(
            || compression::write_voxels(&[], output, CompressionKind::Gzip, file),
            |_| Ok(()),
        )
    })
}
