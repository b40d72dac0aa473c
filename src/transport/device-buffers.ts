import type { Stream } from "../cuda/stream";

/** The arguments of a GPU collective, for each rank that this process drives. */
export class DeviceBuffers {
  readonly inputs: Float64Array;
  readonly outputs: Float64Array;
  readonly streams: Stream[];

  constructor(streams: readonly Stream[]) {
    this.inputs = new Float64Array(streams.length);
    this.outputs = new Float64Array(streams.length);
    this.streams = [...streams];
  }
}
