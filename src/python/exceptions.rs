//! Converts between [`Error`] and Python exceptions.

use std::io;

use pyo3::{exceptions::PyValueError, prelude::*};

use crate::error::Error;

pyo3::create_exception!(
    slabwise,
    SlabwiseError,
    PyValueError,
    "An image, a model or an option is invalid or unsupported."
);

/// An exception that the caller's model raised is raised again unchanged. A failed system call
/// becomes the matching subclass of `OSError`.
impl From<Error> for PyErr {
    fn from(mut error: Error) -> PyErr {
        let message = error.to_string();
        while let Error::File { cause, .. } = error {
            error = *cause;
        }
        match error {
            Error::Custom(cause) if cause.is::<PyErr>() => {
                *cause.downcast().expect("the type was checked")
            }
            Error::Io(cause) => io::Error::new(cause.kind(), message).into(),
            _ => SlabwiseError::new_err(message),
        }
    }
}

impl From<PyErr> for Error {
    fn from(exception: PyErr) -> Error {
        Error::Custom(Box::new(exception))
    }
}
