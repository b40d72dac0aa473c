// Writes a schedule into the GPUs' memory, in the layouts of `DevicePlan` and its parts in schedule.cu.

import type { Operand, Task, TaskGraph } from "../../plan/schedule/tasks";
import { DeviceArray } from "../array";
import type { Device } from "../device";

export const MAX_STRIPES = 16;
const WORD = 8;
/** A task has a counter for each stripe, and then the bytes that each has written. */
const COUNTER_WORDS = 2 * MAX_STRIPES;

/** What one rank lends to every schedule. */
export interface RankResources {
  readonly device: Device;
  readonly barrier: number;
  /** The address of `RING_BYTES`. It is asked for only if the rank has rings. */
  rings(): number;
}

/** One rank's part in a schedule. */
export interface DevicePlan {
  readonly rank: number;
  readonly device: Device;
  readonly address: number;
  readonly tasks: readonly Task[];
  /** The members whose outputs it writes. */
  readonly targets: readonly number[];
}

/** A word, or a list that lies elsewhere and is named by its address. */
type Word = number | readonly Word[];

/** A one-phase schedule of the buffers "input" and "output", ready for the interpreter. It holds no size. */
export class DevicePlans implements Disposable {
  /** For the ranks that have anything to do. */
  readonly all: readonly DevicePlan[];
  readonly graph: TaskGraph;
  readonly #owned = new DisposableStack();
  /** By rank, the tasks that it takes part in, and their counters. */
  readonly #counters = new Map<number, { readonly tasks: readonly Task[]; readonly memory: DeviceArray<"uint8"> }>();

  constructor(graph: TaskGraph, resourcesOf: (rank: number) => RankResources) {
    const phase = graph.phases[0]!;
    const { units, members } = graph.schedule;
    const { starts, strides } = graph.layOut(phase, graph.roomiestChunk, Number.POSITIVE_INFINITY);
    const ranks = [...new Set(phase.tasks.flatMap(({ sender, receiver }) => [sender, receiver]))].sort((a, b) => a - b);
    this.graph = graph;
    for (const rank of ranks) {
      const tasks = phase.tasks.filter(({ sender, receiver }) => sender === rank || receiver === rank);
      const memory = this.#upload(resourcesOf(rank).device, () => Array(tasks.length * COUNTER_WORDS).fill(0));
      this.#counters.set(rank, { tasks, memory });
    }

    const operandOf = ({ buffer, at }: Operand, rank: number): Word[] => {
      if (buffer < 0) return [resourcesOf(rank).rings() + starts[at]!, strides[at]!, phase.rings[at]!.depth];
      return [graph.schedule.buffers[buffer]!.name === "input" ? 0 : 1 + rank, at, 0];
    };
    const waitFor = (task: Task, lag: number, rank: number): Word[] => [this.#countersOf(task, rank), lag, task.sender];
    const describe = (task: Task): Word[] => {
      const { sender, receiver, to, from, waits } = task;
      const counters = this.#countersOf(task, sender);
      const bitsOf = (flag: "isWide" | "isPartial"): number =>
        [to, ...from].reduce((bits, operand, place) => bits + Number(operand[flag]) * 2 ** place, 0);
      return [
        ...[task.stage, task.offset, task.length, from.length],
        ...[bitsOf("isWide"), bitsOf("isPartial"), task.divisor, task.headroom],
        [...operandOf(to, receiver), ...from.flatMap((operand) => operandOf(operand, sender))],
        waits.flatMap(({ task: other, lag, rank }) => waitFor(phase.tasks[other]!, lag, rank)),
        waits.length,
        ...[counters, this.#countersOf(task, receiver), counters + WORD * MAX_STRIPES],
      ];
    };

    this.all = ranks.map((rank): DevicePlan => {
      const { tasks: shared } = this.#counters.get(rank)!;
      const arrivals = shared.filter(({ sender }) => sender !== rank);
      const isLocal = ({ receiver }: Task): number => Number(receiver === rank);
      const tasks = shared.filter(({ sender }) => sender === rank).sort((a, b) => isLocal(a) - isLocal(b));
      const peers = new Set(shared.flatMap(({ sender, receiver }) => [sender, receiver])).difference(new Set([rank]));
      const plan: Word[] = [
        ...[rank, units, phase.stages, resourcesOf(rank).barrier],
        ...[[...peers].flatMap((peer) => [peer, resourcesOf(peer).barrier]), peers.size],
        ...[tasks.flatMap(describe), tasks.length],
        ...[arrivals.flatMap((task) => waitFor(task, 0, rank)), arrivals.length],
      ];
      const { device } = resourcesOf(rank);
      const { address } = this.#upload(device, (start) => flatten(plan, start));
      const targets = new Set([rank, ...tasks.map(({ receiver }) => receiver)]);
      return { rank, device, address, tasks, targets: [...targets].filter((target) => target < members) };
    });
  }

  /** Adds the bytes that each rank's kernels have counted as written to each other. Their streams must be idle. */
  addTraffic(sent: readonly Float64Array[]): void {
    for (const [rank, { tasks, memory }] of this.#counters) {
      const words = new BigUint64Array(memory.read().buffer);
      for (const [t, { sender, receiver }] of tasks.entries()) {
        if (sender !== rank || receiver === rank) continue;
        const written = words.subarray(t * COUNTER_WORDS + MAX_STRIPES, (t + 1) * COUNTER_WORDS);
        sent[rank]![receiver]! += Number(written.reduce((a, b) => a + b));
      }
    }
  }

  [Symbol.dispose](): void {
    this.#owned.dispose();
  }

  #countersOf(task: Task, rank: number): number {
    const { tasks, memory } = this.#counters.get(rank)!;
    return memory.address + WORD * COUNTER_WORDS * tasks.indexOf(task);
  }

  /** It takes a stream of its own, so that it does not wait for the caller's work. */
  #upload(device: Device, wordsAt: (address: number) => number[]): DeviceArray<"uint8"> {
    const memory = this.#owned.use(DeviceArray.polled(device, WORD * wordsAt(0).length));
    using stream = device.createStream();
    memory.order.useOn(stream);
    return memory.write(new Uint8Array(BigUint64Array.from(wordsAt(memory.address), BigInt).buffer));
  }
}

/** Lays the words out from `start` on, with each list after those that name it. */
function flatten(root: readonly Word[], start: number): number[] {
  const words: Word[] = [...root];
  for (const [i, word] of words.entries()) {
    if (typeof word === "number") continue;
    words[i] = start + WORD * words.length;
    for (const inner of word) words.push(inner);
  }
  return words as number[];
}
