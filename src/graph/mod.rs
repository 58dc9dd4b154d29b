//! The intermediate representation of a network, with its optimization, fusion and memory planning.

pub mod arena;
pub mod fusion;
mod ir;
pub mod ops;
pub mod optimize;
mod patterns;
#[cfg_attr(not(feature = "cli"), allow(dead_code))]
pub mod reference_networks;
pub mod synthetic;
pub mod value_range;

pub(crate) use self::ir::ArgMaxTies;
pub use self::ir::{
    Attention, BinaryOp, ChannelOp, Conv, ConvGeometry, GlobalPool, Graph, Node, Norm, Op,
    Pointwise, TensorShape, TokenGroups, UnaryOp,
};
