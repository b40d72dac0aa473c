// Turns every declaration into a static assertion, and compiles them against the installed headers.
import { FFIType } from "bun:ffi";
import { expect, setDefaultTimeout, test } from "bun:test";
import { existsSync, readFileSync } from "node:fs";
import { join } from "node:path";
import { CUDA, CUDART, LIBC, libc, libcuda, libcudart, libnccl, libnvrtc, NCCL, NVRTC, ncclConfig_t } from "bunccl/ffi";
import { kernelNodeParams, LAUNCH_ATTRIBUTE, launchConfig, MEM_OP_BYTES, waitValueParams } from "../../ffi/cuda";
import { CUPTI, copyRecord, kernelRecord, libcupti, libstdcxx } from "../../ffi/cupti";
import { HIP, hipDeviceProp_t, libhip, STAND_INS } from "../../ffi/hip";
import { addrinfo, cmsghdr, flock, iovec, LIBC_ROOM, msghdr, timespec, ucred } from "../../ffi/libc";
import { LOADER_CONSTANTS, LOADER_FUNCTIONS, link_map } from "../../ffi/loader";
import { libnvml, NVML, nvmlFieldValue_t, nvmlPciInfo_t } from "../../ffi/nvml";
import { BY_VALUE, SCALARS } from "../../ffi/signature";
import * as ucx from "../../ffi/ucx";
import { includeFolders, needs, ROCM } from "../support/needs";
import { run, writeFile } from "../support/processes";

setDefaultTimeout(120_000);

/** Declared only by newer headers, or otherwise by older ones. */
const SINCE = {
  cuFuncGetParamInfo: "CUDA_VERSION >= 12040",
  ...Object.fromEntries(
    `hipGraphUpload hipDrvGetErrorString hipGetDevicePropertiesR0600 hipDeviceMallocUncached gcnArchName hipDeviceProp_t
    hipMemoryTypeDevice hipIpcMemLazyEnablePeerAccess`
      .split(/\s+/)
      .map((name) => [name, "HIP_VERSION_MAJOR >= 6"]),
  ),
  ncclCommRevoke: "NCCL_VERSION_CODE >= 22807",
  MADV_COLLAPSE: "defined(MADV_COLLAPSE)",
  NCCL_API_MAGIC: "defined(NCCL_API_MAGIC)",
};

const check = (name, condition) => `#if ${SINCE[name] ?? 1}\nstatic_assert(${condition}, "${name}");\n#endif`;

function assertions({ functions, constants = {}, structs = [] }) {
  const types = new Set(Object.values(functions).flatMap(({ returns, args }) => [returns, ...args]));
  return [
    ...Object.entries(functions).map(([name, { returns, args, fixed }]) => {
      const parameters = fixed ? [...args.slice(0, fixed), "..."] : args;
      return check(name, `std::is_convertible_v<decltype(&${name}), ${returns} (*)(${parameters})>`);
    }),
    ...[...types].flatMap((type) => {
      const bytes = BY_VALUE[type] ?? { i32: 4, u32: 4, ptr: 8, [FFIType.i64_fast]: 8 }[SCALARS[type]];
      return bytes ? check(type, `sizeof(${type}) == ${bytes} && !std::is_floating_point_v<${type}>`) : [];
    }),
    ...Object.entries(constants).map(([name, value]) => check(name, `(long long)${name} == ${value}LL`)),
    ...structs.flatMap(({ name, sizes, offsets }) =>
      Object.keys(sizes).map((field) =>
        check(
          field,
          `offsetof(${name}, ${field}) == ${offsets[field]} && sizeof(((${name}*)0)->${field}) == ${sizes[field]}`,
        ),
      ),
    ),
  ];
}

async function complaints(headers, lines, flags = []) {
  const includes = ["cstddef", "climits", "type_traits", ...headers].map((header) => `#include <${header}>`);
  const file = writeFile("check.cc", [...includes, ...lines].join("\n"));
  const folders = includeFolders().map((folder) => `-I${folder}`);
  const { stderr, status } = await run(["c++", "-std=c++17", "-fsyntax-only", "-w", ...flags, ...folders, file]);
  return status === 0 ? "" : stderr;
}

needs("cc", "libc's headers", () => {
  const headers =
    `dlfcn.h errno.h fcntl.h link.h linux/futex.h netdb.h netinet/tcp.h poll.h pthread.h sched.h signal.h stdlib.h string.h sys/mman.h
    sys/file.h sys/prctl.h sys/socket.h sys/syscall.h sys/uio.h time.h unistd.h`.split(/\s+/);

  test("agree with our declarations", async () => {
    const lines = assertions({
      functions: { ...libc.definition.functions, ...LOADER_FUNCTIONS },
      constants: { ...LIBC, ...LOADER_CONSTANTS },
      structs: [timespec, link_map, addrinfo, msghdr, iovec, cmsghdr, ucred, flock],
    });
    const room = Object.entries(LIBC_ROOM).map(([type, bytes]) => check(type, `sizeof(${type}) <= ${bytes}`));
    expect(await complaints(headers, [...lines, ...room])).toBe("");
  });

  test("agree with the C++ runtime's too", async () => {
    const lines = assertions({ functions: libstdcxx.definition.functions });
    expect(await complaints(["cxxabi.h"], ["using abi::__cxa_demangle;", ...lines])).toBe("");
  });

  test("reject a wrong signature, constant or layout", async () => {
    const lines = assertions({
      functions: { munmap: { returns: "int", args: ["void*", "int"] } },
      constants: { MAP_SHARED: 2 },
      structs: [{ ...timespec, offsets: { tv_sec: 0, tv_nsec: 4 } }],
    });
    expect((await complaints(headers, lines)).match(/error: static.assert.*/g)).toHaveLength(3);
  });
});

needs("ucx-header", "UCX's headers", () => {
  test("agree with our declarations", async () => {
    const lines = assertions({
      functions: ucx.libucp.definition.functions,
      constants: ucx.UCX,
      structs: [ucx.ucp_params_t, ucx.ucp_worker_params_t, ucx.ucp_ep_params_t, ucx.ucp_request_param_t],
    });
    expect(await complaints(["ucp/api/ucp.h"], [...lines, check("status", "sizeof(ucs_status_t) == 1")])).toBe("");
  });
});

needs("headers", "NVIDIA's headers", () => {
  test("agree on the layout of the unions", async () => {
    const conditions = [
      `sizeof(CUstreamBatchMemOpParams) == ${MEM_OP_BYTES}`,
      `sizeof(CUlaunchAttribute) == ${LAUNCH_ATTRIBUTE.bytes}`,
      `offsetof(CUlaunchAttribute, value) == ${LAUNCH_ATTRIBUTE.valueOffset}`,
    ];
    expect(
      await complaints(
        ["cuda.h"],
        conditions.map((condition) => check("layout", condition)),
      ),
    ).toBe("");
  });

  test.each([
    ["cuda_runtime_api.h", libcudart, CUDART, []],
    ["cuda.h", libcuda, CUDA, [waitValueParams, launchConfig, kernelNodeParams]],
    ["nvrtc.h", libnvrtc, NVRTC, []],
    ["nccl.h", libnccl, NCCL, [ncclConfig_t]],
  ])("%s agrees with our declarations", async (header, { definition: { functions } }, constants, structs) => {
    expect(await complaints([header], assertions({ functions, constants, structs }))).toBe("");
  });
});

needs("hip-header", "AMD's headers", () => {
  const flags = ["-D__HIP_PLATFORM_AMD__", "-D__HIP_DISABLE_CPP_FUNCTIONS__", `-I${ROCM}/include`];
  /** HIP's names for CUDA's types and constants, where more than the prefix differs. */
  const NAMES = {
    cudaDeviceAttr: "hipDeviceAttribute_t",
    cudaErrorMemoryAllocation: "hipErrorOutOfMemory",
    CUresult: "hipError_t",
    CUdevice: "hipDevice_t",
    CUdeviceptr: "hipDeviceptr_t",
    CUuuid: "hipUUID",
    CUpointer_attribute: "hipPointer_attribute",
    CUmodule: "hipModule_t",
    CUfunction: "hipFunction_t",
    CUstream: "hipStream_t",
    CU_MEMORYTYPE_DEVICE: "hipMemoryTypeDevice",
  };
  const renamed = (name) => NAMES[name] ?? name.replace(/^(cuda|nv)/, "hip").replace(/^(CU(?=_)|NV)/, "HIP");
  const mapKeys = (table, keyOf) =>
    Object.fromEntries(Object.entries(table).flatMap(([key, value]) => (keyOf(key) ? [[keyOf(key), value]] : [])));

  /** The declarations of one of NVIDIA's libraries, as they are used of its stand-in. */
  function standingIn({ definition }, { symbolOf }, constants, isUsed = /./) {
    const functions = mapKeys(definition.functions, symbolOf);
    const types = new Set(JSON.stringify(functions).match(/\b(cuda|CU|nvrtc)\w+/g));
    return [
      ...[...types].map((type) => `using ${type} = ${renamed(type)};`),
      ...assertions({ functions, constants: mapKeys(constants, (name) => isUsed.test(name) && renamed(name)) }),
    ];
  }

  test("agree with the runtime's and the driver's declarations, and with our own for HIP", async () => {
    const lines = [
      // HIP never gives the first three statuses, and has attributes of its own.
      ...standingIn(libcudart, STAND_INS.runtime, CUDART, /^(?!.*(Stub|Unavailable|Mismatch|DevAttr))/),
      ...standingIn(libcuda, STAND_INS.driver, CUDA, /POINTER|MEMORYTYPE/),
      ...assertions({ functions: libhip.definition.functions, constants: HIP, structs: [hipDeviceProp_t] }),
      check("hipDeviceProp_t", `sizeof(hipDeviceProp_t) == ${hipDeviceProp_t.size}`),
    ];
    expect(await complaints(["hip/hip_runtime_api.h"], lines, flags)).toBe("");
  });

  test("agree with the compiler's", async () => {
    // Releases differ in how constant a list of strings is.
    const strings = "template <class R, class P, class S> S third(R (*)(P, int, S));";
    const lines = standingIn(libnvrtc, STAND_INS.compiler, NVRTC).map((line) =>
      line.replaceAll("const char* const*", "decltype(third(&hiprtcCompileProgram))"),
    );
    expect(await complaints(["hip/hiprtc.h"], [strings, ...lines], flags)).toBe("");
  });

  needs("rccl-header", "with RCCL's", () => {
    test("agree with NCCL's declarations", async () => {
      const lines = standingIn(libnccl, STAND_INS.collectives, NCCL, /^(?!.*(Float8|WIN))/);
      const config = assertions({ functions: {}, structs: [ncclConfig_t] });
      expect(await complaints(["rccl/rccl.h"], [...lines, ...config], flags)).toBe("");
    });
  });
});

needs("nvml-header", "nvml.h", () => {
  test("agrees with our declarations", async () => {
    const structs = [nvmlFieldValue_t, nvmlPciInfo_t];
    const lines = assertions({ functions: libnvml.definition.functions, constants: NVML, structs });
    const sizes = structs.map(({ name, size }) => check(name, `sizeof(${name}) == ${size}`));
    expect(await complaints(["nvml.h"], [...lines, ...sizes])).toBe("");
  });
});

needs("cupti-header", "CUPTI's headers", () => {
  // Unlike cupti.h, these do not need the runtime's headers of the same release.
  const headers = ["cupti_activity.h", "cupti_version.h"];

  test("agrees with our declarations, in every version of each record since CUDA 12.0", async () => {
    const text = ["cupti_activity.h", "cupti_activity_deprecated.h"]
      .map((name) =>
        includeFolders()
          .map((folder) => join(folder, name))
          .find(existsSync),
      )
      .map((path) => (path ? readFileSync(path, "utf8") : ""))
      .join("");
    const versions = (record, family, first) => {
      const declared = [...text.matchAll(new RegExp(`} (CUpti_Activity${family}(\\d+));`, "g"))];
      const recent = declared.filter(([, , version]) => Number(version) >= first);
      expect(recent).not.toBeEmpty();
      return recent.map(([, name]) => ({ ...record, name }));
    };
    const { copyKind, ...fillSizes } = copyRecord.sizes;
    const structs = [
      ...versions(kernelRecord, "Kernel", 9),
      ...versions(copyRecord, "Memcpy", 5),
      ...versions(copyRecord, "MemcpyPtoP", 4),
      ...versions({ ...copyRecord, sizes: fillSizes }, "Memset", 4),
    ];
    const { gridX, blockX } = kernelRecord.offsets;
    const triples = { gridY: gridX + 4, gridZ: gridX + 8, blockY: blockX + 4, blockZ: blockX + 8 };
    const sizes = Object.fromEntries(Object.keys(triples).map((field) => [field, 4]));
    structs.push(...versions({ offsets: triples, sizes }, "Kernel", 9));
    const lines = assertions({ functions: libcupti.definition.functions, constants: CUPTI, structs });
    expect(await complaints(headers, lines)).toBe("");
  });

  test("agrees with our callbacks", async () => {
    const source = readFileSync(join(import.meta.dir, "../../src/cuda/activity/buffers.c"), "utf8");
    const declarations = source
      .match(/^static void on_\w+\(.*\)/gm)
      .map((line) => `${line.replace("void* context", "CUcontext")};`);
    const lines = [
      check("request", "std::is_same_v<decltype(&on_request), CUpti_BuffersCallbackRequestFunc>"),
      check("complete", "std::is_same_v<decltype(&on_complete), CUpti_BuffersCallbackCompleteFunc>"),
    ];
    expect(await complaints(headers, [...declarations, ...lines])).toBe("");
  });
});
