//! Validates a model definition and builds its graph, independently of any backend.

use std::path::Path;

use super::{
    Recipe, Resample, Settings,
    loader::{self, ModelDefinition, nnunet},
    output_spec::{OutputSpec, resolve_decision},
};
use crate::{
    error::{PathContext, Result, ensure},
    graph::{ArgMaxTies, Graph, optimize, value_range},
    image::{Class, Classes},
    tiling::Decision,
};

/// A validated model that is ready to be compiled.
pub struct ResolvedModel {
    pub recipe: Recipe,
    pub graph: Graph,
    pub output: OutputSpec,
}

impl ResolvedModel {
    pub fn new(definition: ModelDefinition) -> Result<ResolvedModel> {
        let ModelDefinition { network, settings, framework, .. } = definition;
        let recipe = Recipe::new(
            &settings,
            framework,
            network.input_channel_count(),
            &network.input_size(),
        )?;
        let mut graph = network.into_graph(recipe.tiling.window)?;
        optimize::optimize_graph(&mut graph)?;

        let output_range = value_range::infer_output_range(&graph);
        let channel_count = graph.output_node().shape.channels;
        let has_independent_channels =
            output_range.is_some_and(|range| !range.is_softmax) && graph.final_argmax.is_none();
        let probability_range = output_range.map(|range| (range.min, range.max));
        let (mut decision, activation) = resolve_decision(
            &settings,
            channel_count,
            probability_range,
            has_independent_channels,
        )?;
        // With a threshold, class index 0 is the background and channel c has index c + 1.
        let index_offset = usize::from(decision != Decision::Argmax);
        let framework = &recipe.framework;
        if let (Decision::Threshold(threshold), None) = (&mut decision, settings.threshold) {
            *threshold = framework.output_threshold.unwrap_or(*threshold);
        }
        // A second activation leaves an argmax unchanged, unless its values are interpolated.
        let is_unaffected =
            decision == Decision::Argmax && recipe.resample != Resample::Probabilities;
        ensure!(
            probability_range.is_none() || !framework.applies_activation || is_unaffected,
            Unsupported,
            "the network returns probabilities, and the bundle applies Activationsd to them; \
             remove that transform, or export the network without its final activation"
        );
        let label_lookup =
            framework.region_labels.as_ref().map(|labels| [&[0], &labels[..]].concat());
        if let Some(labels) = &framework.region_labels {
            ensure!(
                labels.len() == channel_count,
                Invalid,
                "the network has {channel_count} outputs, but dataset.json lists {} regions in \
                 regions_class_order; use the dataset.json that the model was trained with",
                labels.len()
            );
        }
        let to_label =
            |index: usize| label_lookup.as_ref().map_or(index, |lookup| lookup[index].into());
        let label_count = (0..channel_count + index_offset).map(to_label).fold(0, usize::max) + 1;
        let mut class_names: Vec<String> = (0..label_count).map(Class::default_name).collect();
        if framework.output_names.len() == channel_count {
            for (channel, name) in framework.output_names.iter().enumerate() {
                name.clone_into(&mut class_names[to_label(channel + index_offset)]);
            }
        }
        let framework_classes =
            framework.scored_classes.clone().filter(|_| settings.classes.is_none());
        let class_names = settings.classes.unwrap_or(class_names);
        ensure!(
            class_names.len() == label_count,
            Invalid,
            "the network produces {label_count} labels, but the recipe names {} classes; list one \
             name per label, starting with the background",
            class_names.len()
        );

        let filter_from_file =
            settings.postprocessing.map(|path| nnunet::read_postprocessing(&path).with_path(&path));
        let filters = filter_from_file.transpose()?.into_iter().chain(settings.largest);
        let groups = filters.map(|filter| filter.resolve_groups(label_count));
        let largest_component_groups = groups.collect::<Result<Vec<_>>>()?.concat();
        let scored_classes = framework_classes.map_or_else(|| Classes::named(&class_names), Ok)?;
        let output = OutputSpec {
            channel_count,
            decision,
            activation,
            label_lookup,
            largest_component_groups,
            class_names,
            scored_classes,
            last_tie_wins: graph.final_argmax == Some(ArgMaxTies::Last),
            paint_order: settings.paint_order,
        };
        output.check_paint_order()?;
        Ok(ResolvedModel { recipe, graph, output })
    }
}

/// Returns the scored classes of the model at `path`, without compiling its network. `path` can
/// also be an nnU-Net `dataset.json`.
pub fn load_classes(path: &Path) -> Result<Classes> {
    let load = || -> Result<Classes> {
        if path.extension().is_some_and(|extension| extension == "json") {
            return Ok(nnunet::Dataset::read(path)?.classes);
        }
        if nnunet::is_model_directory(path) {
            let dataset_path = nnunet::find_variant_directory(path)?.join("dataset.json");
            return Ok(nnunet::Dataset::read(&dataset_path)?.classes);
        }
        let mut definition = loader::load_definition(path, &Settings::default())?;
        if definition.settings.window.is_none() {
            // The classes do not depend on the window size, and common networks accept 128.
            let size = definition.network.input_size();
            definition.settings.window =
                Some(size.iter().map(|length| length.unwrap_or(128)).collect());
        }
        Ok(ResolvedModel::new(definition)?.output.scored_classes)
    };
    load().with_path(path)
}
