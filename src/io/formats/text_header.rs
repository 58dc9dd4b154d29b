//! Parses the key/value text headers of NRRD and MetaImage files.

use std::{
    collections::HashMap,
    fs::File,
    io::{BufRead, BufReader, Read},
    path::{Path, PathBuf},
    str::FromStr,
};

use crate::{
    error::{Result, ensure, error, join_display},
    geometry::Vector,
    system::filesystem::resolve_sibling_path,
};

const MAX_HEADER_BYTES: u64 = 64 << 20;

/// Reads lines from the first [`MAX_HEADER_BYTES`] of a file.
pub struct HeaderLineReader {
    file: std::io::Take<BufReader<File>>,
}

impl HeaderLineReader {
    pub fn open(path: &Path) -> Result<HeaderLineReader> {
        Ok(HeaderLineReader { file: BufReader::new(File::open(path)?).take(MAX_HEADER_BYTES) })
    }

    /// Returns the next line without surrounding whitespace, or `None` at the end of the file.
    pub fn read_line(&mut self) -> Result<Option<String>> {
        let mut line = vec![];
        let len = self.file.read_until(b'\n', &mut line)?;
        ensure!(
            self.file.limit() > 0,
            LimitExceeded,
            "the header exceeds the limit of 64 MiB; save the image again"
        );
        Ok((len > 0).then(|| String::from_utf8_lossy(&line).trim().trim_matches('\u{feff}').into()))
    }

    /// Returns the byte offset of the next line.
    pub fn position(&self) -> u64 {
        MAX_HEADER_BYTES - self.file.limit()
    }
}

#[derive(Default)]
pub struct HeaderFields(HashMap<String, String>);

/// Keys are compared without regard to case and whitespace.
fn normalize_key(name: &str) -> String {
    name.to_lowercase().replace([' ', '\t'], "")
}

impl HeaderFields {
    pub fn insert(&mut self, name: &str, value: &str) {
        self.0.insert(normalize_key(name), value.trim().into());
    }

    /// `names` lists the alternative names of one field, separated by `|`.
    pub fn get_text(&self, names: &str) -> Option<&str> {
        names.split('|').find_map(|name| self.0.get(&normalize_key(name))).map(String::as_str)
    }

    pub fn require(&self, name: &str) -> Result<&str> {
        self.get_text(name).ok_or_else(|| {
            error!(CorruptFile, "the header has no '{name}' field; save the image again")
        })
    }

    /// Parses at least `count` numbers, separated by whitespace, commas or parentheses.
    pub fn parse_numbers<T: FromStr>(&self, names: &str, count: usize) -> Result<Option<Vec<T>>> {
        let parse = |text: &str| {
            parse_number_list(text).filter(|numbers| numbers.len() >= count).ok_or_else(|| {
                let name = names.split('|').next().unwrap_or(names);
                error!(
                    CorruptFile,
                    "the header field '{name}' is invalid: expected {count} number(s), got \
                     '{text:.80}'; correct the header"
                )
            })
        };
        self.get_text(names).map(parse).transpose()
    }

    pub fn parse_number<T: FromStr + Copy>(&self, names: &str) -> Result<Option<T>> {
        Ok(self.parse_numbers(names, 1)?.map(|numbers| numbers[0]))
    }

    /// Returns the size of each axis, fastest-varying first, from the fields `rank_key` and
    /// `sizes_key`.
    pub fn parse_sizes(&self, rank_key: &str, sizes_key: &str) -> Result<Vec<usize>> {
        self.require(rank_key).and(self.require(sizes_key))?;
        let rank = self.parse_number(rank_key)?.unwrap_or(0);
        ensure!(
            (1..=16).contains(&rank),
            CorruptFile,
            "the header has no valid size: expected 1 to 16 axes, got {rank}; save the image again"
        );
        Ok(self.parse_numbers(sizes_key, rank)?.unwrap_or_default()[..rank].into())
    }
}

pub fn parse_number_list<T: FromStr>(text: &str) -> Option<Vec<T>> {
    let tokens = text.split([' ', '\t', ',', '(', ')']).filter(|token| !token.is_empty());
    tokens.map(|token| token.parse().ok()).collect()
}

/// Returns the first three `values`, padded with zeros.
pub fn pad_to_vector(values: &[f64]) -> Vector {
    std::array::from_fn(|index| values.get(index).copied().unwrap_or(0.0))
}

/// Joins `values` with `separator`. Adding 0.0 converts negative zero to zero.
pub fn format_numbers(values: &[f64], separator: &str) -> String {
    join_display(values.iter().map(|value| value + 0.0), separator)
}

/// Resolves the detached data file `name` of the header at `path`.
pub fn resolve_data_file(path: &Path, name: &str) -> Result<PathBuf> {
    let tokens: Vec<&str> = name.split_whitespace().collect();
    ensure!(
        tokens.first() != Some(&"LIST") && !(tokens.len() >= 4 && tokens[0].contains('%')),
        Unsupported,
        "the voxel data is split across multiple files, which is not supported; save the image \
         with one data file"
    );
    let data_path = resolve_sibling_path(path, name.as_ref()).ok_or_else(|| {
        error!(
            Unsupported,
            "the data file '{name}' is outside the header's directory; move it into that \
             directory, and update the header"
        )
    })?;
    ensure!(
        data_path.is_file(),
        Io,
        source = std::io::ErrorKind::NotFound,
        "the data file '{name}' does not exist; put it in the header's directory"
    );
    Ok(data_path)
}
