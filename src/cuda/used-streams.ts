import type { Stream } from "./stream";

/** The streams that something has put work on, and must wait for before it goes. */
export class UsedStreams {
  readonly #streams = new Set<Stream>();

  add(stream: Stream): void {
    if (this.#streams.has(stream)) return;
    for (const used of this.#streams) if (used.closed) this.#streams.delete(used);
    this.#streams.add(stream);
  }

  drain(): void {
    for (const stream of this.#streams) stream.drain();
  }
}
