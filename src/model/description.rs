//! Defines the description of a model that reports show.

/// Identifies the model that produced a set of scores.
#[derive(Clone, Debug, serde::Serialize, serde::Deserialize)]
pub(crate) struct ModelDescription {
    /// The name of the model's file or directory.
    pub name: String,
    /// The hash of the network's structure and weights.
    pub fingerprint: String,
    /// The recipe, as the `inspect` command prints it.
    pub recipe: String,
}
