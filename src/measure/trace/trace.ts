import { Communicator } from "../../comm/rank/communicator";
import { checkOptionNames, checkWhole } from "../../core/arguments";
import { show, usageError } from "../../core/error";
import { now, SAME_CLOCK } from "./clock";
import { saveTogether } from "./collect";
import { type Label, Log, NONE } from "./log";
import { resolveOptions, type TraceOptions } from "./options";
import { CALLS } from "./probe";
import { Recorder } from "./recorder";
import { type SavedTrace, Timeline } from "./timeline";

/** Shown with a span, under the names that calls use. */
export interface SpanDetails {
  readonly bytes?: number;
  readonly dtype?: string;
  readonly transport?: string;
}

/**
 * Records this process's calls, their steps and its work on GPUs, until the trace is saved or closed.
 *
 * @example
 * using trace = startTrace();
 * trace.span("step", () => comm.allReduce(x));
 * trace.save("trace.json", comm);
 */
export function startTrace(options?: TraceOptions): Trace {
  return new Trace(resolveOptions(options));
}

/** A recording of this process, which has one at a time. Get one from `startTrace()`. */
export class Trace implements Disposable {
  readonly #startedAt = now();
  readonly #recorder: Recorder;

  /** @internal */
  constructor(options: Required<TraceOptions>) {
    this.#recorder = new Recorder(new Log(new ArrayBuffer(Log.bytesFor(options.limit)), options.limit), options);
  }

  /** Runs `work` as an event of its own, and returns its result. If that is a promise, the event lasts until it settles. */
  span<T>(name: string, work: () => T, details?: SpanDetails): T {
    if (typeof name !== "string" || typeof work !== "function")
      throw usageError(`span takes a name and a function, but got ${show(name)} and ${show(work)}.`);
    checkOptionNames(details, ["bytes", "dtype", "transport"]);
    const { bytes, dtype, transport } = details ?? {};
    if (bytes !== undefined) checkWhole("bytes", bytes, 0);
    if (this.#recorder.isStopped) return work();

    const { probe } = this.#recorder;
    const { log } = probe;
    const label: Label = { track: CALLS, name, category: "span", holds: true, args: { dtype, transport } };
    const event = log.begin(log.note(label), bytes);
    const fail = (error: unknown): never => {
      log.end(event, probe.failure(error));
      throw error;
    };
    const pass = <V>(value: V): V => {
      log.end(event, NONE);
      return value;
    };
    try {
      const result = work();
      return result instanceof Promise ? (result.then(pass, fail) as T) : pass(result);
    } catch (error) {
      return fail(error);
    }
  }

  /**
   * Ends the recording, once the traced calls' work on the GPU has finished, and writes a timeline that Perfetto opens.
   * With `comm` it is collective, and rank 0 writes all the ranks. A file that exists is never replaced.
   */
  save(file: string, comm?: Communicator): SavedTrace {
    if (comm !== undefined && !(comm instanceof Communicator))
      throw usageError(`save takes a Communicator, or none for this process alone, but got ${show(comm)}.`);
    this.#recorder.stop(true);
    if (!comm) return this.saveAlone(file, 0);
    return saveTogether(comm, file, this.#recorder.probe.log.read(comm.rank), this.#startedAt);
  }

  /** @internal Writes this process as that rank, and waits for neither its GPUs nor its peers. */
  saveAlone(file: string, rank: number): SavedTrace {
    this.close();
    using timeline = new Timeline(file, this.#startedAt);
    timeline.add(this.#recorder.probe.log.read(rank), SAME_CLOCK);
    return timeline.finish();
  }

  /** Ends the recording without waiting for anything. It can still be saved. */
  close(): void {
    this.#recorder.stop(false);
  }

  /** Closes it at the end of a `using` scope. */
  [Symbol.dispose](): void {
    this.close();
  }
}
