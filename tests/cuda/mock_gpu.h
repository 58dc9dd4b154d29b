// A mock GPU: a host implementation of the driver functions that slabwise calls. It is compiled against
// NVIDIA's cuda.h, so a call with a wrong type or constant also fails here.
//
// The mock is as strict as a GPU is allowed to be. Queued work runs only when something waits for it, so
// a missing synchronization reads stale memory. New allocations are filled with NaN. A call that NVIDIA's
// documentation forbids aborts the process. Work between two timing events does not run, and takes a
// pseudorandom time, so that tuning is quick and selects varied tiles.
//
// Options are environment variables with the prefix MOCK_GPU_ (defaults in parentheses):
//   DEVICES               the reported number of devices (2)
//   CAPABILITY            the reported compute capability (90)
//   DRIVER                the reported driver version (13000)
//   FREE_MIB              the reported free memory (8192)
//   ALLOCATABLE_MIB       the memory that can actually be allocated (FREE_MIB)
//   OUT_OF_MEMORY_AFTER   after this many batches, a batch of more than two samples runs out of memory
//   DEFECT                1: tensor cores skip a term of each sum. 2: they return NaN
//   SKIP_BARRIER          the FILE:LINE of a __syncthreads() that has no effect
//   LOG                   a file that receives a line for each timed launch and each released device

#pragma once

#include <cuda.h>

#include <cstdio>
#include <cstdlib>
#include <functional>
#include <string>
#include <vector>

#define REQUIRE(condition) \
    ((condition) ? void() : (fprintf(stderr, "mock GPU, %s: %s\n", __func__, #condition), abort()))

long get_option(const char* name, long default_value);
void append_log(const std::string& line);

// Returns the device of the calling thread's context.
int current_device();
// Returns whether the byte range lies within one allocation on the current device.
bool is_on_device(const void* start, size_t bytes);
void enqueue(CUstream stream, std::function<void()> work);
// Returns whether a timing event has started a measurement on `stream`. If so, `seed` determines its result.
bool skip_timed_work(CUstream stream, unsigned seed);
// Returns the shared memory that a block may use at the reported compute capability.
int get_max_shared_bytes();
