// A machine with several GPUs, for tests: libcudart, libcuda, NVRTC and NCCL in one library that runs on the CPU.
// It refuses what CUDA's manual forbids, also where real drivers let it pass, and says why on standard error.
//
// DOUBLE_GPUS (4) is the number of GPUs, DOUBLE_NO_PEERS lists pairs such as "0-2" that cannot reach each other, and
// DOUBLE_MEMORY_MIB limits each process's memory. Copies over DOUBLE_HUNG_LINK, such as "2-3", never finish, and those
// over DOUBLE_DEAD_LINK deliver zeros. With DOUBLE_WRONG_SUMS=1, NCCL leaves a rank out of each reduction's last element.
// The first copy over DOUBLE_STALLED_LINK takes 4 s. DOUBLE_DRIVER is the newest CUDA that the driver runs, such as 12040.
// Each of NCCL's launches takes DOUBLE_NCCL_MS longer, and its destroys DOUBLE_DESTROY_MS.
// DOUBLE_BAD_KERNEL, such as "push wrong 100", makes a kernel on GPU 1 go
// bad after so many launches: it is "wrong" in one element, "lost" to its peers, "slow", or "stuck" for good.
// DOUBLE_NCCL is NCCL's version, such as 22203, whose rules it then keeps. CUDA_VISIBLE_DEVICES works as usual.
#pragma once
#include <atomic>
#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <string>
#include <thread>
#include <utility>
#include <vector>

#define API extern "C" __attribute__((visibility("default")))

enum Status {
  OK = 0,
  INVALID_VALUE = 1,
  NO_MEMORY = 2,
  NO_DEVICE = 100,
  INVALID_DEVICE = 101,
  INVALID_CONTEXT = 201,
  NO_PEER_ACCESS = 217,
  INVALID_HANDLE = 400,
  NOT_READY = 600,
  ILLEGAL_ADDRESS = 700,
  ALREADY_ENABLED = 704,
  ALREADY_REGISTERED = 712,
  NOT_IN_CAPTURE = 900,
  UNJOINED = 904,
  ISOLATION = 905,
};

#define REQUIRE(condition, status) \
  if (!(condition)) return fprintf(stderr, "double: %s needs %s\n", __func__, #condition), (status)

// For a breach that a real GPU would answer with corruption or a hang.
#define INSIST(condition) \
  if (!(condition)) fprintf(stderr, "double: %s needs %s\n", __func__, #condition), _Exit(99)

using Work = std::function<void()>;
struct Stream;
struct Graph;

inline int setting(const char* name, int otherwise) { return getenv(name) ? atoi(getenv(name)) : otherwise; }

// GPUs go by their numbers on the whole machine here, whichever of them a process sees.
int current_gpu();
bool may_reach(int gpu, int peer);
bool goes_through_host(int gpu, int peer);
// Gives the current GPU access to a peer, if they are linked.
bool enable_lazily(int peer);
int ordinal_of(int gpu);
int gpu_of(Stream* stream);
bool is_capturing(Stream* stream);
// Of a graph that is built of one node, and not captured.
Work& only_work_of(Graph* graph);
// -1 unless the address is in GPU memory.
int gpu_holding(const void* address);
// Whether a GPU's work may use these bytes: its own, a peer's that it was given access to, or pinned ones.
bool is_reachable(int gpu, const void* address, size_t bytes);
bool is_stale(const void* address);

// The stream must be one of the current GPU's.
int enqueue(Stream* stream, Work work);
// The same, for a library that sets the GPU by itself.
int enqueue_anywhere(Stream* stream, Work work);
// As CUDA's frees do, it keeps every thread from launching a kernel while it waits.
void finish_all_streams();
inline std::mutex& launch_lock = *new std::mutex;
API int cudaMalloc(void** out, size_t bytes);
API int cudaFree(void* address);
void wait_until(const std::function<bool()>& done);
