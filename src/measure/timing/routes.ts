// Who sends to whom in the patterns whose ranks have places: on a grid, or on two sides.

/** One message, from the sender's input to the receiver's output. Positions are in elements. */
export interface PairMove {
  readonly from: number;
  readonly to: number;
  readonly source: number;
  readonly target: number;
  readonly length: number;
  /** It leaves from the sender's output instead. */
  readonly forwards?: boolean;
  /** It stays within one side. */
  readonly isNear?: boolean;
}

type Sides = readonly [readonly number[], readonly number[]];

/** The ranks of the first and the last machine, or the halves of the only one. Those at one position are a pair. */
export function sidesOf(machines: readonly (readonly number[])[], pairs = Number.POSITIVE_INFINITY): Sides {
  const [first, last] = [machines[0]!, machines.at(-1)!];
  const half = first.length >> 1;
  const [near, far] = machines.length > 1 ? [first, last] : [first.slice(0, half), first.slice(half)];
  const length = Math.min(pairs, near.length, far.length);
  return [near.slice(0, length), far.slice(0, length)];
}

/**
 * Each way, a side's first rank collects its side's messages and sends them as one, and the other's hands them out. A
 * leader's output holds its own result, then what leaves, and then what has arrived.
 */
export function aggregatedMoves([near, far]: Sides, length: number): PairMove[][] {
  const [leaving, arrived] = [length, length * (1 + near.length)];
  const leg = (senders: readonly number[], receivers: readonly number[]): PairMove[][] => {
    const [sender, receiver] = [senders[0]!, receivers[0]!];
    return [
      senders.map((from, i) => ({ from, to: sender, source: 0, target: leaving + i * length, length, isNear: true })),
      [{ from: sender, to: receiver, source: leaving, target: arrived, length: length * near.length, forwards: true }],
      receivers.map((to, i) => ({
        from: receiver,
        to,
        source: arrived + i * length,
        target: 0,
        length,
        forwards: true,
        isNear: true,
      })),
    ];
  };
  return [...leg(near, far), ...leg(far, near)];
}

/** The twos in the number of ranks are shared among the axes, and x takes the rest. */
export function gridOf(ranks: number): number[] {
  const twos = Math.log2(ranks & -ranks);
  const z = Math.floor(twos / 3);
  const y = Math.floor((twos - z) / 2);
  return [ranks / 2 ** (y + z), 2 ** y, 2 ** z];
}

/** A round for each axis, in which a rank swaps a face with each neighbour. The grid does not wrap, and x varies fastest. */
export function facesOf(grid: readonly number[], rank: number, length: number): PairMove[][] {
  return grid.map((ranks, axis) => {
    const stride = grid.slice(0, axis).reduce((a, b) => a * b, 1);
    const position = Math.floor(rank / stride) % ranks;
    const [lower, upper] = [2 * axis * length, (2 * axis + 1) * length];
    const swap = (below: number, above: number): PairMove[] => [
      { from: below, to: above, source: upper, target: lower, length },
      { from: above, to: below, source: lower, target: upper, length },
    ];
    return [
      ...(position > 0 ? swap(rank - stride, rank) : []),
      ...(position < ranks - 1 ? swap(rank, rank + stride) : []),
    ];
  });
}
