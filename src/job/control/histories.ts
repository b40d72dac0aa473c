// How ranks on several machines find out what they disagree on.
//
// A message of a collective carries a digest of all its sender's calls so far, and is taken only by a rank with the same. That
// costs no round, but ranks that disagree may just wait for each other. So one that has waited for a while asks its peer, out of
// band, what calls it has made. A rank that finds a difference asks all, so that the error can name every rank's call.
import { describeCall } from "../../core/call";
import { BuncclError } from "../../core/error";
import { KIND, type OobChannel } from "../bootstrap/oob";
import { mismatchError } from "../health/failure";
import type { Members } from "./members";

/** More than any rank can be ahead of another. */
const KEPT = 128;
/** How long a rank that has found a difference waits for the others' calls, and how often it asks. */
const [PATIENCE_MS, ASK_MS] = [1000, 100];

/** A rank's latest calls. */
export interface History {
  readonly last: number;
  /** Each is a code and a signature, with the latest last. */
  readonly calls: readonly (readonly [number, number])[];
}

export class Histories {
  /** It has 52 bits. */
  digest = 0;
  /** The members that have answered since it was last cleared. Only one that is itself waiting does. */
  readonly answered = new Set<number>();
  readonly #members: Members;
  readonly #oob: OobChannel;
  readonly #others = new Map<number, History>();
  readonly #codes = new Int32Array(KEPT);
  readonly #signatures = new Float64Array(KEPT);
  readonly #halves = new Int32Array(2);
  /** It counts the calls that have begun. Queued ones may have been recorded too, and are not told to anyone. */
  readonly #ring: { readonly calls: number };
  #recorded = 0;
  #disputedAt: number | undefined;
  #askedAt = Number.NEGATIVE_INFINITY;

  constructor(members: Members, oob: OobChannel, ring: { readonly calls: number }) {
    this.#ring = ring;
    this.#members = members;
    this.#oob = oob;
    oob.onHistory = (jobRank, body) => {
      const { asks, history } = JSON.parse(new TextDecoder().decode(body)) as { asks: boolean; history: History };
      const rank = members.jobRanks.indexOf(jobRank);
      this.hear(rank, history);
      if (asks) this.#send([rank], false);
      else this.answered.add(rank);
    };
  }

  get isDisputed(): boolean {
    return this.#disputedAt !== undefined;
  }

  own(calls = KEPT): History {
    const last = this.#ring.calls;
    const length = Math.min(calls, last, KEPT - (this.#recorded - last));
    const numbers = Array.from({ length }, (_, i) => (last - i) % KEPT).reverse();
    return { last, calls: numbers.map((at) => [this.#codes[at]!, this.#signatures[at]!]) };
  }

  record(code: number, signature: number): void {
    const at = ++this.#recorded % KEPT;
    this.#codes[at] = code;
    this.#signatures[at] = signature;
    this.#mix(code);
    const high = Math.floor(signature / 2 ** 26);
    this.#mix(signature - high * 2 ** 26);
    this.#mix(high);
    this.digest = (this.#halves[0]! >>> 6) * 2 ** 26 + (this.#halves[1]! >>> 6);
  }

  describe(number = this.#ring.calls): string {
    return `call ${number}, ${describeCall(this.#codes[number % KEPT]!, this.#signatures[number % KEPT]!)}`;
  }

  ask(ranks: readonly number[]): void {
    this.#send(ranks, true);
  }

  hear(rank: number, history: History): void {
    this.#others.set(rank, history);
    if (firstDifference([this.own(), history]) !== undefined) this.dispute();
  }

  /** Notes that some ranks are known to differ. */
  dispute(): void {
    this.#disputedAt ??= performance.now();
  }

  /** Carries a dispute on. Returns its `mismatch` once all ranks have told their calls, or if it may not wait. */
  verdict(mayWait = true): BuncclError | undefined {
    const { rank, jobRanks } = this.#members;
    const histories = [...this.#others, [rank, this.own()] as const].sort(([a], [b]) => a - b);
    const number = firstDifference(histories.map(([, history]) => history));
    const calls = new Map(
      histories.flatMap(([each, history]) => {
        const call = number && callIn(history, number);
        return call ? [[each, describeCall(...call)] as const] : [];
      }),
    );
    const silent = [...jobRanks.keys()].filter(
      (each) => each !== rank && !calls.has(each) && !this.#oob.closedRanks.has(jobRanks[each]!),
    );
    const now = performance.now();
    if (!mayWait || (number && (silent.length === 0 || now - this.#disputedAt! > PATIENCE_MS)))
      return number ? mismatchError(number, calls) : this.#vagueError();
    // Asking again would only fill the socket of a rank that computes.
    if (now - this.#askedAt < Math.max(ASK_MS, (now - this.#disputedAt!) / 2)) return undefined;
    this.#askedAt = now;
    this.ask(silent);
    return number || now - this.#disputedAt! < PATIENCE_MS ? undefined : this.#vagueError();
  }

  #vagueError(): BuncclError {
    const message = `Ranks disagree on ${this.describe()}, or on a call before it. Every rank must make the same calls in the same order.`;
    return new BuncclError("mismatch", message, { ranks: [...this.#members.jobRanks.keys()] });
  }

  #send(ranks: readonly number[], asks: boolean): void {
    const to = ranks.map((rank) => this.#members.jobRanks[rank]!);
    if (to.length > 0) this.#oob.send(KIND.history, to, Buffer.from(JSON.stringify({ asks, history: this.own() })));
  }

  /** Each step can be undone, so histories that differ in one word never come to the same 64 bits. */
  #mix(word: number): void {
    const halves = this.#halves;
    const first = Math.imul(halves[0]! ^ word, 0x9e3779b1);
    const second = Math.imul(halves[1]! ^ first ^ (first >>> 15), 0x85ebca6b);
    halves[0] = first ^ second ^ (second >>> 13);
    halves[1] = second;
  }
}

function callIn({ last, calls }: History, number: number): readonly [number, number] | undefined {
  return calls[calls.length - 1 - (last - number)];
}

function firstDifference(histories: readonly History[]): number | undefined {
  const last = histories.reduce((most, history) => Math.max(most, history.last), 0);
  for (let number = Math.max(1, last - KEPT + 1); number <= last; number++) {
    const [first, ...rest] = histories.map((history) => callIn(history, number)).filter((call) => call !== undefined);
    if (rest.some(([code, signature]) => code !== first![0] || signature !== first![1])) return number;
  }
  return undefined;
}
