// The one test of every collective: collective × type × operator × length, on whatever ranks and memory it is given.
import assert from "node:assert/strict";
import { defineOperator, init } from "../../src/index";
import { guardedArray } from "./gpu";
import {
  ALL_OPS,
  ARRAYS,
  assertGuardsIntact,
  assertSameBits,
  bytesOf,
  DEFINITIONS,
  DTYPES,
  GUARD,
  guardedView,
  identitiesOf,
  inputOf,
  opsFor,
  POISON,
  randomSource,
  reduced,
} from "./reference";

export const SHAPES = {
  allReduce: { reduces: true },
  reduce: { reduces: true, toRoot: true },
  broadcast: { fromRoot: true },
  allGather: { joins: true },
  gather: { joins: true, toRoot: true },
  reduceScatter: { reduces: true, splits: true },
  scatter: { splits: true, fromRoot: true },
  allToAll: { splits: true, joins: true },
  sendRecv: { shifts: true },
  scan: { reduces: true, scans: true },
};

const DEFINED = { integer: defineOperator(DEFINITIONS.integer), float: defineOperator(DEFINITIONS.float) };

const sum = (counts) => counts.reduce((a, b) => a + b, 0);

function joined(dtype, parts) {
  const bytes = new Uint8Array(Buffer.concat(parts.map(bytesOf)));
  return new ARRAYS[dtype](bytes.buffer);
}

/** A case's arguments and results on every rank, from what each collective means and nothing else. */
export function planOf({ name, dtype, op, length, seed, exact }, size) {
  const { reduces, splits, joins, fromRoot, toRoot, shifts, scans } = SHAPES[name];
  const random = randomSource(seed);
  const ranks = [...Array(size).keys()];
  const [root, uneven, inPlace] = [Math.floor(random() * size), random() < 0.4, random() < 0.4];
  const someCounts = () =>
    ranks.map(() => (uneven ? Math.floor(length * [0, 0.3, 1, 1][Math.floor(random() * 4)]) : length));
  const [counts, matrix] = [someCounts(), ranks.map(someCounts)];
  const exclusive = scans && random() < 0.5 && op !== "avg";
  const between = (from, to) =>
    splits && joins ? matrix[from][to] : splits ? counts[to] : joins ? counts[from] : length;

  const block = (from, to) => inputOf(dtype, between(from, to), from, { seed: seed * 50 + (splits ? to : 0), exact });
  const resultOf = (to) => {
    if (toRoot && to !== root) return undefined;
    if (!reduces && !joins) return block(shifts ? (to + size - root) % size : root, to);
    const parts = ranks.map((from) => block(from, to));
    if (exclusive && to === 0) return identitiesOf(dtype, op, length);
    if (scans) return reduced(dtype, op, parts.slice(0, exclusive ? to : to + 1));
    return reduces ? reduced(dtype, op, parts) : joined(dtype, parts);
  };
  const optionsOf = (rank) => ({
    ...(reduces && { op: op === "defined" ? DEFINED[dtype.includes("float") ? "float" : "integer"] : op }),
    ...(exclusive && { exclusive }),
    ...((fromRoot || toRoot) && { root }),
    ...(uneven && splits && joins && { sendCounts: matrix[rank], recvCounts: matrix.map((row) => row[rank]) }),
    ...(uneven && !splits !== !joins && { counts }),
  });
  return {
    root,
    isWhole: !splits && !joins && !shifts,
    inPlace: inPlace && !shifts && !(splits && joins),
    inputOf: (rank) =>
      splits && fromRoot && rank !== root
        ? undefined
        : joined(
            dtype,
            (splits ? ranks : [0]).map((to) => block(rank, to)),
          ),
    resultOf,
    optionsOf,
    startOf: (rank) => (splits || joins ? sum(counts.slice(0, rank)) : 0),
  };
}

/** Sets up one rank's guarded buffers. `check` holds every byte of them against what it should be afterwards. */
export function prepare({ name, dtype, seed }, plan, rank, allocate, what) {
  const skew = [0, 3, rank + 1][seed % 3];
  const [input, result] = [plan.inputOf(rank), plan.resultOf(rank)];
  const made = [];
  const make = (length) => {
    const expected = new ARRAYS[dtype](length);
    bytesOf(expected).fill(POISON);
    made.push({ ...allocate(dtype, length, skew, made.length), expected });
    return made.at(-1);
  };
  const part = (whole, start, length) => ({
    view: whole.view.subarray(start, start + length),
    expected: whole.expected.subarray(start, start + length),
  });

  let [x, out] = [];
  if (plan.inPlace && input && result) {
    const whole = make(Math.max(input.length, result.length));
    const start = plan.startOf(rank);
    x = part(whole, SHAPES[name].joins ? start : 0, input.length);
    out = part(whole, SHAPES[name].splits ? start : 0, result.length);
  } else {
    x = input && make(input.length);
    out = result ? make(result.length) : plan.isWhole && !plan.inPlace ? make(input.length) : undefined;
  }
  if (x) {
    if (x.view.write) x.view.write(input);
    else x.view.set(input);
    bytesOf(x.expected).set(bytesOf(input));
  }
  if (result) bytesOf(out.expected).set(bytesOf(result));
  return {
    x: x?.view,
    out: plan.isWhole && plan.inPlace ? undefined : out?.view,
    check() {
      for (const { collect, expected } of made) assertSameBits(collect(), expected, `${what}, on rank ${rank}`);
    },
  };
}

function* casesOf({ dtypes = DTYPES, ops = ALL_OPS, names = Object.keys(SHAPES), lengths, long = [], exact = false }) {
  let seed = 0;
  // With many operators, each case takes every other length, and its neighbours take the rest.
  const stride = ops.length > 5 && lengths.length > 1 ? 2 : 1;
  for (const [n, name] of names.entries()) {
    const { reduces, scans } = SHAPES[name];
    // Scans and defined operators go in rank order on every transport.
    const isExact = (op) => exact && reduces && !scans && op !== "defined";
    for (const [d, dtype] of dtypes.entries()) {
      for (const [o, op] of (reduces ? opsFor(dtype, ops) : ["sum"]).entries()) {
        for (const length of lengths.filter((_, l) => !reduces || (n + d + o + l) % stride === 0))
          yield { name, dtype, op, length, seed: seed++, exact: isExact(op) };
      }
    }
    // Long messages take a few types and operators in turn.
    for (const length of long) {
      for (let i = 0; i < 3; i++, seed++) {
        const dtype = dtypes[seed % dtypes.length];
        const taken = opsFor(dtype, ops);
        const op = taken[seed % taken.length];
        yield { name, dtype, op, length, seed, exact: isExact(op) };
      }
    }
  }
}

const describeCase = ({ name, dtype, op, length, seed }, plan) =>
  `${name} ${op} of ${length} ${dtype}, ${JSON.stringify(plan.optionsOf(0))}${plan.inPlace ? " in place" : ""}, case ${seed}`;

export function guardedOnHost(whole, length, skew) {
  const view = guardedView(whole, length, skew);
  return {
    view,
    collect() {
      assertGuardsIntact(whole, length, skew);
      return view;
    },
  };
}

/** The kinds of memory that a communicator's rank can pass. Each gives a function that makes a guarded buffer. */
const MEMORY = {
  host: () => (dtype, length, skew) => guardedOnHost(new ARRAYS[dtype](length + 2 * GUARD + skew), length, skew),
  alloc(comm, longest) {
    const pools = [0, 1].map(() => comm.alloc("float64", longest * comm.size + 2 * GUARD + comm.size + 3));
    return (dtype, length, skew, which) =>
      guardedOnHost(new ARRAYS[dtype](pools[which].buffer, 0, length + 2 * GUARD + skew), length, skew);
  },
  gpu: (comm) => (dtype, length, skew) => guardedArray(comm.gpu, dtype, length, skew),
  /** GPU memory that belongs to someone else, on every other rank. */
  wrapped: (comm) => (dtype, length, skew) => {
    const { view, collect } = guardedArray(comm.gpu, dtype, length, skew);
    if (comm.rank % 2) return { view, collect };
    comm.gpu.synchronize();
    const borrowed = comm.gpu.wrap(view.address, dtype, length);
    return {
      view: borrowed,
      collect() {
        borrowed.close();
        return collect();
      },
    };
  },
};

/** Runs the sweep as one rank of a communicator, with every third call asynchronous. Returns the number of cases. */
export async function sweepCommunicator(comm, memory, settings) {
  const { rank, size } = comm;
  const allocate = MEMORY[memory](comm, Math.max(...settings.lengths, ...(settings.long ?? [])));
  let cases = 0;
  for (const testCase of casesOf(settings)) {
    const { name, dtype, seed } = testCase;
    const plan = planOf(testCase, size);
    const { x, out, check } = prepare(testCase, plan, rank, allocate, describeCase(testCase, plan));
    const options = { ...plan.optionsOf(rank), dtype };
    const calls = (Math.floor(seed / 3) + rank) % 3 === 0 ? (comm.async ?? comm) : comm;
    if (name === "sendRecv")
      await calls.sendRecv(x, (rank + plan.root) % size, out, (rank + size - plan.root) % size, options);
    else await (plan.isWhole ? calls[name](x, { ...options, out }) : calls[name](x, out, options));
    check();
    cases++;
  }
  return cases;
}

/** The same for all the members of a DeviceGroup. */
export async function sweepGroup(gpus, settings) {
  const { size } = gpus;
  const ranks = [...Array(size).keys()];
  let cases = 0;
  for (const testCase of casesOf({ ...settings, exact: settings.exact ?? gpus.transport === "nccl" })) {
    const { name, seed } = testCase;
    const plan = planOf(testCase, size);
    const sides = gpus.devices.map((device, rank) =>
      prepare(testCase, plan, rank, (...args) => guardedArray(device, ...args), describeCase(testCase, plan)),
    );
    const [xs, outs] = [sides.map(({ x }) => x), sides.map(({ out }) => out)];
    const options = plan.optionsOf(0);
    if (options.sendCounts) {
      options.sendCounts = ranks.map((rank) => plan.optionsOf(rank).sendCounts);
      options.recvCounts = seed % 2 ? ranks.map((rank) => plan.optionsOf(rank).recvCounts) : undefined;
    }
    const calls = seed % 7 === 0 ? gpus.async : gpus;
    const shifted = (by) => ranks.map((rank) => (rank + by) % size);
    if (name === "sendRecv") await calls.sendRecv(xs, shifted(plan.root), outs, shifted(size - plan.root));
    else
      await (plan.isWhole
        ? calls[name](xs, { ...options, out: plan.inPlace ? undefined : outs })
        : calls[name](xs, outs, options));
    for (const { check } of sides) check();
    cases++;
  }
  return cases;
}

export const FULL = { lengths: [0, 1, 13, 1000, 8193], long: [300_007] };
/** For the double, which compiles a kernel for each type and operator. */
export const BRIEF = {
  dtypes: ["int8", "bfloat16", "float64"],
  ops: ["sum", "avg"],
  lengths: [0, 5, 4099],
  long: [70_001],
};

/** A script for `runJob` and its kin. Rank 0 prints the transports that were used. */
export async function sweepScript({ transport, memories, settings }) {
  using comm = await init({ transport, timeout: 60_000 });
  for (const memory of memories) assert((await sweepCommunicator(comm, memory, settings)) > 0);
  if (comm.rank === 0) console.log(`${comm.size} ranks, host ${comm.transports.host}, GPU ${comm.transports.gpu}`);
}
