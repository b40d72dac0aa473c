// Host arrays through UCX.
import { type Network, TAG } from "../../core/network";
import { NetworkTransport } from "../network/collectives";
import { connectNetwork } from "../network/p2p";
import type { RankContext, TransportModule } from "../transport";

const newNetwork = ({ job, control }: RankContext): Network => job.ucx.networkOf(control.commId, control.members);
const forTransfers = new WeakMap<RankContext, Network>();

export const host: TransportModule["host"] = {
  open(context, isNamed) {
    const { job, control } = context;
    return new NetworkTransport(isNamed ? "ucx" : "shm+ucx", context, job.ucx.wireOf(control.commId, control.members));
  },

  connect(context, { peer, sends }, forSchedule) {
    const network = forTransfers.getOrInsertComputed(context, newNetwork);
    return connectNetwork({ network, rank: peer, tag: TAG.transfer }, sends, forSchedule);
  },
};
