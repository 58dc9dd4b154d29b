//! The numeric types in which files store samples.

use half::f16;
use num_traits::AsPrimitive;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum SampleType {
    U8,
    I8,
    U16,
    I16,
    U32,
    I32,
    U64,
    I64,
    F16,
    F32,
    F64,
}

/// Evaluates `$body` with two type aliases: the stored type, and the type that is used in memory.
/// Types wider than 16 bits become f32, because windows are f32.
macro_rules! with_types {
    ($sample_type:expr, $stored:ident, $in_memory:ident => $body:expr) => {
        with_types!($sample_type, $stored, $in_memory, $body; U8 u8 u8, I8 i8 i8, U16 u16 u16, I16 i16 i16,
            U32 u32 f32, I32 i32 f32, U64 u64 f32, I64 i64 f32, F16 f16 f32, F32 f32 f32, F64 f64 f32)
    };
    ($sample_type:expr, $stored:ident, $in_memory:ident, $body:expr; $($name:ident $stored_type:ident $memory_type:ident),+) => {
        match $sample_type {
            $(SampleType::$name => {
                #[allow(unused)]
                type $stored = $stored_type;
                #[allow(unused)]
                type $in_memory = $memory_type;
                $body
            })+
        }
    };
}
pub(crate) use with_types;

impl SampleType {
    /// Returns the type with NumPy's `dtype.kind` and `dtype.itemsize`. Booleans become `U8`.
    pub fn from_kind_and_size(kind: char, byte_size: usize) -> Option<SampleType> {
        use SampleType::*;
        let kind = if kind == 'b' { 'u' } else { kind };
        let candidates = [U8, I8, U16, I16, U32, I32, U64, I64, F16, F32, F64];
        candidates
            .into_iter()
            .find(|candidate| (candidate.kind(), candidate.byte_size()) == (kind, byte_size))
    }

    /// Returns the Rust name, such as `u8`.
    pub fn name(self) -> &'static str {
        let path = with_types!(self, Stored, InMemory => std::any::type_name::<Stored>());
        path.rsplit(':').next().unwrap_or(path)
    }

    /// Returns NumPy's `dtype.kind`: `u`, `i` or `f`.
    pub fn kind(self) -> char {
        self.name().as_bytes()[0].into()
    }

    /// Returns the name in NumPy, Zarr and OME, such as `uint8`.
    pub fn numpy_name(self) -> String {
        let kind = match self.kind() {
            'u' => "uint",
            'i' => "int",
            _ => "float",
        };
        format!("{kind}{}", 8 * self.byte_size())
    }

    /// Returns NumPy's little-endian descriptor, such as `<u2`.
    pub fn numpy_descriptor(self) -> String {
        format!(
            "{}{}{}",
            if self.byte_size() == 1 { '|' } else { '<' },
            self.kind(),
            self.byte_size()
        )
    }

    pub fn byte_size(self) -> usize {
        with_types!(self, Stored, InMemory => size_of::<Stored>())
    }

    /// Returns the bytes per sample after loading.
    pub fn in_memory_size(self) -> usize {
        with_types!(self, Stored, InMemory => size_of::<InMemory>())
    }

    /// Decodes the sample at the start of `bytes`.
    pub fn decode(self, bytes: &[u8], big_endian: bool) -> f64 {
        with_types!(self, Stored, InMemory => {
            let sample = std::array::from_fn(|index| bytes[index]);
            if big_endian { Stored::from_be_bytes(sample) } else { Stored::from_le_bytes(sample) }.as_()
        })
    }

    /// Encodes `value` as one little-endian sample.
    pub fn encode(self, value: f64) -> Vec<u8> {
        with_types!(self, Stored, InMemory => AsPrimitive::<Stored>::as_(value).to_le_bytes().into())
    }
}

/// Converts samples of `sample_bytes` bytes between a file's byte order and the native one.
pub fn convert_byte_order(bytes: &mut [u8], sample_bytes: usize, big_endian: bool) {
    fn reverse<const N: usize>(bytes: &mut [u8]) {
        bytes.as_chunks_mut::<N>().0.iter_mut().for_each(|sample| sample.reverse());
    }
    match sample_bytes {
        _ if big_endian == cfg!(target_endian = "big") => {}
        2 => reverse::<2>(bytes),
        4 => reverse::<4>(bytes),
        8 => reverse::<8>(bytes),
        _ => {}
    }
}

/// Expands samples of 1, 2 or 4 `bits` to one byte each. Each row has `len` samples, starts at a
/// byte boundary, and has the most significant bits first.
pub fn unpack_bits(rows: &[u8], len: usize, bits: usize) -> Vec<u8> {
    let get_sample = move |row: &[u8], bit_offset: usize| {
        row[bit_offset / 8] >> (8 - bits - bit_offset % 8) & ((1 << bits) - 1)
    };
    let rows = rows.chunks_exact((len * bits).div_ceil(8));
    rows.flat_map(|row| (0..len).map(move |index| get_sample(row, index * bits))).collect()
}
