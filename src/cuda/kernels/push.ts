import { store64 } from "../../../ffi/struct";
import { type Call, GATHERS, REDUCES, SCATTERS } from "../../core/call";
import { reductionKey } from "../../core/operator";
import { clip, KiB, MiB, roundDown, roundUp } from "../../core/size";
import type { DeviceArray } from "../array";
import type { Device } from "../device";
import { LaunchShape, type Module, ParameterBlock } from "../module";
import type { Stream } from "../stream";
import { LIMITS, loadBuiltin, reductionArgs } from "./builtin";
import { DEADLINE_SLOTS, type Deadline, setDeadline, zeroed } from "./peers";

const { THREADS, PUSH_WORDS, PUSH_DEPTH } = LIMITS;
const INBOX_BYTES = 8 * MiB;

/**
 * How the ranks reach each other: over links, or on one GPU. There, processes take turns, so their streams wait for the
 * peers between the two parts of a call.
 */
export type Placement = "linked" | "shared" | "parted";

/**
 * The most that a rank sends in one shot, the same where two are possible, and the longest message that goes in two. Flags
 * double the bytes, so a longer one is faster with barriers. Those cost more over a link, which they cross several times.
 */
export const PUSH_LIMITS = {
  linked: { oneShot: MiB, unsliced: 256 * KiB, twoShot: MiB },
  shared: { oneShot: 256 * KiB, unsliced: 256 * KiB, twoShot: 128 * KiB },
  parted: { oneShot: MiB, unsliced: Number.POSITIVE_INFINITY, twoShot: 0 },
};

// The layout of `Exchange` in push.cu: words, then slots, then a `Route` of four slots for each team.
const [RANK, PARTS, SHOTS, SPAN, CODE, COUNT] = [0, 1, 2, 3, 4, 5];
const DEADLINE = 3;
const INPUT = DEADLINE + DEADLINE_SLOTS;
const [TICKET, OUTPUT, ROUTES, ROUTE_SLOTS] = [INPUT - 1, INPUT + 1, INPUT + 2, 4];
export const [SEND, RECEIVE] = [1, 2];

const teamOf = (size: number): number => roundDown(THREADS / size, 16);

/** The size of a `Lane`. */
export const laneBytes = (size: number): number =>
  256 + roundUp(16 * PUSH_DEPTH * (size - 1), 128) + 16 * PUSH_DEPTH * (size - 1) * PUSH_WORDS * teamOf(size);

/** The next kernel's blocks wait beside these, and the two grids must still leave room for others. */
const lanesFor = (size: number, maxBlocks: number): number =>
  Math.min(Math.ceil(0.75 * maxBlocks), Math.floor(INBOX_BYTES / laneBytes(size)));

export const newInbox = (device: Device, size: number, maxBlocks: number): DeviceArray =>
  zeroed(device, lanesFor(size, maxBlocks) * laneBytes(size));

/** One rank's buffers, and where it runs. */
interface Launch {
  readonly inputAddress: number;
  readonly outputAddress: number;
  readonly stream: Stream;
}

/** Launches the kernel that pushes short messages into the peers' inboxes. */
export class PushKernels {
  readonly #devices: readonly Device[];
  readonly #inboxes: readonly number[];
  readonly #size: number;
  readonly #lanes: number;
  readonly #limits: (typeof PUSH_LIMITS)[Placement];
  /** A call in two parts must be one round. */
  readonly #mostBytes: number;
  /** By rank. Each keeps its last call's routes. */
  readonly #parameters: ParameterBlock[] = [];
  readonly #layouts: (object | undefined)[] = [];
  readonly #shape: LaunchShape;
  /** What a team moves with a word for each thread. */
  readonly #teamBytes: number;
  readonly #modules = new Map<number, readonly Module[]>();

  /** `devices` are those that this thread drives, and `inboxes` every rank's. All ranks give the same `maxBlocks`. */
  constructor(devices: readonly Device[], inboxes: readonly number[], maxBlocks: number, placement: Placement) {
    this.#devices = devices;
    this.#inboxes = inboxes;
    this.#size = inboxes.length;
    this.#lanes = lanesFor(this.#size, maxBlocks);
    this.#limits = PUSH_LIMITS[placement];
    this.#shape = new LaunchShape(this.#size * teamOf(this.#size));
    this.#shape.startsEarly = placement !== "parted";
    this.#teamBytes = 8 * teamOf(this.#size);
    this.#mostBytes = placement === "parted" ? this.#lanes * PUSH_WORDS * this.#teamBytes : Number.POSITIVE_INFINITY;
  }

  /** Whether a call is short enough. */
  takes(call: Call): boolean {
    const limits = this.#limits;
    if (this.#size === 1 || call.bytes > this.#mostBytes) return false;
    return this.#isTwoShot(call) ? call.bytes <= limits.twoShot : call.bytes * (this.#size - 1) <= limits.oneShot;
  }

  /** The kernel for each device. Loading can wait for the GPU, so it comes before any rank's launch. */
  modulesFor(call: Call): readonly Module[] {
    const key = call.has(REDUCES) ? reductionKey(call.type, call.op) : -1;
    return this.#modules.get(key) ?? this.#load(key, call);
  }

  prepareGraph(module: Module, stream: Stream, rank: number, deadline: Deadline): void {
    module.prepareGraph(stream, this.#parameters[rank] ?? this.#newParameters(rank, deadline));
  }

  launch(module: Module, call: Call, rank: number, on: Launch, deadline: Deadline, parts = SEND | RECEIVE): void {
    const parameters = this.#parameters[rank] ?? this.#newParameters(rank, deadline);
    const words = parameters.values;
    const { layout } = call;
    if (words[CODE] !== call.code || words[COUNT] !== call.signature >>> 0 || layout !== this.#layouts[rank]) {
      this.#layouts[rank] = layout;
      this.#setRoutes(words, call, rank);
    }
    words[PARTS] = parts;
    store64(words, 2 * INPUT, on.inputAddress);
    store64(words, 2 * OUTPUT, on.outputAddress);
    words[2 * TICKET] = deadline.ticket;
    const shape = this.#shape;
    shape.isGraph = deadline.isGraph;
    shape.gridX = Math.min(this.#lanes, Math.ceil(words[SPAN]! / this.#teamBytes));
    module.launch(on.stream, shape, parameters);
  }

  /** Each rank then makes one slice of the result, and passes it on. No rank sends or gets the message more than twice. */
  #isTwoShot(call: Call): boolean {
    const size = this.#size;
    return size > 2 && !call.has(SCATTERS | GATHERS) && call.bytes * (size - 1) > this.#limits.unsliced;
  }

  #load(key: number, call: Call): readonly Module[] {
    const args = call.has(REDUCES) ? [...reductionArgs(call.type, call.op), 1] : ["uint8", "sum", 0];
    return this.#modules.getOrInsert(key, loadBuiltin(this.#devices, "push.cu", "push", [...args, this.#size]));
  }

  #newParameters(rank: number, deadline: Deadline): ParameterBlock {
    const parameters = new ParameterBlock([ROUTES + ROUTE_SLOTS * this.#size]);
    parameters.values[RANK] = rank;
    setDeadline(parameters, DEADLINE, deadline);
    for (let team = 0; team < this.#size; team++)
      parameters.set(ROUTES + ROUTE_SLOTS * team, this.#inboxes[(rank + team) % this.#size]!);
    this.#parameters[rank] = parameters;
    return parameters;
  }

  #setRoutes(words: Uint32Array, call: Call, rank: number): void {
    const { size, bytes } = call;
    const slice = this.#isTwoShot(call) ? roundUp(bytes / size, 128) : 0;
    const own = clip(rank * slice, slice, bytes);
    words[CODE] = call.code;
    words[COUNT] = call.signature;
    words[SHOTS] = slice ? 2 : 1;
    words[SPAN] = slice || bytes;
    for (let team = 0; team < size; team++) {
      const to = (rank + team) % size;
      const from = (rank + size - team) % size;
      let at = 2 * (ROUTES + ROUTE_SLOTS * team + 1);
      if (slice) {
        words[at++] = to * slice;
        words[at++] = call.sends(rank) ? clip(to * slice, slice, bytes) : 0;
        words[at++] = call.sends(from) ? own : 0;
        words[at++] = call.receives(to) ? own : 0;
        words[at++] = from * slice;
        words[at] = call.receives(rank) ? clip(from * slice, slice, bytes) : 0;
      } else {
        words[at++] = call.inputOffset(rank, to);
        words[at++] = call.bytesBetween(rank, to);
        words[at++] = call.bytesBetween(from, rank);
        words[at++] = 0;
        words[at++] = call.outputOffset(from, rank);
        words[at] = call.bytesBetween(from, rank);
      }
    }
  }
}
