// The process that probes.ts starts. It answers over Bun's channel, since libraries write to standard output.
import { LIBC, libc } from "../../../ffi/libc";
import { bytesOf } from "../../core/element";
import { MiB } from "../../core/size";
import type { DeviceArray } from "../../cuda/array";
import { Device } from "../../cuda/device";
import { isCudaAware, startMpi } from "../../mpi/runtime";
import { POISON, TestData } from "../data";
import type { Reading } from "./links";

const BYTES = 64 * MiB;
const [LONG_COPIES, SHORT_COPIES] = [4, 100];

/** The message must have left before the next step, which may never return. */
const tell = (answer: unknown): Promise<unknown> =>
  new Promise((resolve) => process.send!(answer, undefined, undefined, resolve));

function copyBetween(source: DeviceArray<"uint8">, target: DeviceArray<"uint8">, seed: number): Reading {
  const [from, to] = [source.device, target.device];
  const hasPeerAccess = from.canAccessPeer(to) && to.canAccessPeer(from);
  for (const [a, b] of hasPeerAccess
    ? [
        [from, to],
        [to, from],
      ]
    : [])
    a!.enablePeerAccess(b!);
  const data = TestData.of({ pattern: "sendrecv", dtype: "uint8", count: BYTES }, 1);
  const host = new Uint8Array(BYTES);
  data.fill(host, seed);
  source.write(host);
  target.fillBytes(POISON);
  to.synchronize();
  const time = (bytes: number, copies: number): number => {
    const start = Bun.nanoseconds();
    for (let i = 0; i < copies; i++) from.stream.copy(target.address, source.address, bytes);
    from.stream.synchronize();
    return (Bun.nanoseconds() - start) / copies;
  };
  time(BYTES, 1);
  bytesOf(host).fill(0);
  const wrong = data.countWrong(target.read(host), seed);
  if (wrong > 0) return { error: `${wrong} of ${BYTES} bytes arrived wrong.` };
  const best = (bytes: number, copies: number): number => Math.min(time(bytes, copies), time(bytes, copies));
  return {
    bandwidth: BYTES / best(BYTES, LONG_COPIES),
    latency: best(8, SHORT_COPIES) / 1e3,
    lacksPeerAccess: !hasPeerAccess,
  };
}

libc.raw.prctl(LIBC.PR_SET_PDEATHSIG, LIBC.SIGKILL);
const [question, argument] = process.argv.slice(2);
try {
  if (question === "mpi") {
    startMpi();
    await tell(isCudaAware());
  }
  const devices = new Map<number, Device>();
  for (const [i, pair] of (JSON.parse(argument ?? "[]") as [number, number][]).entries()) {
    const [from, to] = pair.map((ordinal) => devices.getOrInsertComputed(ordinal, () => new Device(ordinal)));
    using source = from!.alloc("uint8", BYTES);
    using target = to!.alloc("uint8", BYTES);
    await tell(true);
    await tell(copyBetween(source, target, i));
  }
} catch (error) {
  await tell({ error: (error as Error).message });
}
process.disconnect!();
