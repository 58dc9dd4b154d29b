//! Determines the inputs, ground truth and output paths of every case before any work starts.

mod channels;
mod discovery;
pub mod list;
pub mod outputs;
mod pairing;
pub mod query;
mod selection;
pub mod series_filter;
