// The test of peer access, between the GPUs of one process, and what follows from it for NCCL.
import { brokenPeers, type Device, onDemand, pairOf } from "../cuda/internal";
import { avoidPeerAccess, ncclUsesBrokenLinks, objectionToLateness } from "../nccl/environment";
import { NcclHandle } from "../nccl/handle";

/** A link that fails counts as missing from then on, and an NCCL that has yet to start keeps off it. */
export function testLinks(devices: readonly Device[]): void {
  if (onDemand.peerTest().testDevicePeers(devices)) avoidPeerAccess();
}

/** A rank for each GPU. It is refused if NCCL would take a link between them that is broken. */
export function openTested(devices: readonly Device[], timeout: number): NcclHandle[] {
  testLinks(devices);
  const cut = devices.flatMap((one, rank) =>
    devices.some((other) => brokenPeers.has(pairOf(one.ordinal, other.ordinal))) ? rank : [],
  );
  if (cut.length > 0 && ncclUsesBrokenLinks()) throw objectionToLateness(cut);
  return NcclHandle.openAll(devices, timeout);
}

export function areDistinct(devices: readonly Device[]): boolean {
  return new Set(devices.map(({ ordinal }) => ordinal)).size === devices.length;
}
