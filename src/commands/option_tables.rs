//! The text syntax of every option. A line here adds a command-line flag and a Python keyword.

use std::{num::NonZeroU16, path::Path};

use bytesize::ByteSize;

use super::{
    BackendKind, Device, DeviceOptions, EvaluationOptions, InferenceOptions, PredictOptions,
    RunOptions, ScoreOptions, ValidateOptions,
    option_field::{
        OptionField,
        OptionKind::{Negatable, OptionalBool},
        Options, describe_fields, list_under,
    },
};
use crate::{
    backend::Precision,
    batch::Shard,
    error::{Result, ensure, error},
    geometry::{LengthUnit, Orientation, Padding},
    image::Class,
    io::{ImageHeader, ImagePath, ImageReaderKind, ReadMode},
    metrics::{Convention, Metric, Scoring, Tolerance},
    model::{Decide, Largest, Resample, Settings, Stage, Standardise, parse_list},
    preprocess::Foreground,
    tiling::{Blend, Preset},
};

impl Options for PredictOptions {
    fn list_fields(&mut self) -> Vec<OptionField<'_>> {
        let mut fields = describe_fields! { self;
            output => path("OUT").required(),
            probabilities => switch(),
            masks => switch(),
            preview => switch(),
        };
        fields.extend(self.inference.list_fields());
        fields
    }
}

impl Options for ValidateOptions {
    fn list_fields(&mut self) -> Vec<OptionField<'_>> {
        let mut fields = describe_fields! { self;
            labels => path("GROUND_TRUTH").required(),
            output => path("DIR"),
            save_labels => switch(),
            preview => switch(),
        };
        fields.extend(self.inference.list_fields());
        fields.extend(list_under("Scores", &mut self.evaluation));
        fields
    }
}

impl Options for ScoreOptions {
    fn list_fields(&mut self) -> Vec<OptionField<'_>> {
        let mut fields = describe_fields! { self;
            predicted => path("PREDICTED").positional(),
            reference => path("REFERENCE").positional(),
            output => path("OUT"),
            model => path("MODEL"),
            classes => list("NAMES", str::parse::<String>),
            images => path("IMAGES"),
            assume_spacing => value("MM", parse_list::<f64>),
        };
        fields.extend(list_under("Scores", &mut self.evaluation));
        fields.extend(list_under("Run", &mut self.run));
        fields
    }
}

impl Options for InferenceOptions {
    fn list_fields(&mut self) -> Vec<OptionField<'_>> {
        let mut fields = describe_fields! { self;
            inputs => paths("INPUT"),
            model => path("MODEL"),
            previous => path("LABELS"),
            series => list("SELECTORS", str::parse::<String>),
            partial_series => switch(),
            shard => value("I/N", str::parse::<Shard>),
            dry_run => switch(),
            profile => switch(),
        };
        fields.extend(list_under("Recipe (overrides the model's recipe)", &mut self.settings));
        fields.extend(list_under("Run", &mut self.device));
        fields.extend(list_under("Run", &mut self.run));
        fields
    }
}

impl Options for RunOptions {
    fn list_fields(&mut self) -> Vec<OptionField<'_>> {
        describe_fields! { self;
            threads => value("N", str::parse::<NonZeroU16>),
            max_memory => value("SIZE", parse_size),
            overwrite => switch(),
        }
    }
}

impl Options for DeviceOptions {
    fn list_fields(&mut self) -> Vec<OptionField<'_>> {
        describe_fields! { self;
            device => value("DEVICE", str::parse::<Device>),
            backend => choice::<BackendKind>("BACKEND"),
            precision => choice::<Precision>("PRECISION"),
            max_vram => value("SIZE", parse_size),
        }
    }
}

impl Options for Settings {
    fn list_fields(&mut self) -> Vec<OptionField<'_>> {
        describe_fields! { self;
            window => value("SIZES", parse_list::<usize>),
            overlap => value("FRACTION", str::parse::<f64>).signed(),
            stride => value("SIZES", parse_list::<usize>),
            padding => choice::<Padding>("PADDING"),
            blend => choice::<Blend>("BLEND"),
            preset => choice::<Preset>("PRESET"),
            orientation => value("AXES|IMAGE", parse_orientation),
            keep_orientation => boolean(OptionalBool),
            spacing_unit => value("UNIT", str::parse::<LengthUnit>),
            modality => value("CODE", str::parse::<String>),
            spacing => value("MM", parse_list::<f64>).signed(),
            assume_orientation => value("AXES", str::parse::<Orientation>),
            assume_spacing => value("MM", parse_list::<f64>),
            scale => value("FACTOR", str::parse::<f64>),
            clip => value("LOW,HIGH", parse_list::<f32>).signed(),
            mean => value("VALUES", parse_list::<f32>).signed(),
            std => value("VALUES", parse_list::<f32>),
            standardise => choice::<Standardise>("VOXELS"),
            rescale => value("LOW,HIGH", parse_list::<f32>).signed(),
            per_channel => boolean(OptionalBool),
            crop => choice::<Foreground>("VOXELS"),
            crop_margin => value("SIZES", parse_list::<usize>),
            crop_inside => boolean(OptionalBool),
            crop_multiple => value("SIZES", parse_list::<usize>),
            order => choice_list::<Stage>("STEPS"),
            mirror => boolean(Negatable),
            decide => choice::<Decide>("RULE"),
            threshold => value("P", str::parse::<f32>),
            paint_order => value("LABELS", parse_list::<u16>),
            resample => choice::<Resample>("VALUES"),
            largest => value("LABELS", str::parse::<Largest>),
            postprocessing => path("FILE"),
            folds => list("FOLDS", str::parse::<String>),
            checkpoint => value("NAME", str::parse::<String>),
            accept_trainer => switch(),
        }
    }
}

impl Options for EvaluationOptions {
    fn list_fields(&mut self) -> Vec<OptionField<'_>> {
        let mut fields = self.scoring.list_fields();
        fields.extend(describe_fields! { self; colours => path("TABLE").alias("colors"), });
        fields
    }
}

impl Options for Scoring {
    fn list_fields(&mut self) -> Vec<OptionField<'_>> {
        describe_fields! { self;
            metrics => value("NAMES", Metric::list),
            convention => choice::<Convention>("NAME"),
            nsd_tolerance => value("MM", str::parse::<Tolerance>).signed(),
            ignore => list("LABELS", parse_ignored_label).signed(),
            map => list("FROM=TO", parse_label_pair),
            map_predicted => list("FROM=TO", parse_label_pair),
            regions => list("NAME=LABELS", str::parse::<Class>),
        }
    }
}

/// Parses a memory size into bytes. Units are powers of 1024 in every spelling (`G`, `GB`, `GiB`),
/// as in nvidia-smi and Slurm.
pub fn parse_size(text: &str) -> Result<usize, &'static str> {
    let lowercase = text.trim().to_lowercase();
    let number_and_prefix = lowercase.trim_end_matches('b').trim_end_matches('i');
    let size = format!("{number_and_prefix}iB").parse::<ByteSize>();
    size.map(|size| size.0 as usize).map_err(|_| "expected a number and a unit, as in 6G or 1500M")
}

/// Parses an orientation code, or reads the orientation of the image at that path.
fn parse_orientation(text: &str) -> Result<Orientation> {
    let path = Path::new(text);
    let code = text.parse();
    if code.is_ok() || !path.exists() {
        return code;
    }
    let metadata = ImageHeader::read(&ImagePath::from(path), ReadMode::Inspect)?.metadata;
    let [orientation, others @ ..] =
        [ImageReaderKind::Native, ImageReaderKind::NnunetItk, ImageReaderKind::NnunetNibabel]
            .map(|reader| metadata.get_stated_orientation(reader));
    ensure!(
        others.iter().all(|other| other.is_none() || *other == orientation),
        Invalid,
        "the sform and the qform of {text} disagree, so its orientation depends on the reader; \
         pass an orientation code, such as RAS"
    );
    orientation.ok_or_else(|| {
        error!(Invalid, "{text} states no orientation; pass an orientation code, such as RAS")
    })
}

/// A negative label is stored as its 16-bit two's complement.
fn parse_ignored_label(text: &str) -> Result<u16, &'static str> {
    let label = text.trim().parse().or_else(|_| text.trim().parse().map(i16::cast_unsigned));
    label.map_err(|_| "expected an integer from -32768 to 65535")
}

fn parse_label_pair(text: &str) -> Result<(u16, u16), &'static str> {
    let pair = text
        .split_once('=')
        .and_then(|(from, to)| from.trim().parse().ok().zip(to.trim().parse().ok()));
    pair.ok_or("expected two labels, as in 255=1")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn sizes_require_a_unit_and_every_spelling_is_binary() {
        for text in ["1.5G", "1.5GB", "1.5 GiB", "1.5g", "1536M", "1536Mi"] {
            assert_eq!(parse_size(text), Ok(3 << 29), "{text}");
        }
        for text in ["6", "", "G", "-2G", "1,5G", "6 gigs"] {
            assert!(parse_size(text).is_err(), "{text}");
        }
    }

    #[test]
    fn every_setting_has_an_option_except_those_of_recipe_files() {
        let mut settings = Settings::default();
        let options: Vec<_> = settings.list_fields().iter().map(|field| field.name).collect();
        let field_names = <Settings as documented::DocumentedFieldsOpt>::FIELD_NAMES;
        let missing: Vec<_> = field_names.iter().filter(|name| !options.contains(name)).collect();
        assert_eq!(missing, [&"version", &"classes", &"is_nnunet_command"]);
    }
}
