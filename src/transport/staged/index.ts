// GPU buffers in pieces through pinned memory, around the transport for host arrays.
import type { TransportModule } from "../transport";
import { StagedTransport } from "./collectives";

export const gpu: TransportModule["gpu"] = {
  check() {},

  open: ({ gpu, control, hostTransport }) =>
    new StagedTransport(gpu.device, control.members.rank, "pinned", hostTransport!),

  connect: (transfers) => ({
    move: (_, address, bytes) =>
      transfers.through("pinned", address, bytes, (scratch, slot, size) =>
        transfers.connection.move(transfers.hostChannel(), slot, size, scratch),
      ),
  }),
};
