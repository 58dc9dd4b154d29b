//! Presents scores as a table and as report files, and draws labels over images.

mod csv_file;
mod html;
mod nnunet;
mod overlay;
mod preview;
mod summary;
mod table;
mod worst_cases;

use std::{
    cell::LazyCell,
    path::{Path, PathBuf},
};

pub(crate) use self::{
    csv_file::escape_formula, html::read_case_figures, preview::write_preview,
    worst_cases::WorstCases,
};
use crate::{
    error::{PathContext, Result},
    metrics::{Convention, Scores, compute_summaries, write_json},
    system::filesystem::write_atomically,
};

#[derive(Clone, Copy, PartialEq)]
enum ReportFormat {
    Csv,
    Json,
    Html,
    NnunetSummary,
}

const REPORT_FILE_NAMES: [(&str, ReportFormat); 4] = [
    ("scores.csv", ReportFormat::Csv),
    ("scores.json", ReportFormat::Json),
    ("report.html", ReportFormat::Html),
    ("summary.json", ReportFormat::NnunetSummary),
];

struct ReportFile {
    path: PathBuf,
    format: ReportFormat,
}

/// The report files that a run will write.
#[derive(Default)]
pub(crate) struct ReportFiles(Vec<ReportFile>);

impl ReportFiles {
    /// Selects every report that `convention` has, in `directory`.
    pub fn for_directory(directory: &Path, convention: Convention) -> ReportFiles {
        let files = REPORT_FILE_NAMES
            .into_iter()
            .filter(|(_, format)| {
                *format != ReportFormat::NnunetSummary || convention == Convention::Nnunet
            })
            .map(|(name, format)| ReportFile { path: directory.join(name), format });
        ReportFiles(files.collect())
    }

    /// Selects the single report `path` and, under the nnU-Net convention, a sibling summary.json.
    /// Returns `None` if `path` is a directory or does not have the extension of a report.
    pub fn for_file(path: &Path, convention: Convention) -> Option<ReportFiles> {
        let extension = path.extension().filter(|_| !path.is_dir())?;
        let has_same_extension = |name: &str| {
            Path::new(name).extension().is_some_and(|other| extension.eq_ignore_ascii_case(other))
        };
        let &(_, format) = REPORT_FILE_NAMES.iter().find(|(name, _)| has_same_extension(name))?;
        let mut files = ReportFiles::for_directory(path.parent()?, convention).0;
        files.retain(|file| file.format == ReportFormat::NnunetSummary);
        if files.iter().all(|file| file.path != path) {
            files.push(ReportFile { path: path.into(), format });
        }
        Some(ReportFiles(files))
    }

    pub fn paths(&self) -> impl Iterator<Item = &Path> {
        self.0.iter().map(|file| file.path.as_path())
    }

    /// Returns the path of the HTML report, if it is selected.
    pub fn get_html_path(&self) -> Option<&Path> {
        self.0.iter().find(|file| file.format == ReportFormat::Html).map(|file| file.path.as_path())
    }

    pub fn write(&self, scores: &Scores, worst_cases: &WorstCases) -> Result<()> {
        self.write_redirected(Path::to_owned, scores, worst_cases)
    }

    /// Writes each report to `redirect(path)`. Errors name the original path.
    pub fn write_redirected(
        &self,
        redirect: impl Fn(&Path) -> PathBuf,
        scores: &Scores,
        worst_cases: &WorstCases,
    ) -> Result<()> {
        let summary = LazyCell::new(|| compute_summaries(scores));
        self.0.iter().try_for_each(|ReportFile { path, format }| {
            let result = write_atomically(&redirect(path), |writer| match format {
                ReportFormat::Csv => csv_file::write_csv(scores, writer),
                ReportFormat::Json => write_json(scores, Some(&summary), writer),
                ReportFormat::Html => {
                    html::write_html(scores, &summary, &worst_cases.lock_cases(), writer)
                }
                ReportFormat::NnunetSummary => nnunet::write_nnunet_summary(scores, writer),
            });
            result.with_path(path)
        })
    }
}

impl Scores {
    /// Writes a `.csv`, `.json` or `.html` report. Any other `path` is a directory that receives
    /// all three. Existing files are replaced. The HTML report has no figures of the cases.
    pub fn write(&self, path: impl AsRef<Path>) -> Result<()> {
        let path = path.as_ref();
        let single_file = ReportFiles::for_file(path, self.convention()).map(|mut files| {
            files.0.retain(|file| file.path == path);
            files
        });
        single_file
            .unwrap_or_else(|| ReportFiles::for_directory(path, self.convention()))
            .write(self, &WorstCases::default())
    }
}
