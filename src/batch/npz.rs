//! Writes probabilities in the format that nnU-Net's ensembling reads.
//!
//! Each `.npz` archive has sidecar files with the image properties that nnU-Net's writers need: a
//! `.pkl` file for nnU-Net 2.8, and a JSON file for later releases.

use std::{io::Write, path::Path};

use serde::{Serialize, Serializer, ser::SerializeTuple};
use serde_json::{Value, json};
use zip::{ZipWriter, write::SimpleFileOptions};

use crate::{
    error::{PathContext, Result},
    geometry::{Affine, AxisOrder, Grid, length},
    image::SampleType,
    io::{ImageMetadata, ImageReaderKind, ProbabilitySpill, npy},
    model::Recipe,
    system::filesystem::{FileWriter, append_suffix, write_atomically},
};

pub fn write_probabilities(
    probabilities: &ProbabilitySpill,
    metadata: &ImageMetadata,
    recipe: &Recipe,
    path: &Path,
) -> Result<()> {
    let reader = recipe.framework.reader;
    let grid = metadata.get_grid_for(reader)?;
    let order = recipe.read_order(grid.as_ref());
    let properties = create_properties(metadata, reader, grid, order);
    let stem = path.with_extension("");
    let pickle = to_pickle(&properties)?;
    let json = properties.to_string().into_bytes();
    for (suffix, bytes) in [(".pkl", pickle), ("_properties.json", json)] {
        let sidecar = append_suffix(&stem, suffix);
        write_atomically(&sidecar, |file| Ok(file.write_all(&bytes)?)).with_path(&sidecar)?;
    }

    let shape: Vec<usize> =
        [probabilities.class_count].into_iter().chain(order.permute(metadata.size)).collect();
    let write_archive = |file: &mut FileWriter| {
        let mut archive = ZipWriter::new(file);
        let options = SimpleFileOptions::default().large_file(true);
        archive.start_file("probabilities.npy", options).map_err(std::io::Error::from)?;
        archive.write_all(&npy::encode_header(SampleType::F32, &shape, false))?;
        probabilities
            .iter_class_bytes(order)
            .try_for_each(|class| Ok::<_, crate::Error>(archive.write_all(&class?)?))?;
        Ok(archive.finish().map(drop).map_err(std::io::Error::from)?)
    };
    write_atomically(path, write_archive).with_path(path)
}

/// Serializes the arrays in a JSON value as tuples, the type that SimpleITK gives nnU-Net.
struct ArraysAsTuples<'a>(&'a Value);

impl Serialize for ArraysAsTuples<'_> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        match self.0 {
            Value::Array(items) => {
                let mut tuple = serializer.serialize_tuple(items.len())?;
                items.iter().try_for_each(|item| tuple.serialize_element(&ArraysAsTuples(item)))?;
                tuple.end()
            }
            Value::Object(entries) => serializer
                .collect_map(entries.iter().map(|(key, value)| (key, ArraysAsTuples(value)))),
            scalar => scalar.serialize(serializer),
        }
    }
}

fn to_pickle(value: &Value) -> Result<Vec<u8>> {
    let options = serde_pickle::SerOptions::new();
    Ok(serde_pickle::to_vec(&ArraysAsTuples(value), options).map_err(std::io::Error::other)?)
}

/// Returns nnU-Net's properties of the image. `order` is the axis order in which `reader` loads it.
fn create_properties(
    metadata: &ImageMetadata,
    reader: ImageReaderKind,
    grid: Option<Grid>,
    order: AxisOrder,
) -> Value {
    let header_unit_scale = metadata.get_header_unit_scale();
    let header_spacing = metadata.nnunet_spacing().map(|size| size * header_unit_scale);
    let mut properties = json!({"spacing": order.permute(header_spacing)});
    let Some(grid) = grid else { return properties };
    // SimpleITK and NiBabel both put the fastest axis first.
    let [original_affine, reoriented_affine] = [AxisOrder::IDENTITY, order].map(|order| {
        grid.to_world().compose(Affine::from_axis_order(order.permuted([2, 1, 0]), metadata.size))
    });
    if reader.uses_itk() {
        // ITK's world coordinates are LPS (left, posterior, superior), in millimeters.
        let to_mm =
            if metadata.is_unit_ignored_by(reader) { header_unit_scale } else { grid.unit_in_mm() };
        let lps = Affine::diagonal([-to_mm, -to_mm, to_mm], [0.0; 3]).compose(reoriented_affine);
        let spacing = [0, 1, 2].map(|axis| length(lps.column(axis)));
        let rank = if metadata.is_2d() { 2 } else { 3 };
        let cosines =
            lps.rows[..rank].iter().flat_map(|row| (0..rank).map(|axis| row[axis] / spacing[axis]));
        properties["sitk_stuff"] = json!({
            "spacing": spacing[..rank], "origin": lps.offset[..rank], "direction": cosines.collect::<Vec<_>>(),
            "original_orientation": grid.orientation().to_string(),
        });
    } else {
        let to_matrix = |Affine { rows, offset }| {
            let [x, y, z] =
                [0, 1, 2].map(|row| [rows[row][0], rows[row][1], rows[row][2], offset[row]]);
            [x, y, z, [0.0, 0.0, 0.0, 1.0]]
        };
        properties["nibabel_stuff"] = json!({
            "original_affine": to_matrix(original_affine),
            "reoriented_affine": to_matrix(reoriented_affine),
        });
    }
    properties
}

#[test]
fn pickle_stores_arrays_as_tuples_of_floats() {
    use serde_pickle::{HashableValue, Value as PickleValue};

    let bytes = to_pickle(&json!({"affine": [[1.0, -0.5]]})).unwrap();
    let row = PickleValue::Tuple(vec![PickleValue::F64(1.0), PickleValue::F64(-0.5)]);
    let entry = (HashableValue::String("affine".into()), PickleValue::Tuple(vec![row]));
    let actual = serde_pickle::value_from_slice(&bytes, serde_pickle::DeOptions::new()).unwrap();
    assert_eq!(actual, PickleValue::Dict([entry].into()));
}
