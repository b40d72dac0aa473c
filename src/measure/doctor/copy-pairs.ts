import { bytesOf } from "../../core/element";
import { MiB } from "../../core/size";
import { Device, type DeviceArray } from "../../cuda/internal";
import { POISON, TestData } from "../timing/data";
import type { Reading } from "./links";

const BYTES = 64 * MiB;
const [LONG_COPIES, SHORT_COPIES] = [4, 100];

/** For each pair of GPUs, yields `true` once they are open, and then how the first copies to the second. It ends at an error. */
export function* copyPairs(pairs: readonly (readonly [number, number])[]): Generator<true | Reading> {
  try {
    using opened = new DisposableStack();
    const devices = new Map<number, Device>();
    for (const [i, pair] of pairs.entries()) {
      const [from, to] = pair.map((ordinal) =>
        devices.getOrInsertComputed(ordinal, () => opened.use(new Device(ordinal))),
      );
      using source = from!.alloc("uint8", BYTES);
      using target = to!.alloc("uint8", BYTES);
      yield true;
      yield copyBetween(source, target, i);
    }
  } catch (error) {
    yield { error: (error as Error).message };
  }
}

function copyBetween(source: DeviceArray<"uint8">, target: DeviceArray<"uint8">, seed: number): Reading {
  const [from, to] = [source.device, target.device];
  const hasPeerAccess = from.canAccessPeer(to) && to.canAccessPeer(from);
  if (hasPeerAccess) {
    from.enablePeerAccess(to);
    to.enablePeerAccess(from);
  }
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
