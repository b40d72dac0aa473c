// The contenders on GPUs.
import { existsSync } from "node:fs";
import { dirname, join } from "node:path";
import { libcudart, libnccl } from "bunccl/ffi";
import { ncclVersion } from "bunccl/nccl";
import { attempt, skip } from "../support";
import type { Entry } from "./contender";
import { CLI, type Setup, torchVersion, WORKERS } from "./entries";

/** Every rank in one process. */
export function gpuEntries(setup: Setup, devices: readonly number[]): Entry[] {
  const ours = (name: string, role: Entry["role"], mode: string): Entry => ({
    name,
    role,
    workers: 1,
    commands: (socket) => [
      [process.execPath, join(WORKERS, "gpu.ts"), socket, `${setup.maxBytes}`, mode, ...devices.map(String)],
    ],
  });
  const shared = new Set(devices).size < devices.length;
  return [
    ours("bunccl", "bunccl", "ipc"),
    ...ncclEntries(setup, devices, shared),
    ...(shared ? [ours("copy", "reference", "copy")] : []),
  ];
}

/** A process for each rank. */
export function processEntries(setup: Setup, devices: readonly number[]): Entry[] {
  const shared = new Set(devices).size < devices.length;
  return [rankEntry(setup, "bunccl", devices.length, "ipc"), ...ncclEntries(setup, devices, shared, true)];
}

/** One rank of NCCL from C, and through bunccl/nccl. */
export function thinNcclEntries(setup: Setup): Entry[] {
  return [rankEntry(setup, "bunccl/nccl", 1, "thin"), ...ncclEntries(setup, [0], false)];
}

/** One rank over NCCL, through a Communicator and through torch.distributed. */
export function frameworkEntries(setup: Setup): Entry[] {
  const version = torchVersion();
  if (!version) return skip("torch.distributed", "python3 has no PyTorch");
  const commands = (socket: string): string[][] => [["python3", join(WORKERS, "torch-nccl.py"), socket]];
  return [rankEntry(setup, "bunccl", 1, "nccl"), { name: `torch ${version}`, role: "peer", workers: 1, commands }];
}

function rankEntry({ maxBytes }: Setup, name: string, ranks: number, mode: string): Entry {
  const worker = join(WORKERS, "gpu-rank.ts");
  const commands = (socket: string): string[][] => [
    [process.execPath, CLI, "run", "-n", `${ranks}`, worker, socket, `${maxBytes}`, mode],
  ];
  return { name, role: "bunccl", workers: ranks, commands };
}

/** For a C compiler, so that its program uses the libraries that bunccl does. */
export const ncclFlags = (): string[] =>
  [libnccl.path, libcudart.path].flatMap((path) => [
    path,
    `-I${join(dirname(path), "../include")}`,
    `-Wl,-rpath,${dirname(path)}`,
  ]);

function ncclEntries({ folder, maxBytes }: Setup, devices: readonly number[], shared: boolean, apart = false): Entry[] {
  if (!libnccl.isInstalled()) return skip("NCCL", "it is not installed");
  const { code, text } = ncclVersion();
  if (shared && code < 23000) return skip(`NCCL ${text}`, "sharing a GPU needs 2.30 or later");

  const program = join(folder, "nccl");
  if (
    !existsSync(program) &&
    attempt(["cc", "-O3", join(WORKERS, "nccl.c"), ...ncclFlags(), "-o", program]) === undefined
  ) {
    return skip("NCCL", "its worker needs a C compiler, nccl.h and CUDA's headers");
  }
  const entry = (name: string, environment: Record<string, string>): Entry => ({
    name,
    role: "peer",
    workers: apart ? devices.length : 1,
    commands: (socket) =>
      apart
        ? devices.map((device, rank) => [
            "env",
            `RANK=${rank}`,
            `RANKS=${devices.length}`,
            program,
            socket,
            `${maxBytes}`,
            `${device}`,
          ])
        : [[program, socket, `${maxBytes}`, ...devices.map(String)]],
    environment: {
      LD_LIBRARY_PATH: [dirname(libnccl.path), process.env.LD_LIBRARY_PATH].filter(Boolean).join(":"),
      ...environment,
    },
  });
  if (!shared) return [entry(`NCCL ${text}`, {})];
  // Ranks on one GPU hang unless all their blocks fit it together. Which count is best depends on the size.
  return [64, 128].map((total) => {
    const blocks = String(Math.floor(total / devices.length));
    const sharing = {
      NCCL_MULTI_RANK_GPU_ENABLE: "1",
      NCCL_NVLS_ENABLE: "0",
      NCCL_MIN_CTAS: blocks,
      NCCL_MAX_CTAS: blocks,
    };
    return entry(`NCCL ${text}, ${blocks} CTAs`, sharing);
  });
}
