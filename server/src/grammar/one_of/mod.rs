//! Makes `oneOf` hold. llguidance reads it as `anyOf`, so each branch is narrowed until it excludes the others.
//!
//! A branch that overlaps no other is not touched. Branches only gain constraints, and stay where they are, so every
//! reference keeps its target and whatever it allows was allowed before.

mod document;
mod exclusion;
mod overlap;
mod tags;

use serde_json::{Value, json};

use self::document::{Document, Site};
use self::tags::Tags;
use super::schema::{LENIENT, add_constraints};

/// Constraints for one branch.
struct Edit {
    /// JSON pointers: to the branch, and to the schema from which its references start.
    branch: String,
    root: String,
    constraints: Vec<Value>,
}

/// Makes the branches of every `oneOf` exclusive. Returns the place of one that has no branch left, if any. The schema
/// can then be met only by values that avoid that place.
pub(super) fn narrow(schema: &mut Value) -> Option<String> {
    let (document, mut edits, mut emptied) = (Document::new(schema), Vec::new(), None);
    for Site { path, root, parent, branches } in &document.sites {
        let mut left = branches.len();
        let tags: Vec<Tags> = branches.iter().map(|branch| document.tags(&[parent, branch])).collect();
        for (index, branch) in branches.iter().enumerate() {
            let others = branches.iter().zip(&tags).enumerate().filter(|(at, _)| *at != index).map(|(_, other)| other);
            let constraints = match constraints(&document, [parent, branch], others) {
                Some(constraints) => constraints,
                None if parent.get(LENIENT).is_some() => continue,
                None => vec![json!(false)],
            };
            left -= usize::from(constraints == [false]);
            if !constraints.is_empty() {
                edits.push(Edit { branch: format!("{path}/oneOf/{index}"), root: root.clone(), constraints });
            }
        }
        emptied = emptied.or((left == 0).then(|| format!("#{path}")));
    }
    apply(schema, edits);
    emptied
}

/// The constraints that keep a branch apart from `others`, or `None` if no value would be left. `branch` is the parent
/// schema and then the branch.
fn constraints<'a>(
    document: &Document,
    branch: [&Value; 2],
    mut others: impl Iterator<Item = (&'a Value, &'a Tags<'a>)>,
) -> Option<Vec<Value>> {
    let mut constraints = Vec::new();
    loop {
        let own: Vec<&Value> = branch.into_iter().chain(&constraints).collect();
        let tags = document.tags(&own);
        let close = others.by_ref().filter(|(_, other)| !tags.excludes(other));
        match close.map(|(other, _)| document.exclude(&own, &[other], 0)).find(|found| *found != Some(json!(true))) {
            Some(constraint) => constraints.push(constraint?),
            None => return Some(constraints),
        }
    }
}

/// llguidance cannot put a constraint beside a reference that is recursive. So a branch that is a reference is pointed at a
/// narrowed copy of its target, which is made last, in order to have the target's own edits.
fn apply(schema: &mut Value, edits: Vec<Edit>) {
    let mut copies = Vec::new();
    for Edit { branch, root, constraints } in edits {
        let target = schema.pointer(&format!("{branch}/$ref")).and_then(Value::as_str).and_then(document::pointer);
        let target = target.map(|target| format!("{root}{target}")).filter(|target| schema.pointer(target).is_some());
        let Some(branch) = schema.pointer_mut(&branch) else { continue };
        match (target, &mut *branch) {
            (Some(_), _) if constraints == [false] => *branch = json!(false),
            (Some(target), _) => {
                let name = format!("oneOf-branch-{}", copies.len());
                branch["$ref"] = format!("#/$defs/{name}").into();
                copies.push((name, root, target, constraints));
            }
            (None, Value::Object(branch)) => add_constraints(branch, constraints),
            (None, _) => *branch = json!({"allOf": ([vec![branch.take()], constraints].concat())}),
        }
    }
    for (name, root, target, constraints) in copies {
        let Some(mut copy) = schema.pointer(&target).cloned() else { continue };
        if let Some(copy) = copy.as_object_mut().filter(|_| target == root) {
            copy.retain(|keyword, _| !["$id", "id", "$defs", "definitions"].contains(&&**keyword));
        }
        let root = schema.pointer_mut(&root).and_then(Value::as_object_mut);
        if let Some(Value::Object(definitions)) = root.map(|root| root.entry("$defs").or_insert(json!({}))) {
            definitions.insert(name, json!({"allOf": ([vec![copy], constraints].concat())}));
        }
    }
}
