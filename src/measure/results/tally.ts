import type { ResultsFoot, RowRecord } from "./format";
import { rounded } from "./records";

/** As in nccl-tests, the average passes at this part of the least that was asked for. */
const ALLOWANCE = 0.9;

/** What a run's rows add up to. */
export class Tally {
  readonly errors: string[] = [];
  readonly #least: number | undefined;
  #wrong = 0;
  #bandwidth = 0;
  #halves = 0;

  /** `least` is a bus bandwidth in GB/s. */
  constructor(least?: number) {
    this.#least = least;
  }

  add({ out_of_place, in_place }: RowRecord): void {
    for (const { nwrong, bus_bw } of [out_of_place, in_place]) {
      this.#wrong += nwrong ?? 0;
      this.#bandwidth += bus_bw;
      this.#halves++;
    }
  }

  foot(endTime: string | null = null): ResultsFoot {
    const bandwidth = rounded(this.#bandwidth / (this.#halves || 1));
    const isEnough = this.#least === undefined ? "unchecked" : (`${bandwidth >= ALLOWANCE * this.#least}` as const);
    return {
      out_of_bounds: { count: this.#wrong, okay: `${this.#wrong === 0}` },
      average_bus_bandwidth: { bandwidth, okay: isEnough },
      errors: this.errors,
      end_time: endTime,
    };
  }
}
