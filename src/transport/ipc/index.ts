// GPU buffers on one machine, through our own kernels on memory that the ranks have mapped from each other.
import { BuncclError, hasCode } from "../../core/error";
import { vendor } from "../../cuda/internal";
import { MAX_RANKS } from "../../cuda/kernels/peers";
import { pidNamespace } from "../../host/process";
import { areDistinct } from "../group-links";
import type { TransportModule } from "../transport";
import { IpcGroupTransport } from "./group";
import { IpcChannel } from "./p2p";
import { openIpc, shareOverIpc } from "./rank";

export const gpu: TransportModule["gpu"] = {
  /** The driver often refuses a handle that comes from another PID namespace. */
  probe(context, isNamed) {
    if (isNamed) context.gpu.device.checkCanCompile();
    return pidNamespace();
  },

  /** A GPU that is hidden from a rank, or a rank in another container, is worth a try only if ipc was asked for. */
  check({ facts, isNamed }) {
    const refusal = (reason: string, ranks: number[] = []): BuncclError =>
      new BuncclError("unavailable", `The ipc transport ${reason}.`, { ranks });
    if (!isNamed && facts.some(({ probes }) => probes.ipc !== facts[0]!.probes.ipc))
      throw refusal("is not sure to work between PID namespaces");
    if (![1, facts.length].includes(new Set(facts.map(({ process }) => process)).size))
      throw refusal("joins processes, or the threads of one, but not a mix of the two");
    if (facts.length > MAX_RANKS) throw refusal(`takes up to ${MAX_RANKS} ranks, not ${facts.length}`);
    for (const { rank, gpu, compiles, unreachable, visible } of facts) {
      if (!compiles) throw refusal(`needs ${vendor.aCompiler} that knows rank ${rank}'s GPU`, [rank]);
      const reaches = (peer: number): boolean => !unreachable.includes(peer) && (isNamed || visible.includes(peer));
      const cut = facts.find((peer) => peer.gpu !== gpu && !reaches(peer.gpu));
      if (!cut) continue;
      const reason = `needs peer access, which rank ${rank}'s GPU lacks to rank ${cut.rank}'s`;
      throw refusal(`${reason}. ${vendor.advice.peerAccess}`, [rank, cut.rank]);
    }
  },

  open: openIpc,
  openTrial: (context, route, status) => openIpc(context, route, status.deadlineOn(context.gpu.device)),
  share: shareOverIpc,
  connect: (transfers) => new IpcChannel(transfers),
};

export const group: TransportModule["group"] = {
  suits: () => true,

  open(devices, timeout, isNamed) {
    try {
      return new IpcGroupTransport(devices, timeout);
    } catch (cause) {
      if (!hasCode(cause, "unavailable") || cause.native || !areDistinct(devices)) throw cause;
      const remedy = isNamed
        ? 'Use transport: "nccl"'
        : `Install ${vendor.collectives} 2.18 or later, or set ${vendor.collectivesHome}`;
      throw new BuncclError(
        "unavailable",
        `${cause.message} ${vendor.collectives} can join these GPUs without that. ${remedy}.`,
        {
          cause,
        },
      );
    }
  },

  openTrial: (devices, status) => new IpcGroupTransport(devices, status),

  openSchedules(devices, timeout) {
    const { Interpreter } = require("../schedule/interpreter") as typeof import("../schedule/interpreter");
    return new Interpreter(devices, timeout);
  },
};
