//! Parses the `multiscales` metadata of OME-Zarr versions 0.1 to 0.6.

use serde_json::{Value, json};

use crate::error::{Result, ensure, error};

const KNOWN_VERSIONS: [&str; 6] = ["0.1", "0.2", "0.3", "0.4", "0.5", "0.6"];

/// Appends the scales and translations that `transformation` consists of, in order.
fn flatten_transformation(transformation: &Value, flattened: &mut Vec<Value>) -> Result<()> {
    match transformation["type"].as_str().unwrap_or_default() {
        "identity" => {}
        kind @ ("scale" | "translation") if transformation[kind].is_array() => {
            flattened.push(transformation.clone())
        }
        "sequence" => {
            for item in transformation["transformations"].as_array().into_iter().flatten() {
                flatten_transformation(item, flattened)?;
            }
        }
        kind => {
            return Err(error!(
                Unsupported,
                "the coordinate transformation of type '{kind:.40}' is not supported: expected a \
                 list of scales or translations; save the image with only those"
            ));
        }
    }
    Ok(())
}

/// Returns the first multiscale image in a group's `attributes`, or null if there is none. For
/// every version, the result has the `axes`, `path` and `coordinateTransformations` of the
/// full-resolution dataset.
pub fn read_multiscale(attributes: &Value) -> Result<Value> {
    let multiscale = &attributes["multiscales"][0];
    if multiscale.is_null() {
        return Ok(Value::Null);
    }
    let version =
        attributes["version"].as_str().or(multiscale["version"].as_str()).unwrap_or("0.4");
    // A development version, such as 0.6.dev3, counts as its release.
    let is_release = |known: &&str| {
        version
            .strip_prefix(*known)
            .is_some_and(|rest| !rest.starts_with(|symbol: char| symbol.is_ascii_digit()))
    };
    ensure!(
        KNOWN_VERSIONS.iter().any(is_release),
        Unsupported,
        "version {version:.40} of OME-Zarr is not supported: expected 0.1 to 0.6; convert the \
         image, or use a newer slabwise"
    );
    let dataset = &multiscale["datasets"][0];
    let mut axes = &multiscale["axes"];
    let mut owners = vec![dataset, multiscale];
    if let Some(systems) = multiscale["coordinateSystems"].as_array() {
        // Since 0.6, a dataset maps to a named coordinate system. The image-level transformations
        // map to other systems, so they are not applied.
        let output = &dataset["coordinateTransformations"][0]["output"];
        let name = output.get("name").unwrap_or(output);
        let system = systems.iter().find(|system| system["name"] == *name).or(systems.first());
        axes = system.map_or(axes, |system| &system["axes"]);
        owners.pop();
    }
    let mut transformations = vec![];
    for transformation in
        owners.iter().filter_map(|owner| owner["coordinateTransformations"].as_array()).flatten()
    {
        flatten_transformation(transformation, &mut transformations)?;
    }
    Ok(json!({"axes": axes, "path": dataset["path"], "coordinateTransformations": transformations}))
}
