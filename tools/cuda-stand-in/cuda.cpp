// A stand-in for libcudart, libcuda and cuBLAS. Device memory is host memory, and kernels are counted but not run.
// Above it a CUDA build of torch runs all of its host code: checks, autocast, the choice of kernels, the allocator.
#include <cuda.h>
#include <cuda_runtime_api.h>
#include <dlfcn.h>
#include <sys/mman.h>

#include <cstdlib>
#include <cstring>
#include <map>
#include <mutex>

#include "counts.h"

namespace {

// The card: an A40.
constexpr int MAJOR = 8, MINOR = 6, MULTIPROCESSORS = 84, THREADS_PER_BLOCK = 1024, THREADS_PER_MULTIPROCESSOR = 1536;
constexpr int REGISTERS = 65536, SHARED_PER_BLOCK = 49152, SHARED_OPT_IN = 101376, SHARED_PER_MULTIPROCESSOR = 102400;
constexpr int GRID_WIDTH = 2147483647, GRID_HEIGHT = 65535, MOST_CARDS = 8;

long from_environment(const char* name, long otherwise) {
    const char* value = getenv(name);
    return value ? atol(value) : otherwise;
}

size_t total_bytes() { return size_t(from_environment("STAND_IN_MIB", 45414)) << 20; }

int attribute(int which) {
    switch (which) {
        case cudaDevAttrMaxThreadsPerBlock:
        case cudaDevAttrMaxBlockDimX:
        case cudaDevAttrMaxBlockDimY: return THREADS_PER_BLOCK;
        case cudaDevAttrMaxGridDimX: return GRID_WIDTH;
        case cudaDevAttrMaxGridDimY:
        case cudaDevAttrMaxGridDimZ: return GRID_HEIGHT;
        case cudaDevAttrMaxSharedMemoryPerBlock: return SHARED_PER_BLOCK;
        case cudaDevAttrMaxSharedMemoryPerBlockOptin: return SHARED_OPT_IN;
        case cudaDevAttrMaxSharedMemoryPerMultiprocessor: return SHARED_PER_MULTIPROCESSOR;
        case cudaDevAttrWarpSize: return 32;
        case cudaDevAttrMaxRegistersPerBlock:
        case cudaDevAttrMaxRegistersPerMultiprocessor: return REGISTERS;
        case cudaDevAttrClockRate: return 1740000;
        case cudaDevAttrMemoryClockRate: return 7251000;
        case cudaDevAttrGlobalMemoryBusWidth: return 384;
        case cudaDevAttrMultiProcessorCount: return MULTIPROCESSORS;
        case cudaDevAttrMaxThreadsPerMultiProcessor: return THREADS_PER_MULTIPROCESSOR;
        case cudaDevAttrComputeCapabilityMajor: return MAJOR;
        case cudaDevAttrComputeCapabilityMinor: return MINOR;
        default: return 0;
    }
}

using Regions = std::map<char*, size_t>;

struct Memory {
    std::mutex lock;
    Regions device, pinned;
    size_t used = 0;
};

// Never destroyed, as libraries free memory while the process ends.
Memory& memory() {
    static Memory* one = new Memory;
    return *one;
}

// Pages that are never written take no memory.
void* map_into(Regions& regions, size_t bytes) {
    void* start = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    regions[static_cast<char*>(start)] = bytes;
    return start;
}

size_t unmap_from(Regions& regions, void* start) {
    auto region = regions.extract(static_cast<char*>(start));
    if (region) munmap(start, region.mapped());
    return region ? region.mapped() : 0;
}

bool contains(const Regions& regions, const void* address) {
    auto after = regions.upper_bound((char*)address);
    return after != regions.begin() && (char*)address < std::prev(after)->first + std::prev(after)->second;
}

struct Configuration {
    dim3 grid, block;
    size_t shared;
    void* stream;
};

thread_local Configuration pushed;
thread_local cudaError_t last_error;
thread_local int current_card;
thread_local bool is_muted;
bool has_context[MOST_CARDS];

template <class Handle>
Handle new_handle() {
    static std::atomic<long> last{0x1000};
    return reinterpret_cast<Handle>(last += 16);
}

int succeed() { return 0; }

int launch() {
    stand_in_counts.launches++;
    return 0;
}

cudaError_t wait_for_card() {
    stand_in_counts.waits++;
    return cudaSuccess;
}

}  // namespace

extern "C" {

Counts stand_in_counts;

// While muted, copies and fills leave memory alone: stand_in/values.py then writes the operation's result itself.
void stand_in_mute(int muted) { is_muted = muted; }

// Cards

cudaError_t cudaGetDeviceCount(int* count) { return *count = from_environment("STAND_IN_GPUS", 1), cudaSuccess; }
cudaError_t cudaGetDevice(int* card) { return *card = current_card, cudaSuccess; }
cudaError_t cudaSetDevice(int card) { return has_context[current_card = card] = true, cudaSuccess; }
cudaError_t cudaDriverGetVersion(int* version) { return *version = 12020, cudaSuccess; }
cudaError_t cudaRuntimeGetVersion(int* version) { return *version = 12080, cudaSuccess; }
cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr which, int) { return *value = attribute(which), cudaSuccess; }
CUresult cuDeviceGetAttribute(int* value, CUdevice_attribute which, CUdevice) { return *value = attribute(which), CUDA_SUCCESS; }
CUresult cuDeviceGet(CUdevice* card, int index) { return *card = index, CUDA_SUCCESS; }
CUresult cuCtxGetDevice(CUdevice* card) { return *card = current_card, CUDA_SUCCESS; }
CUresult cuCtxGetCurrent(CUcontext* context) { return *context = CUcontext(16), CUDA_SUCCESS; }

CUresult cuDevicePrimaryCtxGetState(CUdevice card, unsigned* flags, int* is_active) {
    *flags = 0, *is_active = has_context[card];
    return CUDA_SUCCESS;
}

cudaError_t cudaGetDeviceProperties(cudaDeviceProp* card, int index) {
    *card = {};
    strcpy(card->name, "NVIDIA A40");
    card->uuid.bytes[15] = index + 1;
    card->major = MAJOR, card->minor = MINOR;
    card->totalGlobalMem = total_bytes();
    card->l2CacheSize = 6 << 20;
    card->multiProcessorCount = MULTIPROCESSORS;
    card->warpSize = 32;
    card->maxBlocksPerMultiProcessor = 16;
    card->maxThreadsPerMultiProcessor = THREADS_PER_MULTIPROCESSOR;
    card->maxThreadsPerBlock = card->maxThreadsDim[0] = card->maxThreadsDim[1] = THREADS_PER_BLOCK;
    card->maxThreadsDim[2] = 64;
    card->maxGridSize[0] = GRID_WIDTH, card->maxGridSize[1] = card->maxGridSize[2] = GRID_HEIGHT;
    card->sharedMemPerBlock = SHARED_PER_BLOCK, card->sharedMemPerBlockOptin = SHARED_OPT_IN;
    card->sharedMemPerMultiprocessor = SHARED_PER_MULTIPROCESSOR;
    card->regsPerBlock = card->regsPerMultiprocessor = REGISTERS;
    return cudaSuccess;
}

// Errors

cudaError_t cudaGetLastError() {
    cudaError_t error = last_error;
    last_error = cudaSuccess;
    return error;
}

const char* cudaGetErrorString(cudaError_t error) {
    if (error == cudaErrorMemoryAllocation) return "out of memory";
    return error == cudaErrorInvalidConfiguration ? "invalid configuration argument" : "error";
}

const char* cudaGetErrorName(cudaError_t error) { return cudaGetErrorString(error); }

// Memory

cudaError_t cudaMalloc(void** start, size_t bytes) {
    std::lock_guard hold(memory().lock);
    has_context[current_card] = true;
    if (memory().used + bytes > total_bytes()) return last_error = cudaErrorMemoryAllocation;
    *start = map_into(memory().device, bytes);
    memory().used += bytes;
    return cudaSuccess;
}

cudaError_t cudaFree(void* start) {
    std::lock_guard hold(memory().lock);
    memory().used -= unmap_from(memory().device, start);
    return cudaSuccess;
}

cudaError_t cudaHostAlloc(void** start, size_t bytes, unsigned) {
    std::lock_guard hold(memory().lock);
    *start = map_into(memory().pinned, bytes + 1);
    return cudaSuccess;
}

cudaError_t cudaFreeHost(void* start) {
    std::lock_guard hold(memory().lock);
    unmap_from(memory().pinned, start);
    return cudaSuccess;
}

cudaError_t cudaMemGetInfo(size_t* free, size_t* total) {
    std::lock_guard hold(memory().lock);
    *total = total_bytes(), *free = *total - memory().used;
    return cudaSuccess;
}

cudaError_t cudaPointerGetAttributes(cudaPointerAttributes* found, const void* address) {
    std::lock_guard hold(memory().lock);
    *found = {};
    found->device = current_card;
    if (contains(memory().pinned, address)) found->type = cudaMemoryTypeHost;
    if (contains(memory().device, address)) found->type = cudaMemoryTypeDevice;
    return cudaSuccess;
}

CUresult cuPointerGetAttribute(void* found, CUpointer_attribute, CUdeviceptr address) {
    return *static_cast<CUdeviceptr*>(found) = address, CUDA_SUCCESS;
}

cudaError_t cudaMemcpyAsync(void* to, const void* from, size_t bytes, cudaMemcpyKind kind, cudaStream_t) {
    if (kind == cudaMemcpyDeviceToDevice) launch();
    if (!is_muted) memmove(to, from, bytes);
    return cudaSuccess;
}

cudaError_t cudaMemcpy(void* to, const void* from, size_t bytes, cudaMemcpyKind kind) {
    cudaMemcpyAsync(to, from, bytes, kind, nullptr);
    return wait_for_card();
}

cudaError_t cudaMemsetAsync(void* start, int value, size_t bytes, cudaStream_t) {
    if (!is_muted) memset(start, value, bytes);
    return cudaError_t(launch());
}

// The allocator's expandable segments. The handle of a piece of memory is its size.

CUresult cuMemAddressReserve(CUdeviceptr* start, size_t bytes, size_t, CUdeviceptr, unsigned long long) {
    std::lock_guard hold(memory().lock);
    return *start = CUdeviceptr(map_into(memory().device, bytes)), CUDA_SUCCESS;
}

CUresult cuMemAddressFree(CUdeviceptr start, size_t) {
    std::lock_guard hold(memory().lock);
    return unmap_from(memory().device, (void*)start), CUDA_SUCCESS;
}

CUresult cuMemCreate(CUmemGenericAllocationHandle* piece, size_t bytes, const CUmemAllocationProp*, unsigned long long) {
    std::lock_guard hold(memory().lock);
    has_context[current_card] = true;
    if (memory().used + bytes > total_bytes()) return CUDA_ERROR_OUT_OF_MEMORY;
    memory().used += *piece = bytes;
    return CUDA_SUCCESS;
}

CUresult cuMemRelease(CUmemGenericAllocationHandle piece) {
    std::lock_guard hold(memory().lock);
    return memory().used -= piece, CUDA_SUCCESS;
}

CUresult cuMemUnmap(CUdeviceptr start, size_t bytes) { return madvise((void*)start, bytes, MADV_DONTNEED), CUDA_SUCCESS; }

// Streams and events. All work is done by the time that its call returns.

cudaError_t cudaStreamSynchronize(cudaStream_t) { return wait_for_card(); }
cudaError_t cudaDeviceSynchronize() { return wait_for_card(); }
cudaError_t cudaDeviceGetStreamPriorityRange(int* least, int* most) { return *least = 0, *most = -5, cudaSuccess; }
cudaError_t cudaEventCreateWithFlags(cudaEvent_t* event, unsigned) { return *event = new_handle<cudaEvent_t>(), cudaSuccess; }
// Long enough for a tuner to think that one trial of each kernel will do.
cudaError_t cudaEventElapsedTime(float* ms, cudaEvent_t, cudaEvent_t) { return *ms = 50, cudaSuccess; }

cudaError_t cudaStreamCreateWithPriority(cudaStream_t* stream, unsigned, int) {
    return *stream = new_handle<cudaStream_t>(), cudaSuccess;
}

cudaError_t cudaStreamIsCapturing(cudaStream_t, cudaStreamCaptureStatus* status) {
    return *status = cudaStreamCaptureStatusNone, cudaSuccess;
}

cudaError_t cudaStreamGetCaptureInfo(
    cudaStream_t stream, cudaStreamCaptureStatus* status, unsigned long long*, cudaGraph_t*, const cudaGraphNode_t**, size_t*
) {
    return cudaStreamIsCapturing(stream, status);
}

// Kernels

void** __cudaRegisterFatBinary(void*) {
    static void* binary;
    return &binary;
}

unsigned __cudaPushCallConfiguration(dim3 grid, dim3 block, size_t shared, void* stream) {
    return pushed = {grid, block, shared, stream}, 0;
}

int __cudaPopCallConfiguration(dim3* grid, dim3* block, size_t* shared, void** stream) {
    *grid = pushed.grid, *block = pushed.block, *shared = pushed.shared, *stream = pushed.stream;
    return 0;
}

cudaError_t cudaLaunchKernel(const void*, dim3 grid, dim3 block, void**, size_t, cudaStream_t) {
    bool is_empty = !grid.x || !grid.y || !grid.z || !block.x;
    bool is_too_large = grid.y > GRID_HEIGHT || grid.z > GRID_HEIGHT || block.x * block.y * block.z > THREADS_PER_BLOCK;
    return is_empty || is_too_large ? last_error = cudaErrorInvalidConfiguration : cudaError_t(launch());
}

cudaError_t cudaLaunchKernelExC(const cudaLaunchConfig_t* shape, const void* kernel, void** arguments) {
    return cudaLaunchKernel(kernel, shape->gridDim, shape->blockDim, arguments, 0, nullptr);
}

CUresult cuLaunchKernel(
    CUfunction, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, CUstream, void**, void**
) {
    return CUresult(launch());
}

CUresult cuLaunchKernelEx(const CUlaunchConfig*, CUfunction, void**, void**) { return CUresult(launch()); }
CUresult cuModuleGetFunction(CUfunction* kernel, CUmodule, const char*) { return *kernel = new_handle<CUfunction>(), CUDA_SUCCESS; }

CUresult cuFuncGetAttribute(int* value, CUfunction_attribute which, CUfunction) {
    *value = which == CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK ? THREADS_PER_BLOCK : which == CU_FUNC_ATTRIBUTE_NUM_REGS ? 32 : 0;
    return CUDA_SUCCESS;
}

cudaError_t cudaFuncGetAttributes(cudaFuncAttributes* kernel, const void*) {
    *kernel = {};
    kernel->maxThreadsPerBlock = THREADS_PER_BLOCK;
    kernel->numRegs = 32;
    kernel->ptxVersion = kernel->binaryVersion = 10 * MAJOR + MINOR;
    return cudaSuccess;
}

cudaError_t cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags(int* blocks, const void*, int, size_t, unsigned) {
    return *blocks = 2, cudaSuccess;
}

// torch asks for the driver's functions by name.

cudaError_t cudaGetDriverEntryPoint(const char* name, void** found, unsigned long long, cudaDriverEntryPointQueryResult* result) {
    if (!(*found = dlsym(RTLD_DEFAULT, name))) *found = (void*)succeed;
    if (result) *result = cudaDriverEntryPointSuccess;
    return cudaSuccess;
}

cudaError_t cudaGetDriverEntryPointByVersion(
    const char* name, void** found, unsigned, unsigned long long flags, cudaDriverEntryPointQueryResult* result
) {
    return cudaGetDriverEntryPoint(name, found, flags, result);
}

// cuBLAS. Arguments that are not read are left out.

int cublasCreate_v2(void** handle) { return *handle = new_handle<void*>(), 0; }
int cublasGetMathMode(void*, int* mode) { return *mode = 0; }
int cublasGemmEx() { return launch(); }
int cublasSgemmEx() { return launch(); }
int cublasSgemm_v2() { return launch(); }
int cublasSgemmStridedBatched() { return launch(); }
int cublasGemmStridedBatchedEx() { return launch(); }
int cublasLtMatmul() { return launch(); }

int cublasLtMatmulAlgoGetHeuristic(void*, void*, void*, void*, void*, void*, void*, int, void*, int* found) {
    return *found = 1, 0;
}
}
