// A stand-in for CUPTI, written against its headers. Like the real one, it calls its callbacks from other threads.
// It records no real work: a test calls stand_in_work. It also answers the driver's question about contexts.
#include <cupti_activity.h>
#include <cupti_version.h>
#include <pthread.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>
#include <unistd.h>

static CUpti_BuffersCallbackRequestFunc request;
static CUpti_BuffersCallbackCompleteFunc complete;
static char enabled[64];
static size_t attributes[] = {3200000, 8388608, 250, 25000}, dropped;
static uint8_t* buffer;
static size_t size, used;

static int setting(const char* name, int otherwise) { return getenv(name) ? atoi(getenv(name)) : otherwise; }

static uint64_t timestamp(void) {
  struct timespec now;
  clock_gettime(CLOCK_REALTIME, &now);
  return now.tv_sec * 1000000000ULL + now.tv_nsec;
}

static size_t size_of(CUpti_ActivityKind kind) {
  if (kind == CUPTI_ACTIVITY_KIND_CONCURRENT_KERNEL) return sizeof(CUpti_ActivityKernel9);
  if (kind == CUPTI_ACTIVITY_KIND_MEMCPY) return sizeof(CUpti_ActivityMemcpy5);
  return kind == CUPTI_ACTIVITY_KIND_MEMCPY2 ? sizeof(CUpti_ActivityMemcpyPtoP4) : sizeof(CUpti_ActivityMemset4);
}

static void* give_back(void* unused) {
  if (buffer) complete(NULL, 0, buffer, size, used);
  return buffer = NULL;
}

static void add(const void* record) {
  const CUpti_ActivityKind kind = ((const CUpti_Activity*)record)->kind;
  if (!enabled[kind]) return;
  if (buffer && used + size_of(kind) > size) give_back(NULL);
  if (!buffer) {
    size_t most = 1;
    request(&buffer, &size, &most);
    if (most != 0 || (uintptr_t)buffer % ACTIVITY_RECORD_ALIGNMENT != 0) abort();
    used = 0;
  }
  if (!buffer) return (void)dropped++;
  memcpy(buffer + used, record, size_of(kind));
  used += size_of(kind);
}

static void* work(void* kernels) {
  const uint64_t start = timestamp();
  usleep(2000);
  const uint64_t end = timestamp();
#define COMMON .start = start, .end = end, .deviceId = 1, .contextId = 99
  CUpti_ActivityKernel9 kernel = {
      .kind = CUPTI_ACTIVITY_KIND_CONCURRENT_KERNEL, COMMON, .streamId = 7, .name = "_ZN6bunccl4foldIfEEvPT_m",
      .gridX = 2, .gridY = 3, .gridZ = 4, .blockX = 5, .blockY = 6, .blockZ = 7};
  add(&(CUpti_ActivityMemcpy5){.kind = CUPTI_ACTIVITY_KIND_MEMCPY, COMMON, .streamId = 8, .bytes = 5ULL << 30,
                               .copyKind = CUPTI_ACTIVITY_MEMCPY_KIND_HTOD, .srcKind = 1});
  add(&(CUpti_ActivityMemcpyPtoP4){.kind = CUPTI_ACTIVITY_KIND_MEMCPY2, COMMON, .streamId = 9, .bytes = 64,
                                   .copyKind = CUPTI_ACTIVITY_MEMCPY_KIND_PTOP});
  add(&(CUpti_ActivityMemset4){.kind = CUPTI_ACTIVITY_KIND_MEMSET, COMMON, .streamId = 10, .bytes = 32, .value = 1});
  for (intptr_t i = 0; i < (intptr_t)kernels; i++) {
    add(&kernel);
    kernel.start = kernel.end++;
  }
  kernel.end = 0;
  for (int i = 0; i < setting("STAND_IN_UNFINISHED", 0); i++) add(&kernel);
  return NULL;
}

static void on_another_thread(void* (*action)(void*), intptr_t argument) {
  pthread_t thread;
  pthread_create(&thread, NULL, action, (void*)argument);
  pthread_join(thread, NULL);
}

// Two copies, a fill and some kernels, which start with the call and take 2 ms.
void stand_in_work(int kernels) { on_another_thread(work, kernels); }

int stand_in_attribute(int attribute) { return attributes[attribute]; }

CUresult cuDevicePrimaryCtxGetState(CUdevice device, unsigned* flags, int* active) {
  *flags = 0;
  *active = device == setting("STAND_IN_CONTEXT", -1);
  return CUDA_SUCCESS;
}

CUptiResult cuptiGetVersion(uint32_t* version) { return *version = setting("STAND_IN_VERSION", 130001), CUPTI_SUCCESS; }

CUptiResult cuptiGetResultString(CUptiResult result, const char** text) { return *text = "refused", CUPTI_SUCCESS; }

CUptiResult cuptiGetTimestamp(uint64_t* now) { return *now = timestamp(), CUPTI_SUCCESS; }

CUptiResult cuptiActivityGetAttribute(CUpti_ActivityAttribute attribute, size_t* bytes, void* value) {
  if (*bytes < sizeof(size_t)) return CUPTI_ERROR_PARAMETER_SIZE_NOT_SUFFICIENT;
  if (attribute == CUPTI_ACTIVITY_ATTR_PROFILING_SEMAPHORE_POOL_SIZE && setting("STAND_IN_VERSION", 130001) >= 21)
    return CUPTI_ERROR_NOT_SUPPORTED;
  return *(size_t*)value = attributes[attribute], CUPTI_SUCCESS;
}

CUptiResult cuptiActivitySetAttribute(CUpti_ActivityAttribute attribute, size_t* bytes, void* value) {
  if (*bytes != sizeof(size_t)) return CUPTI_ERROR_INVALID_PARAMETER;
  return attributes[attribute] = *(size_t*)value, CUPTI_SUCCESS;
}

CUptiResult cuptiActivityRegisterCallbacks(CUpti_BuffersCallbackRequestFunc first, CUpti_BuffersCallbackCompleteFunc second) {
  request = first;
  complete = second;
  return setting("STAND_IN_STATUS", CUPTI_SUCCESS);
}

CUptiResult cuptiActivityEnable(CUpti_ActivityKind kind) {
  // That kind runs kernels one at a time, and so would hang those that wait for each other.
  if (!request || kind == CUPTI_ACTIVITY_KIND_KERNEL) abort();
  return enabled[kind] = 1, CUPTI_SUCCESS;
}

CUptiResult cuptiActivityDisable(CUpti_ActivityKind kind) { return enabled[kind] = 0, CUPTI_SUCCESS; }

CUptiResult cuptiActivityFlushAll(uint32_t flag) {
  if (flag == CUPTI_ACTIVITY_FLAG_FLUSH_FORCED) on_another_thread(give_back, 0);
  return CUPTI_SUCCESS;
}

CUptiResult cuptiActivityGetNextRecord(uint8_t* records, size_t valid, CUpti_Activity** record) {
  uint8_t* next = *record ? (uint8_t*)*record + size_of((*record)->kind) : records;
  if (next >= records + valid) return CUPTI_ERROR_MAX_LIMIT_REACHED;
  return *record = (CUpti_Activity*)next, CUPTI_SUCCESS;
}

CUptiResult cuptiActivityGetNumDroppedRecords(CUcontext context, uint32_t stream, size_t* count) {
  *count = dropped;
  dropped = 0;
  return CUPTI_SUCCESS;
}
