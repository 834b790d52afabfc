//! Names what keeps one model's weights from taking the place of another's.
//!
//! Programs are compared, and not the text of configs, because a trainer may spell the same settings another way.

use std::collections::HashSet;

use baton_program::{Kept, Program, TensorRows};

use super::Architecture;
use crate::quantization::Quantized;

impl Architecture {
    /// How `other` differs, as the end of a sentence about it.
    pub(crate) fn first_difference(&self, other: &Self) -> Option<String> {
        if self.is_same(other) {
            return None;
        }
        let named = self
            .other_setting(other)
            .or_else(|| self.other_key(other))
            .or_else(|| other_tensor(&self.whole, &other.whole))
            .or_else(|| other_format(&self.whole, &other.whole));
        Some(named.unwrap_or_else(|| "its config describes other arithmetic".to_owned()))
    }

    fn is_same(&self, other: &Self) -> bool {
        self.config == other.config && self.whole == other.whole
    }

    fn other_setting(&self, other: &Self) -> Option<String> {
        let settings = |model: &Self| {
            let quantization = match model.quantized {
                Quantized::No => "none",
                Quantized::AtLoad(quantizer) => quantizer.quantization().name,
                Quantized::Stored(method, _) => method,
            };
            [
                ("model type", model.family.model_type.to_owned()),
                ("quantization", quantization.to_owned()),
                ("KV type", model.kv_type.to_string()),
                ("cache of routes", if model.routes().is_some() { "on" } else { "off" }.to_owned()),
            ]
        };
        let ((name, own), (_, theirs)) = settings(self).into_iter().zip(settings(other)).find(|(a, b)| a != b)?;
        Some(format!("its {name} is {theirs}, and not {own}"))
    }

    /// The first key whose value in the config of `other` would change this model.
    fn other_key(&self, other: &Self) -> Option<String> {
        let read = |json| {
            let config = crate::Config::read(&json, &self.family.defaults)?;
            Self::new(self.family, json, config)
        };
        let (own, theirs) = (read(self.json.clone()).ok()?, read(other.json.clone()).ok()?);
        if own.is_same(&theirs) {
            return None;
        }
        other.json.fields().keys().chain(self.json.fields().keys()).find_map(|key| {
            let [old, new] = [self, other].map(|model| model.json.fields().get(key).cloned().unwrap_or_default());
            let matters = old != new && !read(self.json.with(key, new.clone())).is_ok_and(|it| it.is_same(&own));
            matters.then(|| format!("its config has {key} = {new}, and not {old}"))
        })
    }
}

fn other_tensor(own: &Program, other: &Program) -> Option<String> {
    let first_outside = |program: &Program, rest: &Program| {
        let known: HashSet<_> = rest.tensors().collect();
        let (name, shape) = program.tensors().find(|tensor| !known.contains(tensor))?;
        Some(format!("tensor {name} of shape {shape:?}"))
    };
    let missing = first_outside(own, other).map(|tensor| format!("it has no {tensor}"));
    missing.or_else(|| first_outside(other, own).map(|tensor| format!("it has a further {tensor}")))
}

fn other_format(own: &Program, other: &Program) -> Option<String> {
    fn parts(program: &Program) -> impl Iterator<Item = &TensorRows> {
        program.matrices.iter().flat_map(|spec| &spec.parts)
    }
    let (own, theirs) = parts(own).zip(parts(other)).find(|(own, theirs)| own.kept != theirs.kept)?;
    let [old, new] = [own, theirs].map(|part| match part.kept {
        Kept::Floats | Kept::SensitiveFloats => "floats",
        Kept::Stored(quantization) => quantization.name,
        Kept::Quantized(quantizer) => quantizer.quantization().name,
    });
    let how = if old == new { "with other groups or scales".to_owned() } else { format!("and not {old}") };
    Some(format!("the quantization of its tensor {} is {new}, {how}", own.name))
}
