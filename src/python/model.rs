//! A loaded model, which segments arrays and can be passed to the commands.

use std::{
    array,
    path::PathBuf,
    sync::{Arc, Mutex},
};

use pyo3::prelude::*;

use super::{
    arrays::{InputArray, SegmentResult, to_labels},
    gil,
    keywords::{Keywords, parse_keywords},
};
use crate::{
    commands::{
        DeviceOptions,
        option_field::{OptionField, Options},
    },
    error::{PathContext, Result, ensure, error},
    geometry::Grid,
    image::{Classes, ConcatSource, LabelRules, Source},
    io::ImageMetadata,
    model::{PreparedModel, Settings, loader, loader::ModelDefinition},
    system::thread_pool::lock_ignoring_poison,
};

/// The options that belong to a model, and not to one call.
#[derive(Default)]
pub struct ModelOptions {
    settings: Settings,
    device: DeviceOptions,
}

impl Options for ModelOptions {
    fn list_fields(&mut self) -> Vec<OptionField<'_>> {
        self.settings.list_fields().into_iter().chain(self.device.list_fields()).collect()
    }
}

/// The model as it was last compiled, and the settings that it was compiled with.
#[derive(Default)]
struct CompiledModel {
    settings: Settings,
    model: Option<crate::Model>,
}

/// A compiled model, and the process that may use it.
struct ProcessModel {
    process_id: u32,
    compiled: Arc<Mutex<CompiledModel>>,
}

/// What is needed to compile a model without reading its files again.
struct ModelSource {
    path: PathBuf,
    options: ModelOptions,
    definition: ModelDefinition,
}

impl ModelSource {
    fn compile(&self, settings: &Settings) -> Result<crate::Model> {
        let ModelSource { path, options, .. } = self;
        let original_settings = options.settings.clone();
        let read = || {
            if (&settings.folds, &settings.checkpoint)
                == (&original_settings.folds, &original_settings.checkpoint)
            {
                return Ok(self.definition.clone());
            }
            ensure!(
                loader::load_definition(path, &original_settings)?.network_fingerprint
                    == self.definition.network_fingerprint,
                Invalid,
                "the model has changed since it was loaded, so its other folds and checkpoints may not belong to it; create a new Model"
            );
            loader::load_definition(path, settings)
        };
        let definition =
            read().and_then(|definition| definition.with_overrides(settings)).with_path(path)?;
        Ok(options
            .device
            .compile_on_selected_device(|| PreparedModel::new(path, definition.clone()))?
            .model)
    }
}

#[pyclass(frozen, module = "slabwise._native")]
pub struct Model {
    source: ModelSource,
    /// This lock is held only with the GIL, so never during a fork.
    compiled: Mutex<ProcessModel>,
    pub scored_classes: Classes,
    /// The hashes of its weights and of its recipe.
    #[pyo3(get)]
    fingerprint: String,
    #[pyo3(get)]
    classes: Vec<String>,
    #[pyo3(get)]
    device: String,
}

/// Access to a model from threads that do not hold the GIL.
pub struct ModelLease<'a> {
    source: &'a ModelSource,
    compiled: Arc<Mutex<CompiledModel>>,
}

impl ModelLease<'_> {
    /// Calls `work` with the model, which is recompiled only if `overrides` differ from the last call.
    pub fn with_model<T>(
        &self,
        overrides: Settings,
        work: impl FnOnce(&mut Option<crate::Model>) -> Result<T>,
    ) -> Result<T> {
        let mut compiled = lock_ignoring_poison(&self.compiled);
        let settings = overrides.merge_defaults(self.source.options.settings.clone());
        if compiled.settings != settings || compiled.model.is_none() {
            compiled.model = None;
            let model = self.source.compile(&settings)?;
            *compiled = CompiledModel { settings, model: Some(model) };
        }
        work(&mut compiled.model)
    }
}

impl Model {
    /// In a forked child, a model that another thread of the parent was using, or that is on a
    /// GPU, is abandoned without being dropped, and compiled again on first use.
    pub fn lease(&self, _gil: Python) -> ModelLease<'_> {
        let ProcessModel { process_id, compiled } = &mut *lock_ignoring_poison(&self.compiled);
        if *process_id != std::process::id() {
            *process_id = std::process::id();
            let is_usable = self.device.starts_with("cpu") && compiled.try_lock().is_ok();
            if !is_usable {
                std::mem::forget(std::mem::take(compiled));
            }
        }
        ModelLease { source: &self.source, compiled: Arc::clone(compiled) }
    }
}

/// The options of `segment`.
#[derive(FromPyObject)]
#[pyo3(from_item_all)]
pub struct SegmentOptions {
    keywords: Keywords,
    returns_masks: bool,
    threads: usize,
}

/// The position of a volume in world coordinates, as far as the caller knows it.
#[derive(FromPyObject)]
#[pyo3(from_item_all)]
pub struct Geometry {
    /// The first three rows of the matrix from voxel indices (x, y, z) to world coordinates.
    affine: [[f64; 4]; 3],
    has_spacing: bool,
    has_orientation: bool,
}

#[pymethods]
impl Model {
    #[new]
    fn new(py: Python, path: PathBuf, keywords: Keywords) -> PyResult<Model> {
        let options: ModelOptions = parse_keywords(keywords)?;
        gil::run_without_gil(py, 0, || {
            let settings = options.settings.clone();
            let definition = loader::load_definition(&path, &settings).with_path(&path)?;
            let source = ModelSource { path, options, definition };
            let model = source.compile(&settings)?;
            let fingerprints = model.spec().compute_fingerprints();
            Ok(Model {
                source,
                scored_classes: model.scored_classes(),
                fingerprint: fingerprints.network + &fingerprints.recipe,
                classes: model.classes().to_vec(),
                device: model.device(),
                compiled: Mutex::new(ProcessModel {
                    process_id: std::process::id(),
                    compiled: Arc::new(Mutex::new(CompiledModel { settings, model: Some(model) })),
                }),
            })
        })
    }

    /// `image` has a file's axes, slowest first. Without `geometry` it is a 2D image.
    fn segment<'py>(
        &self,
        py: Python<'py>,
        image: InputArray,
        geometry: Option<Geometry>,
        previous: Option<Bound<PyAny>>,
        options: SegmentOptions,
    ) -> PyResult<Bound<'py, PyAny>> {
        let SegmentOptions { keywords, returns_masks, threads } = options;
        let overrides: Settings = parse_keywords(keywords)?;
        let previous = previous
            .map(|array| to_labels(&array, "previous", LabelRules::default()))
            .transpose()?;
        let work = |image: &dyn Source, model: &mut crate::Model| {
            model.recipe().check_previous_stage(previous.is_some())?;
            let needs_spacing = model.recipe().needs_spacing();
            let needs_orientation = model.recipe().needs_orientation();
            let create_grid = |Geometry { affine, has_spacing, has_orientation }: &Geometry| {
                ensure!(
                    *has_orientation || !needs_orientation,
                    Invalid,
                    "the model reorients its images; pass `affine=`"
                );
                ensure!(
                    *has_spacing || !needs_spacing,
                    Invalid,
                    "the model resamples its images; pass `affine=` or `spacing=`"
                );
                let column = |axis: usize| array::from_fn(|world| affine[world][axis]);
                Grid::new(image.size(), [2, 1, 0].map(column), column(3)).map_err(|_| error!(Invalid, "`affine=` or `spacing=` gives the voxel axes {affine:?}; expected a finite, invertible matrix"))
            };
            let metadata = ImageMetadata::from_array(
                image.size(),
                geometry.as_ref().map(create_grid).transpose()?,
            );
            let Some(labels) = &previous else {
                return model.segment_with_spill(&metadata, image, None);
            };
            // The caller's axes are (x, y, z) for a volume, and (rows, columns) for a 2D image.
            let to_shape = |[depth, height, width]: [usize; 3]| match geometry {
                Some(_) => vec![width, height, depth],
                None => vec![height, width],
            };
            ensure!(
                labels.size() == image.size(),
                Invalid,
                "the previous stage's labels have the shape {:?}; expected the image shape {:?}",
                to_shape(labels.size()),
                to_shape(image.size())
            );
            model.segment_with_spill(
                &metadata,
                &ConcatSource(image, &*labels.clone().into_source() as &dyn Source),
                None,
            )
        };
        let lease = self.lease(py);
        let result = image.with_source(&mut |image| {
            gil::run_without_gil(py, threads, || {
                lease.with_model(overrides.clone(), |model| {
                    let model = model.as_mut().expect("`with_model` compiles the model");
                    SegmentResult::new(
                        work(image, model)?,
                        returns_masks.then(|| model.spec().list_mask_regions()),
                    )
                })
            })
        })?;
        Ok(result.into_array(py))
    }
}
