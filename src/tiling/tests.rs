//! Compares the streaming engine with reference computations on whole arrays.

use std::{array, assert_matches};

use ndarray::{Array3, Array4, ArrayView4, Axis, s};

use super::{labeling::separable_labels::SeparableLabelWriter, *};
use crate::{
    Error, Result,
    geometry::{Affine, AxisOrder, InverseMapping, LINEAR, Resampling, Tap, unravel_index},
    image::{LabelMap, RowSource, Sink, Source},
    io::ProbabilitySpill,
};

/// A predictor that calls `function`.
struct FnPredictor<F> {
    function: F,
    logits: Array4<f32>,
}

fn create_predictor<F: FnMut(ArrayView4<f32>) -> Array4<f32>>(function: F) -> FnPredictor<F> {
    FnPredictor { function, logits: Array4::default([0; 4]) }
}

impl<F: FnMut(ArrayView4<f32>) -> Array4<f32>> Predictor for FnPredictor<F> {
    fn predict(&mut self, window: ArrayView4<'_, f32>) -> Result<ArrayView4<'_, f32>> {
        self.logits = (self.function)(window);
        Ok(self.logits.view())
    }
}

fn random_image(rng: &mut fastrand::Rng, [d, h, w]: [usize; 3]) -> Array4<f32> {
    Array4::from_shape_simple_fn([1, d, h, w], || 2.0 * rng.f32() - 1.5)
}

/// Returns three channels that depend on the position in the window and on the window's mean, so
/// that a wrong window position, axis order or padding changes the result.
fn position_dependent_logits(window: ArrayView4<f32>) -> Array4<f32> {
    let (_, d, h, w) = window.dim();
    let mean = window.mean().unwrap();
    Array4::from_shape_fn((3, d, h, w), |(c, z, y, x)| {
        (window[[0, z, y, x]] * (c + 1) as f32 + (z + 2 * y + 3 * x + c) as f32 * 0.1 + mean).sin()
    })
}

fn max_abs_difference(a: &Array4<f32>, b: &Array4<f32>) -> f32 {
    assert_eq!(a.dim(), b.dim());
    (a - b).iter().map(|error| error.abs()).max_by(f32::total_cmp).unwrap()
}

/// MONAI's algorithm without streaming: pads the image, then adds every window into one array.
fn blend_reference(image: ArrayView4<f32>, tiling: &Tiling) -> Array4<f32> {
    let (size, window) = (image.size(), tiling.window);
    let padded: [usize; 3] = array::from_fn(|a| size[a].max(window[a]));
    let region = |start: [usize; 3], len: [usize; 3]| {
        s![
            ..,
            start[0]..start[0] + len[0],
            start[1]..start[1] + len[1],
            start[2]..start[2] + len[2]
        ]
    };
    let image_region = region(array::from_fn(|a| (padded[a] - size[a]) / 2), size);
    let zeros = |channels| Array4::<f32>::zeros((channels, padded[0], padded[1], padded[2]));
    let (mut input, mut sums, mut weight_sums) = (zeros(1), zeros(3), zeros(1));
    input.slice_mut(image_region).assign(&image);
    let weights = Array4::from_shape_fn((1, window[0], window[1], window[2]), |(_, z, y, x)| {
        let square =
            |(i, n): (usize, usize)| ((i as f32 - (n as f32 - 1.0) / 2.0) * 8.0 / n as f32).powi(2);
        let gaussian = (-0.5 * [z, y, x].into_iter().zip(window).map(square).sum::<f32>()).exp();
        if tiling.blend == Blend::Gaussian { gaussian.max(1e-3) } else { 1.0 }
    });
    let stride = window.map(|size| ((size as f64 * (1.0 - tiling.overlap)) as usize).max(1));
    let counts: [usize; 3] = array::from_fn(|a| (padded[a] - window[a]).div_ceil(stride[a]) + 1);
    for index in 0..counts.iter().product() {
        let window_region = region(
            array::from_fn(|a| {
                (unravel_index(index, counts)[a] * stride[a]).min(padded[a] - window[a])
            }),
            window,
        );
        for flip in &AxisOrder::all()[..if tiling.is_mirrored() { 8 } else { 1 }] {
            let logits =
                flip.view(position_dependent_logits(flip.view(input.slice(window_region))));
            sums.slice_mut(window_region).scaled_add(1.0, &(logits * &weights));
            weight_sums.slice_mut(window_region).scaled_add(1.0, &weights);
        }
    }
    (sums / weight_sums).slice_move(image_region)
}

struct RandomCase {
    rng: fastrand::Rng,
    image: Array4<f32>,
    tiling: Tiling,
    order: AxisOrder,
}

fn random_case(seed: u64) -> RandomCase {
    let mut rng = fastrand::Rng::with_seed(seed);
    let [size, window] = [14, 8].map(|max_size| [0; 3].map(|_| rng.usize(1..max_size)));
    let blend = if rng.bool() { Blend::Gaussian } else { Blend::Constant };
    let tiling = Tiling::new(&window)
        .unwrap()
        .overlap(rng.f64() * 0.8)
        .unwrap()
        .blend(blend)
        .mirror(seed.is_multiple_of(5));
    let image = random_image(&mut rng, size);
    RandomCase { rng, image, tiling, order: AxisOrder::all()[seed as usize % 48] }
}

#[test]
fn streamed_blending_equals_whole_array_blending() {
    for seed in 0..192 {
        let RandomCase { image, tiling, order, .. } = random_case(seed);
        let mut run_windows = |stream: &mut dyn WindowStream| {
            predict_all_windows(&mut create_predictor(position_dependent_logits), stream)
        };
        let streamed = tiling.blend_stream(&image, order, &mut run_windows).unwrap();
        let expected = order.inverse().view(blend_reference(order.view(image.view()), &tiling));
        assert!(max_abs_difference(&streamed, &expected) < 1e-5, "seed {seed}");
    }
}

/// Stores labels, and counts how often each voxel is written.
struct CountingSink {
    labels: Array3<u16>,
    write_counts: Array3<u8>,
}

impl CountingSink {
    fn new(size: [usize; 3]) -> CountingSink {
        CountingSink { labels: Array3::zeros(size), write_counts: Array3::zeros(size) }
    }

    fn is_written_once(&self) -> bool {
        self.write_counts.iter().all(|&count| count == 1)
    }
}

impl Sink for CountingSink {
    fn write(&mut self, [z, y, x]: [usize; 3], labels: ndarray::ArrayView3<'_, u16>) -> Result<()> {
        let (d, h, w) = labels.dim();
        let region = s![z..z + d, y..y + h, x..x + w];
        self.labels.slice_mut(region).assign(&labels);
        self.write_counts.slice_mut(region).map_inplace(|count| *count += 1);
        Ok(())
    }
}

#[test]
fn sheared_output_is_written_once_and_matches_the_reference() {
    for seed in 0..192 {
        let RandomCase { mut rng, image, tiling, order } = random_case(seed);
        let mut to_source = crate::geometry::Affine::diagonal([0.7; 3], [-0.6; 3]);
        to_source
            .rows
            .as_flattened_mut()
            .iter_mut()
            .for_each(|value| *value += 0.8 * rng.f64() - 0.4);
        let resampling = Resampling {
            size: image.size().map(|size| size + 3),
            source_size: image.size(),
            to_source,
        };
        let mut sink = CountingSink::new(resampling.size);
        let mut writer = Labeler::from(Decision::Argmax).into_label_writer(
            InverseMapping::new([0; 3], resampling, LINEAR, None),
            &mut sink,
            None::<&mut ProbabilitySpill>,
        );
        let mut run_windows = |stream: &mut dyn WindowStream| {
            predict_all_windows(&mut create_predictor(position_dependent_logits), stream)
        };
        Sweep::new(&tiling, &image, order)
            .unwrap()
            .run(&mut run_windows, &mut *writer, &mut |_, _| {})
            .unwrap();
        drop(writer);
        assert!(sink.is_written_once(), "seed {seed}");

        let logits = order.inverse().view(blend_reference(order.view(image.view()), &tiling));
        for (position, &label) in sink.labels.indexed_iter() {
            let taps @ [z, y, x] = resampling.taps_at(position.into(), LINEAR);
            let logit = |c| {
                let corner =
                    |n: usize| logits[[c, z.index[n >> 2], y.index[n >> 1 & 1], x.index[n & 1]]];
                Tap::trilinear(taps, &std::array::from_fn(corner))
            };
            assert!(
                (0..logits.dim().0).all(|c| logit(c) < logit(label.into()) + 1e-5),
                "seed {seed}"
            );
        }
    }
}

#[test]
fn separable_labels_match_resampling_all_logits() {
    for seed in 0..192 {
        let RandomCase { mut rng, image, tiling, order } = random_case(seed);
        let axis_taps: [Vec<Tap>; 3] = image.size().map(|size| {
            let (first, step) =
                if seed % 7 == 0 { (0.0, 1.0) } else { (rng.f64() - 0.5, 0.3 + 2.0 * rng.f64()) };
            (0..(size as f64 / step) as usize + 1)
                .map(|i| Tap::linear(first + i as f64 * step, size))
                .collect()
        });
        let weights = random_image(&mut rng, [1, 3, 5]) + 0.5;
        let bias = random_image(&mut rng, [1, 1, 5]) + 0.5;
        let head = rng
            .bool()
            .then(|| Head::new(weights.iter().copied().collect(), bias.iter().copied().collect()));
        let decision = if rng.bool() { Decision::Argmax } else { Decision::Threshold(0.5) };

        let size = axis_taps.each_ref().map(Vec::len);
        let mut sink = CountingSink::new(size);
        let mut writer = SeparableLabelWriter::new(
            Labeler { head: head.as_ref(), ..decision.into() },
            [0; 3],
            axis_taps.clone(),
            &mut sink,
        );
        Sweep::new(&tiling, &image, order)
            .unwrap()
            .run(
                &mut |stream| {
                    predict_all_windows(&mut create_predictor(position_dependent_logits), stream)
                },
                &mut writer,
                &mut |_, _| {},
            )
            .unwrap();
        assert!(sink.is_written_once(), "seed {seed}");

        let mut logits = order.inverse().view(blend_reference(order.view(image.view()), &tiling));
        if head.is_some() {
            let (_, d, h, w) = logits.dim();
            logits = Array4::from_shape_fn((5, d, h, w), |(c, z, y, x)| {
                bias[[0, 0, 0, c]]
                    + logits.slice(s![.., z, y, x]).dot(&weights.slice(s![0, 0, .., c]))
            });
        }
        for (axis, taps) in (1..).zip(&axis_taps) {
            let lerp = |tap: &Tap| {
                &logits.index_axis(Axis(axis), tap.index[0]) * tap.weight[0]
                    + &logits.index_axis(Axis(axis), tap.index[1]) * tap.weight[1]
            };
            let planes: Vec<_> = taps.iter().map(lerp).collect();
            logits = ndarray::stack(
                Axis(axis),
                &planes.iter().map(|plane| plane.view()).collect::<Vec<_>>(),
            )
            .unwrap();
        }
        for (logits, &label) in logits.lanes(Axis(0)).into_iter().zip(&sink.labels) {
            // Either label is accepted if the logits are equal within the rounding tolerance.
            let tolerance = 1e-5;
            let label = usize::from(label);
            let is_correct = match decision {
                Decision::Argmax => logits.iter().all(|&other| other <= logits[label] + tolerance),
                Decision::Threshold(threshold) => {
                    (label == 0 || logits[label - 1] > threshold - tolerance)
                        && logits.iter().skip(label).all(|&later| later <= threshold + tolerance)
                }
            };
            assert!(is_correct, "seed {seed}: label {label} for {logits}");
        }
    }
}

#[test]
fn identity_predictor_reproduces_the_input_including_corners() {
    for (size, window, overlap) in [
        ([1, 3, 320], [1, 2, 102], 4.0 / 102.0),
        ([20, 20, 5], [8, 8, 1], 0.25),
        ([1, 1, 1], [1, 128, 128], 0.25),
        ([1, 24, 300], [1, 128, 128], 0.25),
        ([1, 100, 100], [1, 128, 128], 0.5),
        ([17, 9, 11], [4, 5, 6], 0.0),
        ([7, 9, 11], [4, 5, 6], 0.95),
    ] {
        let image = random_image(&mut fastrand::Rng::with_seed(1), size);
        for blend in [Blend::Gaussian, Blend::Constant] {
            let tiling = Tiling::new(&window).unwrap().overlap(overlap).unwrap().blend(blend);
            let mut identity = create_predictor(|input| {
                assert_eq!(input.shape()[1..], window);
                input.to_owned()
            });
            assert!(
                max_abs_difference(&tiling.logits(&image, &mut identity).unwrap(), &image) < 1e-5,
                "{size:?}"
            );
        }
    }
}

#[test]
fn large_logits_blend_and_softmax_without_overflow() {
    let mut predictor =
        create_predictor(|_| Array4::from_shape_fn((2, 8, 8, 8), |(c, ..)| [-3e4, 3e4][c]));
    let tiling = Tiling::new(&[8, 8, 8]).unwrap().overlap(0.5).unwrap().mirror(true);
    let logits = tiling.logits(&Array4::<u8>::zeros((1, 13, 14, 15)), &mut predictor).unwrap();
    assert!(
        logits.indexed_iter().all(|((c, ..), logit)| (logit / [-3e4, 3e4][c] - 1.0).abs() < 1e-5)
    );
    for voxel in logits.lanes(Axis(0)) {
        let mut probabilities = voxel.to_vec();
        OutputActivation::Softmax.apply(&mut probabilities);
        assert_eq!(probabilities, [0.0, 1.0]);
    }
}

#[test]
fn single_non_finite_logit_is_an_error() {
    for non_finite in [f32::NAN, f32::INFINITY, f32::NEG_INFINITY] {
        let mut image = Array4::zeros((2, 9, 9, 9));
        image[[1, 8, 3, 8]] = non_finite;
        let result = Tiling::new(&[4, 4, 4]).unwrap().segment(
            &image,
            &mut create_predictor(|input| input.to_owned()),
            Decision::Argmax,
        );
        assert_matches!(result, Err(Error::NonFinite));
    }
}

#[test]
fn logits_with_the_wrong_shape_are_rejected() {
    let mut cropping_predictor =
        create_predictor(|input| input.slice(s![.., .., 1.., 1..]).to_owned());
    let result = Tiling::new(&[4, 4])
        .unwrap()
        .logits(&Array4::<f32>::zeros((1, 1, 9, 9)), &mut cropping_predictor);
    let message = result.unwrap_err().to_string();
    assert!(message.contains("expected logits of shape [1, 1, 4, 4]"), "{message}");
    assert!(message.contains("got [1, 1, 3, 3]"), "{message}");
}

#[test]
fn ties_select_the_lowest_class_and_labels_can_exceed_255() {
    let mut tied =
        create_predictor(|_| Array4::from_shape_fn((400, 1, 2, 2), |(c, ..)| f32::from(c >= 300)));
    let labels = Tiling::new(&[2, 2]).unwrap().segment(
        &Array4::<u8>::zeros((1, 1, 5, 3)),
        &mut tied,
        Decision::Argmax,
    );
    assert_eq!(labels.unwrap(), LabelMap::U16(Array3::from_elem((1, 5, 3), 300)));
}

#[test]
fn working_memory_is_the_same_at_depth_64_and_512() {
    let [shallow, deep, uneven] = [64, 512, 65].map(|depth| {
        let image = Array4::<u8>::zeros((1, depth, 64, 8));
        let taps = image.size().map(Tap::identity);
        let mut labels = LabelMap::zeros(image.size());
        let mut writer =
            SeparableLabelWriter::new(Decision::Argmax.into(), [0; 3], taps, &mut labels);
        let tiling = Tiling::new(&[16, 16, 8]).unwrap().overlap(0.5).unwrap();
        let mut sweep = Sweep::new(&tiling, &image, AxisOrder::IDENTITY).unwrap();
        sweep
            .run(
                &mut |stream| {
                    predict_all_windows(
                        &mut create_predictor(|_| Array4::zeros((100, 16, 16, 8))),
                        stream,
                    )
                },
                &mut writer,
                &mut |_, _| {},
            )
            .unwrap();
        sweep.slab.allocated_row_count()
    });
    assert_eq!(shallow, deep);
    // The overlap across the full height, plus the rest of one row of windows. Each includes one
    // extra plane or row for interpolation.
    assert!(deep <= 9 * 64 + 8 * 17, "{deep} rows");
    // The last two layers overlap by 15 planes, which are not kept across the full height.
    assert!(uneven <= deep + 17, "{uneven} rows");
}

#[test]
fn strips_and_shared_streams_are_bit_exact_and_within_the_planned_memory() {
    let directory = tempfile::tempdir().unwrap();
    let mut split_count = 0;
    for seed in 0..240 {
        let RandomCase { mut rng, image, tiling, order } = random_case(seed);
        let mut to_source = Affine::diagonal(
            [0; 3].map(|_| if seed % 4 == 0 { 1.0 } else { 0.4 + rng.f64() }),
            [0.0; 3],
        );
        to_source.rows[1][2] = if seed % 4 == 1 { 0.3 } else { 0.0 };
        let size = if seed % 4 == 0 { image.size() } else { image.size().map(|size| size + 3) };
        let resampling = Resampling { size, source_size: image.size(), to_source };
        let create_budget = |bytes| SlabBudget {
            limit_bytes: bytes,
            bytes_per_slab_voxel: 1,
            bytes_per_finalized_voxel: 0.0,
        };
        let grid = WindowGrid::new(&tiling, image.size(), order);
        let unsplit_bytes = grid.plan_strips(create_budget(usize::MAX)).slab_bytes;
        let budgets = [usize::MAX, rng.usize(..unsplit_bytes), 0].map(create_budget);
        let inverse_mapping = || InverseMapping::new([0; 3], resampling, LINEAR, None);

        let mut sinks = [0; 3].map(|_| CountingSink::new(size));
        let class_count = 3;
        let create_spill = || {
            ProbabilitySpill::new(directory.path(), class_count, true, size, &inverse_mapping())
                .unwrap()
        };
        let mut probabilities = [0; 3].map(|_| (seed % 3 == 0).then(create_spill));
        let mut writers: Vec<_> = sinks
            .iter_mut()
            .map(|sink| sink as &mut dyn Sink)
            .zip(&mut probabilities)
            .map(|(sink, spill)| {
                Labeler::from(Decision::Argmax).into_label_writer(
                    inverse_mapping(),
                    sink,
                    spill.as_mut(),
                )
            })
            .collect();
        let mut sweeps =
            budgets.map(|budget| Sweep::new(&tiling, &image, order).unwrap().with_budget(budget));
        let pairs = sweeps
            .iter_mut()
            .zip(&mut writers)
            .map(|(sweep, writer)| (sweep, &mut **writer as &mut dyn RowConsumer));
        run_sweeps(
            pairs.collect(),
            &mut |stream| {
                predict_all_windows(&mut create_predictor(position_dependent_logits), stream)
            },
            &mut |_, _| {},
        )
        .unwrap();
        drop(writers);

        let bytes = probabilities.each_ref().map(|spill| {
            spill.as_ref().map(|spill| spill.read_rows(0..class_count * size[0] * size[1]).unwrap())
        });
        for index in 0..3 {
            assert!(sinks[index].is_written_once(), "seed {seed}");
            assert!(
                sinks[index].labels == sinks[0].labels && bytes[index] == bytes[0],
                "seed {seed}"
            );
            let plan = grid.plan_strips(budgets[index]);
            assert!(
                sweeps[index].slab.allocated_row_count() * plan.max_width() <= plan.slab_bytes,
                "seed {seed}"
            );
            split_count += usize::from(plan.strip_count() > 1);
        }
    }
    assert!(split_count > 200, "{split_count}");
}
