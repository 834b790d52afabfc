//! The storage tier on a folder and, under `ci/stores`, on a real Redis and a real S3 server.

/// Runs each function as a test on every store.
macro_rules! on_every_store {
    ($($test:ident),* $(,)?) => {$(
        mod $test {
            use crate::stores::{Kind, Store};

            #[test]
            fn folder() {
                Store::new(Kind::Folder).into_iter().for_each(super::$test);
            }

            #[test]
            fn redis() {
                Store::new(Kind::Redis).into_iter().for_each(super::$test);
            }

            #[test]
            fn s3() {
                Store::new(Kind::S3).into_iter().for_each(super::$test);
            }
        }
    )*};
}

mod cap;
mod faults;
mod fixture;
mod objects;
mod rig;
mod round_trips;
mod stores;
