//! Combines a network with its recipe, to turn an image into labels.

mod compiled;
mod config;
mod description;
mod fingerprint;
mod inference;
mod input;
mod input_geometry;
pub(crate) mod loader;
mod memory_estimate;
mod output_spec;
mod postprocess;
mod profiling;
mod resolved;
mod spec;
mod task;
mod window_override;

use std::{path::Path, sync::Arc, time::Duration};

use ndarray::{Array4, ArrayView4, Axis, Zip, aview1};

pub use self::config::{
    options::{Decide, Largest, Resample, Stage, Standardise},
    settings::Settings,
};
use self::{
    compiled::{CompiledNetwork, PreparedNetwork},
    config::framework_config::FrameworkConfig,
    loader::ModelDefinition,
    window_override::ReducedWindowCache,
};
#[cfg(feature = "python")]
pub(crate) use self::{
    config::recipe::tiling_from_settings,
    output_spec::{check_paint_order, resolve_decision},
};
pub(crate) use self::{
    config::{
        recipe::{Recipe, format_input_size, parse_assumed_spacing},
        settings::parse_list,
    },
    description::ModelDescription,
    memory_estimate::{MemoryEstimate, SweepEstimate},
    postprocess::Prediction,
    resolved::{ResolvedModel, load_classes},
    spec::{ModelFingerprints, ModelSpec},
    task::InferenceTask,
};
use crate::{
    backend::{Backend, Profile, check_window_shape},
    error::{PathContext, Result},
    image::{Classes, LabelMap, Source},
    io::{DEFAULT_CACHE_BYTES, Image, ImageMetadata, ImagePath, LabelStorage, Segmentation},
    system::{filesystem::create_parent_directory, memory::ScratchLimit},
    tiling::{Predictor, Preset, SweepTimings},
};

/// A network and its recipe. Load it once and use it for any number of images.
///
/// As a [`Predictor`], it runs only the network, on one window that is already preprocessed.
pub struct Model {
    network: CompiledNetwork,
    /// The output buffer of [`Predictor::predict`]. It is empty until that method needs it.
    logits: Array4<f32>,
    /// Present only with the mmseg preset, which reduces the window for small images.
    reduced_window_cache: Option<ReducedWindowCache>,
}

/// A model that is loaded and validated, but not yet compiled for a backend.
pub(crate) struct PreparedModel {
    network: PreparedNetwork,
    /// Present only with the mmseg preset, which compiles it again for small images.
    definition: Option<ModelDefinition>,
}

impl PreparedModel {
    pub fn load(path: &Path, settings: &Settings) -> Result<PreparedModel> {
        let definition = loader::load_definition(path, settings)
            .and_then(|definition| definition.with_overrides(settings));
        PreparedModel::new(path, definition.with_path(path)?)
    }

    /// `definition` was loaded from `path`. The path is not read again.
    pub fn new(path: &Path, definition: ModelDefinition) -> Result<PreparedModel> {
        let kept = (definition.settings.preset == Some(Preset::Mmseg)).then(|| definition.clone());
        Ok(PreparedModel { network: PreparedNetwork::new(path, definition)?, definition: kept })
    }

    pub fn compile(self, backend: &Backend) -> Result<Model> {
        Ok(Model {
            network: self.network.compile(backend)?,
            logits: Array4::default([0; 4]),
            reduced_window_cache: self
                .definition
                .map(|definition| ReducedWindowCache::new(definition, backend)),
        })
    }
}

impl Model {
    /// Loads and compiles a model. `settings` override its recipe.
    ///
    /// `model` is an `.onnx` file (with an optional `.toml` recipe of the same name), an nnU-Net
    /// model directory, a MONAI bundle, or the name of a built-in model.
    pub fn open(model: impl AsRef<Path>, settings: &Settings, backend: &Backend) -> Result<Model> {
        PreparedModel::load(model.as_ref(), settings)?.compile(backend)
    }

    /// Returns the name of each label, starting with the background.
    pub fn classes(&self) -> &[String] {
        self.spec().classes()
    }

    /// Returns the classes to score: the regions of a region-based nnU-Net model, and otherwise
    /// one class per label.
    pub fn scored_classes(&self) -> Classes {
        self.spec().output.scored_classes.clone()
    }

    /// Describes the device that runs the network. For a GPU, this includes the current precision,
    /// batch size and memory use.
    pub fn device(&self) -> String {
        self.network.engine.describe()
    }

    pub(crate) fn recipe(&self) -> &Recipe {
        &self.spec().recipe
    }

    pub(crate) fn spec(&self) -> &Arc<ModelSpec> {
        &self.network.spec
    }

    /// Whether the model is the second stage of an nnU-Net cascade, which needs the first stage's
    /// labels.
    pub fn is_cascade(&self) -> bool {
        self.recipe().is_cascade()
    }

    /// Opens an image as input for this model. Unlike [`Image::open`], it drops an opaque alpha
    /// channel and converts a grayscale 2D image to one or three channels, if the model needs that.
    pub fn open_image(&self, path: impl AsRef<Path>) -> Result<Image> {
        self.open_case(&[path], None)
    }

    /// Opens each of `files` like [`Model::open_image`], and concatenates their channels in order.
    /// `previous` is the first stage's label map, which only a cascade requires and accepts.
    pub fn open_case(&self, files: &[impl AsRef<Path>], previous: Option<&Path>) -> Result<Image> {
        let inputs: Vec<ImagePath> = files.iter().map(|file| file.as_ref().into()).collect();
        Image::read_completely(|decoders| {
            self.recipe().open_inputs(&inputs, previous, DEFAULT_CACHE_BYTES, decoders)
        })
    }

    /// Segments `image`, and returns a label map on the same grid.
    pub fn segment(&mut self, image: &Image) -> Result<LabelMap> {
        let segmentation = self.segment_with_spill(&image.metadata, image, None)?;
        Ok(segmentation.into_label_map().expect("labels without a spill directory are in memory"))
    }

    /// Segments `image` and writes the labels to `path`, like [`Image::write_labels`] but with the
    /// class names if the format can store them.
    ///
    /// A large label map is spilled to a temporary file in the output directory, unless the recipe
    /// keeps the largest connected components, which requires the complete map in memory.
    pub fn segment_to_file(&mut self, image: &Image, path: impl AsRef<Path>) -> Result<()> {
        let path = path.as_ref();
        image.metadata.check_output(path)?;
        let spills_labels =
            LabelStorage::should_spill(image.size()) && !self.spec().needs_in_memory_labels();
        let spill_directory =
            spills_labels.then(|| create_parent_directory(path).with_path(path)).transpose()?;
        let labels = self.segment_with_spill(&image.metadata, image, spill_directory.as_deref())?;
        labels.with_label_content(|content| {
            image.metadata.write_output(content, self.classes(), path)
        })
    }

    /// Segments `image`. The labels are stored in a temporary file in `spill_directory`, or in
    /// memory if that is `None`.
    pub(crate) fn segment_with_spill(
        &mut self,
        metadata: &ImageMetadata,
        image: &dyn Source,
        spill_directory: Option<&Path>,
    ) -> Result<Segmentation> {
        let task = InferenceTask {
            metadata,
            image,
            label_spill_directory: spill_directory,
            probability_spill_directory: None,
            slab_limit_bytes: usize::MAX,
            scratch_limit: ScratchLimit::UNLIMITED,
        };
        let (mut predictions, _) =
            self.run_inference(&[task], &mut |_, _| {}).with_path(&metadata.path)?;
        Ok(predictions.remove(0).segmentation)
    }

    /// Returns one prediction per task, or an error if any task fails.
    ///
    /// Consecutive images with the same axis order and window size share batches. `progress`
    /// receives the number of completed forward passes and their total.
    pub(crate) fn run_inference(
        &mut self,
        tasks: &[InferenceTask],
        progress: &mut dyn FnMut(usize, usize),
    ) -> Result<(Vec<Prediction>, SweepTimings)> {
        let cache = self.reduced_window_cache.as_mut();
        inference::run_inference(&mut self.network, cache, tasks, progress)
    }

    /// Returns the host memory that the engine has yet to allocate.
    pub(crate) fn pending_host_bytes(&self) -> usize {
        self.network.engine.pending_host_bytes()
    }

    /// Halves the batch size to save host memory. Returns `false` if it cannot be reduced.
    pub(crate) fn reduce_batch_size(&mut self) -> Result<bool> {
        self.network.engine.reduce_batch_size()
    }

    /// Measures the time of each layer of the network.
    pub(crate) fn profile_layers(&mut self) -> Result<Profile> {
        profiling::profile_layers(&mut self.network)
    }

    /// Measures the time of one forward pass on one window, within a full batch.
    pub(crate) fn measure_window_time(&mut self) -> Result<Duration> {
        profiling::measure_window_time(&mut self.network)
    }
}

impl Predictor for Model {
    fn predict(&mut self, window: ArrayView4<'_, f32>) -> Result<ArrayView4<'_, f32>> {
        let CompiledNetwork { spec, input_shape, engine, head } = &mut self.network;
        check_window_shape(&window, *input_shape)?;
        let graph_order = spec.recipe.graph_axis_order();
        let features = graph_order.inverse().view(engine.predict(graph_order.view(window))?);
        let Some(head) = &*head else { return Ok(features) };
        if self.logits.is_empty() {
            let (_, depth, height, width) = features.dim();
            self.logits = Array4::zeros((depth, height, width, head.class_count()))
                .permuted_axes([3, 0, 1, 2]);
        }
        Zip::from(self.logits.axis_iter_mut(Axis(2)))
            .and(features.axis_iter(Axis(2)))
            .par_for_each(|mut logits, features| {
                let mut voxel = vec![];
                let mut scratch = vec![];
                for (mut logits, features) in
                    logits.lanes_mut(Axis(0)).into_iter().zip(features.lanes(Axis(0)))
                {
                    voxel.clear();
                    voxel.extend(features);
                    logits.assign(&aview1(head.apply(&voxel, &mut scratch)));
                }
            });
        Ok(self.logits.view())
    }
}
