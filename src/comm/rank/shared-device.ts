import { Device } from "../../cuda/internal";

/** The GPU of a communicator and of those split from it. It opens on first use, and closes with the last of them. */
export class SharedDevice {
  readonly #choice: Device | number | undefined;
  readonly #localRank: number;
  #device: Device | undefined;
  #users = 0;

  /** A Device that the caller gives stays the caller's to close. `localRank` counts the whole job's ranks. */
  constructor(choice: Device | number | undefined, localRank: number) {
    this.#choice = choice;
    this.#localRank = localRank;
  }

  /** Numbers count only the GPUs that this process can see, so with one for each task every rank takes GPU 0. */
  get(): Device {
    const choice = this.#choice;
    this.#device ??=
      choice instanceof Device ? choice : new Device(choice ?? this.#localRank % Math.max(1, Device.count()));
    return this.#device;
  }

  /** Whether the script has used or chosen a GPU. */
  get isAskedFor(): boolean {
    return (this.#device ?? this.#choice) !== undefined;
  }

  retain(): void {
    this.#users++;
  }

  release(): void {
    if (--this.#users === 0 && this.#device !== this.#choice) this.#device?.close();
  }
}
