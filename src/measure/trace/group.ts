// A DeviceGroup's calls. One thread enqueues each for all members, so it is the same event on every member's track.
import type { Peers } from "../../comm/group/binder";
import { DeviceGroup } from "../../comm/group/device-group";
import { GroupDispatch } from "../../comm/group/dispatch";
import type { Call } from "../../core/call";
import { type Device, type DeviceArray, Graph } from "../../cuda/internal";
import { MOST_DIRECT } from "../../transport/select";
import { callLabel, outcomeOf, tracedBytes } from "./calls";
import { type Label, NONE } from "./log";
import { CALLS, type Probe } from "./probe";

/** The call that a group is enqueueing. */
export interface GroupCall {
  readonly call: Call;
  /** For each member. */
  readonly tracks: readonly string[];
}

/** Returns a function that tells which call is being enqueued. */
export function traceGroups(probe: Probe): () => GroupCall | undefined {
  const { log } = probe;
  /** A device keeps its track in the groups that are split from its first. */
  const tracks = new WeakMap<Device, string>();
  const trackOf = (device: Device, rank: number): string =>
    tracks.getOrInsertComputed(device, () => `member ${rank} (GPU ${device.ordinal})`);
  const begin = (track: string, name: string, args?: object, bytes?: number): number =>
    log.begin(log.note({ track, name, category: "call", args } satisfies Label), bytes);
  let current: GroupCall | undefined;
  /** The sends and receives of the `group` that is open. */
  let transfers: number[] | undefined;
  /** Those of the `sendRecv` under way, which may run as an all-to-all. */
  let peers: { readonly to: Peers; readonly from: Peers } | undefined;

  function beginTransfer(name: string, rank: number, x: DeviceArray, peer: number, transport: string): number {
    const event = begin(
      trackOf(x.device, rank),
      name,
      { dtype: x.type.name, on: "gpu", peer, transport },
      x.byteLength,
    );
    if (event !== NONE) probe.streams.add(x.device.stream);
    return event;
  }

  probe.wrap(DeviceGroup.prototype, "sendRecv", (_, proceed, _xs, to, _outs, from) => {
    peers = { to, from };
    try {
      proceed();
    } finally {
      peers = undefined;
    }
  });

  probe.wrap(GroupDispatch.prototype, "run", (dispatch, proceed, call, all) => {
    current = { call, tracks: all.map(({ stream }, rank) => trackOf(stream.device, rank)) };
    const halves =
      peers &&
      all.flatMap(({ input, output }, rank) => [
        beginTransfer("send", rank, input as DeviceArray, peers!.to[rank]!, MOST_DIRECT),
        beginTransfer("recv", rank, output as DeviceArray, peers!.from[rank]!, MOST_DIRECT),
      ]);
    const events =
      halves ??
      current.tracks.map((track, rank) => {
        const label = probe.note(dispatch, call.code * call.size + rank, () => callLabel(track, call, { on: "gpu" }));
        const event = log.begin(label, tracedBytes(call));
        if (event !== NONE) probe.streams.add(all[rank]!.stream);
        return event;
      });
    probe.scheduled.delete(call);
    try {
      probe.during(
        events,
        proceed,
        halves ? undefined : () => outcomeOf(probe, call, dispatch.selector.direct(call)!.name),
      );
    } finally {
      current = undefined;
    }
  });

  probe.wrap(DeviceGroup.prototype, "split", ({ devices }, proceed) => {
    devices.forEach(trackOf);
    return proceed();
  });

  probe.wrap(DeviceGroup.prototype, "barrier", ({ devices }, proceed) =>
    probe.during(
      devices.map((device, rank) => begin(trackOf(device, rank), "barrier")),
      proceed,
    ),
  );

  probe.wrap(DeviceGroup.prototype, "group", (_, proceed) => {
    if (transfers) return proceed();
    transfers = [];
    try {
      probe.during(transfers, proceed);
    } finally {
      transfers = undefined;
    }
  });

  for (const name of ["send", "recv"] as const) {
    probe.wrap(DeviceGroup.prototype, name, ({ devices }, proceed, x: DeviceArray, peer: number | null) => {
      proceed();
      if (peer !== null) transfers?.push(beginTransfer(name, devices.indexOf(x.device), x, peer, "copy"));
    });
  }

  probe.wrap(Graph.prototype, "enqueue", ({ device }, proceed, stream) => {
    const event = begin(tracks.get(device) ?? CALLS, "launch a graph");
    if (event !== NONE) probe.streams.add(stream);
    probe.during([event], proceed);
  });

  return () => current;
}
