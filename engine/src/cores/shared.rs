//! One lease for all of a rank's back ends, which take turns.

use std::sync::{Arc, Mutex};

use baton_kernels::cpu::{Allowance, CoreShare};

#[derive(Clone)]
pub(crate) struct SharedLease(Arc<Mutex<Box<dyn CoreShare>>>);

impl SharedLease {
    pub fn new(lease: Box<dyn CoreShare>) -> Self {
        Self(Arc::new(Mutex::new(lease)))
    }
}

impl CoreShare for SharedLease {
    fn begin_pass(&mut self, samples: bool) {
        self.0.lock().unwrap().begin_pass(samples);
    }

    fn allowance(&mut self) -> Allowance {
        self.0.lock().unwrap().allowance()
    }

    fn end_pass(&mut self) {
        self.0.lock().unwrap().end_pass();
    }
}
