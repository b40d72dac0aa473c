import { checkNoOptions, type NoOptions } from "../../core/arguments";
import { usageError } from "../../core/error";
import { atExit } from "../../core/exit";
import { Procedure, type Steps } from "../../core/operation";
import { isPutOff } from "../../host/signals";
import { isSurvivable } from "../../job/health/failure";
import type { Stall } from "../../job/health/watchdog";
import type { Menu } from "../select/plan-catalog";
import { type LinkTraffic, linkTraffic } from "../select/traffic";
import { takeOrder } from "./announce";
import { Meetings } from "./collectives";
import { Communicator } from "./communicator";
import type { Help } from "./planned";
import { Request } from "./request";
import { Team } from "./schedule-comm";

class Service extends Meetings {
  readonly team: Team;

  constructor(team: Team) {
    super(team.control);
    this.team = team;
  }

  protected override get stall(): Stall {
    return this.team;
  }
}

/** What `subset` gives a rank that is not a member. One that is no helper either has nothing to serve. */
export class Helper implements Disposable {
  /** It tells a subset's helpers from its members. */
  readonly isMember = false;
  readonly #menu: Menu;
  readonly #service: Service | undefined;
  readonly #cancelExit: () => void;
  #closed = false;

  /** @internal */
  constructor({ menu, connection }: Help) {
    this.#menu = menu;
    this.#service = connection && new Service(new Team(connection));
    this.#cancelExit = atExit("communicators", (status) => status === 0 && this.close());
  }

  /** Blocks, and relays the members' collectives until all of them have closed. Waiting for their next call never times out. */
  serve(options?: NoOptions): void {
    checkNoOptions(options);
    if (this.#closed) throw usageError("This subset is closed.");
    if (!this.#service) return;
    const { team } = this.#service;
    team.watch.check();
    const request = new Request(team.meeting.size);
    request.call.set(team.meeting.collective);
    request.operation = new Procedure(this.#relay(team));
    this.#service.run(request);
  }

  /** The bytes that this rank has relayed to each GPU. */
  traffic(options?: NoOptions): LinkTraffic[] {
    checkNoOptions(options);
    const team = this.#service?.team;
    return team ? linkTraffic(this.#menu, team.control.members.rank, team.sent) : [];
  }

  /** Leaves without waiting. Members that still need this rank get `peer-lost`. */
  close(): void {
    if (this.#closed || isPutOff(() => this.close())) return;
    this.#closed = true;
    this.#cancelExit();
    this.#service?.team.close();
  }

  /** Closes it at the end of a `using` scope. */
  [Symbol.dispose](): void {
    this.close();
  }

  *#relay(team: Team): Steps {
    for (let order = yield* takeOrder(team, this.#menu); order; order = yield* takeOrder(team, this.#menu)) {
      team.call = order.call;
      try {
        yield* team.runPlanned(order.schedule, order.call, undefined);
      } catch (error) {
        // The members have been told the same, and may go on.
        if (!isSurvivable(error)) throw error;
      }
      team.call = undefined;
    }
  }
}

// A member's methods say what is wrong, for scripts that no type checker has seen.
for (const [name, { value }] of Object.entries(Object.getOwnPropertyDescriptors(Communicator.prototype))) {
  if (!value || name in Helper.prototype) continue;
  Object.defineProperty(Helper.prototype, name, {
    value: (): never => {
      throw usageError(
        `${name}() is for the members of a subset. Check isMember, and call serve() on the other ranks.`,
      );
    },
  });
}
