//! Streams, events and executable CUDA graphs.

use std::ffi::c_void;
use std::ptr;
use std::sync::Arc;

use cudarc::driver::result;
use cudarc::driver::sys;

use super::{Address, Context, CudaContextExt, DeviceMemory, Function, Launch, lock_capture_mutex};
use crate::Result;
use crate::backend::ExternalBuffer;

/// Dropping it synchronises, so an owner declares it before the memory that its work uses.
pub struct Stream {
    context: Arc<Context>,
    handle: sys::CUstream,
}

// SAFETY: the driver lets any thread use a stream.
unsafe impl Send for Stream {}

impl Stream {
    pub fn new(context: &Arc<Context>) -> Result<Self> {
        let create = || result::stream::create(result::stream::StreamKind::NonBlocking);
        Ok(Self { context: context.clone(), handle: context.call(create).with_context("creating a stream")? })
    }

    pub fn synchronize(&self) -> Result<()> {
        // SAFETY: the stream is alive.
        self.context.call(|| unsafe { result::stream::synchronize(self.handle) }).with_context("running kernels")
    }

    /// Records an event that completes after all work enqueued so far.
    pub fn record_event(&self) -> Result<Event> {
        self.record_event_on(self.handle)
    }

    /// `handle` is a live stream of the same context.
    fn record_event_on(&self, handle: sys::CUstream) -> Result<Event> {
        let create = || result::event::create(sys::CUevent_flags::CU_EVENT_DEFAULT);
        let event = Event {
            context: self.context.clone(),
            handle: self.context.call(create).with_context("creating an event")?,
        };
        // SAFETY: both are alive.
        let record = || unsafe { result::event::record(event.handle, handle) };
        self.context.call(record).with_context("recording an event")?;
        Ok(event)
    }

    /// Makes all later work in this stream wait for `event`.
    pub fn wait_for_event(&self, event: &Event) -> Result<()> {
        let flags = sys::CUevent_wait_flags::CU_EVENT_WAIT_DEFAULT;
        // SAFETY: both are alive.
        let wait = || unsafe { result::stream::wait_event(self.handle, event.handle, flags) };
        self.context.call(wait).with_context("waiting for an event")
    }

    /// # Safety
    /// `memory` must outlive the work.
    pub unsafe fn fill(&self, memory: &DeviceMemory, byte: u8) -> Result<()> {
        // SAFETY: the range is the allocation's own.
        let fill = || unsafe {
            result::memset_d8_async(memory.get_address(), byte, memory.get_byte_count().max(1), self.handle)
        };
        self.context.call(fill).with_context("filling memory")
    }

    /// # Safety
    /// `destination` must hold `source.len()` bytes, and neither buffer may be accessed until the copy completes.
    pub unsafe fn start_upload(&self, destination: Address, source: &[u8]) -> Result<()> {
        if source.is_empty() {
            return Ok(());
        }
        // SAFETY: guaranteed by the caller.
        self.context
            .call(|| unsafe { result::memcpy_htod_async(destination, source, self.handle) })
            .with_context("copying to the device")
    }

    /// # Safety
    /// `source` must hold `destination.len()` bytes, and neither buffer may be accessed until the copy completes.
    pub unsafe fn start_download(&self, destination: &mut [u8], source: Address) -> Result<()> {
        if destination.is_empty() {
            return Ok(());
        }
        // SAFETY: guaranteed by the caller.
        self.context
            .call(|| unsafe { result::memcpy_dtoh_async(destination, source, self.handle) })
            .with_context("copying from the device")
    }

    /// Copies `source` to `destination` after the work on the stream of `source`, and synchronises.
    ///
    /// # Safety
    /// `destination` must hold as many bytes as `source`, and no other stream may access them.
    pub unsafe fn import(&self, destination: Address, source: ExternalBuffer) -> Result<()> {
        // SAFETY: guaranteed by the caller, and by that of `ExternalBuffer::new`.
        unsafe { self.copy_after(source, destination, source.address) }
    }

    /// Copies `source` to `destination` after the work on the stream of `destination`, and synchronises.
    ///
    /// # Safety
    /// `source` must hold as many bytes as `destination`, and no other stream may write them.
    pub unsafe fn export(&self, destination: ExternalBuffer, source: Address) -> Result<()> {
        // SAFETY: guaranteed by the caller, and by that of `ExternalBuffer::new`.
        unsafe { self.copy_after(destination, destination.address, source) }
    }

    /// # Safety
    /// `destination` and `source` must each hold as many bytes as `external`.
    unsafe fn copy_after(&self, external: ExternalBuffer, destination: Address, source: Address) -> Result<()> {
        if external.bytes == 0 {
            return Ok(());
        }
        self.wait_for_event(&self.record_event_on(external.stream as sys::CUstream)?)?;
        // SAFETY: guaranteed by the caller.
        let copy = || unsafe { result::memcpy_dtod_async(destination, source, external.bytes, self.handle) };
        self.context.call(copy).with_context("copying device memory")?;
        self.synchronize()
    }

    /// Overwrites all of `destination`, and synchronises.
    pub fn write(&self, destination: &DeviceMemory, source: &[u8]) -> Result<()> {
        assert_eq!(source.len(), destination.get_byte_count());
        // SAFETY: the sizes agree, and both stay borrowed until the copy has ended.
        unsafe { self.start_upload(destination.get_address(), source) }?;
        self.synchronize()
    }

    /// Reads all of `source`, and synchronises.
    pub fn read(&self, destination: &mut [u8], source: &DeviceMemory) -> Result<()> {
        assert_eq!(destination.len(), source.get_byte_count());
        // SAFETY: the sizes agree, and both stay borrowed until the copy has ended.
        unsafe { self.start_download(destination, source.get_address()) }?;
        self.synchronize()
    }

    /// `use_pdl` requests programmatic dependent launch, if `function` supports it.
    ///
    /// # Safety
    /// `function` must be the launch's kernel, and every address in its arguments must point to memory of the size that
    /// they state, which outlives the work.
    pub unsafe fn launch(&self, function: Function, launch: &Launch, use_pdl: bool) -> Result<()> {
        let mut attribute = sys::CUlaunchAttribute {
            id: sys::CUlaunchAttributeID::CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION,
            pad: [0; 4],
            value: sys::CUlaunchAttributeValue { pad: [0; 64] },
        };
        attribute.value.programmaticStreamSerializationAllowed = 1;
        let config = sys::CUlaunchConfig {
            gridDimX: launch.grid[0],
            gridDimY: launch.grid[1],
            gridDimZ: launch.grid[2],
            blockDimX: launch.threads,
            blockDimY: 1,
            blockDimZ: 1,
            sharedMemBytes: launch.shared_bytes,
            hStream: self.handle,
            attrs: &mut attribute,
            numAttrs: u32::from(use_pdl && function.supports_pdl),
        };
        let key = |key: u32| ptr::without_provenance_mut::<c_void>(key as usize);
        let mut argument_bytes = launch.arguments.len();
        // Passed as a sized buffer, so that the driver rejects a struct whose size differs from the kernel's.
        let mut extra = [
            key(sys::CU_LAUNCH_PARAM_BUFFER_POINTER_AS_INT),
            launch.arguments.as_ptr().cast_mut().cast(),
            key(sys::CU_LAUNCH_PARAM_BUFFER_SIZE_AS_INT),
            (&raw mut argument_bytes).cast(),
            key(sys::CU_LAUNCH_PARAM_END_AS_INT),
        ];
        // SAFETY: the driver copies `config` and the arguments during the call. The caller guarantees the rest.
        let start =
            || unsafe { sys::cuLaunchKernelEx(&config, function.handle, ptr::null_mut(), extra.as_mut_ptr()) }.result();
        self.context.call(start).with_context(launch.kernel.1)
    }

    /// Captures the work that `enqueue` submits to this stream and its forks. It must not allocate or free.
    pub fn capture_graph(&self, enqueue: impl FnOnce() -> Result<()>) -> Result<GraphExec> {
        let guard = lock_capture_mutex();
        let mode = sys::CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_THREAD_LOCAL;
        // SAFETY: the stream is alive, and is not the default one.
        let begin_capture = || unsafe { result::stream::begin_capture(self.handle, mode) };
        self.context.call(begin_capture).with_context("beginning stream capture")?;
        let enqueue_result = enqueue();
        // SAFETY: the capture began on this thread. The graph is destroyed once, and its executable is independent.
        let handle = self.context.call(|| unsafe {
            let graph = result::stream::end_capture(self.handle)?;
            let executable = result::graph::instantiate(graph, sys::CUgraphInstantiate_flags(0));
            result::graph::destroy(graph).and(executable)
        });
        // Dropping a `GraphExec` locks the capture mutex again.
        drop(guard);
        let graph_exec = handle.map(|handle| GraphExec { context: self.context.clone(), handle });
        enqueue_result.and(graph_exec.with_context("instantiating a graph"))
    }

    /// # Safety
    /// All memory and modules that the graph uses must outlive the work.
    pub unsafe fn launch_graph(&self, graph_exec: &GraphExec) -> Result<()> {
        // SAFETY: guaranteed by the caller.
        self.context
            .call(|| unsafe { result::graph::launch(graph_exec.handle, self.handle) })
            .with_context("launching a graph")
    }
}

impl Drop for Stream {
    fn drop(&mut self) {
        let _ = self.synchronize();
        // SAFETY: it is destroyed once.
        let _ = unsafe { result::stream::destroy(self.handle) };
    }
}

pub struct Event {
    context: Arc<Context>,
    handle: sys::CUevent,
}

impl Event {
    /// Both events must have completed.
    pub fn get_seconds_since(&self, earlier: &Event) -> Result<f64> {
        // SAFETY: both are alive.
        let elapsed = self.context.call(|| unsafe { result::event::elapsed(earlier.handle, self.handle) });
        Ok(f64::from(elapsed.with_context("timing a kernel")?) / 1000.0)
    }
}

impl Drop for Event {
    fn drop(&mut self) {
        // SAFETY: it is destroyed once. The driver defers the release until enqueued work completes.
        let _ = self.context.call(|| unsafe { result::event::destroy(self.handle) });
    }
}

/// An executable CUDA graph.
pub struct GraphExec {
    context: Arc<Context>,
    handle: sys::CUgraphExec,
}

// SAFETY: any thread may use a graph, one at a time, and this is not `Sync`.
unsafe impl Send for GraphExec {}

impl Drop for GraphExec {
    fn drop(&mut self) {
        let _guard = lock_capture_mutex();
        // SAFETY: it is destroyed once.
        let _ = self.context.call(|| unsafe { result::graph::exec_destroy(self.handle) });
    }
}
