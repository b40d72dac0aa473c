// The collectives on values. Each gives its request, and the steps that have its result.
import { checkRank } from "../../core/arguments";
import { COLLECTIVE } from "../../core/call";
import type { Steps } from "../../core/operation";
import { decodeValue, encodeValue } from "../../job/control/control-plane";
import type { BroadcastValueOptions, TimeoutOption } from "../types";
import type { Engine } from "./engine";
import type { Request } from "./request";

export function broadcastValue<T>(
  engine: Engine,
  value: unknown,
  options?: BroadcastValueOptions,
): [Request, Steps<T>] {
  const { control } = engine.context;
  const request = engine.newRequest().within(options, "root");
  const root = checkRank("root", options?.root === undefined ? 0 : options.root, control.members.size);
  request.call.set(COLLECTIVE.broadcastValue, undefined, 0, 0, root);
  const own = control.members.rank === root ? encodeValue(value) : new Uint8Array();
  return [request, gather(engine, own, (all) => decodeValue<T>(all[root]!))];
}

export function allGatherValues<T>(engine: Engine, value: T, options?: TimeoutOption): [Request, Steps<T[]>] {
  const request = engine.newRequest(COLLECTIVE.allGatherValues).within(options);
  return [request, gather(engine, encodeValue(value), (all) => all.map(decodeValue<T>))];
}

function* gather<T>({ context }: Engine, own: Uint8Array, decode: (all: Uint8Array[]) => T): Steps<T> {
  return decode(yield* context.control.gather(own));
}
