//! Tests the pipeline with mock lanes that double their input, and fail or run out of memory.

use std::{
    assert_matches,
    sync::{
        Arc, Mutex,
        atomic::{AtomicUsize, Ordering::SeqCst},
    },
};

use half::f16;

use super::*;
use crate::{
    graph::{BinaryOp, synthetic::RandomGraphBuilder},
    tiling::Tiling,
};

const WINDOW: [usize; 3] = [2, 3, 4];

/// Runs when a batch is awaited, with its input values and the number of batches submitted so far.
type BatchHook = dyn Fn(&[f32], usize) -> Result<()> + Send + Sync;

struct MockLane {
    windows: Vec<f32>,
    f32_logits: Vec<f32>,
    f16_logits: Option<Vec<f16>>,
    is_in_flight: bool,
    started_count: Arc<AtomicUsize>,
    hook: Arc<BatchHook>,
}

impl Lane for MockLane {
    fn batch_size(&self) -> usize {
        self.windows.len() / 24
    }

    fn window_mut(&mut self, index: usize) -> &mut [f32] {
        assert!(!self.is_in_flight, "a window was overwritten during its batch");
        &mut self.windows[24 * index..][..24]
    }

    fn profile_batch(&mut self) -> Result<Profile> {
        unreachable!("no test profiles a mock lane")
    }

    fn submit_batch(&mut self, _: &[AxisOrder], _: usize) -> Result<()> {
        self.started_count.fetch_add(1, SeqCst);
        self.is_in_flight = true;
        Ok(())
    }

    fn wait_for_batch(&mut self) -> Result<()> {
        self.is_in_flight = false;
        (self.hook)(&self.windows, self.started_count.load(SeqCst))?;
        self.f32_logits = self.windows.iter().map(|value| 2.0 * value).collect();
        if let Some(f16_logits) = &mut self.f16_logits {
            *f16_logits = self.f32_logits.iter().copied().map(f16::from_f32).collect();
            self.f32_logits = f16_logits.iter().copied().map(f32::from).collect();
        }
        Ok(())
    }

    fn logits(&self, index: usize, size: [usize; 3]) -> Option<Logits<'_>> {
        let range = 24 * index..24 * (index + 1);
        self.f32_logits[range.clone()].iter().all(|value| value.is_finite()).then(|| {
            match &self.f16_logits {
                Some(f16_logits) => Logits::F16(Logits::channels_last(&f16_logits[range], size)),
                None => Logits::F32(Logits::channels_last(&self.f32_logits[range], size)),
            }
        })
    }
}

struct Fixture {
    pipeline: GpuPipeline,
    /// The precision and batch size of every lane set that was created.
    created_configs: Arc<Mutex<Vec<(Precision, usize)>>>,
}

impl Fixture {
    fn new(
        supports_f32: bool,
        hook: impl Fn(&[f32], usize) -> Result<()> + Send + Sync + 'static,
    ) -> Fixture {
        let created_configs = Arc::new(Mutex::new(vec![]));
        let started_count = Arc::new(AtomicUsize::new(0));
        let log = created_configs.clone();
        let hook = Arc::new(hook);
        let lane_factory = move |_: &Graph, precision: Precision, max_batch_size: usize| {
            if precision == Precision::F32 && !supports_f32 {
                return Err(Error::GpuMemory("out of memory".into()));
            }
            let batch_size = max_batch_size.min(4);
            log.lock().unwrap().push((precision, batch_size));
            let lane = |_| -> Box<dyn Lane> {
                Box::new(MockLane {
                    windows: vec![0.0; 24 * batch_size],
                    f32_logits: vec![],
                    f16_logits: (precision == Precision::F16).then(Vec::new),
                    is_in_flight: false,
                    started_count: started_count.clone(),
                    hook: hook.clone(),
                })
            };
            Ok(LaneSet { lanes: (0..3).map(lane).collect(), description: precision.to_string() })
        };
        let mut builder = RandomGraphBuilder::new(0, 1, WINDOW);
        builder.add_binary(BinaryOp::Add, 0, 0);
        Fixture {
            pipeline: GpuPipeline::new(builder.graph, Precision::F16, Box::new(lane_factory))
                .unwrap(),
            created_configs,
        }
    }

    fn compute_logits(&mut self, image: &Array4<f32>) -> Result<Array4<f32>> {
        let tiling = Tiling::new(&WINDOW)?.mirror(true);
        tiling.blend_stream(image, AxisOrder::IDENTITY, &mut |stream| {
            self.pipeline.run_windows(stream)
        })
    }

    #[track_caller]
    fn assert_doubles_input(&mut self, image: &Array4<f32>) {
        let error = (self.compute_logits(image).unwrap() / image - 2.0).abs();
        assert!(error.iter().all(|&error| error < 1e-5));
    }

    fn get_created_configs(&self) -> Vec<(Precision, usize)> {
        self.created_configs.lock().unwrap().clone()
    }
}

/// Returns an image of 75 windows whose values are exact in f16, with `outlier` in one voxel.
fn create_image(outlier: f32) -> Array4<f32> {
    let value = |(_, z, y, x)| {
        if (z, y, x) == (3, 4, 5) { outlier } else { (1 + 99 * z + 9 * y + x) as f32 }
    };
    Array4::from_shape_fn((1, 6, 11, 9), value)
}

#[test]
fn every_lane_is_busy_while_the_host_waits() {
    // There are 19 batches and three lanes.
    let awaited_count = AtomicUsize::new(0);
    let mut fixture = Fixture::new(true, move |_, started_count| {
        assert_eq!(started_count, (awaited_count.fetch_add(1, SeqCst) + 3).min(19));
        Ok(())
    });
    fixture.assert_doubles_input(&create_image(1.0));
}

#[test]
fn device_error_fails_only_the_current_case() {
    let mut fixture = Fixture::new(true, |_, started_count| {
        if started_count == 7 { Err(Error::Gpu("device lost".into())) } else { Ok(()) }
    });
    assert_eq!(fixture.compute_logits(&create_image(1.0)).unwrap_err().to_string(), "device lost");
    fixture.assert_doubles_input(&create_image(1.0));
}

#[test]
fn out_of_memory_halves_the_batch_size_without_losing_or_repeating_windows() {
    let create_fixture = |max_windows: usize| {
        Fixture::new(true, move |windows, started_count| {
            if started_count > 4 && windows.len() > 24 * max_windows {
                Err(Error::GpuMemory("out of memory".into()))
            } else {
                Ok(())
            }
        })
    };
    let expected = create_fixture(4).compute_logits(&create_image(1.0)).unwrap();
    let mut fixture = create_fixture(1);
    assert_eq!(fixture.compute_logits(&create_image(1.0)).unwrap(), expected);
    assert_eq!(
        fixture.get_created_configs(),
        [4, 2, 1].map(|batch_size| (Precision::F16, batch_size))
    );
    assert_matches!(create_fixture(0).compute_logits(&create_image(1.0)), Err(Error::GpuMemory(_)));
}

#[test]
fn overflow_is_retried_in_f32_on_the_device_or_else_on_the_cpu() {
    let mut fixture = Fixture::new(true, |_, _| Ok(()));
    fixture.assert_doubles_input(&create_image(50_001.0));
    assert_eq!(fixture.pipeline.describe(), "f32, after an overflow");

    let mut fixture = Fixture::new(false, |_, _| Ok(()));
    fixture.assert_doubles_input(&create_image(50_001.0));
    // The voxel lies in two windows along each axis.
    assert_eq!(
        fixture.pipeline.describe(),
        "f16, with 8 overflowing windows recomputed on the CPU"
    );
}

#[test]
fn non_finite_logits_in_f32_are_an_error() {
    for (outlier, supports_f32, lane_set_count) in
        [(f32::NAN, true, 1), (f32::MAX, true, 2), (f32::MAX, false, 2)]
    {
        let mut fixture = Fixture::new(supports_f32, |_, _| Ok(()));
        assert_matches!(fixture.compute_logits(&create_image(outlier)), Err(Error::NonFinite));
        assert_eq!(fixture.get_created_configs().len(), lane_set_count, "{outlier}");
    }
}
