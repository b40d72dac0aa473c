import { checkNoOptions, type NoOptions } from "../../core/arguments";
import { usageError } from "../../core/error";
import type { TransportName } from "../../core/transports";
import { type Device, Graph, type Stream } from "../../cuda/internal";
import { areDistinct } from "../../transport/group-links";
import { moduleOf } from "../../transport/registry";
import { takeTurn } from "../launch-order";

/** Recorded work for all the members of a DeviceGroup. Get one from `gpus.capture()`. */
export class GroupGraph implements Disposable {
  readonly #graphs: readonly Graph[];
  readonly #streams: readonly Stream[];

  /** @internal */
  constructor(graphs: readonly Graph[]) {
    this.#graphs = graphs;
    this.#streams = graphs.map(({ device }) => device.stream);
  }

  /** Enqueues the recorded work, after all earlier uses of its arrays. */
  launch(options?: NoOptions): void {
    checkNoOptions(options);
    // One member's collectives would wait for another's that never came.
    for (const graph of this.#graphs) graph.checkLaunchable();
    takeTurn(this.#streams);
    for (const graph of this.#graphs) graph.prepare(graph.device.stream);
    for (const graph of this.#graphs) graph.enqueue(graph.device.stream);
  }

  /** Frees the recording. Launches under way still finish. */
  close(): void {
    for (const graph of this.#graphs) graph.close();
  }

  /** Closes it at the end of a `using` scope. */
  [Symbol.dispose](): void {
    this.close();
  }
}

export function captureGroup(devices: readonly Device[], transport: TransportName, work: () => void): GroupGraph {
  if (areDistinct(devices)) return new GroupGraph(Graph.capture(devices, work));
  const { whyNoSharedGraph } = moduleOf(transport).group!;
  if (whyNoSharedGraph) throw usageError(whyNoSharedGraph);
  // Graphs on one GPU may run one after another, so members that share one go in a single graph.
  return new GroupGraph(Graph.capture(devices, work, false));
}
