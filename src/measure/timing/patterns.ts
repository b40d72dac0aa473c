// What each traffic pattern does, whatever carries it.
import { roundDown } from "../../core/size";
import type { StandardCollective } from "../../plan/compose/standard";
import { bytesPer, type CaseOp, type CaseType } from "./elements";
import { aggregatedMoves, facesOf, gridOf, type PairMove, sidesOf } from "./routes";

/** nccl-tests' programs, and then Blink-GPU's. */
export type Pattern =
  | StandardCollective
  | "alltoallv"
  | "sendrecv"
  | "hypercube"
  | "pingpong"
  | "multi_pingpong"
  | "halo"
  | "incast"
  | "one_to_many";

/** One pattern with its arguments. */
export interface Case {
  readonly pattern: Pattern;
  readonly dtype: CaseType;
  /** Elements in one message, or in one rank's block. */
  readonly count: number;
  /** The default is `"sum"`. */
  readonly op?: CaseOp | undefined;
  /** The default is 0. */
  readonly root?: number | undefined;
  /** Whom the root talks to. The default is the last rank in a `pingpong`, and all others in `incast` and `one_to_many`. */
  readonly peers?: readonly number[] | undefined;
  /** The ranks along each axis of a `halo`. The default is as near a cube as powers of two allow. */
  readonly grid?: readonly number[] | undefined;
  /** How many pairs a `multi_pingpong` has. The default is as many as there can be. */
  readonly pairs?: number | undefined;
  /** How uneven an `alltoallv` is, from 0 to 1, which is the default. */
  readonly spread?: number | undefined;
}

/** The ranks that run a pattern. */
export interface World {
  readonly size: number;
  readonly machines: readonly (readonly number[])[];
  /** Whether each side's leader speaks for it in a `multi_pingpong`. */
  readonly aggregates?: boolean;
}

/** Stands for a rank in a `Stretch`: the reduction over all of them. */
export const ALL = -1;

/** A part of an output, and where in whose input it comes from. */
interface Stretch {
  readonly at: number;
  readonly length: number;
  readonly from: number;
  readonly offset: number;
}

/** One rank's part in a case. Lengths and positions are in elements. */
export interface Role {
  /** The lengths of its buffers, which are the same on every rank. */
  readonly input: number;
  readonly output: number;
  /** Where the two start when they share memory. A pattern with no form in place has none. */
  readonly overlay?: readonly [input: number, output: number];
  /** What its output must end up holding. */
  readonly results: readonly Stretch[];
  /** The pattern as messages, where it can be that. Those of a round progress together. */
  readonly rounds?: readonly (readonly PairMove[])[];
}

interface Definition {
  readonly reduces?: true;
  readonly rooted?: true;
  /** Its size is that of a block for each rank. */
  readonly inBlocks?: true;
  /** One call goes there and back, and its time is for one way. */
  readonly returns?: true;
  /** Its algbw as a multiple of size / time, and its busbw as a multiple of that. Each is 1 unless given. */
  algorithmFactor?(testCase: Case, world: World): number;
  busFactor?(testCase: Case, world: World): number;
  /** Why these ranks cannot run it, if they cannot. */
  objection?(testCase: Case, world: World): string | undefined;
  role(testCase: Case, rank: number, world: World): Role;
}

const ranksOf = ({ size }: World): number[] => [...Array(size).keys()];
const allButOne = (_: Case, { size }: World): number => (size - 1) / size;
const stretch = (at: number, length: number, from: number, offset = 0): Stretch => ({ at, length, from, offset });
const move = (from: number, to: number, source: number, target: number, length: number): PairMove => ({
  from,
  to,
  source,
  target,
  length,
});
const blocksFrom = (world: World, count: number): Stretch[] => ranksOf(world).map((r) => stretch(r * count, count, r));

/** A rank's role in some rounds of moves, which may include those of other ranks. */
function exchange(rank: number, input: number, output: number, all: readonly (readonly PairMove[])[]): Role {
  const rounds = all.map((moves) => moves.filter(({ from, to }) => from === rank || to === rank));
  const arrivals = rounds.flat().filter(({ to }) => to === rank);
  return { input, output, rounds, results: arrivals.map((m) => stretch(m.target, m.length, m.from, m.source)) };
}

/** `lengths` has what a rank sends to the one that many places after it. Both buffers are packed in rank order. */
function allToAll(rank: number, lengths: readonly number[]): Role {
  const size = lengths.length;
  const [before, total] = [[0], lengths.reduce((a, b) => a + b)];
  for (let d = 0; d < 2 * size; d++) before.push(before[d]! + lengths[d % size]!);
  const between = (from: number, to: number): PairMove => {
    const source = before[size - from + to]! - before[size - from]!;
    const target = before[size + to + 1]! - before[size + to + 1 - from]!;
    return move(from, to, source, target, lengths[(to - from + size) % size]!);
  };
  const moves = lengths.flatMap((_, r) => (r === rank ? between(r, r) : [between(rank, r), between(r, rank)]));
  return exchange(rank, total, total, [moves]);
}

function spreadLengths({ count, dtype, spread = 1 }: Case, { size }: World): number[] {
  const weight = (distance: number): number => (size === 1 ? 1 : 1 - spread + (2 * spread * distance) / (size - 1));
  return Array.from({ length: size }, (_, distance) => roundDown(count * weight(distance), granuleOf(dtype)));
}

function peersOf({ pattern, peers, root = 0 }: Case, world: World): readonly number[] {
  const others = ranksOf(world).filter((rank) => rank !== root);
  return peers ?? (pattern === "pingpong" ? others.slice(-1) : others);
}

function objectionToPeers(testCase: Case, world: World): string | undefined {
  const peers = peersOf(testCase, world);
  const wrong = peers.find((peer, i) => peer >= world.size || peer === (testCase.root ?? 0) || peers.indexOf(peer) < i);
  if (peers.length === 0) return "It needs two ranks or more.";
  if (wrong !== undefined)
    return `Its peer ${wrong} is the root, is listed twice, or is not one of ${world.size} ranks.`;
  return testCase.pattern === "pingpong" && peers.length > 1
    ? "It has one peer. Use multi_pingpong for more."
    : undefined;
}

function pingPong(rank: number, count: number, [near, far]: readonly (readonly number[])[]): Role {
  const leg = (a: readonly number[], b: readonly number[]): PairMove[] =>
    a.map((from, i) => move(from, b[i]!, 0, 0, count));
  return exchange(rank, count, count, [leg(near!, far!), leg(far!, near!)]);
}

/** Every rank has the whole message. Its result comes `from` one rank or all, if it gets one. */
function whole(count: number, from: number | undefined): Role {
  return { input: count, output: count, overlay: [0, 0], results: from === undefined ? [] : [stretch(0, count, from)] };
}

/** The root and each of its peers have one message between them. */
const FAN: Omit<Definition, "role"> = {
  rooted: true,
  busFactor: (testCase, world) => peersOf(testCase, world).length,
  objection: objectionToPeers,
};

export const PATTERNS: Readonly<Record<Pattern, Definition>> = {
  all_reduce: {
    reduces: true,
    busFactor: (testCase, world) => 2 * allButOne(testCase, world),
    role: ({ count }) => whole(count, ALL),
  },
  reduce: {
    reduces: true,
    rooted: true,
    role: ({ count, root = 0 }, rank) => whole(count, rank === root ? ALL : undefined),
  },
  broadcast: { rooted: true, role: ({ count, root = 0 }) => whole(count, root) },
  all_gather: {
    inBlocks: true,
    busFactor: allButOne,
    role: ({ count }, rank, world) => ({
      input: count,
      output: count * world.size,
      overlay: [rank * count, 0],
      results: blocksFrom(world, count),
    }),
  },
  reduce_scatter: {
    reduces: true,
    inBlocks: true,
    busFactor: allButOne,
    role: ({ count }, rank, { size }) => ({
      input: count * size,
      output: count,
      overlay: [0, rank * count],
      results: [stretch(0, count, ALL, rank * count)],
    }),
  },
  gather: {
    rooted: true,
    inBlocks: true,
    busFactor: allButOne,
    role: ({ count, root = 0 }, rank, world) => ({
      ...exchange(rank, count, count * world.size, [ranksOf(world).map((r) => move(r, root, 0, r * count, count))]),
      overlay: [rank * count, 0],
    }),
  },
  scatter: {
    rooted: true,
    inBlocks: true,
    busFactor: allButOne,
    role: ({ count, root = 0 }, rank, world) => ({
      ...exchange(rank, count * world.size, count, [ranksOf(world).map((r) => move(root, r, r * count, 0, count))]),
      overlay: [0, rank * count],
    }),
  },
  alltoall: {
    inBlocks: true,
    busFactor: allButOne,
    role: ({ count }, rank, { size }) => allToAll(rank, Array(size).fill(count)),
  },
  alltoallv: {
    inBlocks: true,
    algorithmFactor: (testCase, world) =>
      spreadLengths(testCase, world).reduce((a, b) => a + b) / (testCase.count * world.size || 1),
    busFactor: allButOne,
    role: (testCase, rank, world) => allToAll(rank, spreadLengths(testCase, world)),
  },
  sendrecv: {
    role: ({ count }, rank, world) =>
      exchange(rank, count, count, [ranksOf(world).map((r) => move(r, (r + 1) % world.size, 0, 0, count))]),
  },
  hypercube: {
    inBlocks: true,
    algorithmFactor: allButOne,
    objection: (_, { size }) => (size & (size - 1) ? `It needs a power of two of ranks, not ${size}.` : undefined),
    role({ count }, rank, world) {
      const rounds: PairMove[][] = [[move(rank, rank, 0, rank * count, count)]];
      for (let blocks = 1; blocks < world.size; blocks *= 2) {
        const held = (r: number): number => roundDown(r, blocks) * count;
        const ends = [rank, rank ^ blocks];
        rounds.push(ends.map((r) => ({ ...move(r, r ^ blocks, held(r), held(r), blocks * count), forwards: true })));
      }
      const overlay = [rank * count, 0] as const;
      return { input: count, output: count * world.size, overlay, rounds, results: blocksFrom(world, count) };
    },
  },
  pingpong: {
    rooted: true,
    returns: true,
    objection: objectionToPeers,
    role: (testCase, rank, world) => pingPong(rank, testCase.count, [[testCase.root ?? 0], peersOf(testCase, world)]),
  },
  multi_pingpong: {
    returns: true,
    busFactor: ({ pairs }, { machines }) => sidesOf(machines, pairs)[0].length,
    objection({ pairs = 1 }, { machines }) {
      const most = sidesOf(machines)[0].length;
      return most >= pairs ? undefined : `Its ranks make ${most} pairs, and it needs ${pairs}.`;
    },
    role({ count, pairs }, rank, { machines, aggregates }) {
      const sides = sidesOf(machines, pairs);
      const plain = pingPong(rank, count, sides);
      if (!aggregates) return plain;
      return {
        ...exchange(rank, count, count * (1 + 2 * sides[0].length), aggregatedMoves(sides, count)),
        results: plain.results,
      };
    },
  },
  halo: {
    busFactor: ({ grid }, { size }) =>
      (grid ?? gridOf(size)).reduce((faces, ranks) => faces + Math.min(2, ranks - 1), 0),
    objection: ({ grid }, { size }) =>
      grid && (grid.length !== 3 || grid.reduce((a, b) => a * b) !== size)
        ? `Its grid ${grid.join("×")} must have three factors that multiply to the ${size} ranks.`
        : undefined,
    role: ({ count, grid }, rank, { size }) =>
      exchange(rank, 6 * count, 6 * count, facesOf(grid ?? gridOf(size), rank, count)),
  },
  incast: {
    ...FAN,
    role(testCase, rank, world) {
      const { count, root = 0 } = testCase;
      const moves = peersOf(testCase, world).map((peer, i) => move(peer, root, 0, i * count, count));
      return exchange(rank, count, count * moves.length, [moves]);
    },
  },
  one_to_many: {
    ...FAN,
    role(testCase, rank, world) {
      const { count, root = 0 } = testCase;
      return exchange(rank, count, count, [peersOf(testCase, world).map((peer) => move(root, peer, 0, 0, count))]);
    },
  },
};

/** As in nccl-tests, a rank's block is a multiple of 16 bytes. */
const granuleOf = (dtype: CaseType): number => 16 / bytesPer(dtype);

/** The count that a size in nccl-tests' table stands for. */
export function countFor(pattern: Pattern, dtype: CaseType, bytes: number, ranks: number): number {
  const elements = Math.floor(bytes / bytesPer(dtype));
  return PATTERNS[pattern].inBlocks ? roundDown(elements / ranks, granuleOf(dtype)) : elements;
}

/** The busbw over the algbw of one of nccl-tests' programs, which depends only on the number of ranks. */
export const busFactorOf = (pattern: Pattern, size: number): number =>
  PATTERNS[pattern].busFactor?.({ pattern, dtype: "uint8", count: 0 }, { size, machines: [] }) ?? 1;

export function sizeOf({ pattern, dtype, count }: Case, ranks: number): number {
  return count * bytesPer(dtype) * (PATTERNS[pattern].inBlocks ? ranks : 1);
}
