//! The error type, and the macros that construct it.
//!
//! A message is one or more complete sentences with the expected value, the actual value and a
//! remedy. It refers to an option as `` `max_memory=` `` or `` `device="cpu"` ``, which is its name
//! in Rust and Python; the command line prints those as `--max-memory` and `--device cpu`.

use std::path::{Path, PathBuf};

/// A result whose error is [`Error`].
pub type Result<T, E = Error> = std::result::Result<T, E>;

type BoxedError = Box<dyn std::error::Error + Send + Sync>;

/// Why an operation failed. Match on [`Error::without_path`] to get the kind of failure.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// An error that concerns one file.
    #[error("{}: {cause}", path.display())]
    File {
        /// The path of the file, as the caller passed it.
        path: PathBuf,
        /// The underlying error.
        cause: Box<Error>,
    },
    /// An option or argument is invalid, or inputs are inconsistent with each other.
    #[error("{0}")]
    Invalid(String),
    /// An image or model is valid, but uses a feature that slabwise does not implement.
    #[error(transparent)]
    Unsupported(ErrorDetail),
    /// A file is truncated or violates its format.
    #[error(transparent)]
    CorruptFile(ErrorDetail),
    /// An input exceeds a documented size limit.
    #[error(transparent)]
    LimitExceeded(ErrorDetail),
    /// The available host memory or the memory budget is too small.
    #[error(transparent)]
    OutOfMemory(ErrorDetail),
    /// Writing an output would replace a file that must not be replaced.
    #[error(transparent)]
    OutputExists(ErrorDetail),
    /// A bug in slabwise, such as a panic while one case was processed.
    #[error(transparent)]
    Internal(ErrorDetail),
    /// The network output contains NaN or infinity.
    #[error(
        "the network output contains NaN or infinity; check the image for such values, \
         and check that `clip=`, `mean=` and `std=` match the model's training"
    )]
    NonFinite,
    /// A GPU, its driver or one of its libraries is missing or has failed.
    #[error("{0}")]
    Gpu(String),
    /// A GPU has too little memory.
    #[error("{0}")]
    GpuMemory(String),
    /// The operation was cancelled.
    #[error("the operation was cancelled")]
    Stopped,
    /// An operating system call failed, for example because a file is missing or a disk is full.
    #[error(transparent)]
    Io(#[from] std::io::Error),
    /// A candle operation failed.
    #[error(transparent)]
    Candle(#[from] candle_core::Error),
    /// An error from a caller's implementation of [`Predictor`](crate::Predictor),
    /// [`Source`](crate::Source) or [`Sink`](crate::Sink).
    #[error(transparent)]
    Custom(BoxedError),
}

/// The message of an [`Error`], and the lower-level error that caused it, if there is one.
#[derive(Debug, thiserror::Error)]
#[error("{message}")]
pub struct ErrorDetail {
    pub(crate) message: String,
    pub(crate) source: Option<BoxedError>,
}

impl From<String> for ErrorDetail {
    fn from(message: String) -> ErrorDetail {
        ErrorDetail { message, source: None }
    }
}

impl Error {
    /// Returns the error inside an [`Error::File`], or any other error unchanged.
    pub fn without_path(&self) -> &Error {
        match self {
            Error::File { cause, .. } => cause.without_path(),
            other => other,
        }
    }

    /// Attaches `path`, unless the error already has one.
    pub(crate) fn with_path(self, path: &Path) -> Error {
        match self {
            error @ Error::File { .. } => error,
            cause => Error::File { path: path.into(), cause: Box::new(cause) },
        }
    }

    /// Whether the failure is specific to a GPU, so that another device could succeed.
    pub(crate) fn is_gpu_error(&self) -> bool {
        matches!(self, Error::Gpu(_) | Error::GpuMemory(_))
    }
}

/// Constructs the named variant of [`Error`] from a format string.
///
/// `error!(CorruptFile, source = cause, "...")` keeps the lower-level error. `Io` requires a
/// source, which is an `io::Error` or an `io::ErrorKind`, and keeps its kind.
macro_rules! error {
    (Io, source = $source:expr, $($message:tt)+) => {{
        let message = format!($($message)+);
        $crate::Error::Io(std::io::Error::new(std::io::Error::from($source).kind(), message))
    }};
    ($variant:ident, source = $source:expr, $($message:tt)+) => {
        $crate::Error::$variant($crate::error::ErrorDetail {
            message: format!($($message)+),
            source: Some($source.into()),
        })
    };
    ($variant:ident, $($message:tt)+) => { $crate::Error::$variant(format!($($message)+).into()) };
}

/// Returns early unless the condition is true. The other arguments are those of `error!`.
macro_rules! ensure {
    ($condition:expr, $($arguments:tt)+) => {
        match $condition {
            true => {}
            false => return Err($crate::error::error!($($arguments)+)),
        }
    };
}
pub(crate) use ensure;
pub(crate) use error;

/// Attaches a path to the error of a result.
pub(crate) trait PathContext<T> {
    fn with_path(self, path: &Path) -> Result<T>;
}

impl<T, E: Into<Error>> PathContext<T> for Result<T, E> {
    fn with_path(self, path: &Path) -> Result<T> {
        self.map_err(|error| error.into().with_path(path))
    }
}

/// Joins `values` with `separator`, as in `96×96×64`.
pub(crate) fn join_display<T: ToString>(
    values: impl IntoIterator<Item = T>,
    separator: &str,
) -> String {
    let texts: Vec<_> = values.into_iter().map(|value| value.to_string()).collect();
    texts.join(separator)
}

/// Formats a count with its noun, as in `1 case` or `2 cases`.
pub(crate) fn pluralize(count: usize, noun: &str) -> String {
    format!("{count} {noun}{}", if count == 1 { "" } else { "s" })
}
