//! Images and label maps in memory, and the traits that stream them. Nothing here accesses files.

mod channel_masks;
mod class_sets;
mod classes;
mod components;
mod label_map;
mod limits;
mod nodata;
mod paint_order;
mod probability_sink;
mod row_source;
pub(crate) mod sample_type;
mod source;
pub(crate) mod voxel_buffer;

pub(crate) use self::{
    channel_masks::encode_channels,
    class_sets::{ClassSets, ValueTable},
    components::fill_holes,
    label_map::{LabelMapBuilder, LabelRules, with_labels},
    limits::{MAX_IN_MEMORY_VALUES, checked_value_count, rows_per_band, value_count_within_limit},
    nodata::{NanDetector, NodataRun, NodataSource, get_nodata_label, replace_nan, write_nodata},
    paint_order::build_label_lookup,
    probability_sink::{ProbabilityRun, ProbabilitySink},
    row_source::RowSource,
    sample_type::SampleType,
    source::{ConcatSource, MappedSource, PermutedSource},
};
pub use self::{
    classes::{Class, Classes},
    label_map::LabelMap,
    source::{Sink, Source},
};
