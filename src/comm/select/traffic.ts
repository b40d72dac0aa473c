import type { PlanCatalog } from "./plan-catalog";

/** The bytes that planned calls have sent from one GPU to another, by their numbers in the topology. */
export interface LinkTraffic {
  readonly from: number;
  readonly to: number;
  readonly bytes: number;
}

/** `sent` is by peer, and ranks are the members and then the helpers. */
export function linkTraffic(
  { options: { members, helpers } }: PlanCatalog,
  rank: number,
  sent: Float64Array,
): LinkTraffic[] {
  const gpus = [...members, ...helpers];
  return Array.from(sent, (bytes, peer) => ({ from: gpus[rank]!, to: gpus[peer]!, bytes })).filter(
    ({ bytes }) => bytes > 0,
  );
}
