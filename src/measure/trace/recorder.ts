import { BuncclError, orError, usageError } from "../../core/error";
import { type Activity, Device, type GpuRecording, onDemand } from "../../cuda/internal";
import { traceCalls } from "./calls";
import { now } from "./clock";
import { traceGroups } from "./group";
import { type Label, type Log, NONE } from "./log";
import type { TraceOptions } from "./options";
import { Probe } from "./probe";
import { traceSteps } from "./steps";

let isRecording = false;

/** Fills a log with this process's calls, their steps, and its work on GPUs. There is one at a time. */
export class Recorder {
  readonly probe: Probe;
  /** Or why there is none. */
  #gpu: GpuRecording | string | undefined;
  #isStopped = false;

  /** With `waitsForGpu`, the driver is left alone until a GPU is opened, so a script can still choose which it sees. */
  constructor(log: Log, { limit, gpu, bufferScale }: Required<TraceOptions>, waitsForGpu = false) {
    if (isRecording)
      throw usageError("This process is already being traced, by an earlier startTrace() or by bunccl run --trace.");
    const recordGpu = (): GpuRecording | string => onDemand.recording().GpuRecording.start({ limit, bufferScale, now });
    if (gpu && !waitsForGpu) this.#gpu = recordGpu();
    const probe = new Probe(log);
    traceCalls(probe);
    traceSteps(probe, traceGroups(probe));
    if (gpu && waitsForGpu) {
      probe.wrap(Device.prototype, "activate", (_, proceed) => {
        this.#gpu ??= orReason(recordGpu);
        proceed();
      });
    }
    this.probe = probe;
    isRecording = true;
  }

  get isStopped(): boolean {
    return this.#isStopped;
  }

  /** With `waits`, the traced calls' work on the GPU finishes first, since it has no record until then. */
  stop(waits: boolean): void {
    if (this.#isStopped) return;
    this.#isStopped = true;
    isRecording = false;
    const { log, streams } = this.probe;
    this.probe[Symbol.dispose]();
    const gpu = this.#gpu;
    if (typeof gpu !== "object") {
      log.close(0, gpu);
      return;
    }
    // A stream that has closed is idle, and one that has failed tells its own user.
    for (const stream of waits ? streams : []) orReason(() => stream.synchronize());
    log.turnToGpu();
    const lost = orReason(() => gpu.stop((activity) => addActivity(log, activity)));
    if (typeof lost === "number") log.close(lost, undefined);
    else log.close(0, lost);
  }
}

function addActivity(log: Log, { kind, name, gpu, stream, start, end, bytes, grid, block }: Activity): void {
  const args = { grid: grid?.join("×"), block: block?.join("×") };
  const label: Label = { track: `GPU ${gpu} (stream ${stream})`, name, category: kind, args };
  log.end(log.begin(log.note(label), bytes, NONE, start), NONE, end);
}

/** Trouble with the GPU's records must not cost the program its run, or the trace its other events. */
function orReason<T>(action: () => T): T | string {
  const result = orError(action);
  return result instanceof BuncclError ? result.message : result;
}
