// What must hold of the machine around CUDA and NCCL.
import { expect, setDefaultTimeout, test } from "bun:test";
import { copyFileSync, mkdirSync } from "node:fs";
import { join } from "node:path";
import { filterForNccl } from "../../src/job/bootstrap/rendezvous/interfaces";
import { doubleEnvironment } from "../support/double";
import { MPIS } from "../support/mpi";
import { needs, onNvidia } from "../support/needs";
import { newFolder, passAlone, passMpi, writeFile } from "../support/processes";

setDefaultTimeout(120_000);

test.each([
  [undefined, ["10.1.0.5"], undefined],
  [undefined, ["fe80::1"], "=eth0"],
  ["^docker", ["10.1.0.5"], "=ib0"],
  ["^ib", ["10.1.0.5"], "=eth0"],
])("with the filter %j and InfiniBand at %j, NCCL is given %s", (filter, ib0, expected) => {
  const interfaces = { lo: ["127.0.0.1"], docker0: ["172.17.0.1"], eth0: ["10.0.0.5"], ib0 };
  expect(filterForNccl(filter, "10.0.0.5", interfaces)).toBe(expected);
});

needs("full", "around the GPU's libraries", () =>
  needs("double", "on the double", () => {
    needs("mpi", "between machines", () =>
      test("the interfaces that NCCL's own file names are kept", async () => {
        const body = async ({ rank }) => {
          process.env.BUNCCL_HOSTID = process.env.NCCL_HOSTID = `host${rank}`;
          using comm = await init();
          const x = comm.gpu.alloc("int32", 1);
          assertFails(() => comm.allReduce(x), "unavailable", /NCCL_SOCKET_IFNAME is "=fabric7"/);
        };
        const NCCL_CONF_FILE = writeFile("nccl.conf", "# The site's network\nNCCL_SOCKET_IFNAME==fabric7\n");
        await passMpi(MPIS[0], 2, body, { env: doubleEnvironment({ NCCL_CONF_FILE, NCCL_SOCKET_IFNAME: undefined }) });
      }),
    );

    onNvidia(test).each([
      ["12040", "12"],
      ["13000", "13"],
    ])("a driver for CUDA %s gets the libraries of %s", async (driver, major) => {
      const env = doubleEnvironment({ DOUBLE_DRIVER: driver, CUDA_HOME: newFolder() });
      mkdirSync(join(env.CUDA_HOME, "lib"));
      for (const name of ["cudart.so.12", "cudart.so.13", "nvrtc.so.12", "nvrtc.so.13"])
        copyFileSync(env.BUNCCL_LIBCUDA, join(env.CUDA_HOME, `lib/lib${name}`));
      const body = async () => {
        const { libcudart, libnvrtc } = await import("../../ffi");
        console.log(String([libcudart, libnvrtc].map(({ path }) => path.split("/").at(-1))));
      };
      const searching = { ...env, BUNCCL_LIBCUDART: undefined, BUNCCL_LIBNVRTC: undefined };
      expect(await passAlone(body, { env: searching })).toBe(`libcudart.so.${major},libnvrtc.so.${major}\n`);
    });

    onNvidia(test)("a DeviceGroup without peer access says that NCCL would do", async () => {
      const body = () =>
        assertRejects(DeviceGroup.open([0, 1]), "unavailable", /no peer access to GPU 1.*Install NCCL 2.18 or later/);
      await passAlone(body, { env: doubleEnvironment({ DOUBLE_NO_PEERS: "0-1", DOUBLE_NCCL: "21000" }) });
    });

    needs("ucx", "with UCX", () => {
      test("a network plug-in that loads it leaves Bun its signals", async () => {
        const body = async () => {
          // One page of memory, and a function that loads from the address it is given. Past the end, that is a SIGSEGV.
          const wasm = "0061736d0100000001060160017f017f030201000503010001070501016600000a0901070020002802000b";
          const { f } = new WebAssembly.Instance(new WebAssembly.Module(Uint8Array.fromHex(wasm))).exports;
          NcclCommunicator.uniqueId();
          const { openLibrary } = await import("../../ffi/loader");
          assert.equal(typeof openLibrary("libucs.so.0"), "number");
          assert.throws(() => f(1 << 20), WebAssembly.RuntimeError);
        };
        const env = doubleEnvironment({ UCX_ERROR_SIGNALS: undefined, UCX_DEBUG_SIGNO: undefined });
        await passAlone(body, { env });
      });
    });
  }),
);
