import { checkShape, isBranch, overlaps } from "../../core/arguments";
import {
  type AnyOptions,
  bindAllToAll,
  bindBlocks,
  bindWhole,
  type Counts,
  completeCounts,
  type Memory,
  operatorOf,
  optionChecker,
  ownCounts,
  rootOf,
} from "../../core/bind";
import { Call, COLLECTIVE, GATHERS, UNEVEN } from "../../core/call";
import { elementType } from "../../core/element";
import { orError, show, usageError } from "../../core/error";
import { type Device, DeviceArray, GpuArrays, type Stream, streamOn } from "../../cuda/internal";
import { refuseInNcclGroup } from "../../nccl/group-state";
import { RankBuffers } from "../../transport/transport";
import { differenceOf } from "../fused/layout";
import { ArrayList, checkListsApart } from "../fused/list";
import { flatten } from "../fused/tree";
import type { AnyBuffer } from "../types";

/** One array for each member. Where only the root needs one, it may stand alone, or the rest may be null. */
export type Arrays = readonly DeviceArray[];
export type Peers = readonly (number | null)[];
export type RootArrays = DeviceArray | readonly (DeviceArray | null | undefined)[];

interface GroupOptions extends Pick<AnyOptions, "op" | "root" | "counts"> {
  readonly out?: Arrays;
  readonly stream?: readonly Stream[];
  readonly sendCounts?: readonly Counts[];
  readonly recvCounts?: readonly Counts[];
}

const checkOptions = optionChecker("stream");

/** Checks the arguments of a DeviceGroup's call, and fills in the call and every member's buffers. */
export class GroupBinder {
  readonly call: Call;
  readonly all: readonly RankBuffers[];
  readonly #devices: readonly Device[];
  readonly #arrays: readonly GpuArrays[];
  /** The allocations that were last found to be apart, and so any views of them. That takes n² steps. */
  readonly #apart: unknown[] = [];

  /** The last `exchange`, and its bytes from each member to each. */
  readonly #exchange: Call;
  readonly #exchanged: Float64Array;

  constructor(devices: readonly Device[]) {
    this.#exchange = new Call(devices.length);
    this.#exchanged = new Float64Array(devices.length ** 2);
    this.call = new Call(devices.length);
    this.all = devices.map(() => new RankBuffers());
    this.#devices = devices;
    this.#arrays = devices.map(
      (device, rank) => new GpuArrays(device, `Member ${rank}'s array`, `Member ${rank}'s out`),
    );
  }

  whole(collective: number, xs: Arrays, options: GroupOptions | undefined): void {
    checkOptions(collective, options);
    const outs = options?.out === undefined ? xs : options.out;
    this.checkList("The first argument", xs);
    this.checkList("out", outs);
    for (let rank = 0; rank < xs.length; rank++) {
      const x = xs[rank]!;
      if (rank > 0 && this.#bindAlike(rank, x, outs[rank], true)) continue;
      const arrays = this.#arrays[rank]!;
      bindWhole(arrays, this.call, this.all[rank]!, collective, x, outs[rank]!, options as AnyOptions);
      checkShape(arrays.inputRole, x.type, x.length, xs[0]!.type, xs[0]!.length);
    }
    this.#finish(options);
  }

  /** For a fused all-reduce or broadcast. It fills in the call and the streams. */
  lists(collective: number, trees: readonly unknown[], options: GroupOptions | undefined): ArrayList[] {
    checkOptions(collective, options);
    this.checkList("The first argument", trees);
    const lists = trees.map((tree, rank) => {
      const name = `xs[${rank}]`;
      if (!isBranch(tree)) throw usageError(`Member 0 has a tree of arrays, so member ${rank} needs one too.`);
      const { shape, leaves } = flatten(tree, name);
      const list = new ArrayList(this.#arrays[rank] as Memory<AnyBuffer>, shape, leaves, undefined, name);
      for (const [i, leaf] of leaves.entries()) this.#checkOwner(rank, leaf as DeviceArray, name + shape.paths[i]);
      return list;
    });
    const [{ paths, types, bytes }] = lists as [ArrayList];
    const odd = lists.findIndex((list) => !Bun.deepEquals([list.paths, list.types, list.bytes], [paths, types, bytes]));
    if (odd >= 0) throw usageError(differenceOf(["member 0", lists[0]!], [`member ${odd}`, lists[odd]!])!);
    checkListsApart(lists);
    lists[0]!.describeIn(
      this.call,
      collective,
      operatorOf(this.#arrays[0]!, options),
      rootOf(options as AnyOptions, this.call.size),
    );
    this.#place(options);
    return lists;
  }

  blocks(collective: number, xs: RootArrays, outs: RootArrays, options: GroupOptions | undefined): void {
    checkOptions(collective, options);
    const gathers = this.call.set(collective).has(GATHERS);
    const isRooted = collective === COLLECTIVE.gather || collective === COLLECTIVE.scatter;
    const blocks = (gathers ? xs : outs) as Arrays;
    const wholes = gathers ? outs : xs;
    this.checkList(gathers ? "The first argument" : "out", blocks);
    if (!(isRooted && wholes instanceof DeviceArray)) this.checkList(gathers ? "out" : "The first argument", wholes);
    for (let rank = 0; rank < blocks.length; rank++) {
      const x = xs instanceof DeviceArray ? xs : xs[rank];
      const out = outs instanceof DeviceArray ? outs : outs[rank];
      if (rank > 0 && !isRooted && options?.counts === undefined && this.#bindAlike(rank, x, out, false)) continue;
      const arrays = this.#arrays[rank]!;
      const block = blocks[rank]!;
      bindBlocks(arrays, this.call, this.all[rank]!, collective, rank, x, out, options as AnyOptions);
      const length = options?.counts === undefined ? blocks[0]!.length : block.length;
      checkShape(gathers ? arrays.inputRole : arrays.outputRole, block.type, block.length, blocks[0]!.type, length);
    }
    this.#finish(options);
  }

  allToAll(xs: Arrays, outs: Arrays, options: GroupOptions | undefined): void {
    checkOptions(COLLECTIVE.allToAll, options);
    this.checkList("The first argument", xs);
    this.checkList("out", outs);
    const { sendCounts, recvCounts } = options ?? {};
    if (sendCounts !== undefined) this.checkList("sendCounts", sendCounts);
    if (recvCounts !== undefined) this.checkList("recvCounts", recvCounts);
    const known: Float64Array[] = [];
    for (let rank = 0; rank < xs.length; rank++) {
      if (rank > 0 && !sendCounts && !recvCounts && this.#bindAlike(rank, xs[rank], outs[rank], false)) continue;
      // What each member gets follows from what all send.
      const counts = (sendCounts ?? recvCounts) && {
        sendCounts: sendCounts?.[rank],
        recvCounts: recvCounts?.[rank] ?? sendCounts?.map((row) => row?.[rank] ?? 0),
      };
      const arrays = this.#arrays[rank]!;
      bindAllToAll(arrays, this.call, this.all[rank]!, rank, xs[rank]!, outs[rank]!, counts);
      checkShape(arrays.inputRole, xs[rank]!.type, xs[rank]!.length, xs[0]!.type, (counts ? xs[rank] : xs[0])!.length);
      if (counts) known.push(ownCounts(this.call, rank));
    }
    const disagreement = this.call.flags & UNEVEN ? completeCounts(this.call, known) : undefined;
    if (disagreement) throw usageError(disagreement.text);
    this.#finish(options);
  }

  /** Binds a `sendRecv` as an uneven all-to-all. It gives nothing unless the call is plainly right. */
  exchange(xs: Arrays, to: Peers, outs: Arrays, from: Peers): Call | undefined {
    const size = this.#devices.length;
    const counts = this.#exchanged;
    let isSame = true;
    for (let rank = 0; rank < size; rank++) {
      const x = xs[rank];
      const out = outs[rank];
      const peer = to[rank]!;
      const target = Number.isInteger(peer) && from[peer] === rank ? outs[peer] : undefined;
      if (
        !(x instanceof DeviceArray && out instanceof DeviceArray) ||
        x.type !== target?.type ||
        x.length !== target.length
      )
        return undefined;
      if (x.device !== this.#devices[rank] || out.device !== x.device || x.length === 0) return undefined;
      const own = this.all[rank]!;
      const bytes = x.byteLength;
      own.input = x;
      own.output = out;
      own.inputAddress = x.address;
      own.outputAddress = out.address;
      if (overlaps(own.inputAddress, bytes, own.outputAddress, out.byteLength)) return undefined;
      isSame &&= counts[rank * size + peer] === bytes;
    }
    if (!isSame) {
      counts.fill(0);
      for (const [rank, x] of xs.entries()) counts[rank * size + to[rank]!] = x.byteLength;
      this.#exchange.set(COLLECTIVE.allToAll, elementType("uint8")).setCounts(counts);
    }
    return orError(() => this.#finish(undefined)) ? undefined : this.#exchange;
  }

  checkList(role: string, list: unknown): void {
    const size = this.#devices.length;
    if (Array.isArray(list) && list.length === size) return;
    const got = Array.isArray(list) ? list.length : show(list);
    throw usageError(`${role} must be an array with one entry for each of the ${size} members, but got ${got}.`);
  }

  /** A short way for a member whose arrays are like the first member's, and apart. It declines anything else. */
  #bindAlike(rank: number, x: unknown, out: unknown, mayBeSame: boolean): boolean {
    const { input, output } = this.all[0]!;
    const { type } = this.call;
    const device = this.#devices[rank];
    if (!(x instanceof DeviceArray && x.device === device && x.type === type && x.length === input!.length))
      return false;
    if (!(out instanceof DeviceArray && out.device === device && out.type === type && out.length === output!.length))
      return false;
    const own = this.all[rank]!;
    const from = x.address;
    const to = out.address;
    own.input = x;
    own.output = out;
    own.inputAddress = from;
    own.outputAddress = to;
    const isApart = !overlaps(from, x.length * type.bytes, to, out.length * type.bytes);
    return x.length > 0 && (isApart || (mayBeSame && from === to));
  }

  #finish(options: GroupOptions | undefined): void {
    this.#place(options);
    const { all } = this;
    let isKnown = true;
    for (let rank = 0; isKnown && rank < all.length; rank++) {
      const { input, output } = all[rank]!;
      isKnown =
        (input as DeviceArray | undefined)?.allocation === this.#apart[2 * rank] &&
        (output as DeviceArray | undefined)?.allocation === this.#apart[2 * rank + 1];
    }
    if (!isKnown) this.#checkApart();
  }

  #place(options: GroupOptions | undefined): void {
    refuseInNcclGroup();
    if (options?.stream !== undefined) this.checkList("stream", options.stream);
    const { all } = this;
    for (let rank = 0; rank < all.length; rank++) {
      const own = all[rank]!;
      own.stream = streamOn(this.#devices[rank]!, options?.stream?.[rank]);
      if ((own.stream.capture === undefined) !== (all[0]!.stream.capture === undefined)) {
        throw usageError("Only some members are being captured. Use the group's capture(), not a device's.");
      }
    }
  }

  #checkApart(): void {
    const { all } = this;
    let areWholesApart = true;
    for (let rank = 0; rank < all.length; rank++) {
      const own = all[rank]!;
      this.#checkOwner(rank, own.input as DeviceArray | undefined, this.#arrays[rank]!.inputRole);
      this.#checkOwner(rank, own.output as DeviceArray | undefined, this.#arrays[rank]!.outputRole);
      for (let other = 0; other < rank; other++) {
        if (!anyPair(own, all[other]!, wholesClash)) continue;
        areWholesApart = false;
        if (anyPair(own, all[other]!, clash)) {
          throw usageError(`Members ${other} and ${rank} were given parts of one allocation. Each needs its own.`);
        }
      }
    }
    for (let rank = 0; areWholesApart && rank < all.length; rank++) {
      this.#apart[2 * rank] = allocationOf(all[rank]!.input);
      this.#apart[2 * rank + 1] = allocationOf(all[rank]!.output);
    }
  }

  /** On a repeated GPU another member's array would work, and then fail on separate ones. */
  #checkOwner(rank: number, array: DeviceArray | undefined, role: string): void {
    if (array === undefined || array.device === this.#devices[rank] || !this.#devices.includes(array.device)) return;
    throw usageError(
      `${role} is on member ${this.#devices.indexOf(array.device)}'s device. Use devices[${rank}].alloc().`,
    );
  }
}

const allocationOf = (array: unknown): unknown => (array as DeviceArray | undefined)?.allocation;

type Test = (a: DeviceArray, b: DeviceArray) => boolean;

/** Whether it holds for a buffer of one member's and a buffer of another's. */
function anyPair({ input, output }: RankBuffers, theirs: RankBuffers, test: Test): boolean {
  return anyOf(input, theirs, test) || (output !== input && anyOf(output, theirs, test));
}

function anyOf(array: unknown, { input, output }: RankBuffers, test: Test): boolean {
  if (array === undefined) return false;
  if (input !== undefined && test(array as DeviceArray, input as DeviceArray)) return true;
  return output !== undefined && output !== input && test(array as DeviceArray, output as DeviceArray);
}

const wholesClash: Test = ({ allocation: a }, { allocation: b }) =>
  a === b || overlaps(a.address, a.bytes, b.address, b.bytes);

const clash: Test = (a, b) =>
  a.allocation === b.allocation || overlaps(a.address, a.byteLength, b.address, b.byteLength);
