import type { ResultsFoot, RowRecord } from "./format";
import { rounded } from "./records";

/** As in nccl-tests, the average passes at this part of the least that was asked for. */
const ALLOWANCE = 0.9;

interface Sum {
  bandwidth: number;
  halves: number;
}

const averageOf = (...sums: Sum[]): number =>
  rounded(sums.reduce((all, sum) => all + sum.bandwidth, 0) / (sums.reduce((all, sum) => all + sum.halves, 0) || 1));

/** What a run's rows add up to. */
export class Tally {
  readonly errors: string[] = [];
  readonly stopped: string[] = [];
  readonly #least: number | undefined;
  /** The bus bandwidths of each transport. */
  readonly #sums = new Map<string | undefined, Sum>();
  #wrong = 0;

  /** `least` is a bus bandwidth in GB/s. */
  constructor(least?: number) {
    this.#least = least;
  }

  add({ out_of_place, in_place, transport }: RowRecord): void {
    const sum = this.#sums.getOrInsert(transport, { bandwidth: 0, halves: 0 });
    for (const { nwrong, bus_bw } of [out_of_place, in_place]) {
      this.#wrong += nwrong ?? 0;
      sum.bandwidth += bus_bw;
      sum.halves++;
    }
  }

  /** The transports that are too slow, with their averages. A fast one does not make up for them. */
  shortfalls(): (readonly [transport: string | undefined, bandwidth: number])[] {
    const averages = Array.from(this.#sums, ([transport, sum]) => [transport, averageOf(sum)] as const);
    return averages.filter(([, bandwidth]) => bandwidth < ALLOWANCE * (this.#least ?? 0));
  }

  foot(endTime: string | null = null): ResultsFoot {
    const bandwidth = averageOf(...this.#sums.values());
    const isEnough = this.#least === undefined ? "unchecked" : (`${this.shortfalls().length === 0}` as const);
    return {
      out_of_bounds: { count: this.#wrong, okay: `${this.#wrong === 0}` },
      average_bus_bandwidth: { bandwidth, okay: isEnough },
      errors: this.errors,
      stopped: this.stopped,
      end_time: endTime,
    };
  }
}
