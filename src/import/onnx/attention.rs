//! Fuses the ONNX nodes of an attention layer into one operation, so that no scores are stored.

use std::collections::{BTreeMap, HashMap};

use candle_core::{DType, Tensor};

use super::{
    broadcast::{broadcast_dims, pad_rank},
    view::{
        BATCH_AXIS, CHANNEL_AXIS, Coordinates, FeatureMap, StridedRange, TensorView,
        full_axis_ranges, iter_coordinates,
    },
};
use crate::{
    error::{Error, Result, ensure, error},
    graph::{Attention, Graph, Op, TensorShape, TokenGroups},
};

/// The maximum number of queries or keys in a group, and the maximum of groups × heads.
const MAX_TOKENS: usize = 1 << 20;
/// The maximum number of values in all distinct bias matrices of one attention layer.
const MAX_BIAS_VALUES: usize = 1 << 27;

fn unsupported_product_error() -> Error {
    error!(
        Unsupported,
        "a matrix product of feature maps is supported only as softmax attention over voxels"
    )
}

/// A constant that is added to the scores.
#[derive(Clone)]
struct AttentionBias {
    /// The distinct bias matrices, each of shape (queries, keys).
    matrices: Vec<Vec<f32>>,
    /// An index into `matrices` for each score matrix.
    matrix_indices: Vec<usize>,
}

/// A feature map, viewed as a batch of matrices with one row per token.
#[derive(Clone)]
struct BatchedMatrix {
    node_id: usize,
    /// The ranges of each dimension before the last two.
    batch_ranges: Vec<Vec<StridedRange>>,
    token_ranges: Vec<StridedRange>,
    /// The number of channels per head.
    head_dim: usize,
}

impl BatchedMatrix {
    fn new(feature_map: &FeatureMap, tokens_last: bool) -> Result<BatchedMatrix> {
        let &FeatureMap { node_id, ref view } = feature_map;
        let mut batch_ranges = view.dim_ranges()?;
        let (mut channel_ranges, mut token_ranges) =
            batch_ranges.pop().zip(batch_ranges.pop()).ok_or_else(unsupported_product_error)?;
        if tokens_last {
            (channel_ranges, token_ranges) = (token_ranges, channel_ranges);
        }
        let count_positions =
            |ranges: &[StridedRange]| ranges.iter().map(|range| range.len).product::<usize>();
        let head_dim = count_positions(&channel_ranges);
        if channel_ranges != full_axis_ranges(CHANNEL_AXIS, head_dim)
            || token_ranges.iter().any(|range| range.axis >= CHANNEL_AXIS)
        {
            return Err(unsupported_product_error());
        }
        let token_count =
            count_positions(&token_ranges).max(count_positions(&batch_ranges.concat()));
        ensure!(
            token_count <= MAX_TOKENS,
            LimitExceeded,
            "the attention has {token_count} tokens or groups, which exceeds the limit of \
             {MAX_TOKENS}; use a smaller `window=`"
        );
        Ok(BatchedMatrix { node_id, batch_ranges, token_ranges, head_dim })
    }

    /// Returns the coordinates of each matrix's first token, with the head index as the channel.
    fn compute_origins(&self) -> Vec<Coordinates> {
        let channel_to_head =
            |[z, y, x, channel, batch]: Coordinates| [z, y, x, channel / self.head_dim, batch];
        iter_coordinates(&self.batch_ranges.concat()).map(channel_to_head).collect()
    }

    fn to_token_groups(&self, origins: Vec<[usize; 3]>) -> TokenGroups {
        TokenGroups {
            origins,
            offsets: iter_coordinates(&self.token_ranges).map(spatial_coordinates).collect(),
        }
    }
}

fn spatial_coordinates([z, y, x, ..]: Coordinates) -> [usize; 3] {
    [z, y, x]
}

/// The product of queries and keys, with the scale, biases and softmax applied to it so far.
#[derive(Clone)]
pub struct PendingAttention {
    pub dims: Vec<usize>,
    queries: BatchedMatrix,
    keys: BatchedMatrix,
    scale: f32,
    biases: Vec<AttentionBias>,
    has_softmax: bool,
}

/// The keys and biases that belong to one group of queries.
struct QueryGroup {
    key_origin: [usize; 3],
    /// The index of each head's bias matrix.
    bias_indices: Vec<usize>,
}

impl PendingAttention {
    /// Starts an attention layer from the matrix product of queries and transposed keys.
    pub fn from_product(queries: &FeatureMap, keys: &FeatureMap) -> Result<PendingAttention> {
        let (left, right) = (&queries.view, &keys.view);
        let queries = BatchedMatrix::new(queries, false)?;
        let keys = BatchedMatrix::new(keys, true)?;
        let rank = left.dims.len();
        if right.dims.len() != rank
            || left.dims[..rank - 2] != right.dims[..rank - 2]
            || queries.head_dim != keys.head_dim
        {
            return Err(unsupported_product_error());
        }
        let dims = [&left.dims[..rank - 1], &right.dims[rank - 1..]].concat();
        Ok(PendingAttention { dims, queries, keys, scale: 1.0, biases: vec![], has_softmax: false })
    }

    fn matrix_dims(&self) -> &[usize] {
        &self.dims[self.dims.len() - 2..]
    }

    pub fn reshaped(&self, dims: Vec<usize>) -> Result<PendingAttention> {
        ensure!(
            dims.ends_with(self.matrix_dims()),
            Unsupported,
            "attention scores are reshaped to {dims:?}; expected the query and key axes {:?} last",
            self.matrix_dims()
        );
        Ok(PendingAttention { dims, ..self.clone() })
    }

    pub fn apply_softmax(&self) -> Result<PendingAttention> {
        ensure!(
            !self.has_softmax,
            Unsupported,
            "a second softmax on attention scores is not supported"
        );
        Ok(PendingAttention { has_softmax: true, ..self.clone() })
    }

    /// Applies the arithmetic `operator` with `constant`, which is input `constant_index` (0 or 1).
    pub fn apply_constant(
        &self,
        operator: &str,
        constant_index: usize,
        constant: &Tensor,
    ) -> Result<PendingAttention> {
        let mut scores = self.clone();
        let constant = constant.to_dtype(DType::F32)?;
        let unsupported_error = || {
            error!(
                Unsupported,
                "{operator} of attention scores of shape {:?} and a constant of shape {:?} is not \
                 supported; expected an added bias, or a scalar factor or divisor, before \
                 the softmax",
                self.dims,
                constant.dims()
            )
        };
        if self.has_softmax || broadcast_dims(&[constant.dims(), &self.dims])? != self.dims {
            return Err(unsupported_error());
        }
        if operator == "Add" {
            scores.biases.push(self.create_bias(&constant)?);
            return Ok(scores);
        }
        let factor =
            match (operator, constant_index, &constant.flatten_all()?.to_vec1::<f32>()?[..]) {
                ("Mul", _, &[factor]) => factor,
                ("Div", 1, &[divisor]) => divisor.recip(),
                _ => return Err(unsupported_error()),
            };
        scores.scale *= factor;
        let values = scores.biases.iter_mut().flat_map(|bias| bias.matrices.iter_mut().flatten());
        values.for_each(|value| *value *= factor);
        Ok(scores)
    }

    fn create_bias(&self, constant: &Tensor) -> Result<AttentionBias> {
        let dims = pad_rank(constant.dims(), self.dims.len());
        let batch_rank = self.dims.len() - 2;
        let matrix_count: usize = dims[..batch_rank].iter().product();
        let stacked = constant.reshape((matrix_count, dims[batch_rank], dims[batch_rank + 1]))?;
        let mut index_by_bits = HashMap::new();
        let mut matrices = vec![];
        let mut indices = vec![];
        for index in 0..matrix_count {
            let matrix = stacked.get(index)?;
            let bits: Vec<u32> = bytemuck::cast_vec(matrix.flatten_all()?.to_vec1::<f32>()?);
            indices.push(*index_by_bits.entry(bits).or_insert(matrices.len()) as u32);
            if index_by_bits.len() > matrices.len() {
                self.check_bias_size(index_by_bits.len())?;
                matrices.push(matrix.broadcast_as(self.matrix_dims())?.flatten_all()?.to_vec1()?);
            }
        }
        let indices = Tensor::from_vec(indices, &dims[..batch_rank], constant.device())?;
        let indices: Vec<u32> =
            indices.broadcast_as(&self.dims[..batch_rank])?.flatten_all()?.to_vec1()?;
        Ok(AttentionBias {
            matrices,
            matrix_indices: indices.into_iter().map(|index| index as usize).collect(),
        })
    }

    fn check_bias_size(&self, matrix_count: usize) -> Result<()> {
        let value_count = matrix_count * self.matrix_dims().iter().product::<usize>();
        ensure!(
            value_count <= MAX_BIAS_VALUES,
            LimitExceeded,
            "the attention biases have at least {value_count} values, which exceeds the limit of \
             {MAX_BIAS_VALUES}; use a smaller `window=`"
        );
        Ok(())
    }

    /// Multiplies the scores by `values`, which completes the layer and adds it to `graph`.
    pub fn apply_values(&self, graph: &mut Graph, values: &FeatureMap) -> Result<FeatureMap> {
        let view = &values.view;
        let values = BatchedMatrix::new(values, false)?;
        let batch_rank = self.dims.len() - 2;
        let query_origins = self.queries.compute_origins();
        let key_origins = self.keys.compute_origins();
        let shape = graph.shape(self.queries.node_id);
        let head_count = shape.channels / self.queries.head_dim;
        if !self.has_softmax
            || view.dims[..view.dims.len() - 2] != self.dims[..batch_rank]
            || (&values.token_ranges, values.compute_origins())
                != (&self.keys.token_ranges, key_origins.clone())
            || query_origins
                .iter()
                .zip(&key_origins)
                .any(|(query, key)| query[CHANNEL_AXIS..] != key[CHANNEL_AXIS..])
        {
            return Err(unsupported_product_error());
        }
        // The groups, by the origin of their queries.
        let mut groups = BTreeMap::new();
        // Each distinct combination of added bias matrices is summed once.
        let mut index_by_terms = BTreeMap::new();
        let mut biases = vec![];
        for (index, (&query, &key)) in query_origins.iter().zip(&key_origins).enumerate() {
            let terms: Vec<usize> =
                self.biases.iter().map(|bias| bias.matrix_indices[index]).collect();
            let bias_index = *index_by_terms.entry(terms.clone()).or_insert(biases.len());
            if bias_index == biases.len() {
                self.check_bias_size(if terms.is_empty() { 0 } else { bias_index + 1 })?;
                let matrices =
                    self.biases.iter().zip(terms).map(|(bias, term)| &bias.matrices[term]);
                let add = |a: Vec<f32>, b: Vec<f32>| a.iter().zip(b).map(|(a, b)| a + b).collect();
                biases.push(matrices.cloned().reduce(add).unwrap_or_default());
            }
            let key_origin = spatial_coordinates(key);
            let group = groups
                .entry(spatial_coordinates(query))
                .or_insert(QueryGroup { key_origin, bias_indices: vec![0; head_count] });
            if group.key_origin != key_origin
                || query[BATCH_AXIS] > 0 && group.bias_indices[query[CHANNEL_AXIS]] != bias_index
            {
                return Err(unsupported_product_error());
            }
            group.bias_indices[query[CHANNEL_AXIS]] = bias_index;
        }
        let bias_indices = groups.values().flat_map(|group| &group.bias_indices).copied();
        let attention = Attention {
            head_count,
            scale: self.scale,
            queries: self.queries.to_token_groups(groups.keys().copied().collect()),
            keys: self
                .keys
                .to_token_groups(groups.values().map(|group| group.key_origin).collect()),
            bias_indices: bias_indices.filter(|_| !self.biases.is_empty()).collect(),
            biases,
        };
        let inputs = [self.queries.node_id, self.keys.node_id, values.node_id];
        let channels = head_count * values.head_dim;
        let node_id =
            graph.add_node(Op::Attention(attention), &inputs, TensorShape { channels, ..shape })?;

        let mut ranges = self.queries.batch_ranges.clone();
        for range in ranges.iter_mut().flatten().filter(|range| range.axis == CHANNEL_AXIS) {
            range.stride = range.stride / self.queries.head_dim * values.head_dim;
        }
        ranges.extend([
            self.queries.token_ranges.clone(),
            full_axis_ranges(CHANNEL_AXIS, values.head_dim),
        ]);
        let dims = [&self.dims[..=batch_rank], &[values.head_dim]].concat();
        Ok(FeatureMap { node_id, view: TensorView::new(ranges).reshaped(dims) })
    }
}
