import { CAPTURED, type Call, UNEVEN } from "../../core/call";
import { note } from "../../core/error";
import type { Steps } from "../../core/operation";
import { isDefined } from "../../core/operator";
import { infoOf } from "../../core/transports";
import { isOutOfMemory } from "../../cuda/internal";
import { isRooted } from "../../plan/lower";
import { MOST_DIRECT } from "../../transport/select";
import type { Transport } from "../../transport/transport";
import { callToExplain, type ExplainOptions, type Explanation } from "./explain";
import type { PlanCatalog, RunnablePlan } from "./plan-catalog";
import { LARGE_BYTES, type Policy, plannedName, type Selection, SMALL, select, UNPLANNED } from "./policy";
import type { DefaultTransport, Ranks } from "./ranks";
import { describeTimed, rowOf, rowsOf, sizesBelow, type Timed } from "./timings";

const autotune = (): typeof import("./autotune") => require("./autotune");
const firstUse = (): typeof import("./first-use") => require("./first-use");

const UNTIMED: Selection = { reason: "Whether GPU buffers are planned is settled by the first large call on them." };

/**
 * Decides the way of each call on one kind of memory, for a Communicator or a DeviceGroup: the default transport, one
 * that was timed to be faster, or a plan. That depends only on what ranks compare, and every way starts by
 * comparing it, so ranks that disagree still get a `mismatch`.
 */
export class Selector<B> {
  /** It is known once `open` has run. */
  default: DefaultTransport<B> | undefined;
  readonly #ranks: Ranks<B>;
  readonly #catalog: PlanCatalog | undefined;
  readonly #insists: boolean;
  #policy: Policy | undefined;
  readonly #selections = new Map<number, Selection>();
  readonly #transports = new Map<string | RunnablePlan, Transport<B>>();
  #rows: readonly (Timed | undefined)[] = [];
  /** By collective, the size below which the default takes all. A logarithm would show in the shortest calls. */
  #defaultBelow: Float64Array | undefined;
  readonly #noted = new Set<string>();

  /** With no policy, plans are timed against the direct path. There is no catalog if nothing is ever planned. */
  constructor(ranks: Ranks<B>, policy: Policy | undefined, catalog?: PlanCatalog) {
    this.#ranks = ranks;
    this.#policy = policy;
    this.#catalog = catalog;
    this.#insists = policy === "planned";
  }

  /** It allocates nothing once a call has come before. It gives nothing if `settle` must run first. */
  pick(call: Call): Transport<B> | undefined {
    const selection = this.#selectionFor(call);
    if (selection?.warning !== undefined) this.#note(selection.warning);
    return selection?.plan ? this.#planned(selection.plan) : selection && this.direct(call);
  }

  isPlanned(call: Call): boolean {
    return this.#selectionFor(call)?.plan !== undefined;
  }

  /** The transport that a call takes if it is not planned. */
  direct(call: Call): Transport<B> | undefined {
    const below = this.#defaultBelow;
    if (below === undefined || call.bytes * call.size < below[call.collective]!) return this.default?.transport;
    const row = this.#rows[rowOf(call.collective, call.wholeBytes)];
    // The others may not be fit for a graph.
    return this.#transportIn(call.flags & CAPTURED && row?.transport !== MOST_DIRECT ? undefined : row);
  }

  /** Does what `pick` lacks for this call, and returns its answer. A planned call needs no direct path. */
  *settle(call: Call): Steps<Transport<B>> {
    if (this.#selectionFor(call) === undefined) yield* this.measure();
    if (!this.isPlanned(call)) yield* this.open();
    return this.pick(call)!;
  }

  /** Opens the default transport, and those that were timed to be faster at some size. */
  *open(): Steps<DefaultTransport<B>> {
    if (this.default) return this.default;
    let usual = yield* this.#ranks.openDefault();
    if (usual.unproven) yield* firstUse().proveOnFirstUse(this.#ranks, usual, usual.unproven);
    if (usual.untimed)
      usual = { ...usual, timings: yield* firstUse().measureOnFirstUse(this.#ranks, usual, usual.untimed) };
    const rows = usual.timings ? rowsOf(usual.timings) : [];
    this.#transports.set(usual.name, usual.transport);
    for (const name of new Set(rows.flatMap((row) => row?.transport ?? []))) {
      try {
        if (name !== usual.name) this.#transports.set(name, yield* this.#ranks.open(name));
      } catch (error) {
        if (!this.#ranks.isSurvivable(error)) throw error;
        this.#note(`${name} is not used, though it was timed to be faster. ${(error as Error).message}`);
      }
    }
    this.#rows = rows.map((row) => (row && this.#transports.has(row.transport) ? row : undefined));
    if (usual.timings) this.#defaultBelow = sizesBelow(this.#rows, ({ transport }) => transport !== usual.name);
    this.default = usual;
    return usual;
  }

  /** From now on, a plan runs only where it was timed to win. The first time on a machine, this does the timing. */
  *measure(): Steps {
    const { name, timings, policy } = yield* this.open();
    const names = this.#rows.map((row) => this.#transportIn(row).name);
    const direct = timings ? Bun.hash.crc32(names.join()).toString(16) : name;
    const transportOf = (call: Call, plan?: RunnablePlan): Transport<B> =>
      plan ? this.#planned(plan) : this.direct(call)!;
    try {
      this.#policy ??= policy ?? (yield* autotune().tunePlans(this.#ranks, this.#catalog!, direct, transportOf));
    } catch (error) {
      this.dropPlans(error);
    }
  }

  /** Sends all calls direct because of a plan's error, as when a helper is full. It throws one that cannot be got round. */
  dropPlans(error: unknown): void {
    if (this.#insists || !this.#ranks.excusesPlans(error)) throw error;
    const direct = isOutOfMemory(error) ? autotune().NO_ROOM : `All calls go direct. ${(error as Error).message}`;
    this.#note(direct);
    this.#policy = { direct };
    this.#selections.clear();
  }

  /** `on` is a communicator's option, which its caller has read. */
  explain(name: string, options: ExplainOptions | undefined, on?: "host" | "gpu"): Explanation {
    const { collective, root, bytes } = callToExplain(name, options, this.#ranks.size, on ? ["on"] : []);
    const { plan, reason } = this.#selectionAt(collective, root, bytes) ?? UNTIMED;
    if (plan) {
      const { helpers, trees, schedule } = plan;
      return { algorithm: "planned", reason, helpers, trees, schedule, transport: this.#ranks.transportsOf(schedule) };
    }
    const row = this.#rows[rowOf(collective, bytes)];
    return {
      algorithm: "direct",
      reason: `${reason} ${row ? describeTimed(row) : this.#whyDefault(on)}`,
      helpers: [],
      trees: [],
      schedule: undefined,
      transport: this.default && this.#transportIn(row).name,
    };
  }

  #whyDefault(on: string | undefined): string {
    if (!this.default) {
      const memory = on === "host" ? "host arrays" : "GPU buffers";
      return `The ranks settle the transport together, in their first call on ${memory}. Ask after that.`;
    }
    const { transport, reason, sharesGpus } = this.default;
    if (transport.name === this.#ranks.wanted) return "The transport was named.";
    const info = infoOf(transport.name);
    const [between, within] = ["between distinct GPUs", sharesGpus ? "where ranks share a GPU" : "here"];
    const where = !info?.onStream ? "here" : info.reach === "job" ? between : within;
    return (
      reason ?? `${transport.name} is the default ${where}, and nothing has been timed to be faster for this call.`
    );
  }

  #selectionFor(call: Call): Selection | undefined {
    if (this.#catalog === undefined || call.flags & (UNEVEN | CAPTURED) || call.count === 0) return UNPLANNED;
    // Trees combine in an order of their own.
    if (isDefined(call.op)) return UNPLANNED;
    return this.#selectionAt(call.collective, call.root, call.wholeBytes);
  }

  /** There is none until the plans have been timed. */
  #selectionAt(collective: number, root: number, bytes: number): Selection | undefined {
    const name = plannedName(collective);
    if (name === undefined) return UNPLANNED;
    if (bytes < LARGE_BYTES && this.#catalog !== undefined && this.#policy !== "planned") return SMALL;
    if (this.#policy === undefined) return undefined;
    const power = Math.floor(Math.log2(bytes));
    const key = (root * 64 + power) * 32 + collective;
    const known = this.#selections.get(key);
    if (known) return known;
    const call = { collective: name, root: isRooted(name) ? root : 0, bytes: 2 ** power };
    return this.#selections.getOrInsert(key, select(this.#catalog, this.#policy, call));
  }

  #planned(plan: RunnablePlan): Transport<B> {
    return this.#transports.get(plan) ?? this.#transports.getOrInsert(plan, this.#ranks.planned(plan));
  }

  #transportIn(row: Timed | undefined): Transport<B> {
    return row ? this.#transports.get(row.transport)! : this.default!.transport;
  }

  #note(text: string): void {
    if (this.#ranks.isLeader && !this.#noted.has(text)) note(text);
    this.#noted.add(text);
  }
}
