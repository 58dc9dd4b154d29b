//! The `inspect` command: describes a model, an image, a directory of images or stored scores.

use std::{fmt, path::Path};

use super::{RunObserver, context::report_skipped_inputs};
use crate::{
    batch::{Case, CaseList, catch_case_panic},
    error::{PathContext, Result, join_display},
    image::Source,
    io::{DEFAULT_CACHE_BYTES, FileFormat, Image, ReadMode},
    metrics::Scores,
    model::{
        ResolvedModel, Settings, format_input_size,
        loader::{self, NetworkSource},
    },
    preprocess::map_blocks,
    tiling::Decision,
};

/// Names and values, which `Display` formats as two columns.
struct Properties(Vec<(&'static str, String)>);

impl fmt::Display for Properties {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.iter().try_for_each(|(name, value)| writeln!(f, "{name:<10} {value}"))
    }
}

/// Passes each description to `print`. An unreadable image in a directory is reported to
/// `observer`, and the result is then false.
pub fn inspect(
    path: &Path,
    observer: &mut dyn RunObserver,
    print: impl Fn(String) -> Result<()>,
) -> Result<bool> {
    if path.extension().is_some_and(|extension| extension.eq_ignore_ascii_case("json")) {
        return print(Scores::open(path)?.to_string()).map(|()| true);
    }
    if loader::is_model(path) || (!path.is_dir() && FileFormat::detect(path).is_none()) {
        return print(describe_model(path).with_path(path)?.to_string()).map(|()| true);
    }
    let cases = CaseList::find(&[path.into()], &[])?;
    if !FileFormat::is_non_image_directory(path) {
        return print(describe_image(&cases.cases[0])?.to_string()).map(|()| true);
    }
    report_skipped_inputs(&cases, observer);
    let mut all_readable = true;
    for case in &cases.cases {
        let name = if case.input.is_dir() { format!(" ({})", case.name()) } else { String::new() };
        match describe_image(case) {
            Ok(properties) => print(format!("{}{name}\n{properties}\n", case.input.display()))?,
            Err(error) => {
                observer.on_error(&error);
                all_readable = false;
            }
        }
    }
    Ok(all_readable)
}

#[derive(Clone, Copy)]
struct ValueSummary {
    min: f32,
    max: f32,
    nan_count: usize,
}

impl ValueSummary {
    const EMPTY: ValueSummary =
        ValueSummary { min: f32::INFINITY, max: f32::NEG_INFINITY, nan_count: 0 };

    fn merge(self, other: ValueSummary) -> ValueSummary {
        ValueSummary {
            min: self.min.min(other.min),
            max: self.max.max(other.max),
            nan_count: self.nan_count + other.nan_count,
        }
    }
}

fn describe_image(case: &Case) -> Result<Properties> {
    let image = catch_case_panic(case, || {
        Image::read(&case.list_inputs()[0], ReadMode::Inspect, DEFAULT_CACHE_BYTES)
    })?;
    let block_summaries = map_blocks(&image, |_, values| {
        values.fold(ValueSummary::EMPTY, |summary, &value| {
            summary.merge(ValueSummary { min: value, max: value, nan_count: value.is_nan().into() })
        })
    })?;
    let ValueSummary { min, max, nan_count } =
        block_summaries.into_iter().fold(ValueSummary::EMPTY, ValueSummary::merge);
    let nan_text = if nan_count > 0 { format!(", and {nan_count} NaN") } else { String::new() };
    Ok(Properties(vec![
        ("grid", image.metadata.describe_geometry()),
        ("channels", image.channels().to_string()),
        ("type", image.sample_type.name().into()),
        ("values", format!("{min} to {max}{nan_text}")),
    ]))
}

fn describe_model(path: &Path) -> Result<Properties> {
    let overrides = Settings { accept_trainer: true, ..Settings::default() };
    let definition = loader::load_definition(path, &overrides)?;
    let network = &definition.network;
    let input_size = network.input_size();

    let input = format!(
        "{} channel(s) of {}",
        network.input_channel_count(),
        format_input_size(&input_size)
    );
    let mut properties = vec![("input", input)];
    properties.extend(match network {
        NetworkSource::Onnx(onnx) => {
            let counts =
                onnx.count_operators().into_iter().map(|(name, count)| format!("{name} {count}"));
            [("opset", onnx.opset.to_string()), ("operators", join_display(counts, ", "))]
        }
        NetworkSource::Torch(architecture, checkpoints) => {
            let names =
                checkpoints.iter().map(|checkpoint| checkpoint.path.trim_prefix(path).display());
            [("network", architecture.to_string()), ("weights", join_display(names, ", "))]
        }
    });
    if definition.settings.window.is_none() && input_size.contains(&None) {
        let message =
            "no window size is set; pass --window, or set it in a .toml file with the model's name";
        properties.push(("recipe", message.into()));
        return Ok(Properties(properties));
    }
    let threshold = match (definition.settings.threshold, definition.framework.output_threshold) {
        (None, Some(value)) => format!("an output of {}", value.next_up()),
        (probability, _) => probability.unwrap_or(0.5).to_string(),
    };
    let ResolvedModel { recipe, graph, output } = ResolvedModel::new(definition)?;
    let decision = match output.decision {
        Decision::Argmax => "argmax".into(),
        Decision::Threshold(_) => format!("threshold at {threshold}"),
    };
    let classes =
        output.class_names.iter().enumerate().map(|(label, name)| format!("{label} {name}"));
    properties.extend([
        ("work", format!("{:.1} GFLOP per window", graph.count_flops() / 1e9)),
        ("recipe", format!("{recipe}; {decision}")),
        ("classes", join_display(classes, ", ")),
    ]);
    Ok(Properties(properties))
}
