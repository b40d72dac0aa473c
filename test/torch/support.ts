import { dirname, join } from "node:path";
import { freePort, run } from "../support/processes";

/** A Python script that runs another, with the double in place of PyTorch's NCCL. */
export const ON_DOUBLE = join(import.meta.dir, "on_double.py");

/** Runs a command as each rank of a job of this machine. By default the agent runs the store. */
export function torchrun(size, command, { flags, env } = {}) {
  flags ??= `--master-addr 127.0.0.1 --master-port ${freePort()}`;
  const PATH = `${dirname(process.execPath)}:${process.env.PATH}`;
  return run(["torchrun", "--nproc-per-node", `${size}`, ...flags.split(" "), "--no-python", ...command], {
    env: { PATH, ...env },
  });
}
