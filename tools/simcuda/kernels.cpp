// Kernels compute nothing. Each launch, and each call into cuBLAS or cuDNN, only takes time.
#include <cstdlib>
#include <cstring>

#include "sim.h"

namespace sim {

static double kernel_seconds = setting("SIMCUDA_KERNEL_US", 5) / 1e6;
static const void* spin_kernel;  // torch.cuda._sleep's, which lasts as many cycles as it is told

struct Configuration {
  dim3 grid, block;
  size_t shared;
  cudaStream_t stream;
};
static thread_local Configuration configuration;

struct Handle {  // cuBLAS's and cuDNN's
  cudaStream_t stream;
};

static cudaError_t run(cudaStream_t stream, double seconds) {
  ENTER;
  TRY(enqueue(lock, stream, seconds, true));
  static const bool blocking = setting("CUDA_LAUNCH_BLOCKING", 0);  // read once, as CUDA does
  return blocking ? wait_for_stream(lock, stream, "a launch") : cudaSuccess;
}

static cudaError_t run(cudaStream_t stream) { return run(stream, kernel_seconds); }

}  // namespace sim
using namespace sim;

API void sim_set_kernel_seconds(double seconds) { kernel_seconds = seconds; }
API int sim_launch(cudaStream_t stream, double seconds) { return run(stream, seconds); }

// Both libraries return 0 for success, and C lets a callee ignore its arguments.
#define IGNORED(name) \
  API int name() { return 0; }

// What nvcc's generated code calls

API void** __cudaRegisterFatBinary(void* binary) { return (void**)binary; }
IGNORED(__cudaRegisterFatBinaryEnd)
IGNORED(__cudaUnregisterFatBinary)
IGNORED(__cudaRegisterVar)
IGNORED(__cudaInitModule)

API void __cudaRegisterFunction(void**, const char* function, char*, const char* name) {
  if (strstr(name, "11spin_kernelE")) spin_kernel = function;
}

API int __cudaGetKernel(const void** kernel, const void* function) {
  *kernel = function;
  return 0;
}

API unsigned __cudaPushCallConfiguration(dim3 grid, dim3 block, size_t shared,
                                         cudaStream_t stream) {
  configuration = {grid, block, shared, stream};
  return 0;
}

API int __cudaPopCallConfiguration(dim3* grid, dim3* block, size_t* shared, cudaStream_t* stream) {
  auto& c = configuration;
  *grid = c.grid;
  *block = c.block;
  *shared = c.shared;
  *stream = c.stream;
  return 0;
}

API cudaError_t cudaLaunchKernel(const void* kernel, dim3, dim3, void** arguments, size_t,
                                 cudaStream_t stream) {
  return kernel == spin_kernel ? run(stream, *(long*)arguments[0] / CLOCK_HZ) : run(stream);
}

API int __cudaLaunchKernel(const void* kernel, dim3 grid, dim3 block, void** arguments,
                           size_t shared, cudaStream_t stream) {
  return cudaLaunchKernel(kernel, grid, block, arguments, shared, stream);
}

API cudaError_t cudaLaunchKernelExC(const cudaLaunchConfig_t* launch, const void*, void**) {
  return run(launch->stream);
}
API cudaError_t cudaFuncSetAttribute(const void*, cudaFuncAttribute, int) { return cudaSuccess; }

API cudaError_t cudaFuncGetAttributes(cudaFuncAttributes* about, const void*) {
  *about = {};
  about->maxThreadsPerBlock = 1024;
  about->numRegs = 32;
  about->ptxVersion = about->binaryVersion = 80;
  return cudaSuccess;
}

API cudaError_t cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags(int* blocks, const void*,
                                                                       int, size_t, unsigned) {
  *blocks = 2;
  return cudaSuccess;
}

// Kernels compiled at run time, by torch's jiterator and by Triton

API CUresult cuModuleLoadData(CUmodule* module, const void*) {
  *module = (CUmodule)1;
  return CUDA_SUCCESS;
}
API CUresult cuModuleLoad(CUmodule* module, const char*) {
  *module = (CUmodule)1;
  return CUDA_SUCCESS;
}
API CUresult cuModuleUnload(CUmodule) { return CUDA_SUCCESS; }
API CUresult cuModuleGetFunction(CUfunction* f, CUmodule, const char*) {
  *f = (CUfunction)1;
  return CUDA_SUCCESS;
}
API CUresult cuFuncSetAttribute(CUfunction, CUfunction_attribute, int) { return CUDA_SUCCESS; }
API CUresult cuFuncSetCacheConfig(CUfunction, CUfunc_cache) { return CUDA_SUCCESS; }
API CUresult cuCtxGetLimit(size_t* value, CUlimit) {
  *value = 1 << 30;
  return CUDA_SUCCESS;
}
API CUresult cuCtxSetLimit(CUlimit, size_t) { return CUDA_SUCCESS; }

API CUresult cuFuncGetAttribute(int* value, CUfunction_attribute which, CUfunction) {
  *value = 0;
  if (which == CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK) *value = 1024;
  if (which == CU_FUNC_ATTRIBUTE_NUM_REGS) *value = 32;
  return CUDA_SUCCESS;
}

API CUresult cuPointerGetAttribute(void* value, CUpointer_attribute which, CUdeviceptr pointer) {
  if (which != CU_POINTER_ATTRIBUTE_DEVICE_POINTER) return CUDA_ERROR_NOT_SUPPORTED;
  *(CUdeviceptr*)value = pointer;
  return CUDA_SUCCESS;
}

API CUresult cuLaunchKernel(CUfunction, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned,
                            unsigned, CUstream stream, void**, void**) {
  return (CUresult)run(stream);
}

API CUresult cuLaunchKernelEx(const CUlaunchConfig* launch, CUfunction, void**, void**) {
  return (CUresult)run(launch->hStream);
}

// cuBLAS and cuDNN. Any other call reaches the real library, which will not know the handle.

#define CREATES(name)             \
  API int name(Handle** handle) { \
    *handle = new Handle{};       \
    return 0;                     \
  }
#define DESTROYS(name)           \
  API int name(Handle* handle) { \
    delete handle;               \
    return 0;                    \
  }
#define DESCRIPTOR(create, destroy) \
  CREATES(create)                   \
  DESTROYS(destroy)
#define SETS_STREAM(name)                             \
  API int name(Handle* handle, cudaStream_t stream) { \
    handle->stream = stream;                          \
    return 0;                                         \
  }
#define LAUNCHES(name) \
  API int name(Handle* handle) { return run(handle->stream) ? EXECUTION_FAILED : 0; }
using Any = void*;  // an argument that is passed as an integer, and not read
constexpr int EXECUTION_FAILED = 13;

DESCRIPTOR(cublasCreate_v2, cublasDestroy_v2)
SETS_STREAM(cublasSetStream_v2)
IGNORED(cublasSetMathMode)
IGNORED(cublasSetPointerMode_v2)
IGNORED(cublasSetWorkspace_v2)
IGNORED(cublasSetSmCountTarget)
API int cublasGetMathMode(Any, int* mode) {
  *mode = 0;
  return 0;
}
API int cublasGetPointerMode_v2(Any, int* mode) {
  *mode = 0;
  return 0;
}
#define BLAS(t)                \
  LAUNCHES(cublas##t##gemm_v2) \
  LAUNCHES(cublas##t##gemv_v2) \
  LAUNCHES(cublas##t##gemmStridedBatched)
BLAS(S)
BLAS(D)
BLAS(C)
BLAS(Z)
LAUNCHES(cublasSdot_v2)
LAUNCHES(cublasDdot_v2)
LAUNCHES(cublasDotEx)
LAUNCHES(cublasGemmEx)
LAUNCHES(cublasSgemmEx)
LAUNCHES(cublasGemmStridedBatchedEx)

#define LT(kind)                                              \
  DESCRIPTOR(cublasLt##kind##Create, cublasLt##kind##Destroy) \
  IGNORED(cublasLt##kind##SetAttribute)
LT(MatmulDesc)
LT(MatmulPreference)
LT(MatrixLayout)
API int cublasLtMatmulAlgoGetHeuristic(Any, Any, Any, Any, Any, Any, Any, Any, Any, int* found) {
  *found = 1;
  return 0;
}
API int cublasLtMatmul(Any, Any, Any, Any, Any, Any, Any, Any, Any, Any, Any, Any, Any, Any, Any,
                       cudaStream_t stream) {
  return run(stream) ? EXECUTION_FAILED : 0;
}

// Convolutions, through the graph API, and batch norm. There is one engine, which needs no
// workspace.
DESCRIPTOR(cudnnCreate, cudnnDestroy)
DESCRIPTOR(cudnnCreateTensorDescriptor, cudnnDestroyTensorDescriptor)
SETS_STREAM(cudnnSetStream)
IGNORED(cudnnSetTensorNdDescriptor)
API int cudnnGetStream(Handle* handle, cudaStream_t* stream) {
  *stream = handle->stream;
  return 0;
}
API int cudnnBackendCreateDescriptor(int, Handle** descriptor) {
  *descriptor = new Handle{};
  return 0;
}
DESTROYS(cudnnBackendDestroyDescriptor)
IGNORED(cudnnBackendSetAttribute)
IGNORED(cudnnBackendFinalize)
LAUNCHES(cudnnBackendExecute)

// Numbers read 0 and lists are empty, but for those that lead to the engine.
API int cudnnBackendGetAttribute(Any, int name, int type, long wanted, long* count, long* value) {
  constexpr int INT64 = 3, HEURISTIC_RESULTS = 202, CONFIG_ENGINE = 300, PLAN_CONFIG = 401,
                ENGINE_COUNT = 802;
  if (count)
    *count =
        type == INT64 || name == HEURISTIC_RESULTS || name == CONFIG_ENGINE || name == PLAN_CONFIG;
  if (type == INT64 && wanted && value) *value = name == ENGINE_COUNT;
  return 0;
}

LAUNCHES(cudnnBatchNormalizationForwardTrainingEx)
LAUNCHES(cudnnBatchNormalizationForwardInference)
LAUNCHES(cudnnBatchNormalizationBackwardEx)
API int cudnnGetBatchNormalizationForwardTrainingExWorkspaceSize(Any, Any, Any, Any, Any, Any, Any,
                                                                 Any, size_t* size) {
  *size = 0;
  return 0;
}
API int cudnnGetBatchNormalizationBackwardExWorkspaceSize(Any, Any, Any, Any, Any, Any, Any, Any,
                                                          Any, Any, size_t* size) {
  *size = 0;
  return 0;
}
API int cudnnGetBatchNormalizationTrainingExReserveSpaceSize(Any, Any, Any, Any, Any,
                                                             size_t* size) {
  *size = 0;
  return 0;
}
