// Streams are threads, with queues that fill up. CUDA may run a graph's branches at once or one after another, and
// here launches take turns at the two.
#include "double.h"
#include <condition_variable>
#include <deque>
#include <fcntl.h>
#include <set>
#include <sys/mman.h>
#include <unistd.h>

// For each stream in a capture, how much of its work is known to come earlier.
using Clock = std::map<Stream*, int>;

struct Node {
  Stream* branch;
  Clock after;
  Work work;
};

struct Graph {
  std::vector<Node> nodes;
  Clock recorded;
  int launches = 0;
};

struct Stream {
  int gpu;
  std::mutex lock;
  std::condition_variable wake;
  std::deque<Work> queue;
  std::atomic<int> pending{0};
  bool destroyed = false;
  Graph* capture = nullptr;
  Clock seen;

  void push(Work work) {
    wait_until([&] { return pending < 1024; });
    std::lock_guard guard(lock);
    pending++;
    queue.push_back(std::move(work));
    wake.notify_one();
  }

  void run() {
    for (std::unique_lock guard(lock);;) {
      wake.wait(guard, [&] { return destroyed || !queue.empty(); });
      if (queue.empty()) return;
      guard.unlock();
      queue_front()();
      pending--;
      guard.lock();
    }
  }

  Work queue_front() {
    std::lock_guard guard(lock);
    Work work = std::move(queue.front());
    queue.pop_front();
    return work;
  }
};

struct Marks {
  std::atomic<uint64_t> recorded, passed;
  double milliseconds;
};

struct Event {
  int gpu;
  unsigned flags;
  int fd;
  Marks* marks;
  bool destroyed = false;
  Graph* capture = nullptr;
  Clock seen;
};

struct EventHandle {
  int pid, fd;
  char unused[56];
};

enum { NO_TIMING = 2, INTERPROCESS = 4 };

static std::mutex& streams_lock = *new std::mutex;
static std::vector<Stream*>& streams = *new std::vector<Stream*>;
static thread_local std::set<Graph*>& capturing = *new std::set<Graph*>;

void wait_until(const std::function<bool()>& done) {
  // Beside a busy thread each yield takes a time slice, which would make a kernel's deadline late.
  const auto sleeps_from = std::chrono::steady_clock::now() + std::chrono::milliseconds(10);
  for (int polls = 0; !done(); polls++) polls < 200 && std::chrono::steady_clock::now() < sleeps_from ? sched_yield() : usleep(200);
}

int gpu_of(Stream* stream) { return stream->gpu; }

bool is_capturing(Stream* stream) { return stream->capture; }

int enqueue_anywhere(Stream* stream, Work work) {
  REQUIRE(stream && !stream->destroyed, INVALID_HANDLE);
  if (!stream->capture) return stream->push(std::move(work)), OK;
  stream->capture->nodes.push_back({stream, stream->seen, std::move(work)});
  stream->capture->recorded[stream] = ++stream->seen[stream];
  return OK;
}

int enqueue(Stream* stream, Work work) {
  REQUIRE(stream && stream->gpu == current_gpu(), INVALID_HANDLE);
  return enqueue_anywhere(stream, std::move(work));
}

void finish_all_streams() {
  INSIST(capturing.empty());
  std::lock_guard no_launches(launch_lock);
  const auto all = (std::lock_guard(streams_lock), std::vector(streams));
  for (Stream* stream : all) wait_until([&] { return stream->pending == 0; });
}

API int cudaStreamCreateWithFlags(Stream** out, unsigned) {
  REQUIRE(current_gpu() >= 0, INVALID_CONTEXT);
  std::lock_guard guard(streams_lock);
  streams.push_back(*out = new Stream{current_gpu()});
  std::thread(&Stream::run, *out).detach();
  return OK;
}

API int cudaStreamDestroy(Stream* stream) {
  REQUIRE(!stream->destroyed && !stream->capture, INVALID_HANDLE);
  std::lock_guard guard(stream->lock);
  stream->destroyed = true;
  return stream->wake.notify_one(), OK;
}

API int cudaStreamQuery(Stream* stream) {
  REQUIRE(!stream->destroyed, INVALID_HANDLE);
  REQUIRE(!stream->capture, NOT_IN_CAPTURE);
  return stream->pending ? NOT_READY : OK;
}

static Event* new_event(unsigned flags, int fd) {
  void* marks = fd < 0 ? new Marks{} : mmap(nullptr, sizeof(Marks), PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0);
  return new Event{current_gpu(), flags, fd, (Marks*)marks};
}

API int cudaEventCreateWithFlags(Event** out, unsigned flags) {
  REQUIRE(current_gpu() >= 0 && (!(flags & INTERPROCESS) || flags & NO_TIMING), INVALID_VALUE);
  const int fd = flags & INTERPROCESS ? memfd_create("double", MFD_CLOEXEC) : -1;
  INSIST(fd < 0 || ftruncate(fd, sizeof(Marks)) == 0);
  return *out = new_event(flags, fd), OK;
}

API int cudaEventDestroy(Event* event) {
  REQUIRE(!event->destroyed, INVALID_HANDLE);
  return event->destroyed = true, close(event->fd), OK;
}

API int cudaEventRecord(Event* event, Stream* stream) {
  REQUIRE(!event->destroyed && event->gpu == stream->gpu && stream->gpu == current_gpu(), INVALID_HANDLE);
  event->capture = stream->capture;
  event->seen = stream->seen;
  if (stream->capture) return OK;
  return enqueue(stream, [marks = event->marks, mark = ++event->marks->recorded] {
    marks->milliseconds = std::chrono::steady_clock::now().time_since_epoch().count() / 1e6;
    for (uint64_t old = marks->passed; old < mark && !marks->passed.compare_exchange_weak(old, mark);) {}
  });
}

API int cudaEventQuery(Event* event) {
  REQUIRE(!event->destroyed && !event->capture, INVALID_HANDLE);
  return event->marks->passed >= event->marks->recorded ? OK : NOT_READY;
}

API int cudaEventSynchronize(Event* event) {
  wait_until([&] { return cudaEventQuery(event) != NOT_READY; });
  return cudaEventQuery(event);
}

API int cudaEventElapsedTime(float* milliseconds, Event* start, Event* end) {
  REQUIRE(start->gpu == end->gpu && !((start->flags | end->flags) & NO_TIMING), INVALID_HANDLE);
  REQUIRE(cudaEventQuery(start) == OK && cudaEventQuery(end) == OK, NOT_READY);
  return *milliseconds = end->marks->milliseconds - start->marks->milliseconds, OK;
}

// The event may be another GPU's.
API int cudaStreamWaitEvent(Stream* stream, Event* event, unsigned) {
  REQUIRE(!event->destroyed && stream->gpu == current_gpu(), INVALID_HANDLE);
  REQUIRE(!stream->capture || stream->capture == event->capture, ISOLATION);
  if (!event->capture) {
    return enqueue(stream, [marks = event->marks, mark = event->marks->recorded.load()] {
      wait_until([&] { return marks->passed >= mark; });
    });
  }
  REQUIRE(capturing.count(event->capture), INVALID_VALUE);
  stream->capture = event->capture;
  stream->capture->recorded[stream] += 0;
  for (auto [other, count] : event->seen) stream->seen[other] = std::max(stream->seen[other], count);
  return OK;
}

API int cudaIpcGetEventHandle(EventHandle* handle, Event* event) {
  REQUIRE(event->flags & INTERPROCESS, INVALID_VALUE);
  return *handle = {getpid(), event->fd}, OK;
}

API int cudaIpcOpenEventHandle(Event** out, EventHandle handle) {
  REQUIRE(handle.pid != getpid() && current_gpu() >= 0, INVALID_CONTEXT);
  const int fd = open(("/proc/" + std::to_string(handle.pid) + "/fd/" + std::to_string(handle.fd)).c_str(), O_RDWR);
  REQUIRE(fd >= 0, INVALID_HANDLE);
  return *out = new_event(NO_TIMING, fd), OK;
}

struct MemoryOp {
  unsigned operation;
  char* address;
  uint64_t value;
  unsigned flags;
  char unused[20];
};

API int cuStreamBatchMemOp_v2(Stream* stream, unsigned count, MemoryOp* list, unsigned) {
  enum { WRITE_32 = 2, WAIT_64 = 4 };
  REQUIRE(count > 0 && count < 256, INVALID_VALUE);
  const std::vector<MemoryOp> operations(list, list + count);
  for (const auto& [operation, address, value, flags, unused] : operations) {
    REQUIRE((operation == WRITE_32 || operation == WAIT_64) && flags == 0, INVALID_VALUE);
    REQUIRE(is_reachable(current_gpu(), address, 8) && uintptr_t(address) % 8 == 0, INVALID_VALUE);
  }
  return enqueue(stream, [=] {
    for (const MemoryOp& op : operations) {
      if (op.operation == WRITE_32) *(std::atomic<uint32_t>*)op.address = op.value;
      else wait_until([&] { return int64_t(*(std::atomic<uint64_t>*)op.address - op.value) >= 0; });
    }
  });
}

API int cudaStreamIsCapturing(Stream* stream, int* status) { return *status = is_capturing(stream), OK; }

API int cudaStreamBeginCapture(Stream* stream, int) {
  REQUIRE(stream->gpu == current_gpu() && !stream->capture, INVALID_VALUE);
  capturing.insert(stream->capture = new Graph{{}, {{stream, 0}}});
  return OK;
}

API int cudaStreamEndCapture(Stream* origin, Graph** out) {
  Graph* graph = origin->capture;
  REQUIRE(graph, INVALID_VALUE);
  Clock seen = origin->seen;
  bool is_joined = true;
  for (auto [stream, count] : graph->recorded) {
    is_joined &= seen[stream] == count;
    stream->capture = nullptr;
    stream->seen.clear();
  }
  capturing.erase(graph);
  REQUIRE(is_joined, UNJOINED);
  return *out = graph, OK;
}

API int cuGraphCreate(Graph** out, unsigned) { return *out = new Graph{{{nullptr}}, {{nullptr, 1}}}, OK; }
Work& only_work_of(Graph* graph) { return graph->nodes.at(0).work; }

API int cudaGraphInstantiateWithFlags(Graph** out, Graph* graph, unsigned long long) { return *out = new Graph(*graph), OK; }
API int cudaGraphUpload(Graph*, Stream* stream) { return enqueue(stream, [] {}); }
API int cudaGraphDestroy(Graph* graph) { return delete graph, OK; }
API int cudaGraphExecDestroy(Graph* graph) { return delete graph, OK; }

static void run_branches(const Graph& graph) {
  std::map<Stream*, std::atomic<int>> done;
  for (auto [branch, count] : graph.recorded) done[branch] = 0;
  std::vector<std::thread> threads;
  for (auto& entry : done) {
    threads.emplace_back([&, own = entry.first] {
      for (const Node& node : graph.nodes) {
        if (node.branch != own) continue;
        for (auto earlier : node.after) wait_until([&] { return earlier.second == 0 || done.at(earlier.first) >= earlier.second; });
        node.work();
        done.at(own)++;
      }
    });
  }
  for (std::thread& thread : threads) thread.join();
}

API int cudaGraphLaunch(Graph* graph, Stream* stream) {
  graph->launches++;
  return enqueue(stream, [copy = *graph] {
    if (copy.launches % 2) return run_branches(copy);
    for (const Node& node : copy.nodes) node.work();
  });
}
