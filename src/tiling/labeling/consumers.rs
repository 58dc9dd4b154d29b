//! Row consumers that create label writers or collect logits.

use ndarray::{Array4, ArrayView2, s};

use super::{separable_labels::SeparableLabelWriter, voxelwise_labels::VoxelwiseLabelWriter};
use crate::{
    error::Result,
    geometry::{InverseMapping, MappingKind, Tap},
    image::{ProbabilitySink, Sink},
    tiling::{
        Labeler, RowConsumer,
        slab::{RowRange, Slab},
        slab_row::Finalizer,
    },
};

impl<'a> Labeler<'a> {
    /// Creates the consumer that labels the slab's rows and writes them to `sink`, resampled to
    /// the output grid of `inverse_mapping`.
    pub(crate) fn into_label_writer(
        self,
        inverse_mapping: InverseMapping,
        sink: &'a mut dyn Sink,
        probabilities: Option<&'a mut impl ProbabilitySink>,
    ) -> Box<dyn RowConsumer + 'a> {
        match inverse_mapping.kind {
            MappingKind::Separable(taps) if probabilities.is_none() => {
                Box::new(SeparableLabelWriter::new(self, inverse_mapping.start, taps, sink))
            }
            _ => Box::new(VoxelwiseLabelWriter {
                labeler: self,
                inverse_mapping,
                sink,
                probabilities: probabilities.map(|sink| sink as &mut dyn ProbabilitySink),
            }),
        }
    }
}

/// Creates the labeler from the network's output channel count, known after the first window.
pub type DecisionFn<'a> = dyn Fn(usize) -> Result<Labeler<'a>> + 'a;

/// A label writer that is created when the first window arrives, once the channel count is known.
pub struct LazyLabelWriter<'a, 'b> {
    pub decision_fn: &'b DecisionFn<'a>,
    pub size: [usize; 3],
    pub sink: Option<&'b mut dyn Sink>,
    pub writer: Option<SeparableLabelWriter<'b>>,
}

impl RowConsumer for LazyLabelWriter<'_, '_> {
    fn create_finalizer(&mut self, channel_count: usize) -> Result<Finalizer<'_>> {
        if let Some(sink) = self.sink.take() {
            let labeler = (self.decision_fn)(channel_count)?;
            let taps = self.size.map(Tap::identity);
            self.writer = Some(SeparableLabelWriter::new(labeler, [0; 3], taps, sink));
        }
        self.writer
            .as_mut()
            .expect("a sweep stops at its first error")
            .create_finalizer(channel_count)
    }

    fn consume(&mut self, slab: &Slab, row_range: RowRange) -> Result<()> {
        self.writer.as_mut().map_or(Ok(()), |writer| writer.consume(slab, row_range))
    }
}

/// Copies the blended logits of the whole image into one array.
pub struct LogitCollector {
    /// The axes are (classes, depth, height, width). It has no classes until the first window arrives.
    pub logits: Array4<f32>,
}

impl LogitCollector {
    pub fn new([depth, height, width]: [usize; 3]) -> LogitCollector {
        LogitCollector { logits: Array4::zeros((0, depth, height, width)) }
    }
}

impl RowConsumer for LogitCollector {
    fn create_finalizer(&mut self, channel_count: usize) -> Result<Finalizer<'_>> {
        let (allocated_channels, depth, height, width) = self.logits.dim();
        if allocated_channels == 0 {
            self.logits = Array4::zeros((channel_count, depth, height, width));
        }
        Ok(Finalizer { normalizes: true, keeps_values: true, write_labels: Box::new(|_, _| {}) })
    }

    fn consume(&mut self, slab: &Slab, row_range: RowRange) -> Result<()> {
        let (channel_count, _, _, width) = self.logits.dim();
        for z in row_range[0].clone() {
            for y in row_range[1].clone() {
                let row = ArrayView2::from_shape((width, channel_count), slab.row(z, y).values);
                let row = row.expect("a slab row has width × channel_count values");
                self.logits.slice_mut(s![.., z, y, ..]).assign(&row.t());
            }
        }
        Ok(())
    }
}
