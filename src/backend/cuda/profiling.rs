//! Measures the time of each launch of a program, and the peak throughput of the GPU.

use super::{
    convolution::{WARPGROUP_THREADS, encode_product_layout},
    launch::{KernelArg, KernelLaunch, PACK_SIZE, integer_args},
    program::{BatchAddresses, Program},
};
use crate::{
    backend::{Profile, profile::LayerProfile},
    error::Result,
    geometry::AxisOrder,
};

/// # Safety
/// The buffers at `addresses` are sized for a batch, and no batch of `program` is in flight.
pub unsafe fn profile_program(program: &Program, addresses: BatchAddresses) -> Result<Profile> {
    let batch_plan = program.batch_plan;
    let views = vec![AxisOrder::IDENTITY; batch_plan.views_per_pass];
    let mut layers = vec![];
    for launch in program.list_launches(&views, batch_plan.batch_size, addresses) {
        // SAFETY: the caller guarantees the transfer buffers, and the program owns all others.
        let seconds = unsafe { program.gpu.measure_seconds(&launch) }?;
        layers.push(LayerProfile {
            seconds: seconds / batch_plan.sample_count() as f64,
            ..launch.profile
        });
    }
    Ok(Profile { layers, peak_flops: measure_peak_flops(program)? })
}

/// Returns the FLOP/s of the convolution kernel's inner loop, on operands in shared memory.
fn measure_peak_flops(program: &Program) -> Result<f64> {
    /// The shape of the product in `RepeatProduct`.
    const COLUMNS: usize = 64;
    const VOXELS: usize = 128;
    const STEP_COUNT: usize = 8;
    const REPEAT_COUNT: usize = 256;
    const PACK_COUNT: usize = 2 * STEP_COUNT * VOXELS;
    let gpu = &program.gpu;
    let result = gpu.context.allocate_device(size_of::<f32>())?;
    let offsets: Vec<_> = (0..PACK_COUNT).step_by(VOXELS).collect();
    let mut args = encode_product_layout(8, &offsets);
    args.extend(integer_args([PACK_COUNT, REPEAT_COUNT]));
    args.push(KernelArg::Bits(*result));
    let block_count = 2 * gpu.info.limits.multiprocessor_count;
    let launch = KernelLaunch {
        kernel: "RepeatProduct".into(),
        profile: LayerProfile::new("", program.plan.input.shape, 0.0),
        block: [2 * WARPGROUP_THREADS, 1],
        grid: [block_count, 1],
        shared_bytes: PACK_COUNT * PACK_SIZE * program.plan.precision.element_bytes(),
        args,
    };
    // SAFETY: the kernel accesses only shared memory and `result`.
    let seconds = unsafe { gpu.measure_seconds(&program.bind(&launch, 1)) }?;
    let warpgroup_products = 2 * STEP_COUNT * PACK_SIZE * VOXELS * COLUMNS * REPEAT_COUNT;
    Ok(2.0 * (2 * block_count * warpgroup_products) as f64 / seconds)
}
