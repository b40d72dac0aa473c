// A stand-in for NVML. STUB_MACHINE picks what it reports:
//   mesh    three V100s in a line, with links reported by the older call, and a fourth that may not be opened
//   double  the first three GPUs of test/double, each linked to the other two
//   guest   one H100 in a virtual machine, whose 18 links lead somewhere hidden
//   broken  a driver that is not loaded
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum { SUCCESS, UNINITIALIZED, INVALID_ARGUMENT, NOT_SUPPORTED, NO_PERMISSION, INSUFFICIENT_SIZE = 7, DRIVER_NOT_LOADED = 9 };

typedef struct { char legacy[16]; unsigned numbers[5]; char busId[32]; } PciInfo;
typedef struct { unsigned id, scope; long long times[2]; int type, status; unsigned long long value; } Field;
typedef struct { int bus; int peers[6]; } Gpu;

static Gpu gpus[] = {{0x1A, {0x1B, 0x1B}}, {0x1B, {0x1A, 0, 0x1A, 0x8C}}, {0x8C, {0x1B}}};
static const Gpu doubles[] = {{0x10, {0x11, 0x12}}, {0x11, {0x10, 0x12}}, {0x12, {0x10, 0x11}}};
static int users;

static int named(const char* machine) { return strcmp(getenv("STUB_MACHINE"), machine) == 0; }
static int is(const char* machine) { return named(machine) || (named("double") && strcmp(machine, "mesh") == 0); }
static int place(PciInfo* pci, int bus) { return sprintf(pci->busId, "00000000:%02X:00.0", bus), SUCCESS; }

int nvmlInit_v2(void) {
  if (named("double")) memcpy(gpus, doubles, sizeof gpus);
  return is("broken") ? DRIVER_NOT_LOADED : (users++, SUCCESS);
}

int nvmlShutdown(void) { return users--, SUCCESS; }
const char* nvmlErrorString(int status) { return status == NO_PERMISSION ? "Insufficient Permissions" : "Driver Not Loaded"; }
int nvmlDeviceGetCount_v2(unsigned* count) { return *count = is("mesh") ? 4 : 1, users == 1 ? SUCCESS : UNINITIALIZED; }
int nvmlDeviceGetHandleByIndex_v2(unsigned i, Gpu** gpu) { return i < 3 ? (*gpu = gpus + i, SUCCESS) : NO_PERMISSION; }
int nvmlDeviceGetName(Gpu* gpu, char* name, unsigned size) { return snprintf(name, size, is("mesh") ? "V100" : "H100"), SUCCESS; }
int nvmlDeviceGetUUID(Gpu* gpu, char* uuid, unsigned size) { return snprintf(uuid, size, "GPU-%x", gpu->bus), SUCCESS; }
int nvmlDeviceGetPciInfo_v3(Gpu* gpu, PciInfo* pci) { return place(pci, gpu->bus); }
int nvmlDeviceGetCudaComputeCapability(Gpu* gpu, int* major, int* minor) { return *major = is("mesh") ? 7 : 9, *minor = 0, SUCCESS; }
int nvmlDeviceGetMaxPcieLinkGeneration(Gpu* gpu, unsigned* generation) { return *generation = is("mesh") ? 3 : 5, SUCCESS; }
int nvmlDeviceGetMaxPcieLinkWidth(Gpu* gpu, unsigned* width) { return *width = 16, SUCCESS; }

int nvmlDeviceGetFieldValues(Gpu* gpu, int count, Field* field) {
  field->status = is("guest") && field->id == 165 && field->scope < 18 ? SUCCESS : NOT_SUPPORTED;
  field->value = 1;
  return SUCCESS;
}

int nvmlDeviceGetNvLinkState(Gpu* gpu, unsigned link, int* active) {
  if (is("guest")) return NOT_SUPPORTED;
  return link < 6 ? (*active = gpu->peers[link] != 0, SUCCESS) : INVALID_ARGUMENT;
}

int nvmlDeviceGetNvLinkRemotePciInfo_v2(Gpu* gpu, unsigned link, PciInfo* pci) {
  if (is("mesh")) return place(pci, gpu->peers[link]);
  return link % 2 ? NOT_SUPPORTED : (strcpy(pci->busId, "FFFFFFFF:FFFF:FF"), SUCCESS);
}

// STUB_BUSY lists the GPUs that another process computes on. GPU 0 always has this one.
int nvmlDeviceGetComputeRunningProcesses_v3(Gpu* gpu, unsigned* count, unsigned* pid) {
  const int busy = getenv("STUB_BUSY") && strchr(getenv("STUB_BUSY"), '0' + (gpu - gpus));
  *count = busy + (gpu == gpus);
  return *pid = busy ? 1 : getpid(), *count > 1 ? INSUFFICIENT_SIZE : SUCCESS;
}

int nvmlDeviceGetGraphicsRunningProcesses_v3(Gpu* gpu, unsigned* count, unsigned* pid) { return *count = 0, SUCCESS; }

#ifndef OLD_DRIVER
int nvmlDeviceGetNvLinkRemoteDeviceType(Gpu* gpu, unsigned link, int* type) { return *type = is("mesh") ? 0 : 2, SUCCESS; }
#endif
