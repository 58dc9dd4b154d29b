//! Adds context to an import error without changing its variant.

use crate::error::{Error, error};

/// Returns an error with `message` and the variant of `original`.
pub fn replace_message(original: &Error, message: String) -> Error {
    match original.without_path() {
        Error::Unsupported(_) => error!(Unsupported, "{message}"),
        Error::CorruptFile(_) => error!(CorruptFile, "{message}"),
        Error::LimitExceeded(_) => error!(LimitExceeded, "{message}"),
        Error::Io(cause) => error!(Io, source = cause.kind(), "{message}"),
        _ => error!(Invalid, "{message}"),
    }
}
