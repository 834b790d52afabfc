//! Fits a LoRA adapter to a model, and cuts it for each rank.

use std::collections::HashMap;
use std::path::Path;

use baton_checkpoint::{CheckpointError, LoraPair, PeftAdapter};
use baton_program::{AdaptedMatrix, AdaptedPart, Adapter, Dtype, MatrixId, MatrixSpec, Op, Program, Tensor};

use crate::layers::HEAD;
use crate::{Architecture, Result};

/// PEFT names modules as transformers does, which renames some as it loads a checkpoint. Its name is first, and then the stored one.
const RENAMED: [(&str, &str); 2] = [(".forget_gate.", "."), (".mlp.", ".block_sparse_moe.")];

/// An adapter that has been checked against its base model. It is all in memory.
#[derive(Debug)]
pub struct Lora {
    adapter: PeftAdapter,
    digest: String,
}

impl Lora {
    /// Reads the folder `path`, and refuses by name any option or tensor that would not be applied to `base`.
    pub fn open(path: &Path, base: &Architecture) -> Result<Self> {
        let targets = targets(base.whole());
        let adapter = PeftAdapter::open(path, &|name| {
            let mut names = [name.to_owned()].into_iter().chain(RENAMED.map(|(own, stored)| name.replace(own, stored)));
            let (stored, &shape) = names.find_map(|name| targets.get_key_value(&*name)).ok_or(why_unknown(name))?;
            Ok((stored.to_string(), shape?))
        })?;
        Ok(Self { digest: adapter.digest(), adapter })
    }

    /// BLAKE3, in hex, of all that affects the arithmetic. It does not depend on where the files are.
    pub fn digest(&self) -> &str {
        &self.digest
    }

    /// The bytes of its weights, which is about what all ranks together keep of it.
    pub fn bytes(&self) -> usize {
        let tensors = self.adapter.pairs.values().flat_map(|pair| [&pair.a, &pair.b]);
        tensors.map(|tensor| tensor.rows() * tensor.format().row_bytes(tensor.columns())).sum()
    }

    /// What the rank that runs `program` needs of it. The program must be of the model that it was opened for.
    pub fn for_program(&self, program: &Program) -> Result<Adapter> {
        let mut ids = program.adaptable_matrices();
        ids.sort_by_key(|id| id.0);
        let matrices = ids.into_iter().filter_map(|id| self.for_matrix(id, &program.matrices[id.0]).transpose());
        Ok(Adapter { matrices: matrices.collect::<Result<_>>()? })
    }

    fn for_matrix(&self, matrix: MatrixId, spec: &MatrixSpec) -> Result<Option<AdaptedMatrix>> {
        let (mut stacked, mut rank, mut ranks_of) = (Vec::new(), 0, HashMap::new());
        let mut parts = Vec::new();
        for rows in &spec.parts {
            let Some(LoraPair { a, b, scale }) = self.adapter.pairs.get(&rows.name) else {
                parts.push(None);
                continue;
            };
            let (found, expected) = (vec![b.rows(), a.columns()], vec![rows.rows, rows.all_inputs(spec.inputs)]);
            if found != expected {
                return Err(CheckpointError::WrongShape { name: rows.name.clone(), found, expected });
            }
            let ranks = ranks_of.entry(&rows.name).or_insert_with(|| {
                stacked.extend_from_slice(&rows.own_inputs(a.clone(), spec.inputs).bytes_as(Dtype::Bf16));
                rank += a.rows();
                rank - a.rows()..rank
            });
            parts.push(Some(AdaptedPart { ranks: ranks.clone(), b: b.slice(rows.own.clone()), scale: *scale }));
        }
        let a = Tensor::new(Dtype::Bf16, &[rank, spec.inputs], stacked.into());
        Ok((rank > 0).then_some(AdaptedMatrix { matrix, a, parts }))
    }
}

const VOCABULARY: &str = "an embedding or the output matrix, which take no adapter";
const EXPERTS: &str = "a router or a routed expert, which take no adapter";

/// For each matrix of a whole model, its outputs and inputs, or what it is if it takes no adapter.
fn targets(whole: &Program) -> HashMap<&str, std::result::Result<[usize; 2], &'static str>> {
    let mut refusals =
        vec![Some("a matrix that latent attention absorbs, which takes no adapter"); whole.matrices.len()];
    for op in &whole.ops {
        match *op {
            Op::Linear { matrix, .. } | Op::GatedLinear { matrix, .. } => refusals[matrix.0] = None,
            Op::Embed { table: matrix, .. } | Op::Sample { head: matrix, .. } => refusals[matrix.0] = Some(VOCABULARY),
            Op::Route(ref route) => refusals[route.router.0] = Some(EXPERTS),
            Op::Experts(ref op) => op.matrices.iter().flatten().for_each(|matrix| refusals[matrix.0] = Some(EXPERTS)),
            _ => {}
        }
    }
    let of_parts = |(spec, refusal): (&'_ MatrixSpec, Option<_>), rows| refusal.map_or(Ok([rows, spec.inputs]), Err);
    let matrices = whole.matrices.iter().zip(refusals);
    matrices.flat_map(|it| it.0.parts.iter().map(move |part| (&*part.name, of_parts(it, part.rows)))).collect()
}

/// The same for a name that the model does not read. A head may be tied, and PEFT has names of its own for experts.
fn why_unknown(name: &str) -> &'static str {
    match name {
        HEAD => VOCABULARY,
        _ if name.contains(".experts.") => EXPERTS,
        _ => "a module that is not among this model's projections of text",
    }
}
