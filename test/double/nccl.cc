// NCCL over a shared file. A send finishes only once it has been received, a call waits without end for its peers,
// and nothing is compared, so whatever could hang or go wrong with the real one does here.
#include "double.h"
#include <algorithm>
#include <fcntl.h>
#include <filesystem>
#include <sys/mman.h>
#include <unistd.h>

namespace {

enum { UNHANDLED_CUDA_ERROR = 1, INTERNAL_ERROR = 3, INVALID_ARGUMENT = 4, INVALID_USAGE = 5, IN_PROGRESS = 7, MAX_RANKS = 8, CHUNK = 65536 };
enum { SUM, PROD, MAX, MIN, AVG };
constexpr int SIZES[] = {1, 1, 4, 4, 8, 8, 2, 4, 8, 2};

struct Id {
  char path[128];
};

struct Config {
  size_t size;
  unsigned magic, version;
  int blocking;
};

struct Shared {
  std::atomic<int> joined, left, connected, registered;
  char heir[128];
  struct {
    int pid;
    size_t place, windows[2];
    int version;
  } ranks[MAX_RANKS];
  struct {
    std::atomic<size_t> bytes;
    char data[CHUNK];
  } boxes[MAX_RANKS][MAX_RANKS];
};

// Before 2.27, the job of a non-blocking call is kept by the thread that made it, which has room for one.
struct Slot {
  std::atomic<bool> is_taken{false};
  std::atomic<int> running{0};
};

struct Comm {
  Shared* shared;
  int rank, size, gpu;
  bool blocks;
  bool has_connected = false, is_split = false;
  // For a communicator that is being split: the new one, and where the caller looks for it.
  Comm* heir = nullptr;
  Comm** heir_slot = nullptr;
  Config heir_config;
  std::atomic<bool> aborted{false}, is_busy{false}, revoked{false}, is_connecting{false};
  Slot* slot = nullptr;
  bool is_running = false;
  int registrations = 0;
  struct Window {
    int number;
    size_t bytes;
  };
  std::map<const char*, Window> windows;
  // Each piece of enqueued or captured work holds it.
  std::shared_ptr<int> in_use = std::make_shared<int>();
};

struct Message {
  int from, to;
  char* data;
  size_t bytes;
};

struct Call {
  Comm* comm;
  Stream* stream;
  // Gives the messages, and what to do once they have all gone through.
  std::function<Work(std::vector<Message>& sent, std::vector<Message>& received)> plan;
  bool is_collective;
};

thread_local int depth;
thread_local std::vector<Call> grouped;
thread_local std::vector<Comm*> joining;
thread_local Slot own_slot;

int version() { return setting("DOUBLE_NCCL", 23203); }

void start_job(Comm* comm) {
  if (version() >= 22700) return;
  comm->slot = &own_slot, own_slot.is_taken = true;
  own_slot.running += !std::exchange(comm->is_running, true);
}

void end_job(Comm* comm) {
  if (std::exchange(comm->is_running, false)) comm->slot->running--;
}

// From 2.19 a communicator knows its job, and most calls on it empty the slot. Polling does only from 2.26.
void ready(Comm* comm) {
  if (version() >= 21900 && comm->slot) std::exchange(comm->slot, nullptr)->is_taken = false;
}

// In 2.18 the start of a group empties the thread's slot, or is refused. Before 2.18.3 only an explicit one does.
int enter_group(bool is_explicit) {
  if (version() >= 21900 || (!is_explicit && version() < 21803)) return OK;
  if (own_slot.running > 0) return INVALID_USAGE;
  return own_slot.is_taken = false, OK;
}

void move(Comm* comm, std::vector<Message>& sent, std::vector<Message>& received) {
  wait_until([&] {
    bool is_done = true;
    for (auto* messages : {&sent, &received}) {
      bool is_blocked[MAX_RANKS] = {};
      for (auto& [from, to, data, bytes] : *messages) {
        auto& box = comm->shared->boxes[from][to];
        bool& blocked = is_blocked[messages == &sent ? to : from];
        if (!blocked && bytes > 0 && (box.bytes == 0) == (messages == &sent)) {
          const size_t piece = std::min<size_t>(bytes, CHUNK);
          messages == &sent ? memcpy(box.data, data, piece) : memcpy(data, box.data, piece);
          box.bytes = messages == &sent ? piece : 0;
          data += piece, bytes -= piece;
        }
        blocked |= bytes > 0;
        is_done &= bytes == 0 && (messages != &sent || box.bytes == 0);
      }
    }
    return is_done || comm->aborted;
  });
}

// A group's sends and receives on one stream go together. Its collectives go one after another.
void run(const std::vector<Call>& calls) {
  std::vector<Message> sent, received;
  for (const Call& call : calls) {
    std::vector<Message> own_sent, own_received;
    const Work finish = call.is_collective ? call.plan(own_sent, own_received) : call.plan(sent, received);
    move(call.comm, own_sent, own_received);
    if (finish && !call.comm->aborted) finish();
  }
  move(calls[0].comm, sent, received);
}

char last_warning[128];

int finish_joining(Comm* comm) {
  const auto& ranks = comm->shared->ranks;
  for (int r = 0; r < comm->size; r++) {
    if (ranks[r].version != version()) {
      sprintf(last_warning, "Mismatched NCCL version detected : rank %d version %d rank %d version %d", r, ranks[r].version, comm->rank, version());
      return INVALID_USAGE;
    }
    const bool shares = r != comm->rank && ranks[r].place == ranks[comm->rank].place;
    REQUIRE(!shares || (setting("NCCL_MULTI_RANK_GPU_ENABLE", 0) && version() >= 23000), INVALID_USAGE);
  }
  return OK;
}

int flush() {
  if (depth > 0) return OK;
  // The real one would launch the slot's job again, or overwrite it.
  INSIST(!own_slot.is_taken);
  int status = OK;
  for (Comm* comm : std::exchange(joining, {})) {
    if (!comm->blocks) {
      start_job(comm), status = IN_PROGRESS;
      continue;
    }
    wait_until([&] { return comm->shared->joined == comm->size; });
    status |= finish_joining(comm);
  }
  std::map<std::pair<Comm*, Stream*>, std::vector<Call>> batches;
  for (Call& call : std::exchange(grouped, {})) batches[{call.comm, call.stream}].push_back(call);
  for (auto& [key, calls] : batches) {
    status |= enqueue_anywhere(key.second, [calls = calls, held = key.first->in_use] {
      if (const int delay = setting("DOUBLE_NCCL_MS", 0)) usleep(1000 * delay);
      run(calls);
    });
    if (!key.first->blocks) key.first->is_busy = true, start_job(key.first), status = IN_PROGRESS;
  }
  return status;
}

int add(Call call, std::initializer_list<std::pair<const void*, size_t>> buffers) {
  Comm* comm = call.comm;
  REQUIRE(enter_group(false) == OK, INVALID_USAGE);
  ready(comm);
  REQUIRE(!comm->aborted && !comm->is_busy && gpu_of(call.stream) == comm->gpu, INVALID_USAGE);
  for (auto [address, bytes] : buffers) REQUIRE(bytes == 0 || is_reachable(comm->gpu, address, bytes), INVALID_ARGUMENT);
  // The ranks of a split connect in their first collective, and a blocking call waits for that.
  if (call.is_collective && !std::exchange(comm->has_connected, true)) {
    comm->shared->connected++;
    const bool waits = comm->blocks && comm->is_split;
    comm->is_connecting = true;
    wait_until([&] { return !waits || comm->shared->connected == comm->size || comm->revoked; });
    comm->is_connecting = false;
    if (comm->revoked) return INTERNAL_ERROR;
  }
  // Calls on windows count on every rank's passing one, and nothing here could check that. So all must.
  for (auto [address, bytes] : buffers) {
    const auto holds = [at = address](auto& each) { return at >= each.first && at < each.first + each.second.bytes; };
    INSIST(comm->registrations == 0 || bytes == 0 || std::any_of(comm->windows.begin(), comm->windows.end(), holds));
  }
  return grouped.push_back(call), flush();
}

struct Bfloat16 {
  uint16_t bits;
  Bfloat16(float x) : bits((__builtin_bit_cast(uint32_t, x) + 0x7fff + (__builtin_bit_cast(uint32_t, x) >> 16 & 1)) >> 16) {}
  operator float() const { return __builtin_bit_cast(float, uint32_t(bits) << 16); }
};

// Like the real one, it rounds at every hop, and does not go in rank order.
template <class T> void fold(char* to, const char* all, size_t count, int ranks, int op) {
  const T* inputs = (const T*)all;
  for (size_t i = 0; i < count; i++) {
    T x = inputs[(ranks - 1) * count + i];
    for (int r = ranks - 2; r >= (i + 1 == count && setting("DOUBLE_WRONG_SUMS", 0)); r--) {
      const T y = inputs[r * count + i];
      x = op == PROD ? T(x * y) : op == MAX ? (y > x ? y : x) : op == MIN ? (y < x ? y : x) : T(x + y);
    }
    ((T*)to)[i] = op == AVG ? T(x / T(ranks)) : x;
  }
}

constexpr decltype(&fold<float>) FOLDS[] = {fold<int8_t>,   fold<uint8_t>,  fold<int32_t>, fold<uint32_t>, fold<int64_t>,
                                            fold<uint64_t>, fold<_Float16>, fold<float>,   fold<double>,   fold<Bfloat16>};

// `owner` is the one rank that gets a result, or -1 for all. With `scatters`, each gets that of its own block.
int reduce(const char* from, char* to, size_t count, int type, int op, int owner, bool scatters, Comm* comm, Stream* stream) {
  const size_t bytes = count * SIZES[type];
  const auto gets = [=](int rank) { return owner < 0 || owner == rank; };
  const auto plan = [=](auto& sent, auto& received) -> Work {
    auto all = std::make_shared<std::vector<char>>(bytes * comm->size);
    for (int r = 0; r < comm->size; r++) {
      if (gets(r)) sent.push_back({comm->rank, r, (char*)from + (scatters ? r * bytes : 0), bytes});
      if (gets(comm->rank)) received.push_back({r, comm->rank, all->data() + r * bytes, bytes});
    }
    return [=] { FOLDS[type](to, all->data(), gets(comm->rank) ? count : 0, comm->size, op); };
  };
  return add({comm, stream, plan, true}, {{from, scatters ? bytes * comm->size : bytes}, {to, gets(comm->rank) ? bytes : 0}});
}

}  // namespace

API int ncclGetVersion(int* out) { return *out = version(), OK; }
API const char* ncclGetErrorString(int) { return "the double refused"; }
API const char* ncclGetLastError(Comm*) { return last_warning; }
API int ncclGroupStart() { return enter_group(true) ?: (depth++, OK); }

API int ncclGroupEnd() {
  REQUIRE(depth > 0, INVALID_USAGE);
  return depth--, flush();
}

API int ncclGetUniqueId(Id* id) {
  snprintf(id->path, sizeof id->path, "%s/nccl-XXXXXX", std::filesystem::temp_directory_path().c_str());
  const int fd = mkstemp(id->path);
  INSIST(ftruncate(fd, sizeof(Shared)) == 0);
  return close(fd);
}

static int join(Comm** out, int size, Id id, int rank, Config* config) {
  REQUIRE(current_gpu() >= 0 && size <= MAX_RANKS && config->magic == 0xcafebeef, INVALID_ARGUMENT);
  const int fd = open(id.path, O_RDWR);
  REQUIRE(fd >= 0, INVALID_ARGUMENT);
  auto* shared = (Shared*)mmap(nullptr, sizeof(Shared), PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0);
  close(fd);
  char host[65] = {};
  gethostname(host, 64);
  const std::string place = std::string(getenv("NCCL_HOSTID") ?: host) + " " + std::to_string(current_gpu());
  shared->ranks[rank] = {getpid(), std::hash<std::string>()(place), {}, version()};
  shared->joined++;
  return *out = new Comm{shared, rank, size, current_gpu(), config->blocking != 0}, OK;
}

API int ncclCommInitRankConfig(Comm** out, int size, Id id, int rank, Config* config) {
  REQUIRE(enter_group(false) == OK, INVALID_USAGE);
  if (const int status = join(out, size, id, rank, config)) return status;
  (*out)->is_busy = !config->blocking;
  return joining.push_back(*out), flush();
}

// Only into one part, with the same ranks, and only without blocking.
API int ncclCommSplit(Comm* comm, int color, int key, Comm** out, Config* config) {
  INSIST(!comm->blocks && !comm->is_busy && color == 0 && key == comm->rank);
  REQUIRE(enter_group(false) == OK, INVALID_USAGE);
  ready(comm);
  Id id;
  if (key == 0) ncclGetUniqueId(&id), strcpy(comm->shared->heir + 1, id.path + 1), __atomic_store_n(comm->shared->heir, '/', __ATOMIC_RELEASE);
  *out = nullptr, comm->heir_slot = out, comm->heir_config = *config;
  return joining.push_back(comm), flush();
}

static bool has_split(Comm* comm) {
  if (!comm->heir && __atomic_load_n(comm->shared->heir, __ATOMIC_ACQUIRE)) {
    Id id;
    strcpy(id.path, comm->shared->heir);
    join(&comm->heir, comm->size, id, comm->rank, &comm->heir_config);
    comm->heir->is_split = true;
  }
  if (!comm->heir || comm->heir->shared->joined < comm->size) return false;
  return *std::exchange(comm->heir_slot, nullptr) = comm->heir, true;
}

API int ncclCommGetAsyncError(Comm* comm, int* state) {
  INSIST(!comm->aborted);
  if (comm->heir_slot && !has_split(comm)) return *state = IN_PROGRESS, OK;
  if (comm->shared->joined < comm->size) return *state = IN_PROGRESS, OK;
  if (comm->is_busy.exchange(false)) return *state = IN_PROGRESS, OK;
  end_job(comm);
  if (version() >= 22600) ready(comm);
  return *state = finish_joining(comm), OK;
}

API int ncclCommCount(Comm* comm, int* count) {
  REQUIRE(!comm->aborted && !comm->is_running, INVALID_ARGUMENT);
  return ready(comm), *count = comm->size, OK;
}

API int ncclCommRevoke(Comm* comm, int) { return comm->revoked = true, OK; }

// The real one frees the communicator, so no other thread may be using it.
API int ncclCommAbort(Comm* comm) {
  INSIST(!comm->aborted.exchange(true) && !comm->is_connecting);
  if (version() < 21900) {
    // It stops the calling thread's job, whichever communicator's that is, and no other.
    INSIST(comm->is_running ? comm->slot == &own_slot : own_slot.running == 0);
    own_slot.is_taken = false;
  }
  end_job(comm), ready(comm);
  wait_until([&] { return comm->in_use.use_count() == 1; });
  return comm->shared->left++, OK;
}

API int ncclCommDestroy(Comm* comm) {
  // It would empty the slot of a thread that may be using it.
  INSIST(version() < 21900 || !comm->slot || comm->slot == &own_slot);
  wait_until([&] { return comm->in_use.use_count() == 1; });
  ncclCommAbort(comm);
  const bool is_alone = comm->shared->ranks[(comm->rank + 1) % comm->size].pid == getpid();
  wait_until([&] { return is_alone || comm->shared->left == comm->size; });
  usleep(1000 * setting("DOUBLE_DESTROY_MS", 0));
  return munmap(comm->shared, sizeof(Shared));
}

API int ncclMemAlloc(void** out, size_t bytes) { return cudaMalloc(out, bytes) == OK ? OK : UNHANDLED_CUDA_ERROR; }
API int ncclMemFree(void* address) { return cudaFree(address); }

// It waits for all ranks. Each must have the same windows, or the real one would give the new one different places.
API int ncclCommWindowRegister(Comm* comm, char* address, size_t bytes, char** out, int flags) {
  REQUIRE(version() >= 23007 && flags == 1 && bytes % 4096 == 0 && is_reachable(comm->gpu, address, bytes), INVALID_ARGUMENT);
  const int number = ++comm->registrations;
  size_t others = 0;
  for (const auto& [start, window] : comm->windows) others += std::hash<std::string>()(std::to_string(window.number));
  comm->shared->ranks[comm->rank].windows[number % 2] = others;
  comm->shared->registered++;
  comm->is_connecting = true;
  wait_until([&] { return comm->shared->registered >= number * comm->size || comm->revoked; });
  comm->is_connecting = false;
  if (comm->revoked) return INTERNAL_ERROR;
  for (int r = 0; r < comm->size; r++) INSIST(comm->shared->ranks[r].windows[number % 2] == others);
  return comm->windows[*out = address] = {number, bytes}, OK;
}

API int ncclCommWindowDeregister(Comm* comm, char* window) { return comm->windows.erase(window) ? OK : INVALID_ARGUMENT; }

API int ncclAllReduce(const char* from, char* to, size_t count, int type, int op, Comm* comm, Stream* stream) {
  return reduce(from, to, count, type, op, -1, false, comm, stream);
}

API int ncclReduce(const char* from, char* to, size_t count, int type, int op, int root, Comm* comm, Stream* stream) {
  return reduce(from, to, count, type, op, root, false, comm, stream);
}

API int ncclReduceScatter(const char* from, char* to, size_t count, int type, int op, Comm* comm, Stream* stream) {
  return reduce(from, to, count, type, op, -1, true, comm, stream);
}

API int ncclBroadcast(char* from, char* to, size_t count, int type, int root, Comm* comm, Stream* stream) {
  const size_t bytes = count * SIZES[type];
  const auto plan = [=](auto& sent, auto& received) -> Work {
    for (int r = 0; comm->rank == root && r < comm->size; r++) sent.push_back({root, r, from, bytes});
    return received.push_back({root, comm->rank, to, bytes}), nullptr;
  };
  return add({comm, stream, plan, true}, {{from, comm->rank == root ? bytes : 0}, {to, bytes}});
}

API int ncclAllGather(char* from, char* to, size_t count, int type, Comm* comm, Stream* stream) {
  const size_t bytes = count * SIZES[type];
  const auto plan = [=](auto& sent, auto& received) -> Work {
    for (int r = 0; r < comm->size; r++) {
      sent.push_back({comm->rank, r, from, bytes});
      received.push_back({r, comm->rank, to + r * bytes, bytes});
    }
    return nullptr;
  };
  return add({comm, stream, plan, true}, {{from, bytes}, {to, bytes * comm->size}});
}

API int ncclSend(char* from, size_t count, int type, int peer, Comm* comm, Stream* stream) {
  const Message message = {comm->rank, peer, from, count * SIZES[type]};
  return add({comm, stream, [=](auto& sent, auto&) -> Work { return sent.push_back(message), nullptr; }}, {{from, message.bytes}});
}

API int ncclRecv(char* to, size_t count, int type, int peer, Comm* comm, Stream* stream) {
  const Message message = {peer, comm->rank, to, count * SIZES[type]};
  return add({comm, stream, [=](auto&, auto& received) -> Work { return received.push_back(message), nullptr; }}, {{to, message.bytes}});
}
