//! The per-layer timings of one window, as printed by `--profile`.

use std::{fmt, time::Instant};

use crate::{
    error::{Result, join_display},
    graph::{ConvGeometry, TensorShape},
};

/// The cost of one kernel launch.
#[derive(Clone)]
pub struct LayerProfile {
    pub name: String,
    pub output_shape: TensorShape,
    /// The floating-point operations of the direct algorithm.
    pub nominal_flops: f64,
    /// The floating-point operations that are executed, which are fewer with Winograd convolution.
    pub executed_flops: f64,
    /// The size of the tensors and weights that the layer reads and writes, each counted once.
    pub bytes: usize,
    pub seconds: f64,
}

impl LayerProfile {
    pub fn new(name: impl Into<String>, output_shape: TensorShape, flops: f64) -> LayerProfile {
        LayerProfile {
            name: name.into(),
            output_shape,
            nominal_flops: flops,
            executed_flops: flops,
            bytes: 0,
            seconds: 0.0,
        }
    }

    /// Creates the profile of a convolution, named after its kernel size and input channels.
    pub fn for_conv(
        geometry: &ConvGeometry,
        groups: usize,
        input: TensorShape,
        output: TensorShape,
    ) -> LayerProfile {
        let ConvGeometry { kernel, stride, dilation, transposed, .. } = *geometry;
        let mut name = format!("{} of {}", format_axes(kernel, input), input.channels);
        for (applies, qualifier) in [
            (transposed, "transposed".into()),
            (stride != [1; 3], format!("stride {}", format_axes(stride, input))),
            (dilation != [1; 3], "dilated".into()),
            (groups > 1, format!("{groups} groups")),
        ] {
            name.extend(applies.then(|| format!(", {qualifier}")));
        }
        LayerProfile::new(name, output, geometry.count_flops(groups, input, output))
    }
}

/// Formats per-axis `values` as `3×3×3`. Omits a depth of 1 if `shape` is 2D.
fn format_axes(values: [usize; 3], shape: TensorShape) -> String {
    join_display(&values[usize::from(shape.size[0] == 1 && values[0] == 1)..], "×")
}

pub struct Profile {
    pub layers: Vec<LayerProfile>,
    /// The measured peak throughput of the device, in FLOP/s.
    pub peak_flops: f64,
}

/// Returns the minimum time of three calls of `operation`.
pub fn measure_min_seconds(mut operation: impl FnMut() -> Result<()>) -> Result<f64> {
    (0..3).try_fold(f64::INFINITY, |min_seconds, _| {
        let start = Instant::now();
        operation().map(|()| min_seconds.min(start.elapsed().as_secs_f64()))
    })
}

impl fmt::Display for Profile {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let sum = |field: fn(&LayerProfile) -> f64| self.layers.iter().map(field).sum::<f64>();
        let total_seconds = sum(|layer| layer.seconds);
        let width = self.layers.iter().map(|layer| layer.name.chars().count()).fold(10, usize::max);
        writeln!(
            f,
            "{:width$}  {:>20}  {:>9}  share     GFLOP        MB  GFLOP/s  of peak",
            "layer", "result", "ms"
        )?;
        let mut write_row = |layer: &LayerProfile, shape: &str| {
            let LayerProfile { name, nominal_flops, executed_flops, bytes, seconds, .. } = layer;
            let milliseconds = 1e3 * seconds;
            let time_percent = 100.0 * seconds / total_seconds;
            write!(f, "{name:width$}  {shape:>20}  {milliseconds:9.3}  {time_percent:4.0}%")?;
            write!(f, "  {:8.2}  {:8.1}", nominal_flops / 1e9, *bytes as f64 / 1e6)?;
            if *nominal_flops > 0.0 {
                let throughput = nominal_flops / seconds / 1e9;
                let peak_percent = 100.0 * executed_flops / seconds / self.peak_flops;
                write!(f, "  {throughput:7.0}  {peak_percent:6.0}%")?;
            }
            writeln!(f)
        };
        for layer in &self.layers {
            let output = layer.output_shape;
            write_row(
                layer,
                &format!("{} at {}", output.channels, format_axes(output.size, output)),
            )?;
        }
        let total = LayerProfile {
            name: "one window".into(),
            output_shape: TensorShape { channels: 0, size: [0; 3] },
            nominal_flops: sum(|layer| layer.nominal_flops),
            executed_flops: sum(|layer| layer.executed_flops),
            bytes: self.layers.iter().map(|layer| layer.bytes).sum(),
            seconds: total_seconds,
        };
        write_row(&total, "")?;
        writeln!(f, "measured peak: {:.0} GFLOP/s", self.peak_flops / 1e9)
    }
}
