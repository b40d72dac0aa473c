// HIP 6 and hipRTC over CUDA's libraries, which are the double's or a real GPU's. It has only what HIP has, with HIP's
// numbers, layouts and limits. BUNCCL_LIBCUDART, BUNCCL_LIBCUDA and the macro COMPILER name the libraries below it.
// Its GPUs are SHIM_PROCESSOR (gfx90a), and with SHIM_NO_SERIAL=1 have no serial numbers. Its compiler knows gfx90a and gfx942.
#define _GNU_SOURCE
#include <dlfcn.h>
#include <glob.h>
#include <libgen.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

typedef uintptr_t Word;
typedef struct { char bytes[64]; } Handle;
enum { INVALID_VALUE = 1 };

#define REQUIRE(condition) \
  if (!(condition)) return fprintf(stderr, "shim: %s needs %s\n", __func__, #condition), INVALID_VALUE

static void* find(const char* name) {
  const char* path = *name == 'n' ? COMPILER : getenv(!strncmp(name, "cuda", 4) ? "BUNCCL_LIBCUDART" : "BUNCCL_LIBCUDA");
  void* found = dlsym(dlopen(path, RTLD_LAZY), name);
  if (!found) fprintf(stderr, "shim: %s has no %s\n", path, name), abort();
  return found;
}

#define BELOW(name) ({ static void* found; (Word(*)())(found = found ?: find(#name)); })
#define CALL(name, ...) (int)BELOW(name)(__VA_ARGS__)

// Up to eleven integers and pointers are passed on as they came.
#define AS(hip, cuda) \
  Word hip(Word a, Word b, Word c, Word d, Word e, Word f, Word g, Word h, Word i, Word j, Word k) { \
    return BELOW(cuda)(a, b, c, d, e, f, g, h, i, j, k); \
  }
#define SAME(name) AS(hip##name, cuda##name)
#define RTC(name) AS(hiprtc##name, nvrtc##name)

SAME(GetLastError) SAME(GetErrorString) SAME(SetDevice) SAME(DeviceGetPCIBusId) SAME(DeviceCanAccessPeer)
SAME(DeviceDisablePeerAccess) SAME(DeviceEnablePeerAccess) SAME(Malloc) SAME(Free) SAME(MemGetInfo) SAME(HostRegister)
SAME(HostUnregister) SAME(HostGetDevicePointer) SAME(MemcpyAsync) SAME(MemsetAsync) SAME(StreamCreateWithFlags)
SAME(StreamDestroy) SAME(StreamQuery) SAME(StreamWaitEvent) SAME(EventCreateWithFlags) SAME(EventDestroy) SAME(EventRecord)
SAME(EventQuery) SAME(EventSynchronize) SAME(EventElapsedTime) SAME(IpcGetMemHandle) SAME(IpcCloseMemHandle)
SAME(IpcGetEventHandle) SAME(StreamBeginCapture) SAME(StreamEndCapture) SAME(GraphInstantiateWithFlags) SAME(GraphUpload)
SAME(GraphLaunch) SAME(GraphDestroy) SAME(GraphExecDestroy)
AS(hipDrvGetErrorString, cuGetErrorString) AS(hipDeviceGet, cuDeviceGet) AS(hipDeviceGetName, cuDeviceGetName)
AS(hipDrvPointerGetAttributes, cuPointerGetAttributes) AS(hipModuleLoadData, cuModuleLoadData)
AS(hipModuleUnload, cuModuleUnload) AS(hipModuleGetFunction, cuModuleGetFunction)
RTC(Version) RTC(GetErrorString) RTC(DestroyProgram) RTC(AddNameExpression) RTC(GetLoweredName) RTC(GetProgramLogSize)
RTC(GetProgramLog) AS(hiprtcGetCodeSize, nvrtcGetCUBINSize) AS(hiprtcGetCode, nvrtcGetCUBIN)

// HIP gives a kernel as much shared memory as it is launched with, and CUDA must be asked first.
int hipModuleLaunchKernel(Word kernel, Word a, Word b, Word c, Word x, Word y, Word z, unsigned bytes, Word stream, Word table, Word extra) {
  if (bytes > 48 << 10) CALL(cuFuncSetAttribute, kernel, 8, bytes);
  return CALL(cuLaunchKernel, kernel, a, b, c, x, y, z, bytes, stream, table, extra);
}

int hipIpcOpenMemHandle(void** out, Handle handle, unsigned flags) { return CALL(cudaIpcOpenMemHandle, out, handle, flags); }
int hipIpcOpenEventHandle(void** out, Handle handle) { return CALL(cudaIpcOpenEventHandle, out, handle); }
int hipRuntimeGetVersion(int* version) { return *version = 60342134, 0; }

// ROCr's list picks among the machine's GPUs, and HIP's among ROCr's. Each GPU is one digit here.
int hipGetDeviceCount(int* count) {
  static int has_started;
  const char *outer = getenv("ROCR_VISIBLE_DEVICES"), *inner = getenv("HIP_VISIBLE_DEVICES") ?: getenv("CUDA_VISIBLE_DEVICES");
  if (!__atomic_exchange_n(&has_started, 1, __ATOMIC_SEQ_CST) && (outer || inner)) {
    char* list = strdup(inner ?: outer);
    for (char* at = list; outer && inner && *at; at++) {
      if (*at != ',') *at = 2 * (*at - '0') < strlen(outer) ? outer[2 * (*at - '0')] : '9';
    }
    setenv("CUDA_VISIBLE_DEVICES", list, 1);
  }
  return CALL(cudaGetDeviceCount, count);
}

int hipDeviceGetAttribute(int* value, int attribute, int ordinal) {
  REQUIRE(attribute == 63 || attribute == 23 || attribute == 61);
  return attribute == 63 ? CALL(cudaDeviceGetAttribute, value, 16, ordinal) : (*value = attribute == 23 ? 9 : 0, 0);
}

int hipGetDevicePropertiesR0600(char* properties, int ordinal) {
  memset(properties, 'x', 1472);
  return sprintf(properties + 1160, "%s:sramecc+:xnack-", getenv("SHIM_PROCESSOR") ?: "gfx90a"), 0;
}

int hipDeviceGetUuid(char* uuid, int device) {
  uint64_t halves[2];
  char digits[17] = "XX";
  const int status = CALL(cuDeviceGetUuid_v2, halves, device);
  if (!getenv("SHIM_NO_SERIAL")) sprintf(digits, "%016lx", __builtin_bswap64(halves[1]) + 1);
  return memcpy(uuid, digits, 16), status;
}

int hipExtMallocWithFlags(void** out, size_t bytes, unsigned flags) {
  REQUIRE(flags == 3);
  return CALL(cudaMalloc, out, bytes);
}

// HIP cuts an allocation's size to 32 bits, so that is never the way to ask for it.
int hipPointerGetAttribute(void* out, int attribute, void* address) {
  REQUIRE(attribute != 12);
  return CALL(cuPointerGetAttribute, out, attribute, address);
}

int hipMemGetAddressRange(void** start, size_t* bytes, void* address) {
  return CALL(cuPointerGetAttribute, start, 11, address) ?: CALL(cuPointerGetAttribute, bytes, 12, address);
}

static int memory_op(void* stream, Word operation, void* address, Word value, unsigned flags) {
  int is_capturing = 0;
  CALL(cudaStreamIsCapturing, stream, &is_capturing);
  REQUIRE(flags == 0 && !is_capturing);
  Word words[6] = {operation, (Word)address, value};
  return CALL(cuStreamBatchMemOp_v2, stream, 1, words, 0);
}

int hipStreamWriteValue32(void* stream, void* address, uint32_t value, unsigned flags) { return memory_op(stream, 2, address, value, flags); }

int hipStreamWaitValue64(void* stream, void* address, uint64_t value, unsigned flags, uint64_t mask) {
  REQUIRE(mask == UINT64_MAX);
  return memory_op(stream, 4, address, value, flags);
}

static const char* const KNOWN[] = {"amdgcn-amd-amdhsa--gfx90a", "amdgcn-amd-amdhsa--gfx942"};
int amd_comgr_get_isa_count(size_t* count) { return *count = 2, 0; }
int amd_comgr_get_isa_name(size_t index, const char** name) { return *name = KNOWN[index], 0; }

asm(".section .rodata\nptx: .incbin \"" PTX_FILE "\"\n.byte 0\n.text");
extern const char ptx[] __attribute__((visibility("hidden")));

// NVIDIA's instructions take the place of AMD's.
int hiprtcCreateProgram(void** out, const char* source, const char* file, int count, const char** texts, const char** names) {
  const char* swapped[count + 1];
  for (int i = 0; i < count; i++) swapped[i] = strstr(texts[i], "__hip_atomic_load") ? ptx : texts[i];
  return CALL(nvrtcCreateProgram, out, source, file, count, swapped, names);
}

int hiprtcCompileProgram(void* program, int count, const char** options) {
  const char* passed[count + 1];
  char text[4096], target[32];
  // NVRTC asks the loader for its builtins by name.
  glob_t builtins;
  snprintf(text, sizeof text, "%s/libnvrtc-builtins.so.*", dirname(strdupa(COMPILER)));
  if (glob(text, 0, NULL, &builtins) == 0) dlopen(builtins.gl_pathv[0], RTLD_LAZY), globfree(&builtins);
  int major = 8, minor = 0;
  CALL(cudaDeviceGetAttribute, &major, 75, 0), CALL(cudaDeviceGetAttribute, &minor, 76, 0);
  sprintf(target, "--gpu-architecture=sm_%d%d", major, minor);
  for (int i = 0; i < count; i++) {
    const int is_target = !strncmp(options[i], "--offload-arch=", 15);
    if (is_target && strcmp(options[i] + 15, "gfx90a") && strcmp(options[i] + 15, "gfx942")) abort();
    REQUIRE(!strstr(options[i], "sm_") && strcmp(options[i], "--no-source-include"));
    passed[i] = is_target ? target : strcmp(options[i], "-ffp-contract=off") ? options[i] : "--fmad=false";
  }
  return CALL(nvrtcCompileProgram, program, count, passed);
}
