import type { Stream } from "../cuda/internal";

/** For each GPU, the streams of the last collective that ran on it. */
const lastOnGpu = new Map<number, readonly Stream[]>();
/** The streams of the last collective anywhere. */
let latest: readonly Stream[] = [];

/**
 * Makes a collective on `streams` come after every earlier one on the same GPUs. Waiting kernels from several
 * groups could otherwise fill a GPU and keep out the very kernels that they wait for. It costs nothing while one
 * group keeps to the same streams.
 */
export function takeTurn(streams: readonly Stream[]): void {
  if (streams[0]!.capture) {
    // Within a graph they would otherwise be branches that run at once. The graph takes its own turn when launched.
    for (const stream of streams) stream.capture!.follow(lastOnGpu, stream);
    return;
  }
  let same = streams.length === latest.length;
  for (let i = 0; same && i < streams.length; i++) same = streams[i] === latest[i];
  if (same) return;

  for (const stream of streams) {
    for (const earlier of lastOnGpu.get(stream.device.ordinal) ?? []) {
      if (earlier !== stream && !earlier.closed && !earlier.device.capturing) stream.waitFor(earlier);
    }
  }
  latest = [...streams];
  for (const [ordinal, onGpu] of Map.groupBy(latest, (stream) => stream.device.ordinal)) lastOnGpu.set(ordinal, onGpu);
}
