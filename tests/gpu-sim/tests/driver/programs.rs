//! Programs that know nothing of the simulator. Their `unsafe` is what cudarc asks of any launch.

use std::sync::Arc;

use cudarc::driver::sys::CUdevice_attribute::*;
use cudarc::driver::sys::CUfunction_attribute::CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES;
use cudarc::driver::sys::CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_THREAD_LOCAL as MODE;
use cudarc::driver::sys::cudaError_enum::*;
use cudarc::driver::{
    CudaContext, CudaFunction, CudaSlice, CudaStream, DevicePtr, DeviceRepr, DriverError, LaunchConfig,
    PushKernelArg, sys,
};
use cudarc::nvrtc::Ptx;

type Outcome = Result<(), DriverError>;

const FLAGS: sys::CUgraphInstantiate_flags = sys::CUgraphInstantiate_flags(0);
const SCALE: &str = ".version 8.0
.target sm_80
.address_size 64
.visible .entry scale(.param .u64 values, .param .f32 factor, .param .u32 count) {
  .reg .pred %p; .reg .b32 %r<4>; .reg .b64 %d; .reg .f32 %f<2>;
  mov.u32 %r0, %ctaid.x; mov.u32 %r1, %ntid.x; mov.u32 %r2, %tid.x; mad.lo.u32 %r0, %r0, %r1, %r2;
  ld.param.u32 %r3, [count]; setp.ge.u32 %p, %r0, %r3;
  @%p ret;
  ld.param.u64 %d, [values]; mad.wide.u32 %d, %r0, 4, %d;
  ld.param.f32 %f0, [factor];
  ld.global.f32 %f1, [%d];
  mul.f32 %f1, %f1, %f0; st.global.f32 [%d], %f1;
}";
const COUNT: usize = 200;
const CONFIG: LaunchConfig = LaunchConfig { grid_dim: (4, 1, 1), block_dim: (64, 1, 1), shared_mem_bytes: 0 };

pub fn run(name: &str) {
    let context = CudaContext::new(0).unwrap();
    // SAFETY: these programs order their streams themselves. A capture cannot wait on cudarc's events.
    unsafe { context.disable_event_tracking() };
    let scale = Scale(
        context.load_module(Ptx::from_src(SCALE)).and_then(|module| module.load_function("scale")).unwrap(),
    );
    let program = match name {
        "graph" => graph,
        "streams" => streams,
        "misuse" => misuse,
        "tensor_map" => tensor_map,
        "early_reuse" => early_reuse,
        "mapped_source" => mapped_source,
        _ => fault,
    };
    program(&context, &context.new_stream().unwrap(), &scale).unwrap();
}

struct Scale(CudaFunction);

impl Scale {
    fn launch(
        &self,
        stream: &CudaStream,
        values: &CudaSlice<f32>,
        factor: f32,
        config: LaunchConfig,
    ) -> Outcome {
        // SAFETY: the arguments are the kernel's.
        unsafe { stream.launch_builder(&self.0).arg(values).arg(&factor).arg(&(COUNT as u32)).launch(config) }
            .map(drop)
    }
}

fn code<T>(result: Result<T, DriverError>) -> sys::CUresult {
    result.map_or_else(|error| error.0, |_| CUDA_SUCCESS)
}

fn graph(context: &Arc<CudaContext>, stream: &Arc<CudaStream>, scale: &Scale) -> Outcome {
    let (major, minor) = context.compute_capability()?;
    let [sms, shared, integrated] = [
        CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT,
        CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_MULTIPROCESSOR,
        CU_DEVICE_ATTRIBUTE_INTEGRATED,
    ]
    .map(|attribute| context.attribute(attribute).unwrap());
    println!("{} {major}.{minor}, {sms} SMs of {shared} bytes, integrated {integrated}", context.name()?);

    let mut values = stream.clone_htod(&[1.0f32; COUNT])?;
    let mut copy = stream.alloc_zeros::<f32>(COUNT)?;
    stream.begin_capture(MODE)?;
    scale.launch(stream, &values, 2.0, CONFIG)?;
    stream.memcpy_dtod(&values, &mut copy)?;
    scale.launch(stream, &values, 5.0, CONFIG)?;
    let graph = stream.end_capture(FLAGS)?.unwrap();
    assert_eq!(stream.clone_dtoh(&values)?, [1.0; COUNT]);

    for _ in 0..3 {
        graph.launch()?;
    }
    assert_eq!([stream.clone_dtoh(&values)?, stream.clone_dtoh(&copy)?], [[1000.0; COUNT], [200.0; COUNT]]);
    stream.memcpy_htod(&[-3.0; COUNT], &mut values)?;
    graph.launch()?;
    assert_eq!(stream.clone_dtoh(&values)?, [-30.0; COUNT]);
    Ok(())
}

fn streams(context: &Arc<CudaContext>, stream: &Arc<CudaStream>, scale: &Scale) -> Outcome {
    let other = context.new_stream()?;
    let values = stream.clone_htod(&[1.0f32; COUNT])?;
    stream.synchronize()?;
    scale.launch(stream, &values, 2.0, CONFIG)?;
    assert_eq!(other.clone_dtoh(&values)?, [1.0; COUNT]);
    other.wait(&stream.record_event(None)?)?;
    assert_eq!(other.clone_dtoh(&values)?, [2.0; COUNT]);

    // SAFETY: the memory is filled before it is read, and outlives the copy.
    let mut pinned = unsafe { context.alloc_pinned::<f32>(COUNT) }?;
    pinned.as_mut_slice()?.fill(0.0);
    stream.memcpy_dtoh(&values, pinned.as_mut_slice()?)?;
    assert_eq!(pinned.as_slice()?, [0.0; COUNT]);
    stream.synchronize()?;
    assert_eq!(pinned.as_slice()?, [2.0; COUNT]);

    stream.begin_capture(MODE)?;
    other.join(stream)?;
    scale.launch(&other, &values, 3.0, CONFIG)?;
    stream.join(&other)?;
    stream.end_capture(FLAGS)?.unwrap().launch()?;
    assert_eq!(stream.clone_dtoh(&values)?, [6.0; COUNT]);
    Ok(())
}

fn misuse(context: &Arc<CudaContext>, stream: &Arc<CudaStream>, scale: &Scale) -> Outcome {
    let load = |from: &str, to: &str| context.load_module(Ptx::from_src(SCALE.replace(from, to)));
    assert_eq!(code(CudaContext::new(1)), CUDA_ERROR_INVALID_DEVICE);
    assert_eq!(code(load("mul.f32", "mull.f32")), CUDA_ERROR_INVALID_PTX);
    assert_eq!(code(load("8.0", "9.9")), CUDA_ERROR_UNSUPPORTED_PTX_VERSION);
    assert_eq!(code(load("scale", "other")?.load_function("scale")), CUDA_ERROR_NOT_FOUND);
    assert_eq!(code(stream.alloc_zeros::<u8>(129 << 30)), CUDA_ERROR_OUT_OF_MEMORY);

    let values = stream.alloc_zeros::<f32>(COUNT)?;
    assert!(values.device_ptr(stream).0 >> 57 != 0, "no host pointer has these bits");
    let launch = |config| code(scale.launch(stream, &values, 1.0, config));
    assert_eq!(launch(LaunchConfig { block_dim: (1025, 1, 1), ..CONFIG }), CUDA_ERROR_INVALID_VALUE);
    assert_eq!(launch(LaunchConfig { shared_mem_bytes: 49_153, ..CONFIG }), CUDA_ERROR_INVALID_VALUE);
    assert_eq!(
        code(scale.0.set_attribute(CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES, 232_449)),
        CUDA_ERROR_INVALID_VALUE
    );
    scale.0.set_attribute(CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES, 232_448)?;
    assert_eq!(launch(LaunchConfig { shared_mem_bytes: 232_448, ..CONFIG }), CUDA_SUCCESS);
    let crowded = LaunchConfig { grid_dim: (21, 1, 1), shared_mem_bytes: 232_448, ..CONFIG };
    // SAFETY: the arguments are the kernel's.
    let cooperative = unsafe {
        stream.launch_builder(&scale.0).arg(&values).arg(&1.0f32).arg(&0u32).launch_cooperative(crowded)
    };
    assert_eq!(code(cooperative), CUDA_ERROR_COOPERATIVE_LAUNCH_TOO_LARGE);

    assert_eq!(code(context.default_stream().begin_capture(MODE)), CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED);
    let earlier = stream.record_event(None)?;
    let other = context.new_stream()?;
    let captured = |body: &dyn Fn() -> Outcome| {
        [stream.begin_capture(MODE), body(), stream.end_capture(FLAGS).map(drop)].map(code)
    };
    let invalidated = CUDA_ERROR_STREAM_CAPTURE_INVALIDATED;
    assert_eq!(
        captured(&|| stream.synchronize()),
        [CUDA_SUCCESS, CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED, invalidated]
    );
    assert_eq!(
        captured(&|| stream.wait(&earlier)),
        [CUDA_SUCCESS, CUDA_ERROR_STREAM_CAPTURE_ISOLATION, invalidated]
    );
    let fork = || other.join(stream).and_then(|()| scale.launch(&other, &values, 1.0, CONFIG));
    assert_eq!(captured(&fork), [CUDA_SUCCESS, CUDA_SUCCESS, CUDA_ERROR_STREAM_CAPTURE_UNJOINED]);
    stream.synchronize()
}

fn fault(_: &Arc<CudaContext>, stream: &Arc<CudaStream>, scale: &Scale) -> Outcome {
    let one_short = stream.alloc_zeros::<f32>(COUNT - 1)?;
    scale.launch(stream, &one_short, 1.0, CONFIG)?;
    let error = stream.synchronize().unwrap_err();
    assert_eq!(error.error_name()?, c"CUDA_ERROR_ILLEGAL_ADDRESS");
    assert_eq!(code(stream.alloc_zeros::<f32>(1)), CUDA_ERROR_ILLEGAL_ADDRESS);
    Ok(())
}

const LOAD_BOX: &str = ".version 8.6
.target sm_90
.address_size 64
.visible .entry load_box(.param .align 64 .b8 map[128], .param .u64 out) {
  .shared .align 128 .b8 box[32]; .shared .b64 barrier; .reg .pred %p; .reg .b64 %d;
  mov.u64 %d, map; cvta.param.u64 %d, %d;
  mbarrier.init.shared.b64 [barrier], 1; mbarrier.arrive.expect_tx.shared.b64 _, [barrier], 32;
  cp.async.bulk.tensor.2d.shared::cta.global.mbarrier::complete_tx::bytes [box], [%d, {4, 1}], [barrier];
  again: mbarrier.try_wait.parity.shared.b64 %p, [barrier], 0; @!%p bra again;
  ld.param.u64 %d, [out]; cp.async.bulk.global.shared::cta.bulk_group [%d], [box], 32;
  cp.async.bulk.commit_group; cp.async.bulk.wait_group 0;
}";

#[repr(transparent)]
struct TensorMap(sys::CUtensorMap);

// SAFETY: it is plain bytes, which the kernel takes by value.
unsafe impl DeviceRepr for TensorMap {}

fn tensor_map(context: &Arc<CudaContext>, stream: &Arc<CudaStream>, _: &Scale) -> Outcome {
    let tensor = stream.clone_htod(&(0..32).collect::<Vec<u32>>())?;
    let mut out = stream.alloc_zeros::<u32>(8)?;
    let mut map = TensorMap(sys::CUtensorMap { opaque: [0; 16] });
    // SAFETY: each list has the length that a rank of 2 needs.
    let mut encode = |stride: u64| unsafe {
        sys::cuTensorMapEncodeTiled(
            &raw mut map.0,
            sys::CUtensorMapDataType::CU_TENSOR_MAP_DATA_TYPE_UINT32,
            2,
            tensor.device_ptr(stream).0 as *mut _,
            [8, 4].as_ptr(),
            [stride].as_ptr(),
            [4, 2].as_ptr(),
            [1, 1].as_ptr(),
            sys::CUtensorMapInterleave::CU_TENSOR_MAP_INTERLEAVE_NONE,
            sys::CUtensorMapSwizzle::CU_TENSOR_MAP_SWIZZLE_NONE,
            sys::CUtensorMapL2promotion::CU_TENSOR_MAP_L2_PROMOTION_NONE,
            sys::CUtensorMapFloatOOBfill::CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,
        )
    };
    assert_eq!([encode(36), encode(32)], [CUDA_ERROR_INVALID_VALUE, CUDA_SUCCESS]);
    // Programs clear bit 85 to work around a bug in real drivers.
    assert_eq!(map.0.opaque[1] >> 21 & 1, 0);

    let function = context.load_module(Ptx::from_src(LOAD_BOX))?.load_function("load_box")?;
    // SAFETY: the arguments are the kernel's.
    unsafe {
        stream.launch_builder(&function).arg(&map).arg(&mut out).launch(LaunchConfig {
            grid_dim: (1, 1, 1),
            block_dim: (1, 1, 1),
            ..CONFIG
        })
    }?;
    assert_eq!(stream.clone_dtoh(&out)?, [12, 13, 14, 15, 20, 21, 22, 23]);
    Ok(())
}

/// It prints what the device got of a buffer that was changed before its copy was waited for.
fn early_reuse(_: &Arc<CudaContext>, stream: &Arc<CudaStream>, _: &Scale) -> Outcome {
    let mut source = vec![1u32];
    let values = stream.clone_htod(&source)?;
    source[0] = 2;
    print!("{:?}", stream.clone_dtoh(&values)?);
    std::hint::black_box(source);
    Ok(())
}

/// A program's constants lie in a mapping of its own file.
fn mapped_source(_: &Arc<CudaContext>, stream: &Arc<CudaStream>, _: &Scale) -> Outcome {
    print!("{:?}", code(stream.clone_htod(SCALE.as_bytes())));
    Ok(())
}
