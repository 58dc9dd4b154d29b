//! Importers that convert model files to a [`Graph`](crate::graph::Graph).

mod error_context;
pub mod onnx;
pub mod torch;
