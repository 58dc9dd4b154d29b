// The mock driver's modules and graphs. A kernel runs in the emulator, from the source of the embedded PTX.

#include <memory>

#include "emulator.h"

struct KernelDefinition {
    size_t parameter_bytes;
    unsigned max_threads;
    void (*run_thread)(const void* args);
};

static std::map<std::string, KernelDefinition> definitions;

#define KERNEL(name, max_threads, min_blocks, ...)                             \
    static auto name = definitions[#name] = {sizeof(__VA_ARGS__), max_threads, \
                                             [](const void* args) { ((const __VA_ARGS__*)args)->run(); }};
#define WITH_f16
#define WITH_bf16
#define WITH_f32
#include "../../src/backend/cuda/kernels/kernels.cu"

struct CUfunc_st {
    KernelDefinition definition;
    bool has_warpgroup_mma;
    unsigned max_shared_bytes = 48 << 10;
};

struct CUmod_st {
    int device;
    std::string ptx;
    CUfunc_st function;
};

struct CUgraphNode_st {
    CUDA_KERNEL_NODE_PARAMS parameters;
    std::vector<Int64> args;
};

struct CUgraph_st {
    std::vector<std::shared_ptr<CUgraphNode_st>> nodes;
};

struct CUgraphExec_st : CUgraph_st {};

CUresult cuModuleLoadData(CUmodule* module, const void* image) {
    std::string ptx = (const char*)image;
    size_t length, start = ptx.find(".target sm_") + strlen(".target sm_");
    long target = std::stol(ptx.substr(start, 4), &length), capability = get_option("CAPABILITY", 90);
    bool is_architecture_specific = ptx[start + length] == 'a';
    REQUIRE(ptx.find(".version 8.0\n") != ptx.npos &&
            (is_architecture_specific ? target == capability : target <= capability));
    *module = new CUmod_st{current_device(), ptx, {{}, is_architecture_specific}};
    return CUDA_SUCCESS;
}

CUresult cuModuleUnload(CUmodule module) {
    delete module;
    return CUDA_SUCCESS;
}

// The size of the PTX parameter shows that the host compiler and NVRTC lay out the struct identically.
CUresult cuModuleGetFunction(CUfunction* function, CUmodule module, const char* name) {
    REQUIRE(module->device == current_device());
    KernelDefinition definition = definitions.at(name);
    std::string parameter = name + ("_param_0[" + std::to_string(definition.parameter_bytes) + "]");
    REQUIRE(module->ptx.find(parameter) != module->ptx.npos);
    module->function.definition = definition;
    *function = &module->function;
    return CUDA_SUCCESS;
}

CUresult cuFuncSetAttribute(CUfunction function, CUfunction_attribute attribute, int value) {
    REQUIRE(attribute == CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES && value <= get_max_shared_bytes());
    function->max_shared_bytes = value;
    return CUDA_SUCCESS;
}

CUresult cuGraphCreate(CUgraph* graph, unsigned flags) {
    REQUIRE(flags == 0);
    *graph = new CUgraph_st;
    return CUDA_SUCCESS;
}

CUresult cuGraphDestroy(CUgraph graph) {
    delete graph;
    return CUDA_SUCCESS;
}

// Only a chain of nodes is supported.
CUresult cuGraphAddKernelNode(CUgraphNode* node, CUgraph graph, const CUgraphNode* dependencies,
                              size_t dependency_count, const CUDA_KERNEL_NODE_PARAMS* parameters) {
    REQUIRE(graph->nodes.empty() ? dependency_count == 0
                                 : dependency_count == 1 && dependencies[0] == graph->nodes.back().get());
    const CUDA_KERNEL_NODE_PARAMS& p = *parameters;
    const KernelDefinition& definition = p.func->definition;
    REQUIRE(p.gridDimX > 0 && p.gridDimX < 1u << 31 && p.gridDimY > 0 && p.gridDimY < 65536 &&
            p.gridDimZ > 0 && p.gridDimZ < 65536);
    REQUIRE(p.blockDimX * p.blockDimY > 0 && p.blockDimX * p.blockDimY <= definition.max_threads &&
            p.blockDimZ == 1);
    REQUIRE(p.sharedMemBytes <= p.func->max_shared_bytes && definition.parameter_bytes <= 4096 &&
            !p.kernelParams);
    REQUIRE(p.extra[0] == CU_LAUNCH_PARAM_BUFFER_POINTER && p.extra[2] == CU_LAUNCH_PARAM_BUFFER_SIZE);
    REQUIRE(*(size_t*)p.extra[3] == definition.parameter_bytes && p.extra[4] == CU_LAUNCH_PARAM_END);
    std::vector<Int64> args((Int64*)p.extra[1],
                            (Int64*)p.extra[1] + definition.parameter_bytes / sizeof(Int64));
    *node = graph->nodes.emplace_back(new CUgraphNode_st{p, args}).get();
    return CUDA_SUCCESS;
}

CUresult cuGraphInstantiateWithFlags(CUgraphExec* executable, CUgraph graph, unsigned long long flags) {
    REQUIRE(flags == 0);
    *executable = new CUgraphExec_st{*graph};
    return CUDA_SUCCESS;
}

CUresult cuGraphExecDestroy(CUgraphExec executable) {
    delete executable;
    return CUDA_SUCCESS;
}

CUresult cuGraphLaunch(CUgraphExec executable, CUstream stream) {
    const CUDA_KERNEL_NODE_PARAMS& first = executable->nodes.front()->parameters;
    if (skip_timed_work(stream, first.sharedMemBytes + first.gridDimX)) return CUDA_SUCCESS;
    static long launch_count = 0;
    if (get_option("OUT_OF_MEMORY_AFTER", -1) >= 0 && first.gridDimY > 2 &&
        ++launch_count > get_option("OUT_OF_MEMORY_AFTER", -1))
        return CUDA_ERROR_OUT_OF_MEMORY;
    enqueue(stream, [nodes = executable->nodes] {
        const char* skipped_barrier = getenv("MOCK_GPU_SKIP_BARRIER");
        block.skipped_barrier = skipped_barrier ? skipped_barrier : "";
        block.defect = get_option("DEFECT", 0);
        for (const auto& node : nodes) {
            const CUDA_KERNEL_NODE_PARAMS& p = node->parameters;
            block.has_warpgroup_mma = p.func->has_warpgroup_mma;
            block.kernel = [&] { p.func->definition.run_thread(node->args.data()); };
            run_grid({p.gridDimX, p.gridDimY, p.gridDimZ}, {p.blockDimX, p.blockDimY, 1}, p.sharedMemBytes);
        }
    });
    return CUDA_SUCCESS;
}
