//! The `Tiling` methods that run a sweep over an image and return its labels or logits.

use std::sync::OnceLock;

use ndarray::Array4;

use super::{
    ChannelSets, Decision, Labeler, Predictor, RunWindowsFn, Sweep, SweepTimings, Tiling,
    WindowStream,
    labeling::consumers::{DecisionFn, LazyLabelWriter, LogitCollector},
    predict_all_windows,
};
use crate::{
    error::Result,
    geometry::AxisOrder,
    image::{LabelMap, Sink, Source, ValueTable, build_label_lookup},
};

/// How channels map to stored values. It is known once the network has produced its first output.
struct LabelEncoding {
    /// The number of labels, including the background.
    label_count: usize,
    /// The code of each set of channels, if channels may overlap.
    channel_sets: Option<ChannelSets>,
}

/// A label map whose values are codes of class sets if the channels may overlap.
pub(crate) struct EncodedLabels {
    pub labels: LabelMap,
    pub values: ValueTable,
    /// The number of labels, including the background.
    pub label_count: usize,
}

impl Tiling {
    /// Segments an image without keeping all of its logits in memory. Where thresholded channels
    /// overlap, the channel with the fewest voxels determines the label, so that no region is
    /// erased.
    pub fn segment(
        &self,
        image: &dyn Source,
        predictor: &mut dyn Predictor,
        decision: Decision,
    ) -> Result<LabelMap> {
        let mut run_windows =
            |stream: &mut dyn WindowStream| predict_all_windows(predictor, stream);
        let EncodedLabels { mut labels, values, label_count } =
            self.segment_channels(image, &mut run_windows, &|_| Ok(decision))?;
        if let Some(class_sets) = &values.class_sets {
            let lookup = build_label_lookup(&labels, image.size(), class_sets, label_count, None)?;
            labels.remap(&lookup);
            labels.narrow_to_u8();
        }
        Ok(labels)
    }

    /// Like [`Tiling::segment`], but keeps every class of a voxel where channels overlap. `decide`
    /// receives the number of output channels of the network.
    pub(crate) fn segment_channels(
        &self,
        image: &dyn Source,
        run_windows: &mut RunWindowsFn,
        decide: &dyn Fn(usize) -> Result<Decision>,
    ) -> Result<EncodedLabels> {
        let encoding = OnceLock::<LabelEncoding>::new();
        let decision_fn = |channel_count| {
            let decision = decide(channel_count)?;
            let is_threshold = decision != Decision::Argmax;
            let channel_sets = (is_threshold && channel_count > 1)
                .then(|| ChannelSets::new(channel_count))
                .transpose()?;
            let label_count = channel_count + usize::from(is_threshold);
            let encoding = encoding.get_or_init(|| LabelEncoding { label_count, channel_sets });
            Ok(Labeler { channel_sets: encoding.channel_sets.as_ref(), ..decision.into() })
        };
        let mut labels = LabelMap::zeros(image.size());
        self.segment_with_decision_fn(image, run_windows, &decision_fn, &mut labels)?;
        let LabelEncoding { label_count, channel_sets } =
            encoding.into_inner().unwrap_or(LabelEncoding { label_count: 1, channel_sets: None });
        let values = ValueTable {
            class_sets: channel_sets.as_ref().map(ChannelSets::to_class_sets).transpose()?,
            channel_count: channel_sets.map(|_| label_count - 1),
            nodata: None,
        };
        Ok(EncodedLabels { labels, values, label_count })
    }

    /// Like [`Tiling::segment`], but writes the labels to `sink` as soon as they are final. Region
    /// sizes are unknown at that point, so where thresholded channels overlap, the last one wins.
    pub fn segment_into(
        &self,
        image: &dyn Source,
        predictor: &mut dyn Predictor,
        decision: Decision,
        sink: &mut dyn Sink,
    ) -> Result<()> {
        self.segment_stream(
            image,
            &mut |stream| predict_all_windows(predictor, stream),
            decision,
            sink,
        )
        .map(drop)
    }

    /// Like [`Tiling::segment_into`], with a custom window loop. Public for `benches/blend.rs`.
    #[doc(hidden)]
    pub fn segment_stream(
        &self,
        image: &dyn Source,
        run_windows: &mut RunWindowsFn,
        decision: Decision,
        sink: &mut dyn Sink,
    ) -> Result<SweepTimings> {
        self.segment_with_decision_fn(image, run_windows, &|_| Ok(decision.into()), sink)
    }

    fn segment_with_decision_fn(
        &self,
        image: &dyn Source,
        run_windows: &mut RunWindowsFn,
        decision_fn: &DecisionFn,
        sink: &mut dyn Sink,
    ) -> Result<SweepTimings> {
        let mut writer =
            LazyLabelWriter { decision_fn, size: image.size(), sink: Some(sink), writer: None };
        Sweep::new(self, image, AxisOrder::IDENTITY)?.run(run_windows, &mut writer, &mut |_, _| {})
    }

    /// Returns the blended logits, with shape (classes, depth, height, width). They need four bytes
    /// per class and voxel; [`Tiling::segment`] never allocates such an array.
    pub fn logits(&self, image: &dyn Source, predictor: &mut dyn Predictor) -> Result<Array4<f32>> {
        self.blend_stream(image, AxisOrder::IDENTITY, &mut |stream| {
            predict_all_windows(predictor, stream)
        })
    }

    pub(crate) fn blend_stream(
        &self,
        image: &dyn Source,
        order: AxisOrder,
        run_windows: &mut RunWindowsFn,
    ) -> Result<Array4<f32>> {
        let mut collector = LogitCollector::new(image.size());
        Sweep::new(self, image, order)?.run(run_windows, &mut collector, &mut |_, _| {})?;
        Ok(collector.logits)
    }
}
