import type { Network, Pending } from "../core/network";
import type { UcxWire } from "./wire";
import type { UcxWorker } from "./worker";

interface Request {
  readonly handle: number;
  readonly peer: number;
  isDone: boolean;
}

const DONE: Pending = { isDone: true };

export class UcxNetwork implements Network {
  readonly #worker: UcxWorker;
  readonly #wire: UcxWire;
  readonly #requests: Request[] = [];

  constructor(worker: UcxWorker, wire: UcxWire) {
    this.#worker = worker;
    this.#wire = wire;
  }

  get problem(): string | undefined {
    return this.#wire.problem;
  }

  send(address: number, bytes: number, to: number, tag: number, confirms = false): Pending {
    this.#worker.claim();
    this.#wire.reach(to, true);
    return this.#started(this.#wire.send(address, bytes, to, tag, confirms), to);
  }

  receive(address: number, bytes: number, from: number, tag: number): Pending {
    this.#worker.claim();
    this.#wire.reach(from, false);
    return this.#started(this.#wire.receive(address, bytes, from, tag), from);
  }

  poll(): void {
    const requests = this.#requests;
    if (requests.length > 0) this.#worker.progress();
    for (let i = requests.length - 1; i >= 0; i--) {
      const request = requests[i]!;
      request.isDone = this.#wire.hasEnded(request.handle, request.peer);
      if (!request.isDone) continue;
      requests[i] = requests.at(-1)!;
      requests.pop();
    }
  }

  abandon(): boolean {
    if (this.#requests.length > 0) this.#worker.claim();
    return this.#requests.splice(0).reduce((isInUse, { handle }) => this.#wire.cancel(handle) || isInUse, false);
  }

  #started(handle: number, peer: number): Pending {
    if (handle === 0) return DONE;
    const request = { handle, peer, isDone: false };
    this.#requests.push(request);
    return request;
  }
}
