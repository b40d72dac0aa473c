// GPU memory is a file for each allocation. Freeing empties the file, so a later use from any process is a crash.
#include "double.h"
#include <fcntl.h>
#include <signal.h>
#include <sys/mman.h>
#include <unistd.h>

namespace {

constexpr size_t HEADER_BYTES = 4096;

struct Header {
  std::atomic<int> importers[64];
};

struct Block {
  enum { OWN, IMPORTED, PINNED, GONE } kind;
  size_t bytes;
  int gpu, fd;
  Header* header;
  // The GPU that an imported block was opened for.
  int opener;
};

struct Handle {
  int pid, fd, gpu;
  size_t bytes;
  char unused[40];
};

std::recursive_mutex& lock = *new std::recursive_mutex;
std::map<const char*, Block>& blocks = *new std::map<const char*, Block>;
std::atomic<size_t> used;

size_t limit() { return size_t(setting("DOUBLE_MEMORY_MIB", 4096)) << 20; }

std::pair<const char*, Block*> find(const void* address) {
  std::lock_guard guard(lock);
  auto after = blocks.upper_bound((const char*)address);
  if (after == blocks.begin()) return {};
  auto& [start, block] = *--after;
  if (address >= start + block.bytes) return {};
  return {start, &block};
}

void* map(Block block) {
  std::lock_guard guard(lock);
  char* start = (char*)mmap(nullptr, HEADER_BYTES + block.bytes, PROT_READ | PROT_WRITE, MAP_SHARED, block.fd, 0);
  block.header = (Header*)start;
  blocks[start + HEADER_BYTES] = block;
  return start + HEADER_BYTES;
}

void unmap(Block* block) {
  mmap(block->header, HEADER_BYTES + block->bytes, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED, -1, 0);
  close(block->fd);
  block->kind = Block::GONE;
}

}  // namespace

int gpu_holding(const void* address) {
  const Block* block = find(address).second;
  return block && block->kind <= Block::IMPORTED ? block->gpu : -1;
}

bool is_stale(const void* address) { return find(address).second && find(address).second->kind == Block::GONE; }

bool is_reachable(int gpu, const void* address, size_t bytes) {
  auto [start, block] = find(address);
  if (!block || (const char*)address + bytes > start + block->bytes) return false;
  if (block->kind == Block::IMPORTED) return block->opener == gpu;
  return block->kind == Block::PINNED || (block->kind == Block::OWN && may_reach(gpu, block->gpu));
}

API int cudaMemGetInfo(size_t* free, size_t* total) { return *total = limit(), *free = limit() - used, OK; }

API int cudaMalloc(void** out, size_t bytes) {
  REQUIRE(current_gpu() >= 0, INVALID_CONTEXT);
  if (bytes > limit() - used) return NO_MEMORY;
  used += bytes;
  const int fd = memfd_create("double", MFD_CLOEXEC);
  INSIST(ftruncate(fd, HEADER_BYTES + bytes) == 0);
  memset(*out = map({Block::OWN, bytes, current_gpu(), fd}), 0xcd, std::min<size_t>(bytes, 1 << 20));
  return OK;
}

API int cudaFree(void* address) {
  if (!address) return OK;
  auto [start, block] = find(address);
  REQUIRE(start == address && block->kind == Block::OWN, INVALID_VALUE);
  for (int importer : block->header->importers) INSIST(importer == 0 || kill(importer, 0) != 0);
  finish_all_streams();
  used -= block->bytes;
  INSIST(ftruncate(block->fd, 0) == 0);
  return unmap(block), OK;
}

API int cudaHostRegister(void* address, size_t bytes, unsigned) {
  REQUIRE(current_gpu() >= 0, INVALID_CONTEXT);
  REQUIRE(!find(address).second && !find((char*)address + bytes - 1).second, ALREADY_REGISTERED);
  std::lock_guard guard(lock);
  return blocks[(char*)address] = {Block::PINNED, bytes}, OK;
}

API int cudaHostUnregister(void* address) {
  auto [start, block] = find(address);
  REQUIRE(start == address && block->kind == Block::PINNED, INVALID_VALUE);
  // Its pages must still be mapped.
  INSIST(msync(address, block->bytes, MS_ASYNC) == 0);
  finish_all_streams();
  std::lock_guard guard(lock);
  return blocks.erase(start), OK;
}

API int cudaHostGetDevicePointer(void** out, void* address, unsigned) {
  REQUIRE(find(address).second && find(address).second->kind == Block::PINNED, INVALID_VALUE);
  return *out = address, OK;
}

API int cuPointerGetAttribute(uint64_t* out, int attribute, const void* address) {
  auto [start, block] = find(address);
  if (!block || block->kind == Block::GONE) return INVALID_VALUE;
  const std::map<int, uint64_t> known = {
      {2, block->kind == Block::PINNED ? 1 : 2}, {9, ordinal_of(block->gpu)}, {11, uint64_t(start)}, {12, block->bytes}};
  return *out = known.at(attribute), OK;
}

// Unlike that one, it takes any address. Only the memory type is known here.
API int cuPointerGetAttributes(unsigned count, int* attributes, unsigned** outs, const void* address) {
  INSIST(count == 1 && *attributes == 2);
  uint64_t type = 0;
  cuPointerGetAttribute(&type, 2, address);
  return **outs = type, OK;
}

API int cudaMemcpyAsync(void* to, const void* from, size_t bytes, int, Stream* stream) {
  bool is_pageable = false;
  for (const void* address : {(const void*)to, from}) {
    auto [start, block] = find(address);
    REQUIRE(!block || (block->kind != Block::GONE && (const char*)address + bytes <= start + block->bytes), INVALID_VALUE);
    is_pageable |= !block;
  }
  // A copy of ordinary memory blocks until the stream has got to it, so a careful caller has waited already.
  auto done = std::make_shared<std::atomic<bool>>();
  const std::string way = std::to_string(gpu_holding(from)) + "-" + std::to_string(gpu_holding(to));
  const bool is_direct = !goes_through_host(gpu_holding(from), gpu_holding(to));
  const auto lists = [&](const char* name) { return is_direct && getenv(name) && way == getenv(name); };
  const bool hangs = lists("DOUBLE_HUNG_LINK"), drops = lists("DOUBLE_DEAD_LINK");
  static std::atomic<bool> has_stalled;
  const bool stalls = lists("DOUBLE_STALLED_LINK") && !has_stalled.exchange(true);
  const int status = enqueue(stream, [=] {
    while (hangs) usleep(100000);
    if (stalls) sleep(4);
    drops ? memset(to, 0, bytes) : memcpy(to, from, bytes), *done = true;
  });
  if (status == OK && is_pageable) wait_until([&] { return done->load(); });
  return status;
}

API int cudaMemsetAsync(void* to, int byte, size_t bytes, Stream* stream) {
  REQUIRE(is_reachable(current_gpu(), to, bytes), INVALID_VALUE);
  return enqueue(stream, [=] { memset(to, byte, bytes); });
}

// Like CUDA, it gives the handle of the whole allocation.
API int cudaIpcGetMemHandle(Handle* handle, void* address) {
  const Block* block = find(address).second;
  REQUIRE(block && block->kind == Block::OWN, INVALID_VALUE);
  return *handle = {getpid(), block->fd, block->gpu, block->bytes}, OK;
}

API int cudaIpcOpenMemHandle(void** out, Handle handle, unsigned flags) {
  REQUIRE(handle.pid != getpid() && current_gpu() >= 0 && flags == 1, INVALID_CONTEXT);
  REQUIRE(enable_lazily(handle.gpu), NO_PEER_ACCESS);
  const int fd = open(("/proc/" + std::to_string(handle.pid) + "/fd/" + std::to_string(handle.fd)).c_str(), O_RDWR);
  REQUIRE(fd >= 0 && size_t(lseek(fd, 0, SEEK_END)) == HEADER_BYTES + handle.bytes, INVALID_HANDLE);
  *out = map({Block::IMPORTED, handle.bytes, handle.gpu, fd, nullptr, current_gpu()});
  for (auto& importer : find(*out).second->header->importers) {
    if (int none = 0; importer.compare_exchange_strong(none, getpid())) break;
  }
  return OK;
}

API int cudaIpcCloseMemHandle(void* address) {
  auto [start, block] = find(address);
  REQUIRE(start == address && block->kind == Block::IMPORTED && block->opener == current_gpu(), INVALID_VALUE);
  finish_all_streams();
  for (auto& importer : block->header->importers) {
    if (int own = getpid(); importer.compare_exchange_strong(own, 0)) break;
  }
  return unmap(block), OK;
}
