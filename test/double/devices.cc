// Devices, peer access and errors.
#include "double.h"
#include <set>
#include <sstream>

static const std::vector<int>& visible() {
  static const std::vector<int>& gpus = *[] {
    auto* found = new std::vector<int>;
    const int all = setting("DOUBLE_GPUS", 4);
    const char* list = getenv("CUDA_VISIBLE_DEVICES");
    for (int gpu = 0; !list && gpu < all; gpu++) found->push_back(gpu);
    std::istringstream entries(list ? list : "");
    // A UUID ends with its GPU's number.
    for (std::string entry; getline(entries, entry, ',') && !entry.empty() && entry.back() - '0' < all;) {
      found->push_back(entry.back() - '0');
    }
    return found;
  }();
  return gpus;
}

static bool exists(int ordinal) { return ordinal >= 0 && ordinal < int(visible().size()); }

// A thread has no current GPU until it sets one, so that forgetting to is never right by luck.
static thread_local int current = -1;
static std::atomic<bool> enabled[10][10], disabled[10][10], touched[10];

int current_gpu() { return current; }

bool may_reach(int gpu, int peer) { return gpu == peer || enabled[gpu][peer]; }

static bool linked(int a, int b) {
  const std::string pair = std::to_string(std::min(a, b)) + "-" + std::to_string(std::max(a, b));
  return !getenv("DOUBLE_NO_PEERS") || !strstr(getenv("DOUBLE_NO_PEERS"), pair.c_str());
}

bool enable_lazily(int peer) { return peer == current || (linked(current, peer) && (enabled[current][peer] = true)); }

int ordinal_of(int gpu) {
  for (size_t ordinal = 0; ordinal < visible().size(); ordinal++) {
    if (visible()[ordinal] == gpu) return ordinal;
  }
  return -1;
}

// For tests: a bit for each GPU that this process has made current.
API int doubleTouchedGpus() {
  int mask = 0;
  for (int gpu = 0; gpu < 10; gpu++) mask |= touched[gpu] << gpu;
  return mask;
}

API int cudaRuntimeGetVersion(int* version) { return *version = 13000, OK; }
API int cuDriverGetVersion(int* version) { return *version = setting("DOUBLE_DRIVER", 13000), OK; }
API int cudaDriverGetVersion(int* version) { return cuDriverGetVersion(version); }
API int cudaGetLastError() { return OK; }
API const char* cudaGetErrorString(int status) { return status == NO_MEMORY ? "out of memory" : "the double refused"; }
API int cuGetErrorString(int status, const char** text) { return *text = cudaGetErrorString(status), OK; }

API int cudaGetDeviceCount(int* count) { return (*count = visible().size()) ? OK : NO_DEVICE; }

API int cudaSetDevice(int ordinal) {
  REQUIRE(exists(ordinal), INVALID_DEVICE);
  touched[current = visible()[ordinal]] = true;
  return OK;
}

API int cuDeviceGet(int* handle, int ordinal) {
  REQUIRE(exists(ordinal), INVALID_DEVICE);
  return *handle = visible()[ordinal], OK;
}

API int cuDeviceGetName(char* name, int room, int) { return snprintf(name, room, "Test double"), OK; }

API int cuDeviceGetUuid_v2(unsigned char* uuid, int gpu) { return memset(uuid, 0, 16), uuid[15] = gpu, OK; }

API int cudaDeviceGetPCIBusId(char* text, int room, int ordinal) {
  REQUIRE(exists(ordinal), INVALID_DEVICE);
  return snprintf(text, room, "0000:%02X:00.0", 16 + visible()[ordinal]), OK;
}

API int cudaDeviceGetAttribute(int* value, int attribute, int ordinal) {
  const std::map<int, int> known = {{16, 8}, {75, 9}, {76, 0}};
  REQUIRE(exists(ordinal) && known.count(attribute), INVALID_VALUE);
  return *value = known.at(attribute), OK;
}

API int cudaDeviceCanAccessPeer(int* can, int ordinal, int peer) {
  REQUIRE(exists(ordinal) && exists(peer), INVALID_DEVICE);
  return *can = ordinal != peer && linked(visible()[ordinal], visible()[peer]), OK;
}

bool goes_through_host(int gpu, int peer) { return gpu >= 0 && peer >= 0 && disabled[gpu][peer] && !enabled[gpu][peer]; }

API int cudaDeviceDisablePeerAccess(int peer) {
  REQUIRE(current >= 0 && exists(peer) && enabled[current][visible()[peer]].exchange(false), INVALID_DEVICE);
  return disabled[current][visible()[peer]] = true, OK;
}

API int cudaDeviceEnablePeerAccess(int peer, unsigned flags) {
  REQUIRE(current >= 0 && exists(peer) && visible()[peer] != current && flags == 0, INVALID_DEVICE);
  REQUIRE(linked(current, visible()[peer]), NO_PEER_ACCESS);
  return enabled[current][visible()[peer]].exchange(true) ? ALREADY_ENABLED : OK;
}
