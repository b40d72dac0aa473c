// Which way host arrays go between some ranks. It follows from the table alone, so all ranks choose alike.
import {
  carrying,
  infoOf,
  STREAM_TRANSPORTS,
  TRANSPORT_INFO,
  type TransportChoice,
  type TransportName,
} from "../core/transports";
import type { HostRoute } from "./transport";

/** Where some ranks are, and what they have. */
export interface Site {
  readonly isLocal: boolean;
  readonly hasMpi: boolean;
  readonly hasUcx?: boolean;
}

export function reaches(name: TransportName, { isLocal, hasMpi, hasUcx = false }: Site): boolean {
  const { reach, needsMpi, needsUcx } = TRANSPORT_INFO[name];
  return (isLocal || reach === "job") && (hasMpi || !needsMpi) && (hasUcx || !needsUcx);
}

/** There is none if the transport that was named does not reach, or none does. One for GPU buffers leaves it to `auto`. */
export function chooseHostRoute(wanted: TransportChoice, site: Site): HostRoute | undefined {
  const all = carrying("host");
  const named = all.find((name) => name === wanted || name === infoOf(wanted)?.stagesThrough);
  if (named && reaches(named, site)) return { name: named, isNamed: true };
  const name = named === wanted ? undefined : all.find((each) => reaches(each, site));
  return name && { name, isNamed: false };
}

/** Our own kernels need no library, and cross just the link between two GPUs. */
export const MOST_DIRECT = STREAM_TRANSPORTS.find((name) => TRANSPORT_INFO[name].reach === "machine")!;
