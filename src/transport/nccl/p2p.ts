import type { Steps } from "../../core/operation";
import { NcclHandle } from "../../nccl/handle";
import { NCCL_BYTES } from "../../nccl/status";
import type { GpuTransfers } from "../p2p/gpu";
import type { GpuChannel } from "../transport";

/** Few enough that a rank's transfers to and from all its neighbours fit a GPU together. */
const BLOCKS = 8;

/** A transfer's place in the order of all transfers. Until it is agreed, `time` is the earliest that it can be. */
interface Ticket {
  time: number;
  /** The sender's rank in the job, which breaks ties. */
  readonly sender: number;
}

let clock = 0;
const tickets = new Set<Ticket>();

/**
 * Transfers from one rank to another through NCCL. Other ranks take no part, so the two have a communicator of their
 * own.
 *
 * Kernels that wait for each other can deadlock unless all processes launch them in one order. The two ends agree on
 * a time for each transfer that is later than any that either has launched, and every process launches by that time.
 */
export function connectNccl({ gpu, connection, stream }: GpuTransfers): GpuChannel {
  const { jobRanks, rank } = gpu.control.members;
  let handle: NcclHandle | undefined;

  function* move(_: unknown, address: number, bytes: number): Steps {
    const ticket = { time: 0, sender: jobRanks[connection.sends ? rank : connection.peer]! };
    try {
      let id: string | undefined;
      if (connection.sends) {
        yield* connection.sendControl(null);
        const proposed = yield* connection.receiveControl<number>();
        ticket.time = clock = Math.max(clock + 1, proposed);
        tickets.add(ticket);
        id = handle ? undefined : NcclHandle.uniqueId().toBase64();
        yield* connection.sendControl({ time: ticket.time, id });
      } else {
        // A proposal holds up this process's later transfers, so it is made only to a sender that is ready.
        yield* connection.receiveControl();
        ticket.time = ++clock;
        tickets.add(ticket);
        yield* connection.sendControl(ticket.time);
        ({ time: ticket.time, id } = yield* connection.receiveControl<{ time: number; id?: string }>());
        clock = Math.max(clock, ticket.time);
      }
      while (tickets.values().some(({ time, sender }) => (time - ticket.time || sender - ticket.sender) < 0)) yield;

      const own = connection.sends ? 0 : 1;
      handle ??= gpu.openNccl({ id: Uint8Array.fromBase64(id!), rank: own, size: 2, polled: true, blocks: BLOCKS });
      while (!handle.isSettled()) yield;
      const name = connection.sends ? "ncclSend" : "ncclRecv";
      stream.device.activate();
      handle.call(name, address, bytes, NCCL_BYTES, 1 - own, handle.comm, handle.on(stream));
      while (!handle.isSettled()) yield;
    } finally {
      tickets.delete(ticket);
    }
  }

  return { move };
}
