// Host arrays through MPI, and GPU buffers too if it says that it takes them.
import { BuncclError } from "../../core/error";
import type { DeviceArray } from "../../cuda/internal";
import { hasMpiStarted, isGpuAware } from "../../mpi/runtime";
import type { TransportModule } from "../transport";
import { MpiTransport } from "./collectives";
import { hierarchical } from "./hierarchical";
import { connectMpi } from "./p2p";

export const host: TransportModule["host"] = {
  open(context, isNamed) {
    const flat = new MpiTransport(context.mpi!);
    return isNamed ? flat : hierarchical(context, flat);
  },
  connect: connectMpi,
};

export const gpu: TransportModule["gpu"] = {
  probe: () => hasMpiStarted() && isGpuAware(),

  check({ facts }) {
    if (!facts.every(({ probes }) => probes.mpi))
      throw new BuncclError("unavailable", "This MPI does not take GPU buffers.");
  },

  open: (context) => new MpiTransport(context.mpi!, context.gpu.device),

  /** MPI cannot give a send back, so it gets only scratch memory, which is left to it after a failure. */
  connect: (transfers) => ({
    move: (_, address, bytes) =>
      transfers.through("gpu", address, bytes, function* (scratch, slot, size) {
        let hasMoved = false;
        try {
          yield* transfers.connection.move(transfers.hostChannel(), slot, size, scratch);
          hasMoved = true;
        } finally {
          if (!hasMoved) (scratch.array as DeviceArray).allocation.park();
        }
      }),
  }),
};
