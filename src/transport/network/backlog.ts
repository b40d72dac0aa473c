import { KiB, MiB } from "../../core/size";
import { struct } from "../../host/struct";

/** A library keeps what nobody expects yet, without limit. So now and then a message waits for its receive. */
export class Backlog extends struct({}) {
  private readonly unconfirmed: Float64Array;
  private readonly mostBytes: number;
  private readonly shortestBytes: number;

  /** A message under `shortestBytes` neither counts nor waits. */
  constructor(peers: number, mostBytes = 8 * MiB, shortestBytes = 60 * KiB) {
    super();
    this.unconfirmed = new Float64Array(peers);
    this.mostBytes = mostBytes;
    this.shortestBytes = shortestBytes;
  }

  /** Whether this send must confirm. */
  isDue(to: number, bytes: number): boolean {
    if (bytes < this.shortestBytes) return false;
    const total = this.unconfirmed[to]! + bytes;
    const isDue = total >= this.mostBytes;
    this.unconfirmed[to] = isDue ? 0 : total;
    return isDue;
  }
}
