// The CPUs that a thread may use.
import { LIBC_ROOM, libc } from "../../ffi/libc";

/** The CPUs that this thread may run on, one bit each. */
export function cpuMask(): Uint8Array {
  const mask = new Uint8Array(LIBC_ROOM.cpu_set_t);
  // It fails only past 1,024 CPUs, where there are enough for everyone.
  return libc.raw.sched_getaffinity(0, mask.length, mask) === 0 ? mask : mask.fill(0xff);
}

export function cpusIn(mask: Uint8Array): number[] {
  const length = 8 * (mask.findLastIndex(Boolean) + 1);
  return Array.from({ length }, (_, cpu) => cpu).filter((cpu) => (mask[cpu >> 3]! >> (cpu & 7)) & 1);
}

/** `sets` names the CPUs that each rank may use. If this rank's are just one for each that has them, that is its home, and otherwise -1. */
export function homeCpuAmong(sets: readonly (string | undefined)[], rank: number): number {
  const rivals = [...sets.keys()].filter((other) => sets[other] === sets[rank]);
  const cpus = cpusIn(cpuMask());
  return rivals.length === cpus.length ? (cpus[rivals.indexOf(rank)] ?? -1) : -1;
}

/** How many CPUs' worth of time a container's quota leaves this process, if that is fewer than it may run on. */
export function cpuQuota(): number {
  const usable = navigator.hardwareConcurrency;
  return usable < cpusIn(cpuMask()).length ? usable : Number.POSITIVE_INFINITY;
}

/** Moves this thread to a CPU that is wanted, if it may use one. It stays free to run on all that it could. */
export function moveToCpu(isWanted: (cpu: number) => boolean): void {
  const mask = cpuMask();
  const wanted = new Uint8Array(mask.length);
  for (const cpu of cpusIn(mask).filter(isWanted)) wanted[cpu >> 3]! |= 1 << (cpu & 7);
  if (libc.raw.sched_setaffinity(0, mask.length, wanted) === 0) libc.raw.sched_setaffinity(0, mask.length, mask);
}
