//! The bodies of the fuzz targets in `fuzz/`. Errors are expected; panics are not.

use std::{
    fs,
    io::{Cursor, Write},
};

use ndarray::Array4;
use zip::{ZipWriter, write::SimpleFileOptions};

use crate::{
    Backend, Image, Result, Settings, Source,
    error::ensure,
    geometry::{checked_product, pad_to_3d},
    graph::{Graph, TensorShape, optimize},
    import::{
        onnx::OnnxModel,
        torch::{
            Activation, Architecture, ArchitectureKind, NormKind, safetensors, zip_checkpoint,
        },
    },
    io::{
        DEFAULT_CACHE_BYTES, ImageHeader, ImagePath, ImageReaderKind, LabelImage, LabelReadOptions,
        ReadMode,
    },
};

/// Optimizes `graph`, and runs it if it is small enough to finish quickly.
fn run_if_small(mut graph: Graph) -> Result<()> {
    optimize::optimize_graph(&mut graph)?;
    let values: usize =
        graph.nodes.iter().map(|node| node.shape.channels * node.shape.voxel_count()).sum();
    if values < 1 << 18 && graph.count_flops() < 2e7 {
        let TensorShape { channels, size: [d, h, w] } = graph.input_shape();
        Backend::Cpu.compile(graph, 1)?.predict(Array4::ones((channels, d, h, w)).view())?;
    }
    Ok(())
}

/// Imports and runs an ONNX file. The window is kept small, since the size limits scale with it.
pub fn fuzz_onnx(bytes: &[u8]) -> Result<()> {
    let onnx = OnnxModel::from_bytes(bytes)?;
    let size: Vec<usize> = onnx.size.iter().map(|size| size.unwrap_or(8).min(48)).collect();
    run_if_small(onnx.into_graph(pad_to_3d(&size, 1))?)
}

/// Reads a PyTorch checkpoint. ZIP checksums would reject every mutation, so bytes that are not an
/// archive are used as the pickle of a new archive with identical storages.
pub fn fuzz_checkpoint(bytes: &[u8]) -> Result<()> {
    let mut archive_bytes = bytes.to_vec();
    if !bytes.starts_with(b"PK") {
        let (mut archive, values) = (ZipWriter::new(Cursor::new(vec![])), [60; 1 << 13]);
        let storages = (0..48).map(|key| (format!("a/data/{key}"), &values[..]));
        for (name, bytes) in storages.chain([("a/data.pkl".into(), bytes)]) {
            archive.start_file(name, SimpleFileOptions::default()).map_err(std::io::Error::from)?;
            archive.write_all(bytes)?;
        }
        archive_bytes = archive.finish().map_err(std::io::Error::from)?.into_inner();
    }
    let weights = zip_checkpoint::read_checkpoint(Cursor::new(archive_bytes), None)?.weights;
    let kinds = [
        (ArchitectureKind::PlainConvUNet, vec![vec![1], vec![2], vec![1, 2, 2]]),
        (ArchitectureKind::ResidualEncoderUNet, vec![vec![1], vec![2], vec![1, 2, 2]]),
        (ArchitectureKind::UNet { adn_ordering: "NDA".into() }, vec![vec![2]; 2]),
        (ArchitectureKind::SegResNet, vec![]),
        (ArchitectureKind::DynUNet { is_residual: true }, vec![vec![1], vec![2, 2, 1], vec![2]]),
    ];
    let results = kinds.map(|(kind, strides)| {
        let channels = 1 + usize::from(matches!(
            kind,
            ArchitectureKind::ResidualEncoderUNet | ArchitectureKind::DynUNet { .. }
        ));
        let (norm, activation) =
            (NormKind::Instance { epsilon: 1e-5 }, Activation::LeakyRelu(0.01));
        let architecture =
            Architecture { kind, channels, spatial_rank: 3, strides, norm, activation };
        let mut graph = Graph::new(TensorShape { channels, size: [4; 3] });
        let mut weights = weights.clone();
        let logits = architecture.build(&mut graph, &mut weights)?;
        graph.set_output(logits);
        run_if_small(graph)
    });
    results.into_iter().reduce(Result::or).unwrap_or(Ok(()))
}

/// Reads `bytes` as a file with `extension`. For Zarr, they are the metadata, a zero byte and the
/// first chunk.
pub fn fuzz_file(extension: &str, bytes: &[u8]) -> Result<()> {
    if extension == "toml" {
        return Settings::parse(&String::from_utf8_lossy(bytes)).map(drop);
    }
    if extension == "safetensors" {
        return safetensors::read_checkpoint(Cursor::new(bytes)).map(drop);
    }
    if extension == "json" {
        let value =
            crate::system::python_json::parse::<serde_json::Value>(&String::from_utf8_lossy(bytes));
        return Ok(value.map(drop).map_err(std::io::Error::from)?);
    }
    let directory = tempfile::tempdir()?;
    let path = directory.path().join(format!("a.{extension}"));
    if extension == "zarr" {
        let (text, chunk) =
            bytes.split_at(bytes.iter().position(|item| *item == 0).unwrap_or(bytes.len()));
        let contains_text = |word: &[u8]| text.windows(word.len()).any(|item| item == word);
        fs::create_dir_all(path.join("c/0/0"))?;
        fs::write(
            path.join(if contains_text(b"node_type") { "zarr.json" } else { ".zarray" }),
            text,
        )?;
        ["0.0.0", "c/0/0/0"]
            .iter()
            .try_for_each(|key| fs::write(path.join(key), chunk.get(1..).unwrap_or_default()))?;
    } else {
        fs::write(&path, bytes)?;
    }
    let input = ImagePath::from(&*path);
    let results = [
        ReadMode::Inspect,
        ReadMode::ModelInput { channels: 3, rank: 2, reader: ImageReaderKind::Native },
        ReadMode::for_labels(None),
    ]
    .map(|read_mode| {
        // A small file can decompress to a large image.
        let ImageHeader { metadata, channels, .. } = ImageHeader::read(&input, read_mode)?;
        ensure!(
            checked_product(metadata.size.into_iter().chain([channels]), 1 << 19).is_some(),
            LimitExceeded,
            "the image is too large to fuzz"
        );
        if read_mode == ReadMode::for_labels(None) {
            return LabelImage::read(&path, &LabelReadOptions::default()).map(drop);
        }
        let image = Image::read(
            &input,
            read_mode,
            if read_mode == ReadMode::Inspect { DEFAULT_CACHE_BYTES } else { 1000 },
        )?;
        let [depth, height, width] = image.size();
        image.read([0; 3], Array4::zeros((image.channels(), depth, height, width)).view_mut())
    });
    results.into_iter().reduce(Result::or).unwrap_or(Ok(()))
}

#[test]
fn mutated_images_do_not_panic() {
    let mut random = fastrand::Rng::with_seed(0);
    for name in [
        "placed/two.nii",
        "placed/ras.nrrd",
        "placed/turned-mha.mha",
        "placed/enhanced-rle.dcm",
        "placed/enhanced-jpeg-2000.dcm",
        "stacks/c-order.npy",
        "stacks/spaced.ome.tif",
        "pictures/tiff-planar.tif",
    ] {
        let original =
            fs::read(format!("{}/tests/data/formats/{name}", env!("CARGO_MANIFEST_DIR"))).unwrap();
        let extension = name.rsplit('.').next().unwrap();
        fuzz_file(extension, &original).unwrap();
        for _ in 0..150 {
            let (mut bytes, mutable_length) =
                (original.clone(), original.len().min([400, 4000][random.usize(..2)]));
            (0..3).for_each(|_| bytes[random.usize(..mutable_length)] = random.u8(..));
            let _ = fuzz_file(extension, &bytes);
        }
    }
}

#[test]
fn mutated_model_files_do_not_panic() {
    let read = |name: &str| fs::read(format!("{}/tests/data/{name}", env!("CARGO_MANIFEST_DIR")));
    let weights = read("nnunet/plain/fold_0/checkpoint_final.pth").unwrap();
    let mut pickle = vec![];
    let mut archive = zip::ZipArchive::new(Cursor::new(weights)).unwrap();
    std::io::copy(&mut archive.by_index(0).unwrap(), &mut pickle).unwrap();
    type Target = fn(&[u8]) -> Result<()>;
    let mut random = fastrand::Rng::with_seed(0);
    for (target, original) in [
        (fuzz_checkpoint as Target, pickle),
        (fuzz_onnx, read("networks/moving.onnx").unwrap()),
        (fuzz_onnx, read("networks/pooling.onnx").unwrap()),
        (fuzz_onnx, read("networks/vit.onnx").unwrap()),
    ] {
        target(&original).unwrap();
        for _ in 0..200 {
            let mut bytes = original.clone();
            (0..3).for_each(|_| bytes[random.usize(..original.len())] = random.u8(..8));
            let _ = target(&bytes);
        }
    }
}
