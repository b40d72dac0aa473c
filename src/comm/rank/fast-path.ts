import { rootOf } from "../../core/bind";
import { Call, COLLECTIVE } from "../../core/call";
import { ELEMENT_TYPES, type ElementType, elementTypeOf, type TypedArray } from "../../core/element";
import { timeoutOption } from "../../core/environment";
import { attempt } from "../../core/error";
import { turnIfDue } from "../../core/event-loop";
import { operatorId } from "../../core/operator";
import { HostArrays } from "../../host/arrays";
import { DECLINED, DONE, type FastCollective, type FastTransfer, TOO_LONG } from "../../transport/transport";
import type { Engine } from "./engine";
import { checkOptions, type Options, type Request } from "./request";

/** Loading the machine code takes some milliseconds, which a job that makes only a few calls would not get back. */
export const warmUp = { callsLeft: 24 };

const isArray = ArrayBuffer.isView as (value: unknown) => value is TypedArray;
/** A barrier is a collective of no elements. */
const NOTHING = new ELEMENT_TYPES[0]!.Array(new ArrayBuffer(0));
const RESOLVED = Promise.resolve();

/** What the last call of one collective was prepared for. A loop repeats its calls, and mostly on the same type. */
interface CollectiveSite extends Pick<Options, "dtype" | "op" | "root"> {
  readonly fast: FastCollective | undefined;
  readonly Array: unknown;
  readonly hasOptions: boolean;
  /** Of the options that had a value. */
  readonly names: readonly string[];
  readonly call: Call;
}

/** The same for the sends to one peer, or the receives from one. */
interface TransferSite {
  readonly fast: FastTransfer | undefined;
  readonly Array: unknown;
  readonly type: ElementType;
  readonly peer: number;
  readonly partner: TransferSite | undefined;
  readonly isAsync: boolean;
}

/**
 * Gives a plain call on host arrays whole to the transport's machine code, so that its speed does not wait for the JIT.
 * A method returns nothing, and has done nothing, if the call is to go the general way, which finds all errors.
 * Otherwise it returns what an asynchronous call does. For a blocking call, that promise has settled.
 */
export class FastPath {
  readonly #engine: Engine;
  readonly #isAsync: boolean;
  readonly #arrays = new HostArrays();
  /** For blocking calls that have to wait. */
  readonly #requests: readonly [Request, Request];
  readonly #collectives: (CollectiveSite | undefined)[] = [];
  /** Two for each peer. A channel is prepared for one site at a time, so blocking and asynchronous calls share them. */
  readonly #transfers: (TransferSite | undefined)[];

  /** The path of asynchronous calls is given that of the `blocking` ones. */
  constructor(engine: Engine, blocking?: FastPath) {
    this.#transfers = blocking ? blocking.#transfers : [];
    this.#engine = engine;
    this.#isAsync = blocking !== undefined;
    this.#requests = [engine.newRequest(), engine.newRequest()];
  }

  /** For a collective whose output is its input, unless the options give another. */
  whole(collective: number, x: unknown, options: Options | undefined): Promise<void> | undefined {
    return this.collective(collective, x, options?.out === undefined ? x : options.out, options);
  }

  barrier(options: unknown): Promise<void> | undefined {
    return options === undefined ? this.collective(COLLECTIVE.barrier, NOTHING, NOTHING, undefined) : undefined;
  }

  collective(collective: number, x: unknown, out: unknown, options: Options | undefined): Promise<void> | undefined {
    if (!isArray(x) || !isArray(out) || x.constructor !== out.constructor || !this.#engine.isIdle()) return undefined;
    let site = this.#collectives[collective];
    const isSame = options === undefined ? site?.hasOptions === false : site && hasOptionsOf(site, options);
    if (!isSame || site!.Array !== x.constructor) site = this.#prepareCollective(collective, x, options);
    const fast = site?.fast;
    if (fast === undefined) return undefined;
    let outcome = fast.run(fast.state, x, out, x.length, out.length);
    if (outcome === TOO_LONG) outcome = fast.runFor(x, out)(fast.state, x, out, x.length, out.length);
    if (outcome === DONE) return (this.#isAsync && turnIfDue()) || RESOLVED;
    return outcome === DECLINED ? undefined : this.#resumeCollective(site!, x, out, options?.timeout);
  }

  transfer(sends: boolean, x: unknown, peer: number, options: unknown): Promise<void> | undefined {
    if (options !== undefined || !isArray(x) || !this.#engine.isIdle()) return undefined;
    const site = this.#transferSite(sends, x, peer, undefined);
    const fast = site?.fast;
    if (fast === undefined) return undefined;
    const outcome = fast.run(fast.state, x, x, x.length, 0);
    if (outcome === DONE) return (this.#isAsync && turnIfDue()) || RESOLVED;
    return outcome === DECLINED ? undefined : this.#resumeTransfers([this.#rest(site!, sends, x)]);
  }

  sendRecv(x: unknown, to: number, out: unknown, from: number, options: unknown): Promise<void> | undefined {
    if (options !== undefined || !isArray(x) || !isArray(out) || !this.#engine.isIdle()) return undefined;
    const receiving = this.#transferSite(false, out, from, undefined);
    const sending = receiving?.fast && this.#transferSite(true, x, to, receiving);
    const fast = sending?.fast;
    if (fast === undefined) return undefined;
    const outcome = fast.run(fast.state, x, out, x.length, out.length);
    if (outcome === DONE) return (this.#isAsync && turnIfDue()) || RESOLVED;
    if (outcome === DECLINED) return undefined;
    return this.#resumeTransfers([this.#rest(sending!, true, x), this.#rest(receiving!, false, out)]);
  }

  #prepareCollective(collective: number, x: TypedArray, options: Options | undefined): CollectiveSite | undefined {
    if (warmUp.callsLeft-- > 0) return undefined;
    const { collectives, context } = this.#engine;
    const old = this.#collectives[collective];
    const call = old?.call ?? new Call(context.control.members.size);
    const { dtype, op, root } = options ?? {};
    const set = (): Call =>
      call.set(collective, elementTypeOf(x, dtype), 1, operatorId(op), rootOf(options, call.size));
    if ((options !== undefined && !arePlain(collective, options)) || !attempt(set)) return undefined;
    const fast = old ? old.fast : collectives.openFastPath();
    fast?.prepare(call, this.#isAsync);
    const names = Object.entries(options ?? {}).flatMap(([name, value]) => (value === undefined ? [] : name));
    const site = { fast, Array: x.constructor, hasOptions: options !== undefined, names, call, dtype, op, root };
    this.#collectives[collective] = site;
    return site;
  }

  #transferSite(sends: boolean, x: TypedArray, peer: number, partner?: TransferSite): TransferSite | undefined {
    if (typeof peer !== "number") return undefined;
    const site = this.#transfers[2 * peer + (sends ? 1 : 0)];
    const isSame = site !== undefined && site.peer === peer && site.Array === x.constructor && site.partner === partner;
    return isSame && site.isAsync === this.#isAsync ? site : this.#prepareTransfer(sends, x, peer, partner);
  }

  #prepareTransfer(sends: boolean, x: TypedArray, peer: number, partner?: TransferSite): TransferSite | undefined {
    const { rank, size } = this.#engine.context.control.members;
    if (warmUp.callsLeft-- > 0 || !(Number.isInteger(peer) && peer >= 0 && peer < size && peer !== rank))
      return undefined;
    const type = attempt(() => elementTypeOf(x));
    if (!type) return undefined;
    const index = 2 * peer + (sends ? 1 : 0);
    const old = this.#transfers[index];
    const fast = old ? old.fast : this.#engine.p2p.of({ peer, sends }).openFastPath();
    fast?.prepare(this.#requests[0].call.set(COLLECTIVE.transfer, type), this.#isAsync, partner?.fast);
    this.#transfers[index] = { fast, Array: x.constructor, type, peer, partner, isAsync: this.#isAsync };
    return this.#transfers[index];
  }

  /** Its peers may have seen it, so it goes to its queue with no check that could stop it. */
  #resumeCollective({ fast, call }: CollectiveSite, x: TypedArray, out: TypedArray, timeout?: number): Promise<void> {
    const request = this.#begun(0, x, out);
    request.timeout = timeout;
    request.call.set(call.collective, call.type, 0, call.op, call.root);
    request.operation = fast!.resume(request.call, request.buffers);
    if (this.#isAsync) return this.#engine.start(request);
    this.#engine.collectives.run(request);
    return this.#end([request]);
  }

  #resumeTransfers(requests: readonly Request[]): Promise<void> {
    if (this.#isAsync) return this.#engine.startTransfers(requests);
    if (requests.length === 1) this.#engine.p2p.run(requests[0]!);
    else this.#engine.p2p.runTogether(requests);
    return this.#end(requests);
  }

  #end(requests: readonly Request[]): Promise<void> {
    this.#engine.context.control.ring.shared.isTired = false;
    for (const request of requests) request.clear();
    return RESOLVED;
  }

  #rest({ fast, type, peer }: TransferSite, sends: boolean, x: TypedArray): Request {
    const request = this.#begun(sends ? 0 : 1, x, x);
    request.call.set(COLLECTIVE.transfer, type, x.length);
    request.peer = peer;
    request.sends = sends;
    request.operation = fast!.resume(request.buffers.inputAddress);
    return request;
  }

  /** Machine code was given the arrays where they were. Their lasting addresses may be others. */
  #begun(which: 0 | 1, x: TypedArray, out: TypedArray): Request {
    const request = this.#isAsync ? this.#engine.newRequest() : this.#requests[which];
    const { buffers } = request;
    request.hasBegun = true;
    request.timeout = undefined;
    buffers.input = x;
    buffers.output = out;
    buffers.inputAddress = this.#arrays.addressOf(x);
    buffers.outputAddress = this.#arrays.addressOf(out);
    if (this.#isAsync) request.measureBuffers();
    return request;
  }
}

function arePlain(collective: number, options: Options): boolean {
  try {
    checkOptions(collective, options);
    timeoutOption(options);
  } catch {
    return false;
  }
  const { stream, counts, sendCounts, recvCounts } = options;
  return stream === undefined && counts === undefined && sendCounts === undefined && recvCounts === undefined;
}

/** Options with the very names that were found plain need no other check. */
function hasOptionsOf({ call, names, dtype, op, root }: CollectiveSite, options: Options): boolean {
  let same = 0;
  for (const name in options) same = same >= 0 && name === names[same] ? same + 1 : -1;
  const isPlain = same > 0 || arePlain(call.collective, options);
  return isPlain && options.dtype === dtype && options.op === op && options.root === root;
}
