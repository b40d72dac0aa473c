// The collectives between machines. With M of them, short calls take log M stages, and long ones send the least that is possible.
import { type BlockCollective, type Call, unhandled } from "../../core/call";
import { clip, KiB, MiB, roundDown, roundUp } from "../../core/size";
import { ALL, type Algorithm, type Cell, type Column, type Cut, receive, type Stage, send } from "./column";

/** A longer message gains nothing, and would not stay in the cache between its copies. */
const MESSAGE_BYTES = 256 * KiB;
/** Two ranks pass nothing on, and have their work areas to themselves. */
const PAIR_MESSAGE_BYTES = 512 * KiB;
/** Up to here, sending a whole array in each of fewer stages is quicker. */
const DOUBLED_BYTES = 32 * KiB;
/** A chain needs this many columns for each link to be busy most of the time, and none much shorter than this. */
const [COLUMNS_PER_LINK, SHORTEST_LINK_BYTES] = [16, 16 * KiB];
/** Where messages pass through several machines, shorter ones fill the pipeline sooner, and keep queues short. */
const FINE_LINK_BYTES = 60 * KiB;
/** A ring keeps one flow on each link, which TCP serves best. It needs this much to fill its pipeline. */
const RING_BYTES = 4 * MiB;
/** With more machines, the messages of a ring that fits the work area would be under 32 KiB. */
const MOST_IN_RING: Partial<Record<string, number>> = { allGather: 8, reduceScatter: 6 };

/** Up to here, machines that can swap in pairs do. Over TCP, each message then carries the acknowledgement of the last. */
const PAIRED_BYTES = 512 * KiB;

const log2 = (count: number): number => 32 - Math.clz32(count - 1);

/** `most` is the largest number of ranks on one machine. */
export function algorithmFor({ name, bytes, wholeBytes, size }: Call, machines: number, most: number): Algorithm {
  const rounds = log2(machines);
  const message = size === 2 ? PAIR_MESSAGE_BYTES : MESSAGE_BYTES;
  const isRing = machines > 2 && machines <= (MOST_IN_RING[name] ?? 0) && wholeBytes >= RING_BYTES;
  const blockWidth = (isRing && most > 1 ? FINE_LINK_BYTES : message) / most;
  const [exchange, stages] = isRing ? [ring, machines - 1] : [halving, rounds];
  const order = machines === 2 ** rounds && wholeBytes <= PAIRED_BYTES ? paired : rotated;
  switch (name satisfies "allReduce" | "reduce" | "broadcast" | BlockCollective) {
    case "allReduce":
      return machines <= 2 || bytes <= DOUBLED_BYTES
        ? {
            column: recursiveDoubling,
            stages: machines === 2 ** rounds ? rounds : rounds + 1,
            room: 2,
            width: message,
          }
        : {
            column: (cut) => scatteredAllReduce(cut, order),
            stages: 2 * rounds,
            room: 2,
            width: (FINE_LINK_BYTES * machines) / 2,
          };
    case "broadcast":
    case "reduce": {
      const linkWidth = Math.min(MESSAGE_BYTES, bytes / (COLUMNS_PER_LINK * (machines - 2)));
      const isChain = machines > 2 && linkWidth >= SHORTEST_LINK_BYTES;
      const treeOf = isChain ? chain : binomialTree;
      const column = name === "reduce" ? reduceUp : broadcastDown;
      const room = name === "reduce" ? 1 + (isChain ? 1 : rounds) : 1;
      const fine = roundDown(bytes / (4 * COLUMNS_PER_LINK * most * (machines - 2)), FINE_LINK_BYTES);
      const width = isChain ? Math.min(linkWidth, Math.max(FINE_LINK_BYTES, fine)) : message;
      return { column: (cut) => column(cut, treeOf(cut)), stages: 2, room, width };
    }
    case "allGather":
      return { column: (cut) => allGather(cut, exchange, order), stages, room: size, width: blockWidth };
    case "reduceScatter":
      return { column: (cut) => reduceScatter(cut, exchange, order), stages, room: 2 * size, width: blockWidth };
    case "gather":
    case "scatter":
      return { column: (cut) => linear(cut, name === "gather"), stages: 1, room: size, width: blockWidth };
    case "allToAll":
      return { column: allToAll, stages: 1, room: 2 * most * size, width: blockWidth / most };
    default:
      return unhandled(name as never);
  }
}

const whole = (bytes: number, from: number, to: number): Cell[] => [{ at: 0, bytes, skip: 0, from, to }];

/** Machines beyond a power of two give their inputs to a partner first, and get the result from it last. */
function recursiveDoubling({ machines: { length }, machine, bytesBetween }: Cut): Column {
  const bytes = bytesBetween(0, 0);
  const core = 2 ** (31 - Math.clz32(length));
  const partner = machine ^ core;
  const combine = (other: number, messages: Stage["messages"]): Stage => ({
    messages: [...messages, receive(other, bytes, bytes)],
    fold: { at: 0, terms: other < machine ? [bytes, 0] : [0, bytes], bytes },
  });
  const stages: Stage[] = [];
  if (partner < length) stages.push(machine < core ? combine(partner, []) : { messages: [send(partner, 0, bytes)] });
  for (let bit = 1; bit < core; bit *= 2)
    stages.push(machine < core ? combine(machine ^ bit, [send(machine ^ bit, 0, bytes)]) : { messages: [] });
  if (partner < length) stages.push({ messages: [(machine < core ? send : receive)(partner, 0, bytes)] });
  return { collected: whole(bytes, ALL, ALL), stages, delivered: whole(bytes, ALL, ALL) };
}

interface Tree {
  readonly parent: number | undefined;
  readonly children: readonly number[];
}

function chain({ machines: { length }, machine, rootMachine }: Cut): Tree {
  const next = (machine + 1) % length;
  return {
    parent: machine === rootMachine ? undefined : (machine + length - 1) % length,
    children: next === rootMachine ? [] : [next],
  };
}

function binomialTree({ machines: { length }, machine, rootMachine }: Cut): Tree {
  const place = (machine + length - rootMachine) % length;
  const span = place === 0 ? 2 ** log2(length) : place & -place;
  const children: number[] = [];
  for (let step = span / 2; step >= 1; step /= 2) if (place + step < length) children.push((machine + step) % length);
  return { parent: place === 0 ? undefined : (machine + length - span) % length, children };
}

function broadcastDown({ root, bytesBetween }: Cut, { parent, children }: Tree): Column {
  const bytes = bytesBetween(root, root);
  const sending = { messages: children.map((child) => send(child, 0, bytes)) };
  return {
    collected: parent === undefined ? whole(bytes, root, ALL) : [],
    stages:
      parent === undefined
        ? [sending]
        : [{ messages: [receive(parent, 0, bytes)] }, sending].slice(0, 1 + children.length),
    delivered: whole(bytes, root, ALL),
  };
}

function reduceUp({ root, bytesBetween }: Cut, { parent, children }: Tree): Column {
  const bytes = bytesBetween(root, root);
  const messages = children.map((child, i) => receive(child, (i + 1) * bytes, bytes));
  const stages: Stage[] =
    messages.length > 0 ? [{ messages, fold: { at: 0, terms: [0, ...messages.map(({ at }) => at)], bytes } }] : [];
  if (parent !== undefined) stages.push({ messages: [send(parent, 0, bytes)] });
  return { collected: whole(bytes, ALL, root), stages, delivered: parent === undefined ? whole(bytes, ALL, root) : [] };
}

/** The machine that is some steps ahead of this one, or behind it. */
type Order = (cut: Cut, steps: number) => number;
const rotated: Order = ({ machines: { length }, machine }, steps) => (machine + length + steps) % length;
const paired: Order = ({ machine }, steps) => machine ^ Math.abs(steps);

/** Each machine's cells, side by side, from this machine's on. `starts` has where each machine's begin, and then the end. */
interface Row {
  readonly order: Order;
  readonly cells: readonly Cell[][];
  readonly starts: readonly number[];
}

function rowOf(cut: Cut, order: Order, cellsOf: (machine: number) => Omit<Cell, "at">[], start = 0): Row {
  const starts = [start];
  const cells = cut.machines.map((_, i) => {
    let at = starts[i]!;
    const placed = cellsOf(order(cut, i)).map((cell) => {
      at += cell.bytes;
      return { ...cell, at: at - cell.bytes };
    });
    starts.push(at);
    return placed;
  });
  return { order, cells, starts };
}

/** A reduce-scatter of a row. In reverse, and without the folds, it is an all-gather. */
type Exchange = (cut: Cut, row: Row, isReversed: boolean) => Stage[];

/** Each machine passes what it has of one machine's cells to the next. */
function ring(cut: Cut, { starts }: Row, isReversed: boolean): Stage[] {
  const { length } = cut.machines;
  const [ahead, behind, spare] = [rotated(cut, 1), rotated(cut, -1), starts[length]!];
  const stages = Array.from({ length: length - 1 }, (_, i): Stage => {
    const [near, far, end] = starts.slice(i) as [number, number, number];
    if (isReversed) return { messages: [send(behind, near, far - near), receive(ahead, far, end - far)] };
    const fold = { at: near, terms: [near, spare], bytes: far - near };
    return { messages: [send(ahead, far, end - far), receive(behind, spare, far - near)], fold };
  });
  return isReversed ? stages : stages.reverse();
}

/** In log M stages, for any number of machines (Träff, 2024): each sends the far half of what it still has. */
function halving(cut: Cut, { order, starts }: Row, isReversed: boolean): Stage[] {
  const { length } = cut.machines;
  const stages: Stage[] = [];
  const spare = starts[length]!;
  for (let left = length; left > 1; left = Math.ceil(left / 2)) {
    const skip = Math.ceil(left / 2);
    const [ahead, behind] = [order(cut, skip), order(cut, -skip)];
    const [far, farBytes, nearBytes] = [starts[skip]!, starts[left]! - starts[skip]!, starts[left - skip]!];
    if (isReversed) stages.unshift({ messages: [send(behind, 0, nearBytes), receive(ahead, far, farBytes)] });
    else {
      const fold = { at: 0, terms: [0, spare], bytes: nearBytes };
      stages.push({ messages: [send(ahead, far, farBytes), receive(behind, spare, nearBytes)], fold });
    }
  }
  return stages;
}

function scatteredAllReduce(cut: Cut, order: Order): Column {
  const bytes = cut.bytesBetween(0, 0);
  const share = roundUp(Math.ceil(bytes / cut.machines.length), cut.elementBytes);
  const row = rowOf(cut, order, (owner) => [
    { bytes: clip(owner * share, share, bytes), skip: owner * share, from: ALL, to: ALL },
  ]);
  const cells = row.cells.flat();
  return { collected: cells, stages: [...halving(cut, row, false), ...halving(cut, row, true)], delivered: cells };
}

/** A cell for each rank, which `pairOf` gives its source and its receiver. */
function blocksOf(cut: Cut, order: Order, pairOf: (rank: number) => [number, number], keepsOwn = true): Row {
  return rowOf(cut, order, (machine) =>
    cut.machines[machine]!.map((rank) => {
      const [from, to] = pairOf(rank);
      const bytes = keepsOwn || from !== to ? cut.bytesBetween(Math.max(0, from), Math.max(0, to)) : 0;
      return { bytes, skip: 0, from, to };
    }),
  );
}

function allGather(cut: Cut, exchange: Exchange, order: Order): Column {
  const row = blocksOf(cut, order, (rank) => [rank, ALL]);
  return { collected: row.cells[0]!, stages: exchange(cut, row, true), delivered: row.cells.flat() };
}

function reduceScatter(cut: Cut, exchange: Exchange, order: Order): Column {
  const row = blocksOf(cut, order, (rank) => [ALL, rank]);
  return { collected: row.cells.flat(), stages: exchange(cut, row, false), delivered: row.cells[0]! };
}

/** The root's machine has one message with each of the others. */
function linear(cut: Cut, gathers: boolean): Column {
  const { root, machine, rootMachine } = cut;
  const { cells, starts } = blocksOf(cut, rotated, (rank) => (gathers ? [rank, root] : [root, rank]), false);
  const isRoot = machine === rootMachine;
  const messages = isRoot
    ? starts.slice(1, -1).map((at, i) => (gathers ? receive : send)(rotated(cut, i + 1), at, starts[i + 2]! - at))
    : [(gathers ? send : receive)(rootMachine, 0, starts[1]!)];
  const [own, roots] = [cells[0]!, isRoot ? cells.flat() : []];
  return { collected: gathers ? own : roots, stages: [{ messages }], delivered: gathers ? roots : own };
}

/** One message holds all blocks from one machine to another. */
function allToAll(cut: Cut): Column {
  const { machines, machine } = cut;
  const between = (sender: number, receiver: number): Omit<Cell, "at">[] =>
    machines[sender]!.flatMap((from) =>
      machines[receiver]!.map((to) => ({ bytes: from === to ? 0 : cut.bytesBetween(from, to), skip: 0, from, to })),
    );
  const outgoing = rowOf(cut, rotated, (other) => between(machine, other));
  const incoming = rowOf(
    cut,
    rotated,
    (other) => (other === machine ? [] : between(other, machine)),
    outgoing.starts.at(-1),
  );
  const messages = ([outgoing, incoming] as const).flatMap(({ starts }) =>
    starts
      .slice(1, -1)
      .map((at, i) => (starts === outgoing.starts ? send : receive)(rotated(cut, i + 1), at, starts[i + 2]! - at)),
  );
  return {
    collected: outgoing.cells.flat(),
    stages: [{ messages }],
    delivered: [...outgoing.cells[0]!, ...incoming.cells.flat()],
  };
}
