// The virtual queue: streams, events, waits and graph capture.
// Nothing runs behind the host's back. A stream is the time at which its last work will end.
#include <time.h>

#include <algorithm>
#include <deque>
#include <list>
#include <map>
#include <memory>
#include <set>
#include <thread>
#include <utility>
#include <vector>

#include "sim.h"

// CUDA's headers leave these types opaque, so they are ours to define.
struct CUgraph_st {
  double seconds = 0;
  size_t nodes = 0;
  std::vector<std::function<void()>> effects;
};
struct CUgraphExec_st : CUgraph_st {};

struct Capture {
  unsigned long long id;
  cudaStream_t origin;
  cudaStreamCaptureMode mode;
  std::thread::id thread = std::this_thread::get_id();
  CUgraph_st* graph = new CUgraph_st;
  bool invalid = false, ended = false;
};

struct CUstream_st {
  int card;
  bool blocking;  // whether it takes turns with the legacy default stream
  int priority = 0;
  double end = 0;
  std::deque<double> pending;  // when each launch ends
  std::shared_ptr<Capture> capture;
};

struct CUevent_st {
  int card;
  bool timed, recorded = false;
  double at = 0;
  std::shared_ptr<Capture> capture;  // if it was last recorded in one
};

namespace sim {

constexpr size_t QUEUE_DEPTH = 1024;  // a launch beyond this waits for room

struct Card {
  CUstream_st legacy;
  std::set<cudaStream_t> streams, blocking;
  std::map<double, double> busy;  // disjoint spans in which some kernel runs
  double busy_before = 0;         // the spans that have been dropped
};

Counters counters;
static auto& captures = *new std::list<std::shared_ptr<Capture>>;
static thread_local cudaStreamCaptureMode thread_mode = cudaStreamCaptureModeGlobal;
static Card* const cards = [] {
  Card* all = new Card[CARDS]{};
  for (int index = 0; index < CARDS; index++) all[index].legacy.card = index;
  return all;
}();

static double now() {
  timespec t;
  clock_gettime(CLOCK_MONOTONIC, &t);
  return t.tv_sec + t.tv_nsec / 1e9;
}

static void sleep_until(Lock& lock, double moment) {
  if (moment <= now()) return;
  timespec t{(time_t)moment, (long)((moment - (time_t)moment) * 1e9)};
  lock.unlock();
  while (now() < moment) clock_nanosleep(CLOCK_MONOTONIC, TIMER_ABSTIME, &t, nullptr);
  lock.lock();
}

// The special handles (0, legacy, per thread) all mean the current device's default stream.
static cudaStream_t resolve(cudaStream_t stream) {
  return (size_t)stream > 2 ? stream : &cards[card()].legacy;
}
static bool is_legacy(cudaStream_t stream) { return stream == &cards[stream->card].legacy; }

// When all that the stream's next work has to follow will have ended.
static double horizon(cudaStream_t stream) {
  Card& its = cards[stream->card];
  double end = std::max(stream->end, stream->blocking ? its.legacy.end : 0);
  if (is_legacy(stream))
    for (cudaStream_t other : its.blocking) end = std::max(end, other->end);
  return end;
}

static void add_busy(Card& its, double from, double to) {
  auto& spans = its.busy;
  double t = now();
  while (!spans.empty() && spans.begin()->second < t) {
    its.busy_before += spans.begin()->second - spans.begin()->first;
    spans.erase(spans.begin());
  }
  auto span = spans.upper_bound(from);
  if (span != spans.begin() && std::prev(span)->second >= from) --span;
  for (; span != spans.end() && span->first <= to; span = spans.erase(span)) {
    from = std::min(from, span->first);
    to = std::max(to, span->second);
  }
  spans[from] = to;
}

static cudaError_t invalidate(Capture& capture, cudaError_t error, const char* call) {
  capture.invalid = true;
  counters.capture_errors++;
  trace("%s broke capture %llu with error %d", call, capture.id, error);
  return error;
}

// The rules that cudaThreadExchangeStreamCaptureMode documents.
cudaError_t check_unsafe(const char* call) {
  cudaError_t error = cudaSuccess;
  if (thread_mode == cudaStreamCaptureModeRelaxed) return error;
  for (auto& capture : captures) {
    bool own = capture->thread == std::this_thread::get_id();
    bool both_global = capture->mode == cudaStreamCaptureModeGlobal && thread_mode == capture->mode;
    if (own ? capture->mode != cudaStreamCaptureModeRelaxed : both_global)
      error = invalidate(*capture, cudaErrorStreamCaptureUnsupported, call);
  }
  return error;
}

// The legacy stream takes in every blocking stream, so it is unusable while one of those captures.
static Capture* implicit_capture(cudaStream_t stream) {
  if (is_legacy(stream))
    for (cudaStream_t other : cards[stream->card].blocking)
      if (other->capture) return other->capture.get();
  return nullptr;
}

static cudaError_t check_implicit(cudaStream_t stream, const char* call) {
  Capture* capture = implicit_capture(stream);
  return capture ? invalidate(*capture, cudaErrorStreamCaptureImplicit, call) : cudaSuccess;
}

// To query or wait for what is being captured is an error in every mode.
static cudaError_t check_observable(cudaStream_t stream, const char* call) {
  if (stream->capture) return invalidate(*stream->capture, cudaErrorStreamCaptureUnsupported, call);
  if (cudaError_t error = check_implicit(stream, call)) return error;
  return check_unsafe(call);
}

static cudaError_t check_observable(cudaEvent_t event, const char* call) {
  if (!event->capture) return check_unsafe(call);
  return event->capture->ended ? cudaErrorCapturedEvent
                               : invalidate(*event->capture, cudaErrorCapturedEvent, call);
}

cudaError_t enqueue(Lock& lock, cudaStream_t handle, double seconds, bool kernel,
                    std::function<void()> effect) {
  cudaStream_t stream = resolve(handle);
  TRY(check_implicit(stream, "a launch"));
  if (auto& capture = stream->capture) {
    if (capture->invalid) return fail(cudaErrorStreamCaptureInvalidated);
    capture->graph->seconds += seconds;
    capture->graph->nodes++;
    if (effect) capture->graph->effects.push_back(effect);
    return cudaSuccess;
  }
  double start = std::max(now(), horizon(stream));
  stream->end = start + seconds;
  if (kernel) {
    counters.kernels++;
    add_busy(cards[stream->card], start, stream->end);
  }
  auto& pending = stream->pending;
  for (double t = now(); !pending.empty() && pending.front() <= t;) pending.pop_front();
  pending.push_back(stream->end);
  if (effect) {
    lock.unlock();
    effect();
    lock.lock();
  }
  if (pending.size() > QUEUE_DEPTH) sleep_until(lock, pending[pending.size() - 1 - QUEUE_DEPTH]);
  return cudaSuccess;
}

cudaError_t wait_for_stream(Lock& lock, cudaStream_t handle, const char* call) {
  TRY(check_observable(resolve(handle), call));
  counters.syncs++;
  sleep_until(lock, horizon(resolve(handle)));
  return cudaSuccess;
}

void wait_for_card(Lock& lock) {
  double end = cards[card()].legacy.end;
  for (cudaStream_t stream : cards[card()].streams) end = std::max(end, stream->end);
  counters.syncs++;
  sleep_until(lock, end);
}

}  // namespace sim
using namespace sim;

API double sim_busy_seconds(int index) {
  Lock lock(mutex);
  double t = now(), seconds = cards[index].busy_before;
  for (auto [from, to] : cards[index].busy) seconds += std::max(0.0, std::min(to, t) - from);
  return seconds;
}

API const Counters* sim_counters() { return &counters; }

// Streams

API cudaError_t cudaDeviceGetStreamPriorityRange(int* least, int* greatest) {
  ENTER;
  *least = 0;
  *greatest = -5;
  return cudaSuccess;
}

API cudaError_t cudaStreamCreateWithPriority(cudaStream_t* stream, unsigned flags, int priority) {
  ENTER;
  *stream = new CUstream_st{card(), !(flags & cudaStreamNonBlocking), priority};
  cards[card()].streams.insert(*stream);
  if ((*stream)->blocking) cards[card()].blocking.insert(*stream);
  return cudaSuccess;
}

API cudaError_t cudaStreamCreateWithFlags(cudaStream_t* s, unsigned flags) {
  return cudaStreamCreateWithPriority(s, flags, 0);
}
API cudaError_t cudaStreamCreate(cudaStream_t* stream) {
  return cudaStreamCreateWithFlags(stream, 0);
}
API cudaError_t cudaStreamDestroy(cudaStream_t) {
  return cudaSuccess;
}  // its work still has to end

API cudaError_t cudaStreamGetPriority(cudaStream_t stream, int* priority) {
  ENTER;
  *priority = resolve(stream)->priority;
  return cudaSuccess;
}

API cudaError_t cudaStreamQuery(cudaStream_t stream) {
  ENTER;
  TRY(check_observable(resolve(stream), __func__));
  counters.queries++;
  return horizon(resolve(stream)) <= now() ? cudaSuccess : cudaErrorNotReady;
}

API cudaError_t cudaStreamSynchronize(cudaStream_t stream) {
  ENTER;
  return wait_for_stream(lock, stream, __func__);
}

API cudaError_t cudaDeviceSynchronize() {
  ENTER;
  for (auto& capture : captures)
    if (capture->origin->card == card())
      TRY(invalidate(*capture, cudaErrorStreamCaptureUnsupported, __func__));
  wait_for_card(lock);
  return cudaSuccess;
}

// Waiting for a captured event draws the stream into the capture.
API cudaError_t cudaStreamWaitEvent(cudaStream_t handle, cudaEvent_t event, unsigned flags) {
  ENTER;
  cudaStream_t stream = resolve(handle);
  if (event->capture && !event->capture->ended) {
    if (is_legacy(stream))
      TRY(invalidate(*event->capture, cudaErrorStreamCaptureImplicit, __func__));
    if (stream->capture && stream->capture != event->capture)
      TRY(invalidate(*stream->capture, cudaErrorStreamCaptureMerge, __func__));
    stream->capture = event->capture;
  } else if (!stream->capture) {
    stream->end = std::max(stream->end, event->at);
  } else if (event->recorded && !(flags & cudaEventWaitExternal)) {
    TRY(invalidate(*stream->capture, cudaErrorStreamCaptureIsolation, __func__));
  }
  return cudaSuccess;
}

// Events

API cudaError_t cudaEventCreateWithFlags(cudaEvent_t* event, unsigned flags) {
  ENTER;
  *event = new CUevent_st{card(), !(flags & cudaEventDisableTiming)};
  return cudaSuccess;
}

API cudaError_t cudaEventCreate(cudaEvent_t* event) { return cudaEventCreateWithFlags(event, 0); }

API cudaError_t cudaEventDestroy(cudaEvent_t event) {
  ENTER_EVENT;
  delete event;
  return cudaSuccess;
}

API cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t handle) {
  ENTER;
  cudaStream_t stream = resolve(handle);
  if (event->card != stream->card) return fail(cudaErrorInvalidResourceHandle);
  TRY(check_implicit(stream, __func__));
  event->recorded = true;
  event->capture = stream->capture;
  event->at = std::max(now(), horizon(stream));
  return cudaSuccess;
}

API cudaError_t cudaEventRecordWithFlags(cudaEvent_t e, cudaStream_t s, unsigned) {
  return cudaEventRecord(e, s);
}

API cudaError_t cudaEventQuery(cudaEvent_t event) {
  ENTER_EVENT;
  TRY(check_observable(event, __func__));
  counters.queries++;
  return event->at <= now() ? cudaSuccess : cudaErrorNotReady;
}

API cudaError_t cudaEventSynchronize(cudaEvent_t event) {
  ENTER_EVENT;
  TRY(check_observable(event, __func__));
  counters.syncs++;
  sleep_until(lock, event->at);
  return cudaSuccess;
}

API cudaError_t cudaEventElapsedTime(float* milliseconds, cudaEvent_t first, cudaEvent_t last) {
  ENTER_EVENT;
  for (cudaEvent_t event : {first, last}) {
    TRY(check_observable(event, __func__));
    if (!event->timed || !event->recorded || event->card != first->card)
      return fail(cudaErrorInvalidResourceHandle);
  }
  if (std::max(first->at, last->at) > now()) return cudaErrorNotReady;
  *milliseconds = (last->at - first->at) * 1e3;
  return cudaSuccess;
}

// Capture and graphs

API cudaError_t cudaThreadExchangeStreamCaptureMode(cudaStreamCaptureMode* mode) {
  std::swap(*mode, thread_mode);
  return cudaSuccess;
}

API CUresult cuThreadExchangeStreamCaptureMode(CUstreamCaptureMode* mode) {
  return (CUresult)cudaThreadExchangeStreamCaptureMode((cudaStreamCaptureMode*)mode);
}

API cudaError_t cudaStreamBeginCapture(cudaStream_t handle, cudaStreamCaptureMode mode) {
  static unsigned long long ids;
  ENTER;
  cudaStream_t stream = resolve(handle);
  if (is_legacy(stream)) return fail(cudaErrorStreamCaptureUnsupported);
  if (stream->capture) return fail(cudaErrorIllegalState);
  captures.push_back(stream->capture = std::make_shared<Capture>(++ids, stream, mode));
  return cudaSuccess;
}

API cudaError_t cudaStreamEndCapture(cudaStream_t handle, cudaGraph_t* graph) {
  ENTER;
  std::shared_ptr<Capture> capture = resolve(handle)->capture;
  if (!capture) return fail(cudaErrorIllegalState);
  if (capture->origin != handle) return fail(cudaErrorStreamCaptureUnmatched);
  if (capture->mode != cudaStreamCaptureModeRelaxed &&
      capture->thread != std::this_thread::get_id())
    return fail(cudaErrorStreamCaptureWrongThread);
  for (int index = 0; index < CARDS; index++)
    for (cudaStream_t stream : cards[index].streams)
      if (stream->capture == capture) stream->capture = nullptr;
  captures.remove(capture);
  capture->ended = true;
  if (capture->invalid) delete std::exchange(capture->graph, nullptr);
  *graph = capture->graph;
  return capture->invalid ? fail(cudaErrorStreamCaptureInvalidated) : cudaSuccess;
}

API cudaError_t cudaStreamGetCaptureInfo(cudaStream_t handle, cudaStreamCaptureStatus* status,
                                         unsigned long long* id, cudaGraph_t* graph,
                                         const cudaGraphNode_t** nodes,
                                         const cudaGraphEdgeData** edges, size_t* count) {
  ENTER;
  // To ask is an error too, but the one that leaves the capture whole.
  if (implicit_capture(resolve(handle))) return fail(cudaErrorStreamCaptureImplicit);
  Capture* capture = resolve(handle)->capture.get();
  *status = capture ? cudaStreamCaptureStatusActive : cudaStreamCaptureStatusNone;
  if (capture && capture->invalid) *status = cudaStreamCaptureStatusInvalidated;
  if (capture && id) *id = capture->id;
  if (capture && graph) *graph = capture->graph;
  if (nodes) *nodes = nullptr;
  if (edges) *edges = nullptr;
  if (count) *count = 0;
  return cudaSuccess;
}

API cudaError_t cudaStreamIsCapturing(cudaStream_t stream, cudaStreamCaptureStatus* status) {
  return cudaStreamGetCaptureInfo(stream, status, nullptr, nullptr, nullptr, nullptr, nullptr);
}

// Unlike the runtime, the driver binds no context to the thread, and keeps no last error.
API CUresult cuStreamIsCapturing(CUstream stream, CUstreamCaptureStatus* status) {
  CUcontext context;
  cuCtxGetCurrent(&context);
  if (!stream && !context) return CUDA_ERROR_INVALID_CONTEXT;
  cudaError_t last = cudaPeekAtLastError();
  cudaError_t error = cudaStreamIsCapturing(stream, (cudaStreamCaptureStatus*)status);
  fail(last);
  return (CUresult)error;
}

API cudaError_t cudaGraphGetNodes(cudaGraph_t graph, cudaGraphNode_t* nodes, size_t* count) {
  *count = nodes ? 0 : graph->nodes;
  return cudaSuccess;
}

API cudaError_t cudaGraphInstantiateWithFlags(cudaGraphExec_t* runnable, cudaGraph_t graph,
                                              unsigned long long) {
  *runnable = new CUgraphExec_st{*graph};
  return cudaSuccess;
}

API cudaError_t cudaGraphLaunch(cudaGraphExec_t graph, cudaStream_t stream) {
  ENTER;
  counters.replays++;
  return enqueue(lock, stream, graph->seconds, true, [effects = graph->effects] {
    for (auto& effect : effects) effect();
  });
}

API cudaError_t cudaGraphDestroy(cudaGraph_t graph) {
  delete graph;
  return cudaSuccess;
}
API cudaError_t cudaGraphExecDestroy(cudaGraphExec_t graph) {
  delete graph;
  return cudaSuccess;
}
