//! Writes `manifest.csv`, which lists the DICOM series and source files of each output.

use std::{io::Write, path::Path};

use super::{entry::SeriesSource, run_record::RunRecord};
use crate::{error::Result, report::escape_formula};

pub const MANIFEST_FILE: &str = "manifest.csv";

/// Writes a row for each source file of each case whose outputs in `directory` are intact.
pub fn write_manifest(record: &RunRecord, directory: &Path, writer: impl Write) -> Result<()> {
    let mut table = csv::Writer::from_writer(writer);
    let mut write_row =
        |row: [&str; 6]| table.write_record(row.map(escape_formula)).map_err(std::io::Error::from);
    write_row(["case", "output", "modality", "series_number", "description", "source_file"])?;
    for (case, entry) in record.list_completed(directory, |entry| entry.series.is_some()) {
        let Some(SeriesSource { info, output, files }) = &entry.series else { continue };
        let number = info.number.map_or_default(|number| number.to_string());
        for file in files {
            write_row([case, output, &info.modality, &number, &info.description, file])?;
        }
    }
    Ok(table.flush()?)
}
