// The mock driver: devices, memory, streams and events.

#include <sys/mman.h>

#include <algorithm>
#include <cstring>
#include <deque>
#include <map>
#include <memory>
#include <mutex>
#include <set>
#include <utility>

#include "mock_gpu.h"

using Allocations = std::map<uintptr_t, size_t>;

struct CUctx_st {
    int ordinal, reference_count;
    Allocations memory;
    std::set<CUstream> streams;
    size_t used_bytes, peak_bytes, upload_count;
};

struct CUevent_st {
    CUcontext context;
    CUstream stream = nullptr;
    size_t count = 0;
    bool has_timing = false;
    double milliseconds = 0;
};

struct CUstream_st {
    CUcontext context;
    std::deque<std::function<void()>> queue;
    size_t completed_count = 0;
    bool is_timing = false;
    double milliseconds = 0;
    // The event that each wait refers to, keyed by the wait's index in the stream's work.
    std::map<size_t, CUevent_st> waits;

    // Runs the first `count` work items. The work that they wait for runs first, even before earlier
    // items of this stream, which exposes a missing dependency in the other direction.
    void run_until(size_t count) {
        for (auto wait = waits.lower_bound(count); wait != waits.begin(); wait = waits.lower_bound(count)) {
            CUevent_st event = waits.extract(--wait).mapped();
            event.stream->run_until(event.count);
        }
        for (; completed_count < count; completed_count++) {
            queue.front()();
            queue.pop_front();
        }
    }
};

static std::recursive_mutex lock;
static CUctx_st contexts[4];
static Allocations pinned;
static thread_local CUcontext current;
static thread_local std::vector<CUcontext> context_stack;
static bool initialized;

#define LOCKED std::lock_guard guard(lock)
#define IN_CONTEXT \
    LOCKED;        \
    REQUIRE(current && current->reference_count > 0)

long get_option(const char* name, long default_value) {
    const char* text = getenv((std::string("MOCK_GPU_") + name).c_str());
    return text ? atol(text) : default_value;
}

void append_log(const std::string& line) {
    const char* path = getenv("MOCK_GPU_LOG");
    if (FILE* log = path ? fopen(path, "a") : nullptr) {
        fprintf(log, "%s\n", line.c_str());
        fclose(log);
    }
}

static bool contains_range(const Allocations& allocations, const void* start, size_t bytes) {
    auto next = allocations.upper_bound((uintptr_t)start);
    return next != allocations.begin() && (--next, (uintptr_t)start + bytes <= next->first + next->second);
}

int current_device() {
    IN_CONTEXT;
    return current->ordinal;
}
bool is_on_device(const void* start, size_t bytes) {
    IN_CONTEXT;
    return contains_range(current->memory, start, bytes);
}

void enqueue(CUstream stream, std::function<void()> work) {
    IN_CONTEXT;
    REQUIRE(current->streams.count(stream));
    stream->queue.push_back(std::move(work));
}

bool skip_timed_work(CUstream stream, unsigned seed) {
    IN_CONTEXT;
    if (!stream->is_timing) return false;
    append_log("timed");
    stream->milliseconds += 1 + seed * 2654435761u / (1 << 24);
    return true;
}

// The limits are from the table of compute capabilities in the CUDA programming guide.
int get_max_shared_bytes() {
    long capability = get_option("CAPABILITY", 90);
    return (capability < 80 ? 64 : capability == 80 ? 163 : capability == 90 ? 227 : 99) << 10;
}

// Every allocation ends at an inaccessible guard page, and freed memory stays inaccessible.
constexpr size_t PAGE = 1 << 16;
static size_t round_up(size_t bytes, size_t unit) { return (bytes + unit - 1) / unit * unit; }

static uintptr_t allocate(Allocations& allocations, size_t bytes) {
    size_t mapped_bytes = round_up(bytes, PAGE);
    char* pages = (char*)mmap(nullptr, mapped_bytes + PAGE, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    REQUIRE(pages != MAP_FAILED && mprotect(pages, mapped_bytes, PROT_READ | PROT_WRITE) == 0);
    char* start = pages + mapped_bytes - round_up(bytes, 256);
    memset(start, 0xff, bytes);
    allocations[(uintptr_t)start] = bytes;
    return (uintptr_t)start;
}

static size_t release(Allocations& allocations, uintptr_t start) {
    REQUIRE(allocations.count(start));
    size_t bytes = allocations.extract(start).mapped(), mapped_bytes = round_up(bytes, PAGE);
    mmap((char*)start + round_up(bytes, 256) - mapped_bytes, mapped_bytes, PROT_NONE,
         MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED, -1, 0);
    return bytes;
}

CUresult cuGetErrorString(CUresult status, const char** text) {
    *text = status == CUDA_ERROR_OUT_OF_MEMORY ? "out of memory" : "no CUDA-capable device is detected";
    return CUDA_SUCCESS;
}

CUresult cuInit(unsigned flags) {
    LOCKED;
    REQUIRE(flags == 0);
    initialized = get_option("DEVICES", 2) > 0;
    return initialized ? CUDA_SUCCESS : CUDA_ERROR_NO_DEVICE;
}

CUresult cuDriverGetVersion(int* version) {
    *version = get_option("DRIVER", 13000);
    return CUDA_SUCCESS;
}
CUresult cuDeviceGetCount(int* count) {
    REQUIRE(initialized);
    *count = get_option("DEVICES", 2);
    return CUDA_SUCCESS;
}

CUresult cuDeviceGet(CUdevice* device, int ordinal) {
    REQUIRE(initialized && ordinal < get_option("DEVICES", 2));
    *device = ordinal;
    return CUDA_SUCCESS;
}

CUresult cuDeviceGetName(char* name, int len, CUdevice) {
    snprintf(name, len, "Mock GPU");
    return CUDA_SUCCESS;
}

CUresult cuDeviceGetAttribute(int* value, CUdevice_attribute attribute, CUdevice) {
    *value =
        std::map<CUdevice_attribute, long>{
            {CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR, get_option("CAPABILITY", 90) / 10},
            {CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR, get_option("CAPABILITY", 90) % 10},
            {CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT, 4},
            {CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN, get_max_shared_bytes()},
            {CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_MULTIPROCESSOR, get_max_shared_bytes() + 1024},
        }
            .at(attribute);
    return CUDA_SUCCESS;
}

CUresult cuDevicePrimaryCtxRetain(CUcontext* context, CUdevice device) {
    LOCKED;
    *context = &contexts[device];
    contexts[device].ordinal = device;
    contexts[device].reference_count++;
    return CUDA_SUCCESS;
}

CUresult cuDevicePrimaryCtxRelease(CUdevice device) {
    LOCKED;
    CUctx_st& context = contexts[device];
    if (--context.reference_count == 0) {
        REQUIRE(context.memory.empty() && context.streams.empty());
        append_log("device " + std::to_string(device) + " peak " + std::to_string(context.peak_bytes) +
                   " uploads " + std::to_string(context.upload_count));
    }
    return CUDA_SUCCESS;
}

CUresult cuCtxPushCurrent(CUcontext context) {
    context_stack.push_back(std::exchange(current, context));
    return CUDA_SUCCESS;
}

CUresult cuCtxPopCurrent(CUcontext* context) {
    REQUIRE(!context_stack.empty());
    *context = std::exchange(current, context_stack.back());
    context_stack.pop_back();
    return CUDA_SUCCESS;
}

CUresult cuCtxSynchronize() {
    IN_CONTEXT;
    for (CUstream stream : current->streams)
        stream->run_until(stream->completed_count + stream->queue.size());
    return CUDA_SUCCESS;
}

CUresult cuMemGetInfo(size_t* free, size_t* total) {
    IN_CONTEXT;
    *total = get_option("FREE_MIB", 8192) << 20;
    *free = *total - current->used_bytes;
    return CUDA_SUCCESS;
}

CUresult cuMemAlloc(CUdeviceptr* address, size_t bytes) {
    IN_CONTEXT;
    REQUIRE(bytes > 0);
    if (current->used_bytes + bytes > (size_t)get_option("ALLOCATABLE_MIB", get_option("FREE_MIB", 8192))
                                          << 20)
        return CUDA_ERROR_OUT_OF_MEMORY;
    current->peak_bytes = std::max(current->peak_bytes, current->used_bytes += bytes);
    *address = allocate(current->memory, bytes);
    return CUDA_SUCCESS;
}

CUresult cuMemFree(CUdeviceptr address) {
    IN_CONTEXT;
    current->used_bytes -= release(current->memory, address);
    return CUDA_SUCCESS;
}

CUresult cuMemHostAlloc(void** address, size_t bytes, unsigned flags) {
    IN_CONTEXT;
    REQUIRE(bytes > 0 && !(flags & CU_MEMHOSTALLOC_WRITECOMBINED));
    *address = (void*)allocate(pinned, bytes);
    return CUDA_SUCCESS;
}

CUresult cuMemFreeHost(void* address) {
    IN_CONTEXT;
    release(pinned, (uintptr_t)address);
    return CUDA_SUCCESS;
}

CUresult cuMemcpyHtoDAsync(CUdeviceptr destination, const void* source, size_t bytes, CUstream stream) {
    IN_CONTEXT;
    REQUIRE(is_on_device((void*)destination, bytes));
    current->upload_count += contains_range(pinned, source, bytes);
    enqueue(stream, [=] { memcpy((void*)destination, source, bytes); });
    return CUDA_SUCCESS;
}

CUresult cuMemcpyDtoHAsync(void* destination, CUdeviceptr source, size_t bytes, CUstream stream) {
    IN_CONTEXT;
    REQUIRE(is_on_device((void*)source, bytes));
    enqueue(stream, [=] { memcpy(destination, (void*)source, bytes); });
    return CUDA_SUCCESS;
}

CUresult cuStreamCreate(CUstream* stream, unsigned flags) {
    IN_CONTEXT;
    REQUIRE(flags == CU_STREAM_NON_BLOCKING);
    current->streams.insert(*stream = new CUstream_st{current});
    return CUDA_SUCCESS;
}

// The stream object is leaked, because queued waits may still refer to it.
CUresult cuStreamDestroy(CUstream stream) {
    IN_CONTEXT;
    REQUIRE(stream->queue.empty() && current->streams.erase(stream));
    return CUDA_SUCCESS;
}

CUresult cuEventCreate(CUevent* event, unsigned flags) {
    IN_CONTEXT;
    REQUIRE(flags == CU_EVENT_DEFAULT || flags == (CU_EVENT_BLOCKING_SYNC | CU_EVENT_DISABLE_TIMING));
    *event = new CUevent_st{current, nullptr, 0, flags == CU_EVENT_DEFAULT};
    return CUDA_SUCCESS;
}

CUresult cuEventDestroy(CUevent event) {
    delete event;
    return CUDA_SUCCESS;
}

CUresult cuEventRecord(CUevent event, CUstream stream) {
    IN_CONTEXT;
    REQUIRE(event->context == stream->context);
    *event = {event->context, stream, stream->completed_count + stream->queue.size(), event->has_timing,
              stream->milliseconds};
    stream->is_timing ^= event->has_timing;
    return CUDA_SUCCESS;
}

CUresult cuEventElapsedTime(float* milliseconds, CUevent start, CUevent end) {
    IN_CONTEXT;
    REQUIRE(start->has_timing && end->has_timing && end->stream->completed_count >= end->count);
    *milliseconds = end->milliseconds - start->milliseconds;
    return CUDA_SUCCESS;
}

CUresult cuStreamWaitEvent(CUstream stream, CUevent event, unsigned flags) {
    IN_CONTEXT;
    REQUIRE(event->stream && flags == 0);
    stream->waits[stream->completed_count + stream->queue.size()] = *event;
    enqueue(stream, [] {});
    return CUDA_SUCCESS;
}

CUresult cuEventSynchronize(CUevent event) {
    IN_CONTEXT;
    event->stream->run_until(event->count);
    return CUDA_SUCCESS;
}
