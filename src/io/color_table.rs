//! Maps between labels and colors, with the built-in palette or a dataset's color table.

use std::{collections::BTreeMap, fs, path::Path};

use crate::{
    error::{PathContext, Result, ensure, error},
    image::Classes,
};

pub type Color = [u8; 3];

/// Returns black for the background, and bright hues separated by the golden angle for others.
pub fn label_color(label: u16) -> Color {
    let hue = f64::from(label) * 0.381_966 + 0.18;
    let compute_channel =
        |channel: f64| 150.0 + 105.0 * (std::f64::consts::TAU * (hue - channel / 3.0)).cos();
    [0.0, 1.0, 2.0].map(|channel| if label == 0 { 0 } else { compute_channel(channel) as u8 })
}

/// Returns the palette of the label maps that slabwise writes. In a file with this palette, the
/// indices are the labels, regardless of any color table.
pub fn default_palette() -> Vec<Color> {
    (0..=255).map(label_color).collect()
}

/// The label and name of each color, from a CSV file.
#[derive(Debug)]
pub struct ColorTable {
    labels: BTreeMap<Color, u16>,
    names: Vec<(u16, Option<String>)>,
}

/// The column indices of a color table's fields.
struct ColumnIndices {
    label: Option<usize>,
    name: Option<usize>,
    /// Three columns for red, green and blue, or one column that contains all three.
    color: Vec<usize>,
}

impl ColumnIndices {
    /// Returns `None` if `row` does not name the color columns.
    fn from_header(row: &csv::StringRecord) -> Option<ColumnIndices> {
        let find = |names: &[&str]| {
            names
                .iter()
                .find_map(|name| row.iter().position(|cell| cell.eq_ignore_ascii_case(name)))
        };
        let rgb_columns = [["r", "red"], ["g", "green"], ["b", "blue"]].map(|names| find(&names));
        let find_combined_column = || Some(vec![find(&["colour", "color", "rgb", "hex"])?]);
        Some(ColumnIndices {
            label: find(&["label", "id", "index"]),
            name: find(&["name", "class", "class_name", "class_names"]),
            color: rgb_columns.into_iter().collect::<Option<_>>().or_else(find_combined_column)?,
        })
    }
}

/// Parses a hexadecimal color such as `#804080`, or three numbers such as `(128, 64, 128)`.
fn parse_color(text: &str) -> Option<Color> {
    let digits = text.trim_start_matches('#');
    if let Some(rgb) = u32::from_str_radix(digits, 16).ok().filter(|_| digits.len() == 6) {
        let [_, color @ ..] = rgb.to_be_bytes();
        return Some(color);
    }
    let numbers = text.split([' ', ',', '(', ')', '[', ']']).filter(|part| !part.is_empty());
    numbers.map(parse_integer).collect::<Option<Vec<u8>>>()?.try_into().ok()
}

/// Parses an integer, which spreadsheets and pandas may write as `3.0`.
fn parse_integer<T: std::str::FromStr>(text: &str) -> Option<T> {
    text.trim_suffix(".0").parse().ok()
}

impl ColorTable {
    /// Returns the stable serialization that resume fingerprints hash.
    pub fn serialize(&self) -> serde_json::Value {
        serde_json::json!({"labels": self.labels.iter().collect::<Vec<_>>(), "names": self.names})
    }

    pub fn read(path: &Path) -> Result<ColorTable> {
        let text = fs::read_to_string(path).map_err(|error| {
            let message = format!("the color table cannot be read ({error})");
            match error.kind() {
                std::io::ErrorKind::InvalidData => {
                    error!(CorruptFile, source = error, "{message}; expected a CSV file in UTF-8")
                }
                _ => error!(Io, source = error, "{message}; check the path in `colours=`"),
            }
        });
        text.and_then(|text| ColorTable::parse(&text)).with_path(path)
    }

    fn parse(text: &str) -> Result<ColorTable> {
        let find_header = |delimiter: u8| {
            let mut reader = csv::ReaderBuilder::new();
            reader.has_headers(false).flexible(true).trim(csv::Trim::All).delimiter(delimiter);
            let mut rows = reader.from_reader(text.as_bytes()).into_records().flatten();
            Some((rows.find_map(|row| ColumnIndices::from_header(&row))?, rows))
        };
        let (columns, rows) = b",;\t".iter().copied().find_map(find_header).ok_or_else(|| {
            error!(
                Invalid,
                "the color table has no header; expected a first line such as label,name,r,g,b or \
                 label,name,color"
            )
        })?;
        let mut table = ColorTable { labels: BTreeMap::new(), names: vec![] };
        for row in rows.filter(|row| row.iter().any(|cell| !cell.is_empty())) {
            let line = row.position().map_or(0, csv::Position::line);
            let cell = |column| row.get(column).unwrap_or("");
            let color_text =
                columns.color.iter().map(|&column| cell(column)).collect::<Vec<_>>().join(" ");
            let color = parse_color(&color_text).ok_or_else(|| {
                error!(
                    Invalid,
                    "line {line}: '{color_text}' is not a valid color; expected three numbers from 0 \
                     to 255, or #rrggbb"
                )
            })?;
            let label_text =
                columns.label.map_or(table.names.len().to_string(), |column| cell(column).into());
            let label = parse_integer(&label_text).ok_or_else(|| {
                error!(
                    Invalid,
                    "line {line}: '{label_text}' is not a valid label; expected an integer from 0 to 65535"
                )
            })?;
            let previous_label = table.labels.insert(color, label).unwrap_or(label);
            ensure!(
                previous_label == label,
                Invalid,
                "line {line}: the color {color:?} is label {previous_label} already, and cannot \
                 also be label {label}; remove one of the two lines"
            );
            let name = columns.name.map(cell).filter(|name| !name.is_empty());
            table.names.push((label, name.map(String::from)));
        }
        ensure!(
            !table.labels.is_empty(),
            Invalid,
            "the color table has no colors; expected one line per color below the header"
        );
        Ok(table)
    }

    pub fn find_label(&self, color: Color) -> Option<u16> {
        self.labels.get(&color).copied()
    }

    /// Returns the classes of all labels that are not `excluded`. A label with several colors gets
    /// the name of the first.
    pub fn to_classes(&self, excluded: &[u16]) -> Classes {
        Classes::from_labels(
            self.names.iter().rev().filter(|(label, _)| !excluded.contains(label)).cloned(),
        )
    }
}

#[test]
fn common_csv_dialects_are_parsed_and_invalid_tables_are_rejected() {
    for text in [
        "label,name,r,g,b\n0,void,0,0,0\n1,road,128,64,128\n",
        "\u{feff}Name;Red;Green;Blue\r\nvoid;0;0;0\r\n;;;\r\nroad; 128;64;128.0\r\n",
        "My classes\n\nid\tcolor\tclass\n1\t#804080\troad\n0\t000000\tvoid",
        "name,rgb\nvoid,\"(0, 0, 0)\"\nroad,\"128,64,128\"\n",
    ] {
        let table = ColorTable::parse(text).unwrap();
        assert_eq!(
            [[0; 3], [128, 64, 128], [1; 3]].map(|color| table.find_label(color)),
            [Some(0), Some(1), None]
        );
        assert_eq!(table.to_classes(&[]), Classes::named(&["void", "road"]).unwrap());
    }
    for (text, expected) in [
        ("0,0,0\n", "no header"),
        ("r,g,b\n", "no colors"),
        ("r,g,b\n0,0,0\n1,2,300\n", "line 3: '1 2 300'"),
        ("r,g,b\n0,0,0\n0,0,0\n", "label 0 already"),
        ("label,r,g,b\nroad,0,0,0\n", "'road' is not a valid label"),
    ] {
        let message = ColorTable::parse(text).err().unwrap().to_string();
        assert!(message.contains(expected), "{message}");
    }
}
