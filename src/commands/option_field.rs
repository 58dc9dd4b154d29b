//! Sets the fields of an options struct from text. Command-line flags and Python keywords are both
//! generated from these descriptions, so they have the same names and syntax.

use std::{ffi::OsStr, fmt::Display, path::PathBuf};

use strum::{EnumMessage, VariantArray};

use crate::error::join_display;

/// A struct whose fields can be set by name.
pub trait Options: Default + 'static {
    fn list_fields(&mut self) -> Vec<OptionField<'_>>;
}

/// How an option is written on the command line.
#[derive(Clone, Copy, PartialEq)]
pub enum OptionKind {
    /// `--name`, which is false when absent.
    Switch,
    /// `--name` or `--no-name`, which is unset when both are absent.
    Negatable,
    /// `--name`, `--name=true` or `--name=false`.
    OptionalBool,
    /// `--name VALUE`.
    Value,
    /// `--name A,B`, which may be repeated.
    List,
    /// One argument without a flag.
    Positional,
    /// One or more arguments without a flag.
    PositionalList,
}

/// One accepted value of an enum option.
pub struct Choice {
    /// The name, then its aliases.
    pub names: &'static [&'static str],
    pub help: Option<&'static str>,
}

/// An enum without fields, whose variant names are option values.
pub trait ChoiceEnum: VariantArray + EnumMessage + Copy {}

impl<T: VariantArray + EnumMessage + Copy> ChoiceEnum for T {}

type Setter<'a> = Box<dyn FnMut(&OsStr) -> Result<(), String> + 'a>;

/// A description of one field, with a mutable borrow of that field.
pub struct OptionField<'a> {
    /// The Rust field name, which is also the Python keyword.
    pub name: &'static str,
    pub alias: Option<&'static str>,
    pub help: &'static str,
    /// The section of `--help`.
    pub heading: Option<&'static str>,
    /// The placeholder in `--help`.
    pub value_name: &'static str,
    pub kind: OptionKind,
    pub choices: Vec<Choice>,
    pub is_required: bool,
    /// Whether a value may start with a minus sign.
    pub is_signed: bool,
    setter: Setter<'a>,
}

impl<'a> OptionField<'a> {
    fn new(kind: OptionKind, value_name: &'static str, setter: Setter<'a>) -> Self {
        OptionField {
            name: "",
            alias: None,
            help: "",
            heading: None,
            value_name,
            kind,
            choices: vec![],
            is_required: false,
            is_signed: false,
            setter,
        }
    }

    /// A field of type `T` or `Option<T>`.
    pub fn value<T, E: Display>(
        field: &'a mut impl From<T>,
        value_name: &'static str,
        parse: impl Fn(&str) -> Result<T, E> + 'a,
    ) -> Self {
        let setter = move |text: &OsStr| {
            *field = parse(to_utf8(text)?).map_err(|error| error.to_string())?.into();
            Ok(())
        };
        Self::new(OptionKind::Value, value_name, Box::new(setter))
    }

    /// A `Vec<T>` or `Option<Vec<T>>`, to which each comma-separated item is appended.
    pub fn list<T, E: Display>(
        field: &'a mut impl ListField<T>,
        value_name: &'static str,
        parse: impl Fn(&str) -> Result<T, E> + 'a,
    ) -> Self {
        let setter = move |text: &OsStr| {
            for item in to_utf8(text)?.split(',') {
                field.append_item(parse(item).map_err(|error| error.to_string())?);
            }
            Ok(())
        };
        Self::new(OptionKind::List, value_name, Box::new(setter))
    }

    pub fn boolean(field: &'a mut impl From<bool>, kind: OptionKind) -> Self {
        let parse = |text: &str| text.parse::<bool>().map_err(|_| "expected true or false");
        OptionField { kind, ..Self::value(field, "BOOL", parse) }
    }

    pub fn switch(field: &'a mut bool) -> Self {
        Self::boolean(field, OptionKind::Switch)
    }

    pub fn choice<T: ChoiceEnum>(field: &'a mut impl From<T>, value_name: &'static str) -> Self {
        OptionField {
            choices: list_choices::<T>(),
            ..Self::value(field, value_name, parse_choice::<T>)
        }
    }

    pub fn choice_list<T: ChoiceEnum>(
        field: &'a mut impl ListField<T>,
        value_name: &'static str,
    ) -> Self {
        OptionField {
            choices: list_choices::<T>(),
            ..Self::list(field, value_name, parse_choice::<T>)
        }
    }

    /// A path, which need not be UTF-8.
    pub fn path(field: &'a mut impl From<PathBuf>, value_name: &'static str) -> Self {
        let setter = move |text: &OsStr| {
            *field = to_path(text)?.into();
            Ok(())
        };
        Self::new(OptionKind::Value, value_name, Box::new(setter))
    }

    /// Positional paths. Each value is one path, which may contain commas.
    pub fn paths(field: &'a mut Vec<PathBuf>, value_name: &'static str) -> Self {
        let setter = move |text: &OsStr| to_path(text).map(|path| field.push(path));
        Self::new(OptionKind::PositionalList, value_name, Box::new(setter)).required()
    }

    /// Sets the name, and takes the first paragraph of `documentation` as the help text.
    pub fn named(self, name: &'static str, documentation: &'static str) -> Self {
        let help = documentation.split("\n\n").next().unwrap_or_default();
        OptionField { name, help, ..self }
    }

    pub fn required(self) -> Self {
        OptionField { is_required: true, ..self }
    }

    pub fn positional(self) -> Self {
        OptionField { kind: OptionKind::Positional, ..self.required() }
    }

    pub fn signed(self) -> Self {
        OptionField { is_signed: true, ..self }
    }

    pub fn alias(self, alias: &'static str) -> Self {
        OptionField { alias: Some(alias), ..self }
    }

    /// Parses `text` into the field. The error describes the expected syntax.
    pub fn set(&mut self, text: impl AsRef<OsStr>) -> Result<(), String> {
        (self.setter)(text.as_ref())
    }
}

pub trait ListField<T> {
    fn append_item(&mut self, item: T);
}

impl<T> ListField<T> for Vec<T> {
    fn append_item(&mut self, item: T) {
        self.push(item);
    }
}

impl<T> ListField<T> for Option<Vec<T>> {
    fn append_item(&mut self, item: T) {
        self.get_or_insert_default().push(item);
    }
}

fn to_utf8(text: &OsStr) -> Result<&str, String> {
    text.to_str().ok_or_else(|| "expected UTF-8 text".into())
}

fn to_path(text: &OsStr) -> Result<PathBuf, String> {
    if text.is_empty() {
        Err("expected a path, got an empty string".into())
    } else {
        Ok(text.into())
    }
}

fn list_choices<T: ChoiceEnum>() -> Vec<Choice> {
    let to_choice = |variant: &T| Choice {
        names: variant.get_serializations(),
        help: variant.get_documentation(),
    };
    T::VARIANTS.iter().map(to_choice).collect()
}

fn parse_choice<T: ChoiceEnum>(text: &str) -> Result<T, String> {
    let has_name = |variant: &&T| {
        variant.get_serializations().iter().any(|name| name.eq_ignore_ascii_case(text))
    };
    T::VARIANTS.iter().find(has_name).copied().ok_or_else(|| {
        let names = T::VARIANTS.iter().map(|variant| variant.get_serializations()[0]);
        format!("expected one of {}", join_display(names, ", "))
    })
}

/// Lists the fields of a nested struct, under a heading of `--help` unless they have one.
pub fn list_under<'a>(
    heading: &'static str,
    options: &'a mut impl Options,
) -> Vec<OptionField<'a>> {
    let mut fields = options.list_fields();
    fields.iter_mut().for_each(|field| _ = field.heading.get_or_insert(heading));
    fields
}

/// Builds a `Vec<OptionField>`. Each entry is `field => constructor(arguments).modifier()`, and the
/// help text is the field's doc comment.
macro_rules! describe_fields {
    ($options:ident; $(
        $field:ident => $constructor:ident $(::<$type:ty>)? ($($argument:expr),*)
            $(.$modifier:ident($($modifier_argument:expr)?))*,
    )+) => {
        vec![$(
            OptionField::$constructor $(::<$type>)? (&mut $options.$field $(, $argument)*)
                .named(
                    stringify!($field),
                    <Self as documented::DocumentedFieldsOpt>::get_field_docs(stringify!($field))
                        .expect("every option has a doc comment"),
                )
                $(.$modifier($($modifier_argument)?))*
        ),+]
    };
}
pub(crate) use describe_fields;
