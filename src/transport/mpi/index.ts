// Host arrays through MPI, and GPU buffers too if it says that it takes them.
import { BuncclError } from "../../core/error";
import { TAG, wireOver } from "../../core/network";
import type { DeviceArray } from "../../cuda/internal";
import type { MpiHandle } from "../../mpi/handle";
import { MpiNetwork } from "../../mpi/messages";
import { hasMpiStarted, isGpuAware } from "../../mpi/runtime";
import { NetworkTransport } from "../network/collectives";
import { connectNetwork } from "../network/p2p";
import type { RankContext, TransportModule } from "../transport";

const forTransfers = new WeakMap<RankContext, Map<MpiHandle, MpiNetwork>>();

export const host: TransportModule["host"] = {
  open: (context, isNamed) =>
    new NetworkTransport(isNamed ? "mpi" : "shm+mpi", context, wireOver(new MpiNetwork(context.mpi!))),

  connect(context, { mpi, sends }, forSchedule) {
    const { handle, rank, tag = TAG.transfer } = mpi!;
    const network = forTransfers
      .getOrInsert(context, new Map())
      .getOrInsertComputed(handle, () => new MpiNetwork(handle));
    return connectNetwork({ network, rank, tag }, sends, forSchedule);
  },
};

export const gpu: TransportModule["gpu"] = {
  probe: () => hasMpiStarted() && isGpuAware(),

  check({ facts }) {
    if (!facts.every(({ probes }) => probes.mpi))
      throw new BuncclError("unavailable", "This MPI does not take GPU buffers.");
  },

  open(context) {
    const { MpiTransport } = require("./collectives") as typeof import("./collectives");
    return new MpiTransport(context.mpi!, context.gpu.device);
  },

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
