// The way that messages take from one rank to another, in frames. Nothing here waits.

export interface Outlet {
  /** Starts a message of that size, and returns the longest frame for it. */
  begin(bytes: number): number;
  /** A frame of the first `bytes` of the data. Returns false, and does nothing, if there is no room. */
  put(kind: number, data: Uint8Array, bytes: number): boolean;
  /** Whether the message, all of which has been put, is sure to arrive. */
  isSent(): boolean;
  /** Whether it needs polling, which nothing would wake this rank for. */
  isBusy(): boolean;
  close(): void;
}

export interface Inlet {
  /** The next frame's kind, or 0 if it has not come. Its data is `bytes` from `start` to `end`. */
  next(): number;
  readonly bytes: Buffer;
  readonly start: number;
  readonly end: number;
  /** Gives that frame's room back. */
  release(): void;
  isBusy(): boolean;
  close(): void;
}
