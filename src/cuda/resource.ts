import { usageError } from "../core/error";
import { isPutOff, listenerRun } from "../host/signals";
import type { Device } from "./device";

/** Something that a `Device` owns. It is released when it is closed or its device is, and never by the collector. */
export abstract class Resource implements Disposable {
  /** Its owner. Closing that closes this too. */
  readonly device: Device;
  readonly #kind: string;
  /** No interrupted call can be using what a listener has made itself. */
  readonly #madeIn = listenerRun();
  /** @internal The same as `closed`. A hot path reads this itself, since code that all kinds share is slow. */
  isReleased = false;

  protected constructor(device: Device, kind: string) {
    this.device = device;
    this.#kind = kind;
    device.resources.add(this);
  }

  /** Whether it or its device has been closed. Giving it more work then throws `usage`. */
  get closed(): boolean {
    return this.isReleased;
  }

  /** Waits for the GPU work that uses it, and releases it. Closing twice is harmless. */
  close(): void {
    if (this.#madeIn === listenerRun() || !isPutOff(() => this.closeNow())) this.closeNow();
  }

  /** @internal The same, even in a signal's listener that has interrupted a call. */
  closeNow(): void {
    if (this.isReleased) return;
    try {
      this.release();
    } finally {
      this.isReleased = true;
      this.device.resources.delete(this);
    }
  }

  /** Closes it at the end of a `using` scope. */
  [Symbol.dispose](): void {
    this.close();
  }

  /** @internal */
  checkOpen(): void {
    if (!this.isReleased) return;
    throw usageError(`This ${this.#kind} was used after ${this.device.closed ? "its Device" : "it"} was closed.`);
  }

  protected abstract release(): void;
}
