// From what was measured between pairs to the links that are slow, and to a topology with the speeds that were found.
import { Network } from "../../plan/network";
import { kindName } from "../../topology/describe";
import { isFast, type Link, type Topology } from "../../topology/topology";
import type { PairRecord } from "../results/format";
import { rounded } from "../results/records";

/** In GB/s and microseconds. */
export type Reading =
  | { readonly bandwidth: number; readonly latency: number; readonly lacksPeerAccess?: boolean }
  /** `isUntried` if it failed for want of something, and so says nothing of the link. */
  | { readonly error: string; readonly isUntried?: boolean };

export type Ends = readonly (readonly [number, number])[];

/** The ends of the pairs, and what is known of the links between them. */
export interface PairLayout {
  readonly topology: Topology;
  /** Each end's GPU in it. */
  readonly gpus: readonly number[];
  /** Whether its links are real ones, or only stand for which ends share a machine. */
  readonly isDescribed: boolean;
  /** Whether ranks take turns on cores, so that a pair within a machine has no speed of its own. */
  readonly isCrowded?: boolean;
  /** The part of their stated speed that NVLinks and xGMI should reach, if that is known. */
  readonly floor?: number | undefined;
}

/** A pair is slow below this part of what is usual for its kind. */
const SLOW = 0.75;
const WITHIN_MACHINE = "within a machine";

export interface Pair extends PairRecord {
  readonly route: readonly number[];
  /** Its bandwidth as a part of what is usual for its kind. */
  readonly relative: number;
  /** That usual bandwidth, as a part of its route's stated one. */
  readonly usual: number;
}

/** Links that the same pairs cross, and no others, cannot be told apart. */
interface Suspect {
  readonly links: readonly Link[];
  /** The quickest of the pairs that cross it the slow way. */
  readonly best: Pair;
  readonly pairs: readonly Pair[];
}

const upperMedian = (values: readonly number[]): number => values.toSorted((a, b) => a - b)[values.length >> 1]!;

export interface Survey {
  readonly pairs: readonly Pair[];
  readonly suspects: readonly Suspect[];
  measuredTopology(scale?: number): Topology;
}

/** `readings` has one for each of `ends`, which are positions in the layout's GPUs. */
export function surveyPairs(layout: PairLayout, ends: Ends, readings: readonly Reading[]): Survey {
  const { topology, isDescribed } = layout;
  const distinct = [...new Set(layout.gpus)];
  const network = new Network(topology, distinct, [], () => true);
  const measured = ends.map(([from, to], i) => {
    const reading = readings[i]!;
    const route = network.directRoute(
      ...([from, to].map((end) => distinct.indexOf(layout.gpus[end]!)) as [number, number]),
    );
    const stated = route?.length ? Math.min(...route.map((arc) => network.capacity[arc]!)) : 1;
    const family =
      familyOf(route) + ("lacksPeerAccess" in reading && reading.lacksPeerAccess ? ", no peer access" : "");
    return {
      from,
      to,
      reading,
      route: route ?? [],
      family,
      ratio: "error" in reading ? undefined : reading.bandwidth / stated,
    };
  });
  const families = Map.groupBy(measured, ({ family }) => family);
  const medians = new Map(
    Array.from(families, ([name, all]) => [name, upperMedian(all.flatMap(({ ratio }) => ratio ?? []))]),
  );
  const pairs = measured.map(({ from, to, reading, route, family, ratio = 0 }): Pair => {
    const links = route.map((arc) => network.links[arc >> 1]!);
    const least = links.length > 0 && links.every(isFast) && !family.endsWith("access") ? (layout.floor ?? 0) : 0;
    const usual = Math.max(least, medians.get(family) ?? 0);
    const kind = isDescribed && links.length === 1 && links[0]!.lanes > 1 ? `${links[0]!.lanes} × ${family}` : family;
    const slow = ratio < SLOW * usual && !(layout.isCrowded && family === WITHIN_MACHINE);
    const figures =
      "error" in reading
        ? { bandwidth: null, latency: null, slow: false, error: reading.error }
        : { bandwidth: rounded(reading.bandwidth), latency: rounded(reading.latency), slow };
    return { from, to, kind, ...figures, route, relative: ratio / usual, usual };
  });

  /** For each arc, the working pairs that cross it. */
  const crossing = Array.from(network.capacity, (): Pair[] => []);
  for (const pair of pairs) for (const arc of pair.error ? [] : pair.route) crossing[arc]!.push(pair);
  const suspects = isDescribed ? findSuspects() : [];
  return { pairs, suspects, measuredTopology };

  /**
   * The topology with every link at its measured speed, times `scale`. Links that are as fast as their kind get the same
   * figure, so that noise does not make a plan uneven. One that is alone between a pair that failed is left out.
   */
  function measuredTopology(scale = 1): Topology {
    const { links } = network;
    const working = pairs.filter(({ error, route }) => !error && route.length > 0);
    const overall = upperMedian(working.map(({ usual }) => usual)) ?? 1 / scale;
    const broken = new Set(
      pairs.flatMap(({ error, route }) => (error && route.length === 1 ? links[route[0]! >> 1]! : [])),
    );
    const speeds = new Map(
      links.map((link, l): [Link, number] => {
        const across = [...crossing[2 * l]!, ...crossing[2 * l + 1]!];
        const slow = suspects.find((suspect) => suspect.links.includes(link))?.best;
        const usual = across.reduce((most, pair) => Math.max(most, pair.usual), 0) || overall;
        if (!slow) return [link, link.bandwidth * usual];
        return [link, (slow.bandwidth! / slow.relative) * (Math.round(20 * slow.relative) / 20 || slow.relative)];
      }),
    );
    const atSpeed = (link: Link): Link => ({
      ...link,
      bandwidth: rounded(scale * (speeds.get(link) ?? link.bandwidth * overall)),
    });
    const notes = [
      `The bandwidths were measured by bunccl doctor${scale === 1 ? "" : ` on a scale model, and multiplied by ${scale}`}, one pair at a time.`,
      ...(isDescribed
        ? []
        : ["No topology was known, so each machine is taken as one switch, with a NIC for each rank."]),
      ...Array.from(broken, ({ a, b }) => `The link between ${a} and ${b} failed, and is left out.`),
    ];
    return { ...topology, links: topology.links.filter((link) => !broken.has(link)).map(atSpeed), notes };
  }

  function familyOf(route: readonly number[] | undefined): string {
    if (!route?.length) return route ? "within one GPU" : "no known route";
    const { links, ids, head } = network;
    const kinds = [...new Set(route.map((arc) => links[arc >> 1]!.kind))];
    if (!isDescribed) return kinds.includes("net") ? "between machines" : WITHIN_MACHINE;
    const passed = route.slice(0, -1).map((arc) => topology.nodes.find(({ id }) => id === ids[head[arc]!])!.kind);
    const through = passed.includes("cpu") ? " through a CPU" : passed.length > 0 ? " through a switch" : "";
    return `${kinds.map(kindName).join(" and ")}${through}`;
  }

  /** A link is slow if all pairs that cross it one way are, unless another such link explains them and more. */
  function findSuspects(): Suspect[] {
    const slow = network.links.flatMap((link, l) => {
      const pairs = [2 * l, 2 * l + 1].flatMap((arc) =>
        crossing[arc]!.every(({ slow }) => slow) ? crossing[arc]! : [],
      );
      return pairs.length > 0 ? { link, pairs: new Set(pairs) } : [];
    });
    const causes = slow.filter(
      ({ pairs }) => !slow.some((other) => other.pairs.size > pairs.size && pairs.isSubsetOf(other.pairs)),
    );
    const keyOf = (pairs: ReadonlySet<Pair>): string =>
      Array.from(pairs, ({ from, to }) => `${from}-${to}`)
        .sort()
        .join();
    return Array.from(Map.groupBy(causes, ({ pairs }) => keyOf(pairs)).values(), (alike) => {
      const pairs = [...alike[0]!.pairs];
      return {
        links: alike.map(({ link }) => link),
        pairs,
        best: pairs.reduce((a, b) => (b.relative > a.relative ? b : a)),
      };
    });
  }
}
