//! Groups small cases, and decides which groups are read and finished during each inference.

use std::ops::Range;

use super::memory_plan::{CasePlan, StageMemory};

/// The limits of a group with more than one case. The work of a group is lost on cancellation, so
/// its floating-point operations are limited too.
const MAX_GROUP_WINDOWS: usize = 64;
const MAX_GROUP_BYTES: usize = 64 << 20;
const MAX_GROUP_FLOPS: f64 = 5e11;

/// The groups that are in each stage at the same time, as ranges of indices of the planned cases.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct PipelineStep {
    pub read: Option<Range<usize>>,
    pub predict: Option<Range<usize>>,
    pub finish: Option<Range<usize>>,
    /// The bytes that cases use during this step. It is 0 for a step that only reads.
    pub used_bytes: usize,
}

pub struct PipelineSchedule {
    pub steps: Vec<PipelineStep>,
    /// The maximum bytes that cases use at any time.
    pub peak_bytes: usize,
}

/// Consecutive cases that pass through the stages together.
struct CaseGroup {
    cases: Range<usize>,
    memory: StageMemory,
}

/// `flops` is the operation count of one network evaluation.
fn group_cases(plans: &[&CasePlan], flops: f64, available_bytes: usize) -> Vec<CaseGroup> {
    let max_group_bytes = MAX_GROUP_BYTES.min(available_bytes / 3);
    let mut groups = Vec::<CaseGroup>::new();
    let mut window_count = 0;
    let mut prediction_count = 0;
    for (index, plan) in plans.iter().enumerate() {
        window_count += plan.window_count;
        prediction_count += plan.prediction_count;
        let is_within_work_limit =
            window_count <= MAX_GROUP_WINDOWS && prediction_count as f64 * flops <= MAX_GROUP_FLOPS;
        match groups.last_mut() {
            Some(group)
                if is_within_work_limit
                    && (group.memory + plan.memory).max_bytes() <= max_group_bytes =>
            {
                group.cases.end = index + 1;
                group.memory = group.memory + plan.memory;
            }
            _ => {
                groups.push(CaseGroup { cases: index..index + 1, memory: plan.memory });
                window_count = plan.window_count;
                prediction_count = plan.prediction_count;
            }
        }
    }
    groups
}

impl PipelineSchedule {
    /// Overlaps the stages of consecutive groups where they fit in `available_bytes` together.
    /// `flops` is the operation count of one network evaluation.
    pub fn new(plans: &[&CasePlan], flops: f64, available_bytes: usize) -> PipelineSchedule {
        let groups = group_cases(plans, flops, available_bytes);
        let mut steps = vec![];
        let mut peak_bytes = 0;
        // The group that has been predicted but not finished.
        let mut unfinished = None::<&CaseGroup>;
        // Whether the current group was read during the previous inference.
        let mut is_prefetched = false;
        for (index, group) in groups.iter().enumerate() {
            let CaseGroup { cases, memory } = group;
            if let Some(previous) = unfinished.take_if(|previous| {
                !is_prefetched || previous.memory.finish + memory.predict > available_bytes
            }) {
                steps.push(PipelineStep {
                    finish: Some(previous.cases.clone()),
                    used_bytes: previous.memory.finish
                        + if is_prefetched { memory.read } else { 0 },
                    ..PipelineStep::default()
                });
            }
            if !is_prefetched {
                steps.push(PipelineStep { read: Some(cases.clone()), ..PipelineStep::default() });
            }
            let previous = unfinished.replace(group);
            let previous_bytes = previous.map_or(0, |previous| previous.memory.finish);
            let active_bytes = memory.finish.max(memory.predict + previous_bytes);
            let next = groups
                .get(index + 1)
                .filter(|next| active_bytes + next.memory.read <= available_bytes);
            let next_bytes = next.map_or(0, |next| next.memory.read);
            is_prefetched = next.is_some();
            peak_bytes = memory.read.max(active_bytes + next_bytes).max(peak_bytes);
            steps.push(PipelineStep {
                read: next.map(|next| next.cases.clone()),
                used_bytes: memory.predict + previous_bytes + next_bytes,
                predict: Some(cases.clone()),
                finish: previous.map(|previous| previous.cases.clone()),
            });
        }
        steps.extend(unfinished.map(|last| PipelineStep {
            finish: Some(last.cases.clone()),
            used_bytes: last.memory.finish,
            ..PipelineStep::default()
        }));
        PipelineSchedule { steps, peak_bytes }
    }
}

#[test]
fn each_case_runs_each_stage_once_and_in_order_within_the_memory_budget() {
    let mut random = fastrand::Rng::with_seed(3);
    for _ in 0..500 {
        let available_bytes = random.usize(100..400) << random.usize(..22);
        let mut create_plan = |_| {
            let bytes = [0; 3].map(|_| random.usize(..=available_bytes) >> random.usize(..6));
            let memory = StageMemory { read: bytes[0], predict: bytes[1], finish: bytes[2] };
            let window_count = random.usize(1..50);
            CasePlan {
                size: [1; 3],
                image_cache_bytes: 0,
                spill_labels: false,
                slab_limit_bytes: 0,
                strip_count: 1,
                window_count,
                prediction_count: window_count,
                scratch: StageMemory::default(),
                memory,
            }
        };
        let plans: Vec<CasePlan> = (0..12).map(&mut create_plan).collect();
        let PipelineSchedule { steps, peak_bytes } =
            PipelineSchedule::new(&plans.iter().collect::<Vec<_>>(), 1.0, available_bytes);
        // The number of stages that each case has entered.
        let mut stage_counts = [0; 12];
        for PipelineStep { read, predict, finish, used_bytes } in steps {
            let is_reading_only = predict.is_none() && finish.is_none();
            let mut expected_bytes = 0;
            for (index, CasePlan { memory, .. }) in plans.iter().enumerate() {
                let stages = [&read, &predict, &finish]
                    .map(|range| range.as_ref().is_some_and(|range| range.contains(&index)));
                match stages.iter().position(|is_active| *is_active) {
                    Some(stage) => {
                        assert_eq!(
                            (
                                stage_counts[index],
                                stages.iter().filter(|is_active| **is_active).count()
                            ),
                            (stage, 1)
                        );
                        stage_counts[index] += 1;
                        expected_bytes += [memory.read, memory.predict, memory.finish][stage];
                    }
                    None => {
                        expected_bytes += [0, memory.read, memory.finish, 0][stage_counts[index]]
                    }
                }
            }
            assert!(
                is_reading_only || expected_bytes == used_bytes,
                "{expected_bytes} {used_bytes}"
            );
            assert!(
                expected_bytes <= peak_bytes && peak_bytes <= available_bytes,
                "{expected_bytes} {peak_bytes} {available_bytes}"
            );
        }
        assert_eq!(stage_counts, [3; 12]);
    }
}
