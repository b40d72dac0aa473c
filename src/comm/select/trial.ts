// Runs calls on streams and buffers of its own, so that a kernel which hangs or is wrong costs the caller nothing.
import type { Call } from "../../core/call";
import { hasCode } from "../../core/error";
import { complete, progress, type Steps } from "../../core/operation";
import { WaitClock } from "../../core/wait-clock";
import { DeviceArray, type PinnedArray } from "../../cuda/internal";
import { TrialKernel } from "../../cuda/kernels/trial";
import { timeoutError } from "../../job/health/failure";
import { KernelStatus } from "../../transport/ipc/status";
import { RankBuffers, type Transport } from "../../transport/transport";
import { takeTurn } from "../launch-order";
import type { Ranks } from "./ranks";

/** What one process found. */
export interface Finding {
  readonly microseconds: number;
  readonly fault: "gave a wrong result" | "did not finish" | undefined;
}

const HUNG: Finding = { microseconds: 0, fault: "did not finish" };

/** The ranks that this process drives, in a trial. */
export class Trial<B> implements Disposable {
  /** For the kernels under test, which give up by its deadline. */
  readonly status: KernelStatus;
  readonly #ranks: Ranks<B>;
  readonly #timeout: number;
  readonly #owned: DisposableStack;
  readonly #all: readonly RankBuffers[];
  readonly #kernels: readonly TrialKernel[];
  readonly #wrong: PinnedArray<"uint32">;
  readonly #wrongAddresses: readonly number[];
  #round = 0;

  /** Each rank has an input and an output of `bytes`. */
  constructor(ranks: Ranks<B>, bytes: number, timeout: number) {
    const devices = [...ranks.devices.values()];
    using owned = new DisposableStack();
    this.#all = devices.map((device) => {
      const stream = owned.use(device.createStream());
      const [input, output] = [bytes, bytes].map((each) => owned.use(DeviceArray.scratch(device, each)));
      const addresses = { inputAddress: input!.address, outputAddress: output!.address };
      return Object.assign(new RankBuffers(), { stream, input, output, ...addresses });
    });
    this.#kernels = [...ranks.devices].map(([rank, device], i) => new TrialKernel(device, rank, this.#all[i]!.stream));
    this.#wrong = owned.use(devices[0]!.allocPinned("uint32", 1));
    this.#wrongAddresses = devices.map((device) => this.#wrong.addressOn(device));
    this.status = new KernelStatus(devices, timeout);
    this.#ranks = ranks;
    this.#timeout = timeout;
    this.#owned = owned.move();
  }

  /** Waits for the collectives before, which have deadlines of their own. */
  *begin(): Steps {
    const streams = this.#all.map(({ stream }) => stream);
    takeTurn(streams);
    for (const stream of streams) yield* stream.passed();
  }

  /** Has a transport closed with this, once no kernel runs. */
  own(transport: Transport<B>): Transport<B> {
    return this.#owned.adopt(transport, () => transport.close());
  }

  /** Makes the calls in a row, and waits for them. If it `verifies`, each has new data. Every rank makes them all. Only ours have the trial's deadline. */
  *run(transport: Transport<B>, calls: readonly Call[], verifies: boolean, isOurs: boolean): Steps<Finding> {
    const all = this.#all;
    const start = Bun.nanoseconds();
    try {
      for (const call of calls) {
        const round = this.#round++;
        for (const [i, kernel] of verifies ? this.#kernels.entries() : [])
          kernel.fill(call, round, all[i]!.inputAddress);
        yield* complete(this.#ranks.startTrial(transport, call, all));
        for (const [i, kernel] of verifies ? this.#kernels.entries() : [])
          kernel.check(call, round, all[i]!.outputAddress, this.#wrongAddresses[i]!);
      }
      const clock = new WaitClock();
      for (const { stream } of all) {
        if (!isOurs) yield* stream.passed();
        for (; !stream.idle; yield) if (clock.read() > 2 * this.#timeout) return HUNG;
      }
      if (this.status.hasGivenUp) return HUNG;
    } catch (error) {
      if (!isOurs || !hasCode(error, "timeout")) throw error;
      return HUNG;
    }
    progress.count++;
    const microseconds = (Bun.nanoseconds() - start) / 1e3;
    return { microseconds, fault: this.#wrong.array[0] === 0 ? undefined : "gave a wrong result" };
  }

  [Symbol.dispose](): void {
    using _owned = this.#owned;
    for (const [i, { stream }] of this.#all.entries()) this.status.watch(i, stream);
    this.status.abort(timeoutError([], this.#timeout, "a trial"));
    this.status.close();
  }
}
