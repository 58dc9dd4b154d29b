//! Accumulates the time spent in each named stage.

use std::{
    collections::BTreeMap,
    time::{Duration, Instant},
};

/// The total duration of each stage, in the order in which the stages first ran.
#[derive(Default)]
pub struct StageTimings(Vec<(&'static str, Duration)>);

impl StageTimings {
    pub fn add(&mut self, stage: &'static str, duration: Duration) {
        match self.0.iter_mut().find(|(name, _)| *name == stage) {
            Some((_, total)) => *total += duration,
            None => self.0.push((stage, duration)),
        }
    }

    pub fn measure<T>(&mut self, stage: &'static str, operation: impl FnOnce() -> T) -> T {
        let start = Instant::now();
        let result = operation();
        self.add(stage, start.elapsed());
        result
    }

    pub fn iter(&self) -> impl Iterator<Item = (&'static str, Duration)> {
        self.0.iter().copied()
    }

    /// Returns the durations in seconds, truncated to microseconds.
    pub fn to_seconds(&self) -> BTreeMap<String, f64> {
        self.0
            .iter()
            .map(|(stage, duration)| ((*stage).into(), duration.as_micros() as f64 / 1e6))
            .collect()
    }
}
