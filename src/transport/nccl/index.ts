// GPU buffers through NCCL.

import { hostname } from "node:os";
import { BuncclError, showRanks } from "../../core/error";
import { vendor } from "../../cuda/internal";
import { machine, machineName } from "../../host/machine";
import { filterForNccl, ownInterfaces } from "../../job/bootstrap/rendezvous/interfaces";
import { ncclSetting, ncclUsesBrokenLinks, objectionToLateness, setForNccl } from "../../nccl/environment";
import { allowSharedGpus, isSharingOff, objectionToAge, objectionToSharing } from "../../nccl/limits";
import { installedNccl, ncclVersion } from "../../nccl/status";
import { type GpuFacts, sharers } from "../gpu-facts";
import { areDistinct, openTested } from "../group-links";
import type { TransportModule } from "../transport";
import { NcclTransport } from "./collectives";
import { connectNccl } from "./p2p";
import { NcclRankTransport, openHandle } from "./rank";

export interface NcclFacts {
  readonly version: { readonly code: number; readonly text: string } | undefined;
  /** NCCL takes ranks with different `NCCL_HOSTID`s, or else host names, to be on different machines. */
  readonly host: number;
  /** Whether it would use a link that has failed its test. */
  readonly isUnsafe: boolean;
  readonly sharingIsOff: boolean;
}

const ncclOf = ({ probes }: GpuFacts): NcclFacts => probes.nccl as NcclFacts;

export const gpu: TransportModule["gpu"] = {
  /** It also tells NCCL what the job has found out about its machines. */
  probe({ job }, isNamed): NcclFacts {
    const filter =
      job.spansMachines && filterForNccl(ncclSetting("NCCL_SOCKET_IFNAME"), job.provenAddress, ownInterfaces());
    if (filter) setForNccl("NCCL_SOCKET_IFNAME", filter);
    // NCCL goes by the host name, and would look for shared memory where there is none.
    if (machine.hasNamesake && !process.env.NCCL_HOSTID) setForNccl("NCCL_HOSTID", machineName());
    return {
      version: isNamed ? ncclVersion() : installedNccl(),
      host: Bun.hash.crc32(process.env.NCCL_HOSTID ?? hostname()),
      isUnsafe: ncclUsesBrokenLinks(),
      sharingIsOff: isSharingOff(),
    };
  },

  check({ facts }) {
    const where = (matches: (nccl: NcclFacts) => boolean): number[] =>
      facts.filter((each) => matches(ncclOf(each))).map(({ rank }) => rank);
    const ranks = where(({ version }) => !version);
    if (ranks.length > 0)
      throw new BuncclError(
        "unavailable",
        `${vendor.collectives} is not installed for ${showRanks(ranks)}: install it, or set ${vendor.collectivesHome}.`,
        { ranks },
      );
    const unsafe = where(({ isUnsafe }) => isUnsafe);
    if (unsafe.length > 0) throw objectionToLateness(unsafe);
    const [first, version] = [facts[0]!.rank, ncclOf(facts[0]!).version!];
    const odd = facts.find((each) => ncclOf(each).version!.code !== version.code);
    if (odd) {
      const versions = `Rank ${first} has ${vendor.collectives} ${version.text}, but rank ${odd.rank} has ${ncclOf(odd).version!.text}.`;
      const remedy = `Give all the same, with ${vendor.collectivesHome} or ${vendor.collectivesFile}.`;
      throw new BuncclError("unavailable", `${versions} ${remedy}`, { ranks: [first, odd.rank] });
    }
    const sharing = sharers(facts, (each) => `${each.machine} ${ncclOf(each).host}`);
    const isOff = where(({ sharingIsOff }) => sharingIsOff).length > 0;
    const objection = objectionToAge(version) ?? (sharing && objectionToSharing(version, sharing, isOff));
    if (objection) throw objection;
    if (sharing) allowSharedGpus();
  },

  *open(context, route) {
    return new NcclRankTransport(context, route, yield* openHandle(context, route));
  },

  openAllocator: (context, route) => (require("./windows") as typeof import("./windows")).openWindows(context, route),

  connect: connectNccl,

  *openSchedules(context) {
    const { enqueueRounds } = require("./rounds") as typeof import("./rounds");
    const handle = yield* openHandle(context);
    return (rank) => enqueueRounds([{ ...rank, handle }]);
  },
};

export const group: TransportModule["group"] = {
  suits(devices) {
    const version = areDistinct(devices) && installedNccl();
    return !!version && !objectionToAge(version);
  },

  open: (devices, timeout, _, accumulate) => new NcclTransport(openTested(devices, timeout), accumulate),

  openSchedules(devices, timeout) {
    const { ncclRunner } = require("./group-runner") as typeof import("./group-runner");
    return ncclRunner(devices, timeout);
  },

  whyNoSharedGraph: "NCCL's ranks cannot share a GPU in a graph. Use the ipc transport.",
};
