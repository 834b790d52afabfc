//! Lists that a template can `append` to and `pop` from, as Kimi's do in their namespaces. MiniJinja's never change.

use std::collections::VecDeque;
use std::sync::{Arc, Mutex};

use minijinja::value::{Enumerator, Kwargs, Object, ObjectRepr, ValueKind};
use minijinja::{Error, ErrorKind, State, Value};

#[derive(Debug)]
struct MutableList(Mutex<VecDeque<Value>>);

impl Object for MutableList {
    fn repr(self: &Arc<Self>) -> ObjectRepr {
        ObjectRepr::Seq
    }

    fn get_value(self: &Arc<Self>, key: &Value) -> Option<Value> {
        self.0.lock().unwrap().get(key.as_usize()?).cloned()
    }

    fn enumerate(self: &Arc<Self>) -> Enumerator {
        Enumerator::Seq(self.0.lock().unwrap().len())
    }

    fn call_method(self: &Arc<Self>, _: &mut State<'_, '_>, method: &str, args: &[Value]) -> Result<Value, Error> {
        let mut items = self.0.lock().unwrap();
        let popped = match (method, args) {
            ("append", [item]) => {
                items.push_back(item.clone());
                return Ok(Value::from(()));
            }
            ("pop", []) => items.pop_back(),
            ("pop", [index]) => index.as_usize().and_then(|index| items.remove(index)),
            _ => return Err(ErrorKind::UnknownMethod.into()),
        };
        popped.ok_or_else(|| Error::new(ErrorKind::InvalidOperation, "pop index out of range"))
    }
}

/// Jinja's `namespace`, whose lists can change.
pub(super) fn namespace(members: Kwargs) -> Result<Value, Error> {
    let member = |name| -> Result<(&str, Value), Error> {
        let value: Value = members.get(name)?;
        if value.kind() != ValueKind::Seq {
            return Ok((name, value));
        }
        Ok((name, Value::from_object(MutableList(Mutex::new(value.try_iter()?.collect())))))
    };
    let members = members.args().map(member).collect::<Result<Kwargs, Error>>()?;
    minijinja::functions::namespace(Some(Value::from(members).into()))
}
