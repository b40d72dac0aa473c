// Peer access can be advertised and yet hang or lose data, as it does behind an IOMMU or ACS.
import { BuncclError, note } from "../core/error";
import type { Steps } from "../core/operation";
import { KiB } from "../core/size";
import type { DeviceArray } from "./array";
import { brokenPeers, type Device, pairOf } from "./device";
import type { Stream } from "./stream";

export const SAMPLE_BYTES = 64 * KiB;
/** A link is broken if this many local copies, this far apart, finish while a copy over it does not. */
const [OVERTAKINGS, LOCAL_COPY_MS] = [40, 200];
/** A stuck copy may hold up the local ones too. */
const BUSY_MS = 60_000;

/** The pairs that this process has tried, each in one direction. */
const tried = new Set<string>();

/** No byte is 0, which is what a new array holds. */
export function sampleFor(seed: number): Uint8Array {
  return Uint8Array.from({ length: SAMPLE_BYTES }, (_, i) => 1 + ((i + seed) % 251));
}

export const isSample = (array: DeviceArray, seed: number): boolean =>
  Buffer.from(sampleFor(seed)).equals(array.read() as Uint8Array);

/** A sample on a GPU, with a spare byte after it for `sendSample`. */
export function newSample(device: Device, seed: number): DeviceArray {
  return device.alloc("uint8", SAMPLE_BYTES + 1).write(Buffer.concat([sampleFor(seed)], SAMPLE_BYTES + 1));
}

/**
 * Copies a sample to an address on another GPU, and says whether that finished. A GPU that is busy holds up every copy,
 * so the link is blamed only once many copies within the GPU have overtaken this one.
 */
export function sendSample(sample: DeviceArray, stream: Stream, address: number): boolean {
  let isLate = false;
  const giveUpIfLate = (): void => {
    if (isLate) throw new BuncclError("timeout", "A peer copy did not finish.");
  };
  let beside: Stream | undefined;
  let localCopy: Steps | undefined;
  let [overtakings, copiedAt] = [0, 0];
  stream.addWatchdog({
    closed: false,
    check(waited) {
      isLate ||= overtakings >= OVERTAKINGS || waited > BUSY_MS;
      giveUpIfLate();
      if (waited < copiedAt + LOCAL_COPY_MS || localCopy?.next().done === false) return;
      if (localCopy) overtakings++;
      if (!beside) {
        beside = stream.device.createStream();
        beside.addWatchdog({ closed: false, check: giveUpIfLate });
      }
      beside.copy(sample.address + SAMPLE_BYTES, sample.address, 1);
      [localCopy, copiedAt] = [beside.passed(), waited];
    },
  });
  stream.copy(address, sample.address, SAMPLE_BYTES);
  stream.drain();
  if (!isLate) beside?.close();
  if (isLate)
    note(
      "A copy between GPUs is stuck, and the driver can free no memory in this process while it is. See `bunccl doctor`.",
    );
  return !isLate;
}

export function noteBroken(pairs: readonly string[]): void {
  note(
    `Peer access is advertised, but a copy failed from ${pairs.join(", and from ")}. It is avoided, and NCCL_P2P_DISABLE is ` +
      "set, which is slower. Run `bunccl doctor`, and check ACS and the IOMMU.",
  );
}

/** Tries each pair of these GPUs that claims peer access, once in a process. Returns whether any is newly found broken. */
export function testDevicePeers(devices: readonly Device[]): boolean {
  const failed: string[] = [];
  for (const from of devices) {
    for (const to of devices) {
      const key = `${from.ordinal} ${to.ordinal}`;
      if (from.ordinal === to.ordinal || tried.has(key) || !from.canAccessPeer(to)) continue;
      tried.add(key);
      if (copies(from, to)) continue;
      brokenPeers.add(pairOf(from.ordinal, to.ordinal));
      failed.push(`${from} to ${to}`);
    }
  }
  if (failed.length > 0) noteBroken(failed);
  return failed.length > 0;
}

function copies(from: Device, to: Device): boolean {
  try {
    from.enablePeerAccess(to);
  } catch {
    // A GPU takes only so many peers. That says nothing of the link.
    return true;
  }
  using target = to.alloc("uint8", SAMPLE_BYTES);
  to.stream.synchronize();
  using sample = newSample(from, from.ordinal);
  using stream = from.createStream();
  if (!sendSample(sample, stream, target.address)) return false;
  if (isSample(target, from.ordinal)) return true;
  from.disablePeerAccess(to);
  to.disablePeerAccess(from);
  return false;
}
