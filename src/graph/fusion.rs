//! Fuses the nodes of a graph into operations that each make one pass over memory.
//!
//! A fused operation reads its operands, runs a kernel, applies an elementwise epilogue and stores
//! the result. Concatenation, normalization and the activation that follows it need no operation
//! of their own: they are part of an operand, and are applied while it is read (the prologue).

use super::{BinaryOp, Graph, Node, Norm, Op, Pointwise, TensorShape};

/// The transform `x × scale + shift`, with one scale and one shift per channel.
#[derive(Clone, Debug, PartialEq)]
pub struct ChannelAffine {
    pub scale: Vec<f32>,
    pub shift: Vec<f32>,
}

/// The output of a fused operation, with transforms that are applied in field order on reading.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct OperandPart {
    /// The index of the fused operation that stores the values.
    pub producer: usize,
    pub norm: Option<Norm>,
    pub affine: Option<ChannelAffine>,
    /// The index of a fused operation whose single-voxel output multiplies each channel, as in
    /// squeeze-and-excitation.
    pub gate: Option<usize>,
    /// The per-channel negative slope of a leaky ReLU.
    pub slope: Option<Vec<f32>>,
}

impl OperandPart {
    pub fn is_untransformed(&self) -> bool {
        self.norm.is_none() && self.affine.is_none() && self.gate.is_none() && self.slope.is_none()
    }

    fn dependencies(&self) -> impl Iterator<Item = usize> {
        [self.producer].into_iter().chain(self.gate)
    }
}

/// The input of a kernel: its parts, concatenated along the channel axis.
pub type Operand = Vec<OperandPart>;

#[derive(Debug)]
pub enum EpilogueOp {
    Pointwise(Pointwise),
    Binary(BinaryOp, Operand),
}

#[derive(Debug)]
pub struct FusedOp {
    /// The main operation, which is never a prologue or epilogue operation. `None` is a copy.
    pub kernel: Option<Op>,
    /// The kernel's inputs. For global pooling and attention, each is one untransformed part.
    pub inputs: Vec<Operand>,
    pub epilogue: Vec<EpilogueOp>,
    /// Whether a consumer (a norm or global pooling) needs the mean and variance of the output.
    pub needs_moments: bool,
    pub shape: TensorShape,
}

impl FusedOp {
    /// Returns the indices of the fused operations whose outputs this operation reads.
    pub fn dependencies(&self) -> impl Iterator<Item = usize> {
        let epilogue_parts = self.epilogue.iter().flat_map(|op| match op {
            EpilogueOp::Binary(_, operand) => &operand[..],
            EpilogueOp::Pointwise(_) => &[],
        });
        self.inputs.iter().flatten().chain(epilogue_parts).flat_map(OperandPart::dependencies)
    }
}

/// Returns the fused operations in execution order. The first is the input, the last the output.
pub fn fuse_graph(graph: &Graph) -> Vec<FusedOp> {
    let mut fuser =
        Fuser { graph, use_counts: graph.use_counts(), fused_ops: vec![], operands: vec![] };
    for node in &graph.nodes {
        let operand = fuser.lower_node(node);
        fuser.operands.push(operand);
    }
    fuser.materialize(graph.nodes.len() - 1);
    fuser.fused_ops
}

struct Fuser<'a> {
    graph: &'a Graph,
    use_counts: Vec<usize>,
    fused_ops: Vec<FusedOp>,
    /// The operand that yields each node lowered so far, indexed by node ID.
    operands: Vec<Operand>,
}

fn untransformed_operand(producer: usize) -> Operand {
    vec![OperandPart { producer, ..OperandPart::default() }]
}

impl Fuser<'_> {
    fn lower_node(&mut self, node: &Node) -> Operand {
        match (&node.op, &node.inputs[..]) {
            (Op::Concat, inputs) => inputs.iter().flat_map(|&i| self.operands[i].clone()).collect(),
            (&Op::Norm(norm), &[input]) => {
                vec![OperandPart {
                    producer: self.materialize_with_moments(input),
                    norm: Some(norm),
                    ..OperandPart::default()
                }]
            }
            (Op::Pointwise(function), &[input]) => {
                let producer = self.find_single_use_producer(input);
                match self.try_fuse_into_prologue(input, function) {
                    Some(operand) if producer.is_none() => operand,
                    _ => self.append_epilogue(
                        producer,
                        input,
                        EpilogueOp::Pointwise(function.clone()),
                    ),
                }
            }
            (Op::Binary(BinaryOp::Mul), &[a, b])
                if let [part @ OperandPart { gate: None, slope: None, .. }] =
                    &self.operands[a][..]
                    && self.graph.shape(b) == TensorShape { size: [1; 3], ..node.shape }
                    && node.shape.voxel_count() > 1 =>
            {
                let part = part.clone();
                vec![OperandPart { gate: Some(self.materialize(b)), ..part }]
            }
            (&Op::Binary(binary), &[a, b]) => {
                // The producer of one operand can apply `binary` in its epilogue only if the other
                // operand is complete before that producer runs.
                let find_fusable_producer = |input: usize, other: usize| {
                    let is_other_ready = |producer: &usize| {
                        self.operands[other]
                            .iter()
                            .flat_map(OperandPart::dependencies)
                            .all(|dependency| dependency < *producer)
                    };
                    self.find_single_use_producer(input)
                        .filter(is_other_ready)
                        .filter(|&producer| self.fused_ops[producer].shape == node.shape)
                };
                let (producer, input, other) = match find_fusable_producer(b, a) {
                    Some(producer) => (Some(producer), b, a),
                    None => (find_fusable_producer(a, b), a, b),
                };
                self.append_epilogue(
                    producer,
                    input,
                    EpilogueOp::Binary(binary, self.operands[other].clone()),
                )
            }
            (kernel, inputs) => {
                let get_operand = |&input: &usize| match kernel {
                    Op::GlobalPool(_) => {
                        untransformed_operand(self.materialize_with_moments(input))
                    }
                    Op::Attention(_) => untransformed_operand(self.materialize(input)),
                    _ => self.operands[input].clone(),
                };
                let inputs = inputs.iter().map(get_operand).collect();
                untransformed_operand(self.push_op(Some(kernel.clone()), inputs, node.shape))
            }
        }
    }

    fn push_op(&mut self, kernel: Option<Op>, inputs: Vec<Operand>, shape: TensorShape) -> usize {
        self.fused_ops.push(FusedOp {
            kernel,
            inputs,
            epilogue: vec![],
            needs_moments: false,
            shape,
        });
        self.fused_ops.len() - 1
    }

    fn push_copy(&mut self, node: usize) -> usize {
        self.push_op(None, vec![self.operands[node].clone()], self.graph.nodes[node].shape)
    }

    /// Returns the fused operation that stores `node` untransformed, unless it is the graph input.
    fn find_producer(&self, node: usize) -> Option<usize> {
        match &self.operands[node][..] {
            [part] if part.is_untransformed() && part.producer > 0 => Some(part.producer),
            _ => None,
        }
    }

    /// Returns the fused operation that stores `node`, and adds a copy if there is none.
    fn materialize(&mut self, node: usize) -> usize {
        self.find_producer(node).unwrap_or_else(|| self.push_copy(node))
    }

    /// Materializes `node`, and marks its producer to compute the mean and variance.
    fn materialize_with_moments(&mut self, node: usize) -> usize {
        let producer = self.materialize(node);
        self.fused_ops[producer].needs_moments = true;
        producer
    }

    /// Returns the producer of `node` if `node` has one consumer, which may then extend
    /// its epilogue.
    fn find_single_use_producer(&self, node: usize) -> Option<usize> {
        self.find_producer(node).filter(|_| self.use_counts[node] == 1)
    }

    /// Appends `op` to the epilogue of `producer`, or of a new copy of `node` if that is `None`.
    fn append_epilogue(&mut self, producer: Option<usize>, node: usize, op: EpilogueOp) -> Operand {
        let producer = producer.unwrap_or_else(|| self.push_copy(node));
        self.fused_ops[producer].epilogue.push(op);
        untransformed_operand(producer)
    }

    /// Returns the operand of `node` with `function` applied, if [`OperandPart`] can express that.
    fn try_fuse_into_prologue(&self, node: usize, function: &Pointwise) -> Option<Operand> {
        let mut operand = self.operands[node].clone();
        let mut channel_offset = 0;
        for part in &mut operand {
            let channels =
                channel_offset..channel_offset + self.fused_ops[part.producer].shape.channels;
            channel_offset = channels.end;
            match function {
                _ if part.slope.is_some() => return None,
                Pointwise::LeakyRelu(slope) => part.slope = Some(slope[channels].to_vec()),
                Pointwise::Affine { scale, shift }
                    if part.affine.is_none() && part.gate.is_none() =>
                {
                    part.affine = Some(ChannelAffine {
                        scale: scale[channels.clone()].to_vec(),
                        shift: shift[channels].to_vec(),
                    });
                }
                _ => return None,
            }
        }
        Some(operand)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::graph::synthetic::RandomGraphBuilder;

    #[test]
    fn norm_activation_concat_and_residual_add_are_fused_into_convolutions() {
        let mut net = RandomGraphBuilder::new(1, 1, [4, 4, 4]);
        let first = net.add_conv3x3(0, 4);
        let normalized = net.add_norm(first, 4);
        let scaled = net.add_affine(normalized);
        let skip = net.add_leaky_relu(scaled);
        let second = net.add_conv3x3(skip, 4);
        let concatenated = net.add_concat(&[second, skip]);
        let third = net.add_conv3x3(concatenated, 4);
        let activated = net.add_leaky_relu(third);
        net.add_binary(BinaryOp::Add, skip, activated);
        let fused_ops = fuse_graph(&net.graph);
        assert_eq!(fused_ops.len(), 4, "the input and three convolutions");
        assert!(fused_ops[1].needs_moments);
        assert_eq!(fused_ops[3].dependencies().collect::<Vec<_>>(), [2, 1, 1]);
    }
}
