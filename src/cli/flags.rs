//! Generates clap arguments from the option tables of `commands`.

use std::ffi::{OsStr, OsString};

use clap::{
    Arg, ArgAction, ArgMatches, Args, FromArgMatches,
    builder::{OsStringValueParser, PossibleValue, PossibleValuesParser, TypedValueParser},
    error::ErrorKind,
};

use crate::commands::option_field::{Choice, OptionField, OptionKind, Options};

/// The options that also have a one-letter flag.
const SHORT_FLAGS: [(&str, char); 3] = [("output", 'o'), ("model", 'm'), ("quiet", 'q')];

/// Options that are parsed from the command line.
pub struct Flags<T>(pub Box<T>);

impl<T: Options> Args for Flags<T> {
    fn augment_args(mut command: clap::Command) -> clap::Command {
        for (index, field) in T::default().list_fields().iter().enumerate() {
            let argument = create_argument::<T>(index, field);
            command = match field.kind {
                OptionKind::Negatable => {
                    let id = format!("no_{}", field.name);
                    let negation = Arg::new(&id)
                        .long(to_flag_name(&id))
                        .action(ArgAction::SetTrue)
                        .help(format!("Disable --{}, even if the recipe enables it", field.name))
                        .help_heading(field.heading);
                    command.arg(argument.overrides_with(id)).arg(negation)
                }
                _ => command.arg(argument),
            };
        }
        command
    }

    fn augment_args_for_update(command: clap::Command) -> clap::Command {
        Self::augment_args(command)
    }
}

impl<T: Options> FromArgMatches for Flags<T> {
    fn from_arg_matches(matches: &ArgMatches) -> Result<Self, clap::Error> {
        let mut flags = Flags(Box::default());
        flags.update_from_arg_matches(matches).map(|()| flags)
    }

    fn update_from_arg_matches(&mut self, matches: &ArgMatches) -> Result<(), clap::Error> {
        for mut field in self.0.list_fields() {
            let values: Vec<&OsStr> = match field.kind {
                OptionKind::Switch | OptionKind::Negatable if matches.get_flag(field.name) => {
                    vec!["true".as_ref()]
                }
                OptionKind::Negatable if matches.get_flag(&format!("no_{}", field.name)) => {
                    vec!["false".as_ref()]
                }
                OptionKind::Switch | OptionKind::Negatable => vec![],
                _ => matches.get_raw(field.name).into_iter().flatten().collect(),
            };
            for value in values {
                field
                    .set(value)
                    .map_err(|message| clap::Error::raw(ErrorKind::ValueValidation, message))?;
            }
        }
        Ok(())
    }
}

/// `field` is at `index` among the fields of `T`.
fn create_argument<T: Options>(index: usize, field: &OptionField) -> Arg {
    let short_flag =
        SHORT_FLAGS.iter().find(|(name, _)| *name == field.name).map(|(_, letter)| *letter);
    let mut argument = Arg::new(field.name)
        .help(format_options_as_flags(&field.help.replace('\n', " ")))
        .help_heading(field.heading)
        .required(field.is_required);
    if !matches!(field.kind, OptionKind::Positional | OptionKind::PositionalList) {
        argument = argument.long(to_flag_name(field.name)).short(short_flag).aliases(field.alias);
    }
    argument = match field.kind {
        OptionKind::Switch | OptionKind::Negatable => return argument.action(ArgAction::SetTrue),
        OptionKind::OptionalBool => {
            argument.num_args(0..=1).require_equals(true).default_missing_value("true")
        }
        OptionKind::Value | OptionKind::Positional => argument,
        OptionKind::List => argument.action(ArgAction::Append).value_delimiter(','),
        OptionKind::PositionalList => argument.action(ArgAction::Append).num_args(1..),
    };
    argument = argument.value_name(field.value_name).allow_hyphen_values(field.is_signed);
    if field.choices.is_empty() {
        // Parsing into a temporary here lets clap name the flag and the value in its error.
        let validate = move |value: OsString| {
            let mut options = T::default();
            options.list_fields()[index]
                .set(value)
                .map_err(|message| format_options_as_flags(&message))
        };
        return argument.value_parser(OsStringValueParser::new().try_map(validate));
    }
    let to_possible_value = |Choice { names, help }: &Choice| {
        let value = PossibleValue::new(names[0]).aliases(&names[1..]);
        help.iter().fold(value, |value, help| {
            value.help(format_options_as_flags(help.replace('\n', " ").trim_end_matches('.')))
        })
    };
    argument
        .ignore_case(true)
        .value_parser(PossibleValuesParser::new(field.choices.iter().map(to_possible_value)))
}

fn to_flag_name(option_name: &str) -> String {
    option_name.replace('_', "-")
}

/// Rewrites the library's references to options, such as `` `device="cpu"` ``, as flags.
pub fn format_options_as_flags(message: &str) -> String {
    let mut formatted = String::new();
    let mut rest = message;
    while let Some((before, after)) = rest.split_once('`') {
        formatted += before;
        let converted =
            after.split_once('`').and_then(|(quoted, tail)| Some((to_flag(quoted)?, tail)));
        let (text, tail) = converted.unwrap_or(("`".into(), after));
        formatted += &text;
        rest = tail;
    }
    formatted + rest
}

/// Converts `name=value` to a flag. Returns `None` for any other text.
fn to_flag(reference: &str) -> Option<String> {
    let is_option_name = |name: &str| {
        !name.is_empty() && name.bytes().all(|byte| byte.is_ascii_lowercase() || byte == b'_')
    };
    let (name, value) = reference.split_once('=').filter(|(name, _)| is_option_name(name))?;
    let flag = to_flag_name(name);
    Some(match value {
        "" | "True" => format!("--{flag}"),
        "False" if name == "mirror" => format!("--no-{flag}"),
        "False" => format!("--{flag}=false"),
        _ => format!("--{flag} {}", value.trim_matches('"')),
    })
}

#[test]
fn option_references_become_flags_and_other_text_is_unchanged() {
    for (message, expected) in [
        ("raise `max_memory=` or pass `device=\"cpu\"`", "raise --max-memory or pass --device cpu"),
        (
            "`overwrite=True`, `mirror=False`, `per_channel=False`",
            "--overwrite, --no-mirror, --per-channel=false",
        ),
        ("unknown key `windw`; pass `window=96`", "unknown key `windw`; pass --window 96"),
        ("a`b.nii: write `window = 96`", "a`b.nii: write `window = 96`"),
    ] {
        assert_eq!(format_options_as_flags(message), expected);
    }
}
