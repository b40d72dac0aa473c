import { checkNoOptions, isBranch, type NoOptions } from "../../core/arguments";
import { type Counts, scanOf } from "../../core/bind";
import { COLLECTIVE, DATA_CALLS } from "../../core/call";
import { callSite, show, thrownAt, usageError } from "../../core/error";
import { Device, type DeviceArray, meet, type Stream } from "../../cuda/internal";
import { heedSignals, watchSignals } from "../../host/signals";
import type { fusedOn } from "../fused/group";
import type { ExplainedCall, ExplainOptions, Explanation } from "../select/explain";
import type { LinkTraffic } from "../select/traffic";
import type { CountsOption, OpOption, RootOption, ScanOptions } from "../types";
import type { Arrays, GroupBinder, Peers, RootArrays } from "./binder";
import type { GroupDispatch, GroupSettings } from "./dispatch";
import type { GroupGraph } from "./graph";
import type { GroupLayout, GroupPathOptions } from "./layout";
import type { GroupTransfers } from "./p2p";

/** How a group moves data. */
export interface DeviceGroupOptions extends GroupPathOptions {
  /** `auto` means whichever is faster between distinct GPUs, and `ipc` when members share a GPU or NCCL is missing. */
  readonly transport?: GroupSettings["transport"];
  /** `native` lets NCCL round 16-bit floats at every hop, which is faster. The default is `float32`. */
  readonly accumulate?: GroupSettings["accumulate"];
  /** Milliseconds that any one wait may last. The default is `BUNCCL_TIMEOUT`, or 10 minutes. */
  readonly timeout?: number;
}

/** What every call of a group's takes. */
export interface GroupStreamOption {
  /** For each member, the stream to run on, in place of its device's own. */
  readonly stream?: readonly Stream[];
}

/** For the calls that work in place by default. */
export interface GroupBufferOptions extends GroupStreamOption {
  /** For each member, where its result goes, in place of its input. */
  readonly out?: Arrays;
}

/** For an all-to-all with uneven blocks. */
export interface GroupAllToAllOptions extends GroupStreamOption {
  /** For each member, the elements that it sends to each. */
  readonly sendCounts?: readonly Counts[];
  /** For each member, the elements that it gets from each. They follow from `sendCounts`, and may be left out. */
  readonly recvCounts?: readonly Counts[];
}

/** What a group passes on to those that are split from it. */
interface Inheritance extends GroupSettings {
  layOut(devices: readonly Device[]): GroupLayout | undefined;
}

const ASYNC_CALLS = [...Object.values(DATA_CALLS), "scan", "sendRecv", "group", "barrier"] as const;

/** A group's calls as promises, which resolve once the work has finished on every member. */
export type AsyncGroupCalls = {
  readonly [Name in (typeof ASYNC_CALLS)[number]]: (...args: Parameters<DeviceGroup[Name]>) => Promise<void>;
};

/**
 * Several GPUs driven by one process. It has the Communicator's calls, each with one array for every member, and
 * `root` as a position in `devices`. They are enqueued on the members' streams; `read()` and freeing come after.
 *
 * @example
 * using gpus = await DeviceGroup.open([0, 1]);
 * const xs = gpus.devices.map((device) => device.alloc("float32", 1024));
 * gpus.allReduce(xs);
 */
export class DeviceGroup implements Disposable {
  /** The members, in rank order. Each is its own Device with its own stream, even where a GPU repeats. */
  readonly devices: readonly Device[];
  /** The number of members, without helpers. */
  readonly size: number;
  /** The same calls, as promises. */
  readonly async: AsyncGroupCalls;
  readonly #settings: Inheritance;
  readonly #dispatch: GroupDispatch;
  readonly #owned: DisposableStack;
  readonly #binder: GroupBinder;
  readonly #transfers: GroupTransfers;
  #fused: ReturnType<typeof fusedOn> | undefined;

  /**
   * Opens the GPUs with these numbers. No other GPU is touched, except for `helpers` that a plan uses.
   *
   * @example using gpus = await DeviceGroup.open([0, 1], { helpers: [2, 3] });
   */
  static async open(members: readonly number[], options?: DeviceGroupOptions): Promise<DeviceGroup> {
    const { parseGroupOptions } = await import("../options");
    const { numbers, pathOptions, ...settings } = parseGroupOptions(members, options);
    watchSignals();
    const layouts = pathOptions && (await import("./layout"));
    const layout = await layouts?.layOutGroup(numbers, pathOptions!);
    const layOutPart = await layouts?.layOutParts(numbers, pathOptions!, layout!);
    using owned = new DisposableStack();
    const devices = (layout?.members ?? numbers).map((ordinal) => owned.use(new Device(ordinal)));
    const layOut = (part: readonly Device[]): GroupLayout | undefined =>
      part.length > 1 ? layOutPart?.(part.map((device) => devices.indexOf(device))) : undefined;
    return new DeviceGroup(devices, { ...settings, layOut }, layout, owned);
  }

  /** Once nothing can fail, it takes over what `owned` holds. */
  private constructor(
    devices: Device[],
    settings: Inheritance,
    layout: GroupLayout | undefined,
    owned: DisposableStack,
  ) {
    const { GroupBinder } = require("./binder") as typeof import("./binder");
    const { GroupDispatch } = require("./dispatch") as typeof import("./dispatch");
    const { GroupTransfers } = require("./p2p") as typeof import("./p2p");
    this.devices = Object.freeze(devices);
    this.size = devices.length;
    this.#settings = settings;
    this.#dispatch = owned.use(new GroupDispatch(devices, settings, layout));
    this.#owned = owned.move();
    this.#binder = new GroupBinder(devices);
    this.#transfers = new GroupTransfers(devices, settings.timeout);
    this.async = Object.fromEntries(
      ASYNC_CALLS.map((name) => [name, (...args: unknown[]) => this.#await(name, args)]),
    ) as unknown as AsyncGroupCalls;
  }

  /** The transport of the direct path: `"nccl"` or `"ipc"`. Where the other was timed to be faster, see `explain()`. */
  get transport(): string {
    return this.#dispatch.name;
  }

  /**
   * Says what a call would run on (the transport, and any planned trees), and why.
   *
   * @example console.log(gpus.explain("broadcast", { bytes: 2 ** 26 }).reason);
   */
  explain(collective: ExplainedCall = "allReduce", options?: ExplainOptions): Explanation {
    this.#checkOpen();
    return this.#dispatch.selector.explain(collective, options);
  }

  /** Waits for the work so far, and returns the bytes that planned calls have moved between each two GPUs. */
  traffic(options?: NoOptions): LinkTraffic[] {
    checkNoOptions(options);
    this.#checkUncaptured("traffic()");
    return this.#dispatch.traffic();
  }

  /** Combines the members' arrays, and gives all the result. With a tree of arrays for each member, it fuses them. */
  allReduce(xs: Arrays | readonly object[], options?: GroupBufferOptions & OpOption): void {
    this.#runWhole(COLLECTIVE.allReduce, COLLECTIVE.fused, xs, options);
  }

  /** Combines the members' arrays for the root. The others' stay as they were. */
  reduce(xs: Arrays, options?: GroupBufferOptions & OpOption & RootOption): void {
    this.#open.whole(COLLECTIVE.reduce, xs, options);
    this.#run();
  }

  /** Gives member r the arrays of members 0 to r, combined in that order. */
  scan(xs: Arrays, options?: GroupBufferOptions & OpOption & Pick<ScanOptions, "exclusive">): void {
    this.#open.whole(scanOf(options), xs, options);
    this.#run();
  }

  /** Copies the root's array, or tree of arrays, to every member. */
  broadcast(xs: Arrays | readonly object[], options?: GroupBufferOptions & RootOption): void {
    this.#runWhole(COLLECTIVE.broadcast, COLLECTIVE.fusedBroadcast, xs, options);
  }

  /** Gives every member every member's array, packed in order. */
  allGather(xs: Arrays, outs: Arrays, options?: GroupStreamOption & CountsOption): void {
    this.#open.blocks(COLLECTIVE.allGather, xs, outs, options);
    this.#run();
  }

  /** The same for the root alone, whose `out` need not be in a list. */
  gather(xs: Arrays, out: RootArrays, options?: GroupStreamOption & CountsOption & RootOption): void {
    this.#open.blocks(COLLECTIVE.gather, xs, out, options);
    this.#run();
  }

  /** Gives member r block r of the combined arrays. */
  reduceScatter(xs: Arrays, outs: Arrays, options?: GroupStreamOption & CountsOption & OpOption): void {
    this.#open.blocks(COLLECTIVE.reduceScatter, xs, outs, options);
    this.#run();
  }

  /** Gives member r block r of the root's `x`, which need not be in a list. */
  scatter(x: RootArrays, outs: Arrays, options?: GroupStreamOption & CountsOption & RootOption): void {
    this.#open.blocks(COLLECTIVE.scatter, x, outs, options);
    this.#run();
  }

  /** Block r of a member's array goes to member r, and block r of its `out` comes from it. */
  allToAll(xs: Arrays, outs: Arrays, options?: GroupAllToAllOptions): void {
    this.#open.allToAll(xs, outs, options);
    this.#run();
  }

  /** Inside `group`: the member that `x` was allocated from sends it. */
  send(x: DeviceArray, to: number | null, options?: NoOptions): void {
    checkNoOptions(options);
    if (to !== null) this.#transfers.add(true, x, to);
  }

  /** Inside `group`: the member that `x` was allocated from receives into it. */
  recv(x: DeviceArray, from: number | null, options?: NoOptions): void {
    checkNoOptions(options);
    if (from !== null) this.#transfers.add(false, x, from);
  }

  /** Member r sends `xs[r]` to `to[r]`, and receives `outs[r]` from `from[r]`. A `null` peer leaves out that half. */
  sendRecv(xs: Arrays, to: Peers, outs: Arrays, from: Peers, options?: NoOptions): void {
    checkNoOptions(options);
    this.#open.checkList("The first argument", xs);
    this.#binder.checkList("to", to);
    this.#binder.checkList("out", outs);
    this.#binder.checkList("from", from);
    // A member for each end of each pair is an all-to-all with one block a member, which our kernels do in one launch.
    const call =
      this.#transfers.isInGroup || this.devices[0]!.capturing ? undefined : this.#binder.exchange(xs, to, outs, from);
    if (call && this.#dispatch.isDirect(call)) {
      this.#dispatch.run(call, this.#binder.all);
      return;
    }
    this.group(() => {
      for (const [rank, x] of xs.entries()) this.send(x, to[rank]!);
      for (const [rank, out] of outs.entries()) this.recv(out, from[rank]!);
    });
  }

  /** Enqueues the sends and receives that `calls` makes. Each must have its other half there. */
  group(calls: () => void, options?: NoOptions): void {
    checkNoOptions(options);
    this.#checkUncaptured("A send or recv");
    this.#transfers.run(calls);
  }

  /** Makes later work on each member's own stream wait for the work now on all of them. */
  barrier(options?: NoOptions): void {
    checkNoOptions(options);
    this.#checkUncaptured("barrier()");
    meet(this.devices.map((device) => device.stream));
  }

  /**
   * For each member, a new group of those with its colour, ordered by key, or `null` for a `null` colour. The new
   * groups use this one's devices and options, less its helpers and paths, and close with it at the latest.
   */
  split(
    colors: readonly (number | null)[],
    keys: readonly number[] = this.devices.map(() => 0),
    options?: NoOptions,
  ): (DeviceGroup | null)[] {
    checkNoOptions(options);
    this.#open.checkList("The list of colours", colors);
    this.#open.checkList("The list of keys", keys);
    const wrong = [...colors.filter((color) => color !== null), ...keys].filter((value) => !Number.isInteger(value));
    if (wrong.length > 0)
      throw usageError(`Colours and keys are integers, and a colour may be null, but got ${show(wrong[0])}.`);
    const groups = new Map<number, DeviceGroup>();
    const open = (color: number): DeviceGroup => {
      const ranks = [...colors.keys()].filter((rank) => colors[rank] === color).sort((a, b) => keys[a]! - keys[b]!);
      const devices = ranks.map((rank) => this.devices[rank]!);
      using owned = new DisposableStack();
      return this.#owned.use(new DeviceGroup(devices, this.#settings, this.#settings.layOut(devices), owned));
    };
    return colors.map((color) => (color === null ? null : groups.getOrInsertComputed(color, open)));
  }

  /** Records what `work` enqueues on any member, as `device.capture()` does for one. */
  capture(work: () => void, options?: NoOptions): GroupGraph {
    checkNoOptions(options);
    this.#checkOpen();
    return (require("./graph") as typeof import("./graph")).captureGroup(
      this.devices,
      this.#dispatch.selector.default!.name,
      work,
    );
  }

  /** Blocks until the work on all the members' streams has finished. */
  synchronize(options?: NoOptions): void {
    checkNoOptions(options);
    this.#checkOpen();
    for (const device of this.devices) device.synchronize();
  }

  /** Waits for its work, within the deadline, and closes the members that it opened, with all allocated from them. */
  close(): void {
    this.#owned.dispose();
  }

  /** Closes it at the end of a `using` scope. */
  [Symbol.dispose](): void {
    this.close();
  }

  #checkOpen(): void {
    if (this.#owned.disposed) throw usageError("This DeviceGroup was used after it was closed.");
  }

  #checkUncaptured(what: string): void {
    this.#checkOpen();
    for (const device of this.devices) device.refuseInCapture(what);
  }

  get #open(): GroupBinder {
    heedSignals();
    this.#checkOpen();
    return this.#binder;
  }

  #runWhole(collective: number, fused: number, xs: readonly object[], options: GroupBufferOptions | undefined): void {
    if (isBranch(xs?.[0])) {
      const lists = this.#open.lists(fused, xs, options);
      this.#fused ??= (require("../fused/group") as typeof import("../fused/group")).fusedOn(this.devices, this.#owned);
      this.#fused(lists, this.#binder, this.#dispatch);
    } else {
      this.#open.whole(collective, xs as Arrays, options);
      this.#run();
    }
  }

  #run(): void {
    this.#dispatch.run(this.#binder.call, this.#binder.all);
  }

  async #await(name: (typeof ASYNC_CALLS)[number], args: unknown[]): Promise<void> {
    this.#checkUncaptured("An asynchronous call");
    const { streams } = this.#dispatch;
    for (const [rank, device] of this.devices.entries()) streams[rank] = device.stream;
    (this[name] as (...args: unknown[]) => void)(...args);
    const site = callSite();
    await Promise.all(streams.map((stream) => stream.finished())).catch((error) => {
      throw thrownAt(site, error);
    });
  }
}
