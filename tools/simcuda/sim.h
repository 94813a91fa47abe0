// What the parts of the stand-in share. README.md says what is modelled.
#pragma once
#include <cuda.h>
#include <cuda_runtime_api.h>

#include <cstddef>
#include <functional>
#include <mutex>

#define API extern "C" __attribute__((visibility("default")))

namespace sim {

constexpr int CARDS = 2;
constexpr double CLOCK_HZ = 1.98e9;  // as the fake NVML reports it

// One lock guards everything. It is dropped only while the host waits for the device.
extern std::mutex& mutex;
using Lock = std::unique_lock<std::mutex>;

// device.cpp. A "card" is NVML's index; CUDA's ordinal depends on CUDA_VISIBLE_DEVICES.
double setting(const char* variable, double otherwise);
void trace(const char* format, ...);
cudaError_t fail(cudaError_t error);  // keeps it for cudaGetLastError
cudaError_t start();                  // fails with no visible card, and in a forked child
cudaError_t check_ordinal(int ordinal);
cudaError_t open_context(const char* call);
int ordinal();  // the calling thread's current device
int card_of(int ordinal);
inline int card() { return card_of(ordinal()); }

// memory.cpp
size_t total_bytes();

// streams.cpp
struct Counters {  // __init__.py reads these
  long kernels, syncs, queries, h2d_bytes, d2h_bytes, mallocs, frees, replays, capture_errors;
};
extern Counters counters;
cudaError_t check_unsafe(const char* call);
// Queues `seconds` of work. `effect` runs at once, or at each replay if the stream is capturing.
cudaError_t enqueue(Lock&, cudaStream_t, double seconds, bool kernel,
                    std::function<void()> effect = {});
cudaError_t wait_for_stream(Lock&, cudaStream_t, const char* call);
void wait_for_card(Lock&);

}  // namespace sim

API double sim_busy_seconds(int card);
API double sim_live_bytes(int card);

#define TRY(expression)                                              \
  do {                                                               \
    if (cudaError_t error_ = (expression)) return sim::fail(error_); \
  } while (0)
// Starts a call about a device, which makes no context.
#define ENTER_DEVICE(device)  \
  sim::Lock lock(sim::mutex); \
  TRY(sim::check_ordinal(device))
// Starts a call about an event, which knows its own context.
#define ENTER_EVENT           \
  sim::Lock lock(sim::mutex); \
  TRY(sim::start())
// Starts a call that needs a context, and so makes one on the thread's current device.
#define ENTER                 \
  sim::Lock lock(sim::mutex); \
  TRY(sim::open_context(__func__))
// Starts a call that CUDA holds to be "potentially unsafe" during a capture.
#define ENTER_UNSAFE \
  ENTER;             \
  TRY(sim::check_unsafe(__func__))
