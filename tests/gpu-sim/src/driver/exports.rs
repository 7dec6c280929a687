//! The driver's symbols. Pointers and enums arrive as types that any bit pattern fits.

use std::ffi::c_char;
use std::mem::MaybeUninit;

use cudarc::driver::sys::cudaError_enum::*;
use cudarc::driver::sys::{CUlaunchAttributeID as Attribute, CUresult, CUstreamCaptureStatus};

use super::attributes::device_attribute;
use super::errors::name_of;
use super::host::{Buffer, In, Out};
use super::modules::{Config, ErrorLog};
use super::work::Work;
use super::{CONTEXT, CURRENT_CONTEXT, Driver, Handle, Status, ensure, explain};
use crate::{FaultKind, TensorMap, TensorMapFields};

const CUDA_VERSION: i32 = 13_000;
const NON_BLOCKING: u32 = 1;

macro_rules! export {
    ($(fn $name:ident($($arg:ident: $ty:ty),* $(,)?) $body:block)*) => {$(
        // SAFETY: these are the CUDA driver's names, which nothing else in a process defines.
        #[cfg_attr(not(test), unsafe(no_mangle))]
        // Unit tests export nothing, so that their build need not optimise the whole simulator again.
        #[cfg_attr(test, allow(dead_code, non_snake_case))]
        extern "C" fn $name($($arg: $ty),*) -> CUresult {
            let call = || -> Status { $body };
            call().err().unwrap_or(CUDA_SUCCESS)
        }
    )*};
}

fn on_device(device: i32, call: impl FnOnce(&mut Driver) -> Status) -> Status {
    Driver::with(|driver| ensure(device == 0, CUDA_ERROR_INVALID_DEVICE).and_then(|()| call(driver)))
}

export! {
    fn cuInit(flags: u32) { ensure(flags == 0, CUDA_ERROR_INVALID_VALUE).and_then(|()| Driver::initialise()) }
    fn cuDriverGetVersion(version: Out<i32>) { version.set(CUDA_VERSION) }
    fn cuGetErrorName(code: u32, name: Out<*const c_char>) { name.set(name_of(code).ok_or(CUDA_ERROR_INVALID_VALUE)?.as_ptr()) }
    fn cuGetErrorString(code: u32, text: Out<*const c_char>) { text.set(name_of(code).ok_or(CUDA_ERROR_INVALID_VALUE)?.as_ptr()) }

    fn cuDeviceGetCount(count: Out<i32>) { Driver::with(|_| count.set(1)) }
    fn cuDeviceGet(device: Out<i32>, ordinal: i32) { on_device(ordinal, |_| device.set(0)) }
    fn cuDeviceGetUuid_v2(uuid: Out<[u8; 16]>, device: i32) { on_device(device, |_| uuid.set(*b"gpu-sim device 0")) }
    fn cuDeviceTotalMem_v2(bytes: Out<usize>, device: i32) { on_device(device, |d| bytes.set(d.gpu.arch.memory_bytes)) }
    fn cuDeviceGetAttribute(value: Out<i32>, attribute: u32, device: i32) {
        on_device(device, |d| value.set(device_attribute(d.gpu.arch, attribute).ok_or(CUDA_ERROR_INVALID_VALUE)?))
    }
    fn cuDeviceGetName(name: Buffer, room: i32, device: i32) {
        on_device(device, |d| {
            // It says what it is, so that no report passes its timings off as hardware's.
            let mut text = format!("Simulated {}", d.gpu.arch.product).into_bytes();
            text.truncate(usize::try_from(room.saturating_sub(1)).map_err(|_| CUDA_ERROR_INVALID_VALUE)?);
            name.write(&[&text[..], &[0]].concat())
        })
    }

    fn cuDevicePrimaryCtxRetain(context: Out<Handle>, device: i32) {
        on_device(device, |d| context.set(CONTEXT).map(|()| d.context_users += 1))
    }
    fn cuDevicePrimaryCtxRelease_v2(device: i32) { on_device(device, Driver::release_context) }
    fn cuCtxGetCurrent(context: Out<Handle>) { Driver::with(|_| context.set(CURRENT_CONTEXT.get())) }
    fn cuCtxSetCurrent(context: Handle) {
        Driver::with(|_| ensure([0, CONTEXT].contains(&context), CUDA_ERROR_INVALID_CONTEXT).map(|()| CURRENT_CONTEXT.set(context)))
    }
    fn cuCtxGetDevice(device: Out<i32>) { Driver::in_context(|_| device.set(0)) }
    // The flags say how the host waits, which a program cannot observe.
    fn cuCtxSetFlags(_flags: u32) { Driver::in_context(|_| Ok(())) }
    fn cuCtxSynchronize() {
        Driver::in_context(|d| d.streams.refuse_while_capturing(None, "waiting for the device").and_then(|()| d.synchronise_all()))
    }

    fn cuModuleLoadData(module: Out<Handle>, image: In<c_char>) { Driver::in_context(|d| module.set(d.load_image(image, None)?)) }
    fn cuModuleLoadDataEx(module: Out<Handle>, image: In<c_char>, count: u32, options: In<u32>, values: In<usize>) {
        let log = ErrorLog::among(&options.first(count as usize)?, &values.first(count as usize)?);
        Driver::in_context(|d| module.set(d.load_image(image, log)?))
    }
    fn cuModuleLoad(module: Out<Handle>, path: In<c_char>) {
        let image = std::fs::read(path.text()?).map_err(|_| CUDA_ERROR_FILE_NOT_FOUND)?;
        Driver::in_context(|d| module.set(d.load_module(&String::from_utf8_lossy(&image), None)?))
    }
    fn cuModuleUnload(module: Handle) { Driver::in_context(|d| d.unload_module(module)) }
    fn cuModuleGetFunction(function: Out<Handle>, module: Handle, name: In<c_char>) {
        Driver::in_context(|d| function.set(d.function(module, &name.text()?)?))
    }
    fn cuModuleGetGlobal_v2(address: Out<u64>, bytes: Out<usize>, module: Handle, name: In<c_char>) {
        // Either result may be left out.
        Driver::in_context(|d| d.variable(module, &name.text()?).and_then(|(at, len)| address.set(at).or(Ok(())).and(bytes.set(len).or(Ok(())))))
    }
    fn cuFuncGetAttribute(value: Out<i32>, attribute: u32, function: Handle) {
        Driver::in_context(|d| value.set(d.function_attribute(function, attribute)?))
    }
    fn cuFuncSetAttribute(function: Handle, attribute: u32, value: i32) {
        Driver::in_context(|d| d.set_function_attribute(function, attribute, value))
    }
    fn cuOccupancyMaxActiveBlocksPerMultiprocessor(blocks: Out<i32>, function: Handle, threads: i32, shared: usize) {
        Driver::in_context(|d| blocks.set(d.occupancy(function, threads, shared)?))
    }
    fn cuOccupancyMaxActiveBlocksPerMultiprocessorWithFlags(blocks: Out<i32>, function: Handle, threads: i32, shared: usize, _flags: u32) {
        Driver::in_context(|d| blocks.set(d.occupancy(function, threads, shared)?))
    }
}

export! {
    fn cuMemGetInfo_v2(free: Out<usize>, total: Out<usize>) {
        Driver::in_context(|d| free.set(d.gpu.memory.free_bytes()).and(total.set(d.gpu.arch.memory_bytes)))
    }
    fn cuMemAlloc_v2(address: Out<u64>, bytes: usize) {
        Driver::in_context(|d| {
            ensure(bytes > 0, CUDA_ERROR_INVALID_VALUE)?;
            d.streams.refuse_while_capturing(None, "cuMemAlloc")?;
            address.set(d.allocate(bytes)?)
        })
    }
    fn cuMemAllocAsync(address: Out<u64>, bytes: usize, stream: Handle) {
        Driver::in_context(|d| {
            d.streams.refuse_while_capturing(Some(stream), "in the simulator, an allocation")?;
            address.set(if bytes == 0 { 0 } else { d.allocate(bytes)? })
        })
    }
    fn cuMemFree_v2(address: u64) {
        Driver::in_context(|d| d.synchronise_all().and_then(|()| ensure(address == 0 || d.gpu.memory.free(address), CUDA_ERROR_INVALID_VALUE)))
    }
    fn cuMemFreeAsync(address: u64, stream: Handle) {
        Driver::in_context(|d| {
            d.streams.refuse_while_capturing(Some(stream), "in the simulator, freeing memory")?;
            if address == 0 { Ok(()) } else { d.streams.submit(stream, Work::Free(address)) }
        })
    }
    fn cuMemHostAlloc(address: Out<usize>, bytes: usize, _flags: u32) { Driver::in_context(|d| address.set(d.pinned.allocate(bytes)?)) }
    fn cuMemAllocHost_v2(address: Out<usize>, bytes: usize) { Driver::in_context(|d| address.set(d.pinned.allocate(bytes)?)) }
    fn cuMemFreeHost(address: usize) { Driver::in_context(|d| d.synchronise_all().and_then(|()| d.pinned.free(address))) }

    fn cuMemcpyHtoD_v2(to: u64, from: Buffer, len: usize) { transfer(None, Work::Upload { to, from, len }) }
    fn cuMemcpyDtoH_v2(to: Buffer, from: u64, len: usize) { transfer(None, Work::Download { to, from, len }) }
    fn cuMemcpyDtoD_v2(to: u64, from: u64, len: usize) { transfer(None, Work::Copy { to, from, len }) }
    fn cuMemsetD8_v2(to: u64, value: u8, count: usize) { transfer(None, Work::Fill { to, pattern: vec![value], count }) }
    fn cuMemsetD32_v2(to: u64, value: u32, count: usize) { transfer(None, Work::Fill { to, pattern: value.to_le_bytes().into(), count }) }
    fn cuMemcpyHtoDAsync_v2(to: u64, from: Buffer, len: usize, stream: Handle) { transfer(Some(stream), Work::Upload { to, from, len }) }
    fn cuMemcpyDtoHAsync_v2(to: Buffer, from: u64, len: usize, stream: Handle) { transfer(Some(stream), Work::Download { to, from, len }) }
    fn cuMemcpyDtoDAsync_v2(to: u64, from: u64, len: usize, stream: Handle) { transfer(Some(stream), Work::Copy { to, from, len }) }
    fn cuMemsetD8Async(to: u64, value: u8, count: usize, stream: Handle) { transfer(Some(stream), Work::Fill { to, pattern: vec![value], count }) }
    fn cuMemsetD32Async(to: u64, value: u32, count: usize, stream: Handle) {
        transfer(Some(stream), Work::Fill { to, pattern: value.to_le_bytes().into(), count })
    }

    fn cuTensorMapEncodeTiled(
        map: Out<[u8; TensorMap::BYTES]>, data_type: u32, rank: u32, address: u64, dims: In<u64>, strides: In<u64>,
        box_dims: In<u32>, element_strides: In<u32>, interleave: u32, swizzle: u32, _l2_promotion: u32, oob_fill: u32,
    ) {
        let rank = rank as usize;
        ensure((1..=5).contains(&rank) && (map.address() as u64).is_multiple_of(TensorMap::ALIGNMENT), CUDA_ERROR_INVALID_VALUE)?;
        Driver::in_context(|d| {
            ensure(d.gpu.arch.sm >= 90, CUDA_ERROR_NOT_SUPPORTED)?;
            let (dims, strides, box_dims, element_strides) = (dims.first(rank)?, strides.first(rank - 1)?, box_dims.first(rank)?, element_strides.first(rank)?);
            match TensorMap::new(&TensorMapFields { address, data_type, dims, strides, box_dims, element_strides, interleave, swizzle, oob_fill }) {
                Ok(valid) => map.set(valid.encode()),
                Err(problem) if problem.kind == FaultKind::Unsupported => Err(explain(CUDA_ERROR_NOT_SUPPORTED, problem)),
                Err(problem) => Err(explain(CUDA_ERROR_INVALID_VALUE, problem.detail)),
            }
        })
    }
}

fn transfer(stream: Option<Handle>, work: Work) -> Status {
    Driver::in_context(|driver| driver.transfer(stream, work))
}

/// `CUlaunchConfig`.
#[derive(Clone, Copy)]
#[repr(C)]
struct LaunchConfig {
    grid: [u32; 3],
    block: [u32; 3],
    shared_bytes: u32,
    stream: Handle,
    attributes: In<LaunchAttribute>,
    attribute_count: u32,
}

/// `CUlaunchAttribute`. The rest of its value may be uninitialised.
#[derive(Clone, Copy)]
#[repr(C)]
struct LaunchAttribute {
    id: u32,
    padding: MaybeUninit<u32>,
    value: i32,
    rest: MaybeUninit<[u32; 15]>,
}

export! {
    fn cuLaunchKernel(
        function: Handle, gx: u32, gy: u32, gz: u32, x: u32, y: u32, z: u32, shared_bytes: u32, stream: Handle, params: In<Buffer>, extra: In<usize>,
    ) {
        let config = Config { grid: [gx, gy, gz], block: [x, y, z], shared_bytes, stream, is_cooperative: false };
        Driver::in_context(|d| no_extra(extra).and_then(|()| d.launch(function, config, params)))
    }
    fn cuLaunchCooperativeKernel(function: Handle, gx: u32, gy: u32, gz: u32, x: u32, y: u32, z: u32, shared_bytes: u32, stream: Handle, params: In<Buffer>) {
        let config = Config { grid: [gx, gy, gz], block: [x, y, z], shared_bytes, stream, is_cooperative: true };
        Driver::in_context(|d| d.launch(function, config, params))
    }
    fn cuLaunchKernelEx(config: In<LaunchConfig>, function: Handle, params: In<Buffer>, extra: In<usize>) {
        const HINTS: [Attribute; 3] = [
            Attribute::CU_LAUNCH_ATTRIBUTE_IGNORE, Attribute::CU_LAUNCH_ATTRIBUTE_PRIORITY, Attribute::CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION,
        ];
        let LaunchConfig { grid, block, shared_bytes, stream, attributes, attribute_count } = config.get(0)?;
        let mut config = Config { grid, block, shared_bytes, stream, is_cooperative: false };
        for LaunchAttribute { id, value, .. } in attributes.first(attribute_count as usize)? {
            if id == Attribute::CU_LAUNCH_ATTRIBUTE_COOPERATIVE as u32 {
                config.is_cooperative = value != 0;
            } else if !HINTS.iter().any(|&hint| hint as u32 == id) {
                return Err(explain(CUDA_ERROR_NOT_SUPPORTED, format!("launch attribute {id} is not simulated")));
            }
        }
        Driver::in_context(|d| no_extra(extra).and_then(|()| d.launch(function, config, params)))
    }

    fn cuStreamCreate(stream: Out<Handle>, flags: u32) { Driver::in_context(|d| stream.set(d.streams.create(flags & NON_BLOCKING == 0))) }
    fn cuStreamCreateWithPriority(stream: Out<Handle>, flags: u32, _priority: i32) {
        Driver::in_context(|d| stream.set(d.streams.create(flags & NON_BLOCKING == 0)))
    }
    fn cuStreamDestroy_v2(stream: Handle) { Driver::in_context(|d| d.streams.destroy(stream)) }
    fn cuStreamSynchronize(stream: Handle) { Driver::in_context(|d| d.synchronise(stream)) }
    fn cuStreamQuery(stream: Handle) { Driver::in_context(|d| d.query(stream)) }
    fn cuStreamWaitEvent(stream: Handle, event: Handle, _flags: u32) { Driver::in_context(|d| d.streams.wait_for_event(stream, event)) }

    fn cuEventCreate(event: Out<Handle>, _flags: u32) { Driver::in_context(|d| event.set(d.streams.create_event())) }
    fn cuEventDestroy_v2(event: Handle) { Driver::in_context(|d| d.streams.destroy_event(event)) }
    fn cuEventRecord(event: Handle, stream: Handle) { Driver::in_context(|d| d.streams.record(event, stream)) }
    fn cuEventSynchronize(event: Handle) { wait_for(event) }
    fn cuEventQuery(event: Handle) { Driver::in_context(|d| d.query_event(event)) }
    fn cuEventElapsedTime(milliseconds: Out<f32>, start: Handle, end: Handle) { elapsed(milliseconds, [start, end]) }
    fn cuEventElapsedTime_v2(milliseconds: Out<f32>, start: Handle, end: Handle) { elapsed(milliseconds, [start, end]) }

    fn cuStreamBeginCapture_v2(stream: Handle, _mode: u32) { Driver::in_context(|d| d.streams.begin_capture(stream)) }
    fn cuStreamEndCapture(stream: Handle, graph: Out<Handle>) { Driver::in_context(|d| graph.set(d.streams.end_capture(stream)?)) }
    fn cuStreamIsCapturing(stream: Handle, status: Out<CUstreamCaptureStatus>) { Driver::in_context(|d| status.set(d.streams.capture_status(stream)?)) }
    fn cuGraphInstantiateWithFlags(executable: Out<Handle>, graph: Handle, _flags: u64) {
        Driver::in_context(|d| d.streams.graphs.get(graph).cloned().and_then(|nodes| executable.set(d.streams.executables.insert(nodes))))
    }
    fn cuGraphUpload(executable: Handle, _stream: Handle) { Driver::in_context(|d| d.streams.executables.get(executable).map(drop)) }
    fn cuGraphLaunch(executable: Handle, stream: Handle) {
        Driver::in_context(|d| d.streams.executables.get(executable).cloned().and_then(|nodes| d.streams.submit(stream, Work::Graph(nodes))))
    }
    fn cuGraphDestroy(graph: Handle) { Driver::in_context(|d| d.streams.graphs.remove(graph).map(drop)) }
    fn cuGraphExecDestroy(executable: Handle) { Driver::in_context(|d| d.streams.executables.remove(executable).map(drop)) }
}

fn no_extra(extra: In<usize>) -> Status {
    if extra.is_null() {
        Ok(())
    } else {
        Err(explain(CUDA_ERROR_NOT_SUPPORTED, "parameters passed through `extra` are not simulated"))
    }
}

fn wait_for(event: Handle) -> Status {
    Driver::in_context(|driver| {
        driver.streams.recorded(event)?.map_or(Ok(()), |(mark, _)| driver.reach(mark))
    })
}

/// This is the time that simulating took. It says nothing of hardware.
fn elapsed(milliseconds: Out<f32>, events: [Handle; 2]) -> Status {
    Driver::in_context(|driver| {
        let [start, end] = events.map(|event| {
            driver.streams.recorded(event)?.ok_or(CUDA_ERROR_INVALID_HANDLE)?.1.ok_or(CUDA_ERROR_NOT_READY)
        });
        milliseconds.set(end?.saturating_duration_since(start?).as_secs_f32() * 1000.0)
    })
}
