//! Converts between NumPy arrays and images or label maps.

use half::{bf16, f16};
use ndarray::{Array4, ArrayView3, Axis};
use num_traits::AsPrimitive;
use numpy::{IntoPyArray, PyReadonlyArray3, PyReadonlyArray4};
use pyo3::{exceptions::PyTypeError, prelude::*};

use super::gil;
use crate::{
    error::Result,
    geometry::AxisOrder,
    image::{
        LabelMap, LabelMapBuilder, LabelRules, MappedSource, RowSource, Source,
        checked_value_count, with_labels,
    },
    io::Segmentation,
    system::thread_pool::check_cancelled,
};

/// Binds `$view` to a typed view of an array of any numeric dtype, and returns `$body`.
macro_rules! with_numeric_view {
    ($array:expr, $kind:ident, $view:ident => $body:expr) => {
        with_numeric_view!($array, $kind, $view, $body; f32 u8 i16 u16 i64 f64 f16 i8 i32 u32 u64)
    };
    ($array:expr, $kind:ident, $view:ident, $body:expr; $($number:ident)+) => {{
        $(if let Ok(typed) = $array.extract::<$kind<$number>>() {
            let $view = typed.as_array();
            return $body;
        })+
        Err(PyTypeError::new_err(format!("the dtype {} is not supported; expected integers or real floating-point numbers", $array.getattr("dtype")?)))
    }};
}

/// An image from Python, passed as a tuple of these two fields.
pub struct InputArray<'py> {
    /// The axes are (channel, depth, height, width).
    pub array: Bound<'py, PyAny>,
    /// Whether the values are the bits of bf16 numbers, for which NumPy has no dtype.
    pub is_bf16: bool,
}

impl<'py> FromPyObject<'_, 'py> for InputArray<'py> {
    type Error = PyErr;

    fn extract(tuple: Borrowed<'_, 'py, PyAny>) -> PyResult<Self> {
        let (array, is_bf16) = tuple.extract()?;
        Ok(InputArray { array, is_bf16 })
    }
}

impl InputArray<'_> {
    /// Calls `use_source` with the array as a [`Source`], without copying it.
    pub fn with_source<T>(
        &self,
        use_source: &mut dyn FnMut(&dyn Source) -> PyResult<T>,
    ) -> PyResult<T> {
        with_numeric_view!(self.array, PyReadonlyArray4, view => {
            checked_value_count(view.channels(), view.size())?;
            match self.is_bf16 {
                true => use_source(&MappedSource(&view as &dyn Source, |_, bits| bf16::from_bits(bits as u16).to_f32())),
                false => use_source(&view),
            }
        })
    }
}

/// Returns the axis order in which `array` is stored, in which iteration is fastest.
pub fn memory_order<T>(array: ArrayView3<T>) -> AxisOrder {
    let mut order = AxisOrder::IDENTITY;
    order.axes.sort_by_key(|&axis| std::cmp::Reverse(array.stride_of(Axis(axis)).abs()));
    order
}

fn convert_to_label_map<T: AsPrimitive<f32>>(
    array: ArrayView3<T>,
    rules: LabelRules,
) -> Result<LabelMap> {
    let order = memory_order(array);
    let array = array.permuted_axes(order.axes);
    let mut labels = LabelMapBuilder::new(array.dim().into(), rules)?;
    for plane in array.outer_iter() {
        check_cancelled()?;
        let plane = plane.as_standard_layout();
        for chunk in plane.as_slice().expect("the layout is standard").chunks(1 << 14) {
            labels.extend(chunk.iter().map(|value| value.as_()))?;
        }
    }
    Ok(labels.into_map(array.dim().into()).reorder_axes(order.inverse()))
}

/// `argument_name` identifies the array in error messages.
pub fn to_labels(
    array: &Bound<PyAny>,
    argument_name: &str,
    rules: LabelRules,
) -> PyResult<LabelMap> {
    with_numeric_view!(array, PyReadonlyArray3, view => {
        gil::run_without_gil(array.py(), 1, || convert_to_label_map(view, rules).map_err(|error| error.with_path(argument_name.as_ref())))
    })
}

/// The result of `segment`.
pub enum SegmentResult {
    Labels(LabelMap),
    /// With the axes (class, depth, height, width).
    Masks(Array4<bool>),
}

impl SegmentResult {
    /// Returns the masks of `regions` if that is `Some`, and otherwise the label map.
    pub fn new(
        segmentation: Segmentation,
        regions: Option<Vec<Vec<u16>>>,
    ) -> Result<SegmentResult> {
        let Some(regions) = regions else {
            return Ok(SegmentResult::Labels(
                segmentation.into_label_map().expect("the labels are in memory"),
            ));
        };
        let [depth, height, width] = segmentation.size;
        let masks = segmentation.to_masks(regions.iter().map(Vec::as_slice));
        let bytes = masks.read_rows(0..regions.len() * depth * height)?.into_owned();
        let values = bytes.into_iter().map(|byte| byte == 1).collect();
        let masks = Array4::from_shape_vec((regions.len(), depth, height, width), values);
        Ok(SegmentResult::Masks(masks.expect("there is a value per class and voxel")))
    }

    pub fn into_array(self, py: Python) -> Bound<PyAny> {
        match self {
            SegmentResult::Labels(labels) => {
                with_labels!(labels, array => array.into_pyarray(py).into_any())
            }
            SegmentResult::Masks(masks) => masks.into_pyarray(py).into_any(),
        }
    }
}
