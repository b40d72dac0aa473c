import { checkNoOptions, type NoOptions } from "../../core/arguments";
import { usageError } from "../../core/error";
import { Procedure, type Steps } from "../../core/operation";
import { isPutOff } from "../../host/signals";
import { isSurvivable } from "../../job/health/failure";
import type { PlanCatalog } from "../select/plan-catalog";
import { type LinkTraffic, linkTraffic } from "../select/traffic";
import { awaitCall } from "./announce";
import { closeAtExit } from "./at-exit";
import { ControlQueue } from "./collectives";
import type { Help } from "./planned";
import { Request } from "./request";
import { ScheduleComm } from "./schedule-comm";

/** What `subset` gives a rank that is not a member. One that is no helper either has nothing to serve. */
export class Helper implements Disposable {
  /** It tells a subset's helpers from its members. */
  readonly isMember = false;
  readonly #catalog: PlanCatalog;
  readonly #comm: ScheduleComm | undefined;
  readonly #cancelExit: () => void;
  #closed = false;

  /** @internal */
  constructor({ catalog, context }: Help, member: object) {
    // A member's methods say what is wrong, for scripts that no type checker has seen.
    for (const [name, { value }] of Object.entries(Object.getOwnPropertyDescriptors(member))) {
      const refuse = (): never => {
        throw usageError(
          `${name}() is for the members of a subset. Check isMember, and call serve() on the other ranks.`,
        );
      };
      if (value && !(name in this)) Object.defineProperty(this, name, { value: refuse });
    }
    this.#catalog = catalog;
    this.#comm = context && new ScheduleComm(context);
    this.#cancelExit = closeAtExit(this, context);
  }

  /** Blocks, and relays the members' collectives until all of them have closed. Waiting for their next call never times out. */
  serve(options?: NoOptions): void {
    checkNoOptions(options);
    if (this.#closed) throw usageError("This subset is closed.");
    const comm = this.#comm;
    if (!comm) return;
    comm.watchdog.check();
    const { size, collective } = comm.standingCall;
    const request = new Request(size, collective, new Procedure(this.#relay(comm)));
    // It is the standing call, which members begin only once too.
    request.hasBegun = true;
    new ControlQueue(comm.control, comm).run(request);
  }

  /** The bytes that this rank has relayed to each GPU. */
  traffic(options?: NoOptions): LinkTraffic[] {
    checkNoOptions(options);
    const comm = this.#comm;
    return comm ? linkTraffic(this.#catalog, comm.control.members.rank, comm.sent) : [];
  }

  /** Leaves without waiting. Members that still need this rank get `peer-lost`. */
  close(): void {
    if (this.#closed || isPutOff(() => this.close())) return;
    this.#closed = true;
    this.#cancelExit();
    this.#comm?.close();
  }

  /** Closes it at the end of a `using` scope. */
  [Symbol.dispose](): void {
    this.close();
  }

  *#relay(comm: ScheduleComm): Steps {
    for (let next = yield* awaitCall(comm, this.#catalog); next; next = yield* awaitCall(comm, this.#catalog)) {
      comm.call = next.call;
      try {
        yield* comm.runPlanned(next.schedule, next.call, undefined);
      } catch (error) {
        // The members have been told the same, and may go on.
        if (!isSurvivable(error)) throw error;
      }
      comm.call = undefined;
    }
  }
}
