//! Limits Zarr decompression to the declared chunk size, because the codecs of zarrs have no limit
//! and a small file could exhaust memory.

use std::{
    any::Any,
    borrow::Cow,
    io::Read,
    sync::{Arc, Once},
};

use serde_json::{Value, json};
use zarrs::metadata::{Configuration, v3::MetadataV3};
use zarrs_codec::{
    ArrayBytesRaw, BytesRepresentation, BytesToBytesCodecTraits, Codec, CodecError,
    CodecMetadataOptions, CodecOptions, CodecRuntimePluginV3, CodecTraits,
    PartialDecoderCapability, PartialEncoderCapability, RecommendedConcurrency, register_codec_v3,
};
use zarrs_plugin::{ExtensionName, PluginCreateError, ZarrVersion};

use crate::io::formats::compression::CompressionKind;

/// A separate codec name, so that other uses of zarrs in the same process are unaffected.
const CODEC_NAME: &str = "slabwise.bounded";

#[derive(Debug)]
enum BoundedCodec {
    Stream(CompressionKind),
    Blosc(Arc<dyn BytesToBytesCodecTraits>),
}

/// Wraps each decompressor in an array's `metadata` in a [`BoundedCodec`], including within shards.
pub fn wrap_codecs(metadata: &mut Value) {
    static REGISTERED: Once = Once::new();
    REGISTERED.call_once(|| {
        _ = register_codec_v3(CodecRuntimePluginV3::new(|name| name == CODEC_NAME, create_codec))
    });
    for codec in metadata.get_mut("codecs").and_then(Value::as_array_mut).into_iter().flatten() {
        if get_compression(codec).is_some() || get_codec_name(codec) == "blosc" {
            *codec = json!({ "name": CODEC_NAME, "configuration": { "codec": codec.take() } });
        } else if let Some(configuration) = codec.get_mut("configuration") {
            wrap_codecs(configuration);
        }
    }
}

fn get_codec_name(codec: &Value) -> &str {
    let name = codec.as_str().or(codec["name"].as_str()).unwrap_or_default();
    name.trim_start_matches("numcodecs.")
}

fn get_compression(codec: &Value) -> Option<CompressionKind> {
    match get_codec_name(codec) {
        "gzip" => Some(CompressionKind::Gzip),
        "zlib" => Some(CompressionKind::Zlib),
        "bz2" => Some(CompressionKind::Bzip2),
        "zstd" => Some(CompressionKind::Zstd),
        _ => None,
    }
}

fn create_codec(metadata: &MetadataV3) -> Result<Codec, PluginCreateError> {
    let codec = metadata
        .configuration()
        .and_then(|configuration| configuration.get("codec"))
        .unwrap_or(&Value::Null);
    if let Some(compression) = get_compression(codec) {
        return Ok(Codec::BytesToBytes(Arc::new(BoundedCodec::Stream(compression))));
    }
    // A Blosc chunk stores its compression parameters, so any configuration can decode it.
    let placeholder =
        json!({ "cname": "lz4", "clevel": 1, "shuffle": "noshuffle", "blocksize": 0 });
    let placeholder = MetadataV3::new_with_configuration(
        "blosc",
        placeholder.as_object().cloned().unwrap_or_default(),
    );
    Ok(match Codec::from_metadata(&placeholder)? {
        Codec::BytesToBytes(blosc) => Codec::BytesToBytes(Arc::new(BoundedCodec::Blosc(blosc))),
        other => other,
    })
}

impl ExtensionName for BoundedCodec {
    fn name(&self, _: ZarrVersion) -> Option<Cow<'static, str>> {
        Some(CODEC_NAME.into())
    }
}

impl CodecTraits for BoundedCodec {
    fn as_any(&self) -> &dyn Any {
        self
    }

    fn configuration(&self, _: ZarrVersion, _: &CodecMetadataOptions) -> Option<Configuration> {
        Some(Configuration::default())
    }

    fn partial_decoder_capability(&self) -> PartialDecoderCapability {
        PartialDecoderCapability { partial_read: false, partial_decode: false }
    }

    fn partial_encoder_capability(&self) -> PartialEncoderCapability {
        PartialEncoderCapability { partial_encode: false }
    }
}

impl BytesToBytesCodecTraits for BoundedCodec {
    fn into_dyn(self: Arc<Self>) -> Arc<dyn BytesToBytesCodecTraits> {
        self
    }

    fn recommended_concurrency(
        &self,
        _: &BytesRepresentation,
    ) -> Result<RecommendedConcurrency, CodecError> {
        Ok(RecommendedConcurrency::new_maximum(1))
    }

    /// No compressor doubles its input.
    fn encoded_representation(&self, decoded: &BytesRepresentation) -> BytesRepresentation {
        let max_bytes = decoded.size().map(|size| size.saturating_mul(2).saturating_add(1024));
        max_bytes.map_or(BytesRepresentation::UnboundedSize, BytesRepresentation::BoundedSize)
    }

    fn encode<'a>(
        &self,
        _: ArrayBytesRaw<'a>,
        _: &CodecOptions,
    ) -> Result<ArrayBytesRaw<'a>, CodecError> {
        Err("this codec supports only decoding".into())
    }

    fn decode<'a>(
        &self,
        compressed: ArrayBytesRaw<'a>,
        decoded: &BytesRepresentation,
        options: &CodecOptions,
    ) -> Result<ArrayBytesRaw<'a>, CodecError> {
        let max_bytes = decoded.size().unwrap_or(0);
        let size_error = || {
            CodecError::from(format!("a chunk contains more than its declared {max_bytes} bytes"))
        };
        match self {
            BoundedCodec::Stream(compression) => {
                let mut bytes = vec![];
                bytes
                    .try_reserve_exact(max_bytes as usize)
                    .map_err(|_| "a chunk does not fit in memory")?;
                let mut stream = compression.create_decoder(&compressed[..])?;
                stream.by_ref().take(max_bytes).read_to_end(&mut bytes)?;
                if stream.read(&mut [0])? > 0 { Err(size_error()) } else { Ok(bytes.into()) }
            }
            BoundedCodec::Blosc(blosc) => match compressed.get(4..).and_then(<[u8]>::first_chunk) {
                Some(len) if u64::from(u32::from_le_bytes(*len)) > max_bytes => Err(size_error()),
                _ => blosc.decode(compressed, decoded, options),
            },
        }
    }
}
