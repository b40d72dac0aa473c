// The contenders for what a call on one GPU costs.
import { dirname, join } from "node:path";
import { libcudart, libnccl } from "bunccl/ffi";
import { ncclVersion } from "bunccl/nccl";
import { attempt, skip } from "../support";
import type { Entry } from "./contender";
import { CLI, type Setup, torchVersion, WORKERS } from "./entries";

/** One rank of NCCL from C, and through bunccl/nccl. */
export function thinNcclEntries(setup: Setup): Entry[] {
  return [rankEntry(setup, "bunccl/nccl", 1, "thin"), ...ncclEntries(setup)];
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
const ncclFlags = (): string[] =>
  [libnccl.path, libcudart.path].flatMap((path) => [
    path,
    `-I${join(dirname(path), "../include")}`,
    `-Wl,-rpath,${dirname(path)}`,
  ]);

function ncclEntries({ folder, maxBytes }: Setup): Entry[] {
  if (!libnccl.isInstalled()) return skip("NCCL", "it is not installed");
  const program = join(folder, "nccl");
  if (attempt(["cc", "-O3", join(WORKERS, "nccl.c"), ...ncclFlags(), "-o", program]) === undefined)
    return skip("NCCL", "its worker needs a C compiler, nccl.h and CUDA's headers");
  const LD_LIBRARY_PATH = [dirname(libnccl.path), process.env.LD_LIBRARY_PATH].filter(Boolean).join(":");
  const commands = (socket: string): string[][] => [[program, socket, `${maxBytes}`, "0"]];
  return [{ name: `NCCL ${ncclVersion().text}`, role: "peer", workers: 1, commands, environment: { LD_LIBRARY_PATH } }];
}
