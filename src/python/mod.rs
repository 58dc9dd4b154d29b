//! `slabwise._native`: the extension module that the package in `python/` calls.

mod accumulator;
mod arrays;
mod commands;
mod exceptions;
mod gil;
mod keywords;
mod model;
mod scores;
mod segment;
mod window_layout;

use pyo3::prelude::*;

use self::exceptions::SlabwiseError;

#[pymodule]
fn _native(module: &Bound<PyModule>) -> PyResult<()> {
    let py = module.py();
    module.add("__version__", env!("CARGO_PKG_VERSION"))?;
    module.add("SlabwiseError", py.get_type::<SlabwiseError>())?;
    module.add_class::<accumulator::LogitAccumulator>()?;
    module.add_class::<window_layout::WindowLayout>()?;
    module.add_class::<model::Model>()?;
    module.add_class::<scores::Scores>()?;
    module.add_function(wrap_pyfunction!(commands::main, module)?)?;
    module.add_function(wrap_pyfunction!(commands::list_device_options, module)?)?;
    module.add_function(wrap_pyfunction!(commands::list_model_options, module)?)?;
    module.add_function(wrap_pyfunction!(commands::run_command, module)?)?;
    module.add_function(wrap_pyfunction!(segment::segment, module)?)
}
