// The two ways into a job. The work of each loads on first use.
import type { Accumulation, TransportChoice } from "../../core/transports";
import type { Device } from "../../cuda/internal";
import type { Topology } from "../../topology/topology";
import type { Algorithm } from "../select/policy";
import { type Communicator, pendingInits } from "./communicator";

/** How a rank joins its job. */
export interface InitOptions {
  /** Every rank passes the same. One that cannot carry a kind of buffer leaves that kind to `auto`. */
  readonly transport?: TransportChoice;
  /** `auto` plans large messages where that pays, and `planned` plans all that it can. Every rank passes the same. */
  readonly algorithm?: Algorithm;
  /** `native` lets NCCL round 16-bit floats at every hop, which is faster. Every rank passes the same. */
  readonly accumulate?: Accumulation;
  /** A preset, a file or an object, as for `bunccl plan`. Rank r is its GPU r. Every rank passes the same. */
  readonly topology?: string | Topology;
  /** Milliseconds that any one wait may last, or `Infinity`. The default is `BUNCCL_TIMEOUT`, or 10 minutes. */
  readonly timeout?: number;
  /** This rank's GPU. By default the ranks of a machine take the GPUs that they can see in turn. */
  readonly device?: number | Device;
}

/**
 * The latest call of `init`, which the next waits for. Calls take different times to get ready, so they would
 * otherwise overtake each other on some ranks, and join the wrong communicators.
 */
let latest: Promise<void> = Promise.resolve();

/**
 * Waits for every rank of the job to call it, and connects them. It works under `bunccl run`, mpirun, srun and
 * torchrun. A script that runs alone is a job of one rank.
 *
 * @example using comm = await init();
 */
export async function init(options?: InitOptions): Promise<Communicator> {
  const [earlier, { promise, resolve }] = [latest, Promise.withResolvers<void>()];
  latest = promise;
  pendingInits.count++;
  try {
    await earlier;
    return await (await import("./connect")).connect(options);
  } finally {
    pendingInits.count--;
    resolve();
  }
}

/** How `spawn` starts its ranks. The options of `init` go to each of them. */
export interface SpawnOptions extends Omit<InitOptions, "device"> {
  /** How many ranks to start. */
  readonly ranks: number;
  /** Whether each rank is a Worker of this process. By default it is a process of its own. */
  readonly threads?: boolean;
  /** Each rank gets a copy of it, as by `structuredClone`. Threads share any SharedArrayBuffer in it. */
  readonly data?: unknown;
  /** Whether ranks run on after one has failed. One that they have gone on without fails nothing, and its result is undefined. */
  readonly keepGoing?: boolean;
  /** The number of the GPU that all ranks share. By default they take the GPUs in turn. */
  readonly device?: number;
}

/**
 * Runs a job on this machine. Each rank calls the module's default export with its communicator and `data`, and ends when
 * that has returned. It resolves with their results in rank order, or rejects with the first failure once all have ended.
 *
 * @example const sums = await spawn<number>("./rank.ts", { ranks: 4 });
 */
export function spawn<T = unknown>(
  module: string | URL,
  options: SpawnOptions & { keepGoing: true },
): Promise<(T | undefined)[]>;
export function spawn<T = unknown>(module: string | URL, options: SpawnOptions): Promise<T[]>;
export async function spawn<T>(module: string | URL, options: SpawnOptions): Promise<T[]> {
  return (await (await import("../spawn/parent")).runRanks(module, options)) as T[];
}
