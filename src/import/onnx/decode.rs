//! Decodes the protobuf of an ONNX file with bounded allocation and recursion.
//!
//! Unchecked, the decoder would allocate whatever a corrupt length field specifies, and recurse as
//! deeply as graphs are nested.

use std::io;

use rten_onnx::{
    onnx::ModelProto,
    protobuf::{DecodeMessage, ErrorKind, OwnedValues, ProtobufError, ReadValue},
};

/// The stack limit for decoding: 256 KiB of a thread's 2 MiB, enough for dozens of nested graphs.
const MAX_STACK_BYTES: usize = 1 << 18;

type DecodeResult<T> = Result<T, ProtobufError>;

/// Decodes a model from `reader`, which has `total_bytes` bytes.
pub fn decode_model(
    reader: impl ReadValue<Types = OwnedValues>,
    total_bytes: u64,
) -> DecodeResult<ModelProto> {
    ModelProto::decode(BoundedReader {
        reader,
        total_bytes,
        initial_stack_address: get_stack_address(),
    })
}

/// Describes `error` as a clause for a user-facing message. Its `Display` output is unsuitable: it
/// prints a protobuf message name and a field number even if they are unknown.
pub fn describe_error(error: &ProtobufError) -> String {
    match error.kind() {
        ErrorKind::IoError(cause) if cause.kind() != io::ErrorKind::UnexpectedEof => {
            cause.to_string()
        }
        ErrorKind::IoError(_) | ErrorKind::Eof => "the data ends within a field".into(),
        kind => format!("the protobuf encoding is invalid: {kind}"),
    }
}

fn get_stack_address() -> usize {
    let local = 0u8;
    (&raw const local).addr()
}

struct BoundedReader<R> {
    reader: R,
    total_bytes: u64,
    /// The stack address at the start of decoding.
    initial_stack_address: usize,
}

impl<R: ReadValue> BoundedReader<R> {
    /// Returns the reader if `len` more bytes remain and the stack use is within the limit.
    fn checked_reader(&mut self, len: usize) -> DecodeResult<&mut R> {
        let remaining_bytes = self.total_bytes.saturating_sub(self.reader.position());
        if len as u64 > remaining_bytes {
            let message = format!(
                "the data ends within a field of {len} bytes, after {remaining_bytes} of them"
            );
            return Err(io::Error::other(message).into());
        }
        if self.initial_stack_address.abs_diff(get_stack_address()) > MAX_STACK_BYTES {
            return Err(io::Error::other("the graphs are nested too deeply").into());
        }
        Ok(&mut self.reader)
    }
}

impl<R: ReadValue<Types = OwnedValues>> ReadValue for BoundedReader<R> {
    type Types = OwnedValues;

    fn read_i32(&mut self) -> DecodeResult<i32> {
        self.reader.read_i32()
    }

    fn read_i64(&mut self) -> DecodeResult<i64> {
        self.reader.read_i64()
    }

    fn read_varint(&mut self) -> DecodeResult<u64> {
        self.checked_reader(0)?.read_varint()
    }

    fn read_bytes(&mut self, len: usize) -> DecodeResult<Vec<u8>> {
        self.checked_reader(len)?.read_bytes(len)
    }

    fn read_string(&mut self, len: usize) -> DecodeResult<String> {
        self.checked_reader(len)?.read_string(len)
    }

    fn skip(&mut self, len: usize) -> DecodeResult<()> {
        self.checked_reader(len)?.skip(len)
    }

    fn position(&self) -> u64 {
        self.reader.position()
    }
}

#[test]
fn an_oversized_length_and_deep_nesting_are_errors() {
    let huge_length = [0xff, 0xff, 0xff, 0xff, 0xff, 0x7f];
    // Tag 0x12 is a model's producer name, and 0x3a its graph. These are node, attribute and graph.
    let nested = [0x0a, 0x2a, 0x32].repeat(100_000);
    for (tags, expected) in [
        (vec![0x12], "the data ends within a field"),
        ([&[0x3a], &nested[..]].concat(), "the graphs are nested"),
    ] {
        let bytes: Vec<u8> =
            tags.iter().flat_map(|&tag| [&[tag], &huge_length[..]].concat()).collect();
        let reader = rten_onnx::protobuf::ValueReader::from_buf(&bytes[..]);
        let message = describe_error(&decode_model(reader, bytes.len() as u64).err().unwrap());
        assert!(message.starts_with(expected), "{message}");
    }
}
