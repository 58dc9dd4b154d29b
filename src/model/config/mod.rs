//! Recipes: the settings of a model and their validation.

pub mod framework_config;
pub mod lenient_toml;
pub mod options;
pub mod recipe;
pub mod recipe_file;
pub mod settings;
pub mod transforms;
