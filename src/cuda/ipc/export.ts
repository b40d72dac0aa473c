import { BuncclError } from "../../core/error";
import type { Device } from "../device";
import { addReclaimer, type Reclaimer, reclaim, removeReclaimer } from "../release";
import { cudart } from "../runtime";
import { ExportTable, HANDLE_BYTES, type Reference, SLOTS } from "./table";

/** This thread's exports that have not been freed. */
let slotsInUse = 0;
const freeSlots: number[] = [];
let generations = 0;

/** Those whose owner has closed them, with how to free each. */
const retired = new Map<Export, () => void>();

const reaper: Reclaimer = {
  isDue: () => retired.keys().some((each) => !ExportTable.own().hasImporters(each.reference.slot)),
  reclaim() {
    for (const [each, free] of retired) {
      const { slot } = each.reference;
      if (ExportTable.own().hasImporters(slot)) continue;
      retired.delete(each);
      slotsInUse--;
      freeSlots.push(slot);
      free();
    }
    if (retired.size === 0) removeReclaimer(reaper);
  },
};

/** GPU memory or an event that other processes may open. */
export class Export {
  readonly reference: Reference;
  /** The memory's first address, or the `cudaEvent_t`. */
  readonly value: number;

  /** `address` must start an allocation from `cudaMalloc`. */
  static ofMemory(device: Device, address: number, bytes: number): Export {
    return new Export(device, address, bytes, cudart.cudaIpcGetMemHandle);
  }

  static ofEvent(device: Device, event: number): Export {
    return new Export(device, event, 0, cudart.cudaIpcGetEventHandle);
  }

  /** The bytes that have been closed here, but that an importer still has mapped. */
  static get heldBytes(): number {
    return retired.keys().reduce((sum, each) => sum + ExportTable.own().bytesOf(each.reference.slot), 0);
  }

  private constructor(
    device: Device,
    value: number,
    bytes: number,
    getHandle: (out: Uint8Array, of: number) => number,
  ) {
    const handle = new Uint8Array(HANDLE_BYTES);
    device.activate();
    getHandle(handle, value);
    const slot = freeSlots.pop() ?? slotsInUse + 1;
    if (slot === SLOTS) throw new BuncclError("unavailable", `A process can have ${SLOTS - 1} exports open at once.`);
    generations = (generations % (2 ** 31 - 1)) + 1;

    const table = ExportTable.own();
    table.publish(slot, generations, handle, bytes, { value, ordinal: device.ordinal });
    this.reference = { ...table.place, slot, generation: generations };
    this.value = value;
    slotsInUse++;
  }

  /** Lets nobody else open it, and runs `free` once no living process has it open. Any thread can free a plain block. */
  retire(free: () => void, isPlainBlock = false): void {
    const [table, { slot, generation }] = [ExportTable.own(), this.reference];
    table.retire(slot);
    if (isPlainBlock) table.leaveToLast(slot, generation);
    retired.set(this, () => (!isPlainBlock || table.isLast(slot, generation)) && free());
    addReclaimer(reaper, false);
    reclaim(true);
  }
}
