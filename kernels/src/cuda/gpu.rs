//! Finds a GPU that can run the kernels, or says what is missing.

use std::path::Path;
use std::sync::Arc;
use std::{env, thread};

use super::compiler::{HOPPER, Source, Target};
use super::driver::{self, Context, Module, Result};
use super::nvrtc;
use crate::BackendError::{self, Unsupported};

/// `mma.sync` on bf16 and `cp.async` start here.
const OLDEST_GENERATION: u32 = 80;
const OLDEST_CUDA: i32 = 12;
/// From this driver on, programmatic dependent launch works inside a CUDA graph too.
const EARLY_STARTS_IN_GRAPHS: (i32, i32) = (12, 3);
const INSTALL_DRIVER: &str = "install NVIDIA's driver, release 525 or later; in a container, run with `--gpus all`";

/// An open GPU, and the way to compile for it.
#[derive(Clone)]
pub(super) struct Gpu {
    pub context: Arc<Context>,
    target: Target,
    starts_early: bool,
    pub description: String,
}

impl Gpu {
    pub fn open(ordinal: usize) -> Result<Self> {
        let (driver, count) = start_driver()?;
        let driver = (driver / 1000, driver % 1000 / 10);
        check_driver(driver, count, ordinal)?;
        let context =
            Context::open(ordinal).map_err(|error| Unsupported(format!("GPU {ordinal} cannot be opened: {error}")))?;
        let nvrtc = check_generation(&context.name, context.generation).and_then(|()| nvrtc::version())?;
        let target = choose_target(&context, driver, nvrtc)?;
        let description = format!(
            "{} (GPU {ordinal}, sm_{}, driver for CUDA {}.{}, NVRTC {}.{})",
            context.name, context.generation, driver.0, driver.1, nvrtc.0, nvrtc.1
        );
        let starts_early = context.generation == HOPPER && driver >= EARLY_STARTS_IN_GRAPHS;
        Ok(Self { context, target, starts_early, description })
    }

    pub fn load(&self, source: &Source) -> Result<Arc<Module>> {
        Module::load(&self.context, &source.cached(self.target)?, false)
    }

    /// Loads a file of a forward pass, all of whose kernels call `await_earlier_kernels`.
    pub fn load_for_pass(&self, source: &Source) -> Result<Arc<Module>> {
        Module::load(&self.context, &source.cached(self.target)?, self.starts_early)
    }

    /// As [`load_for_pass`](Self::load_for_pass) for several files, which are compiled in parallel.
    pub fn load_all_for_pass(&self, sources: &[Source]) -> Result<Vec<Arc<Module>>> {
        thread::scope(|scope| {
            let threads: Vec<_> = sources.iter().map(|source| scope.spawn(|| source.cached(self.target))).collect();
            let images = threads.into_iter().map(|thread| thread.join().expect("compiling does not panic"));
            images.map(|image| Module::load(&self.context, &image?, self.starts_early)).collect()
        })
    }
}

/// The driver's version, and how many GPUs it shows.
pub(super) fn start_driver() -> Result<(i32, usize)> {
    if !driver::is_installed() {
        return Err(Unsupported(format!("no NVIDIA driver was found (libcuda.so.1): {INSTALL_DRIVER}")));
    }
    driver::start().map_err(|error| {
        Unsupported(format!("the NVIDIA driver has no usable GPU ({error}): check nvidia-smi and CUDA_VISIBLE_DEVICES"))
    })
}

/// Why this process has no GPU, if it has none. A GPU that it was given but cannot use counts as present.
pub fn absence() -> Option<BackendError> {
    let error = start_driver().err()?;
    let is_hidden = env::var("CUDA_VISIBLE_DEVICES").is_ok_and(|list| matches!(list.as_str(), "" | "-1"));
    (is_hidden || !Path::new("/dev/nvidiactl").exists()).then_some(error)
}

fn check_driver((major, minor): (i32, i32), count: usize, ordinal: usize) -> Result<()> {
    if major < OLDEST_CUDA {
        Err(Unsupported(format!("the NVIDIA driver supports only CUDA {major}.{minor}: {INSTALL_DRIVER}")))
    } else if ordinal >= count {
        Err(Unsupported(format!("there is no GPU {ordinal}: the driver shows {count}; check CUDA_VISIBLE_DEVICES")))
    } else {
        Ok(())
    }
}

fn check_generation(name: &str, generation: u32) -> Result<()> {
    if generation >= OLDEST_GENERATION {
        return Ok(());
    }
    let (major, minor) = (generation / 10, generation % 10);
    Err(Unsupported(format!("{name} has compute capability {major}.{minor}, and 8.0 (Ampere) or later is needed")))
}

/// Tries an empty kernel in each form, which also finds an NVRTC that is only half installed.
fn choose_target(context: &Arc<Context>, driver: (i32, i32), nvrtc: (i32, i32)) -> Result<Target> {
    let (major, minor) = nvrtc;
    let empty = Source { name: "empty", text: "KERNEL empty() {}", defines: Vec::new() };
    let load = |image: &[u8]| Module::load(context, image, false)?.kernel(c"empty", 1, 0);
    let cubin = Target::Cubin(context.generation);
    if empty.compile(cubin).and_then(|image| load(&image)).is_ok() {
        return Ok(cubin);
    }
    let ptx = Target::Ptx(context.generation);
    load(&empty.compile(ptx)?).map(|_| ptx).map_err(|error| {
        Unsupported(format!(
            "the NVIDIA driver, which supports CUDA {}.{}, cannot load what NVRTC {major}.{minor} compiles ({error}): \
             update the driver, or install an NVRTC that is no newer than it",
            driver.0, driver.1
        ))
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_old_driver_a_missing_gpu_and_an_old_gpu_are_each_named() {
        let refusal = |result: Result<()>| result.unwrap_err().to_string();
        assert!(refusal(check_driver((11, 8), 1, 0)).contains("only CUDA 11.8: install"));
        assert!(refusal(check_driver((12, 0), 2, 2)).contains("no GPU 2: the driver shows 2"));
        assert!(refusal(check_generation("Tesla T4", 75)).contains("Tesla T4 has compute capability 7.5"));
        assert_eq!(check_driver((12, 0), 2, 1).and(check_generation("A100", 80)), Ok(()));
    }
}
