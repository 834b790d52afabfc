//! Capture and graphs.

use std::ffi::c_uint;

use super::{Out, put, with_context, with_device};
use crate::device::{CaptureMode, Handle, count};
use crate::fault::{Code, fault};

#[unsafe(no_mangle)]
extern "C" fn cuStreamBeginCapture_v2(stream: Handle, mode: c_uint) -> Code {
    with_device(|device| {
        let modes = [CaptureMode::Global, CaptureMode::ThreadLocal, CaptureMode::Relaxed];
        let mode = modes.get(mode as usize).ok_or_else(|| fault!(InvalidValue, "{mode} is not a capture mode"))?;
        device.begin_capture(stream, *mode)
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuStreamEndCapture(stream: Handle, graph: Out<Handle>) -> Code {
    with_device(|device| {
        let handle = device.end_capture(stream).map(|captured| device.graphs.add(captured));
        put(graph, *handle.as_ref().unwrap_or(&0))?;
        handle.map(drop)
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuStreamIsCapturing(stream: Handle, status: Out<c_uint>) -> Code {
    with_device(|device| put(status, device.capture_status(stream)?.map_or(0, |sound| if sound { 1 } else { 2 })))
}

#[unsafe(no_mangle)]
extern "C" fn cuGraphInstantiateWithFlags(executable: Out<Handle>, graph: Handle, _flags: u64) -> Code {
    with_context(|device| put(executable, device.executables.add(device.graphs.get(graph)?.clone())))
}

#[unsafe(no_mangle)]
extern "C" fn cuGraphUpload(executable: Handle, stream: Handle) -> Code {
    with_device(|device| {
        device.executables.get(executable)?;
        device.refuse_in_capture(stream, "uploading a graph")
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuGraphLaunch(executable: Handle, stream: Handle) -> Code {
    with_context(|device| {
        device.refuse_in_capture(stream, "launching a graph")?;
        let graph = device.executables.get(executable)?.clone();
        count(|counts| &mut counts.graph_launches);
        graph.0.iter().try_for_each(|node| device.submit_node(stream, node.clone()))
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuGraphDestroy(graph: Handle) -> Code {
    with_device(|device| device.graphs.remove(graph).map(drop))
}

#[unsafe(no_mangle)]
extern "C" fn cuGraphExecDestroy(executable: Handle) -> Code {
    with_device(|device| device.executables.remove(executable).map(drop))
}
