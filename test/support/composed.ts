// Random composed programs, and a plain statement of what they mean.
import assert from "node:assert/strict";
import { guardedArray } from "./gpu";
import { ARRAYS, assertSameBits, BUILT_IN, GUARD, inputOf, randomSource, reduced } from "./reference";
import { guardedOnHost, planOf, prepare } from "./sweep";

const LENGTH = 240;

/** A program over three buffers, in which no epoch writes an element twice, and a shape for it. */
export function randomProgram(seed, size, ops = BUILT_IN) {
  const random = randomSource(seed);
  const below = (n) => Math.floor(random() * n);
  const pick = (list) => list[below(list.length)];
  const ranks = [...Array(size).keys()];
  const divisorOf = (n) => pick([...Array(n + 1).keys()].filter((d) => n % d === 0));
  const someRanks = () => pick(["all", "others", below(size), ranks.filter(() => random() < 0.6).reverse()]);
  const expand = (set, other) =>
    set === "all" ? ranks : set === "others" ? ranks.filter((r) => r !== other) : [set].flat();

  const epochs = Array.from({ length: 1 + below(4) }, () => {
    const moves = [];
    for (let tries = 1 + below(6); tries > 0; tries--) {
      const [root, set, reduces, length] = [
        below(size),
        someRanks(),
        random() < 0.5,
        pick([1, 7, 30, 60, 120, LENGTH]),
      ];
      const place = () => [
        below(3),
        random() < 0.8 ? length * below(Math.floor(LENGTH / length)) : below(LENGTH - length + 1),
      ];
      const [source, target] = [place(), place()];
      const options = reduces
        ? { from: set, to: random() < 0.2 && set !== "others" ? "all" : root, op: pick(ops) }
        : { from: root, to: set };
      const move = { source, target, length, options, from: expand(options.from, root), to: expand(options.to, root) };
      const meet = (a, b, aLength, bLength) => a[0] === b[0] && a[1] < b[1] + bLength && b[1] < a[1] + aLength;
      const clashes = (a, b) => meet(a.target, b.target, a.length, b.length) && a.to.some((r) => b.to.includes(r));
      // A source that its own epoch overwrites is fine, unless it is shifted by a few elements.
      const shifts = (a, b) =>
        meet(a.source, b.target, a.length, b.length) &&
        [a.source[1] - b.target[1], a.length, b.length].some((n) => n % 30);
      if (
        move.from.length > 0 &&
        ![move, ...moves].some(
          (other) => (other !== move && clashes(move, other)) || shifts(move, other) || shifts(other, move),
        )
      )
        moves.push(move);
    }
    return moves;
  });
  const hierarchy = [divisorOf(size)];
  hierarchy.push(divisorOf(size / hierarchy[0]));
  hierarchy.push(size / hierarchy[0] / hierarchy[1]);
  const shape = { hierarchy, stripes: divisorOf(size), ring: divisorOf(size), pipeline: pick([1, 2, 4, 7, 50]) };
  for (const name of Object.keys(shape)) if (random() < 0.1) delete shape[name];
  return { epochs, shape, length: LENGTH };
}

/** Adds it to a draft or a composition. Every element of the program stands for `scale` of `buffers`. */
export function compose(draft, { epochs }, buffers, scale = 1) {
  for (const moves of epochs) {
    for (const { source, target, length, options } of moves) {
      const views = [source, target].map(([buffer, at]) => buffers[buffer].subarray(at * scale, (at + length) * scale));
      draft[options.op ? "reduce" : "multicast"](...views, options);
    }
    draft.fence();
  }
  return draft;
}

/** `memory[rank][buffer]` after the program. Its data comes from `inputOf`. */
function resultOf({ epochs }, dtype, memory, scale) {
  for (const moves of epochs) {
    const results = moves.map(({ source: [buffer, at], from, length, options }) => {
      const sources = from.map((rank) => memory[rank][buffer].slice(at * scale, (at + length) * scale));
      const result = sources[0].slice();
      // `reduced` takes its arrays to repeat, and these do not.
      for (let i = 0; sources.length > 1 && i < result.length; i += 251)
        result.set(
          reduced(
            dtype,
            options.op,
            sources.map((source) => source.subarray(i, i + 251)),
          ),
          i,
        );
      return result;
    });
    for (const [
      i,
      {
        target: [buffer, at],
        to,
      },
    ] of moves.entries())
      for (const rank of to) memory[rank][buffer].set(results[i], at * scale);
  }
  return memory;
}

function allocator(comm, onGpu) {
  return (dtype, length, skew) =>
    onGpu
      ? guardedArray(comm.gpu, dtype, length, skew)
      : guardedOnHost(new ARRAYS[dtype](length + 2 * GUARD + skew), length, skew);
}

/** Runs random programs as one rank of a job, and holds every element of every buffer against the reference. */
export async function checkPrograms(
  comm,
  { seeds, onGpu = false, transports, ops, dtypes = ["int32", "uint8", "int64"] },
) {
  for (let seed = 0; seed < seeds; seed++) {
    const program = randomProgram(100 * comm.size + seed, comm.size, ops);
    const [dtype, scale] = [dtypes[seed % dtypes.length], [1, 1, 1, 9][seed % 4]];
    const length = program.length * scale;
    const memory = Array.from({ length: comm.size }, (_, rank) =>
      [0, 1, 2].map((b) => inputOf(dtype, length, rank, { seed: 3 * seed + b })),
    );
    const own = memory[comm.rank].map((data) => {
      const buffer = allocator(comm, onGpu)(dtype, length, comm.rank % 3);
      buffer.view[onGpu ? "write" : "set"](data);
      return buffer;
    });
    const shape = { ...program.shape, transports: program.shape.hierarchy && transports };
    using compiled = await compose(
      comm.compose(),
      program,
      own.map(({ view }) => view),
      scale,
    ).compile(shape);
    await (seed % 2 ? compiled : compiled.async).run();
    if (seed % 5 === 0) assert(compiled.validate() >= 0);
    const expected = resultOf(program, dtype, memory, scale)[comm.rank];
    for (const [b, { collect }] of own.entries())
      assertSameBits(collect(), expected[b], `buffer ${b} of program ${seed}`);
  }
}

const STANDARD = {
  allReduce: "all_reduce",
  reduce: "reduce",
  broadcast: "broadcast",
  allGather: "all_gather",
  gather: "gather",
  reduceScatter: "reduce_scatter",
  scatter: "scatter",
  allToAll: "alltoall",
};

/** The eight standard collectives in each of their forms, against the sweep's reference. */
export async function checkStandard(comm, { shape, onGpu = false, dtype = "bfloat16", op = "avg", length = 1000 }) {
  let seed = 0;
  for (const [name, collective] of Object.entries(STANDARD)) {
    for (const form of /^(allReduce|broadcast)$/.test(name) ? ["whole", "blocks"] : [undefined]) {
      let [testCase, plan] = [];
      do {
        testCase = { name, dtype, op, length, seed: seed++, exact: true };
        plan = planOf(testCase, comm.size);
      } while (Object.keys(plan.optionsOf(0)).some((key) => /counts/i.test(key)) || (plan.inPlace && !plan.isWhole));
      const allocate = allocator(comm, onGpu);
      const { x, out, check } = prepare(testCase, plan, comm.rank, allocate, `${name} ${form}`);
      const unused = () => allocate(dtype, length * comm.size, 0).view;
      const [input, output] = [x ?? unused(), out ?? (plan.isWhole ? x : unused())];
      using program = await comm
        .compose()
        .add(collective, input, output, { ...plan.optionsOf(0), form })
        .compile({ ...shape, dtype });
      program.run();
      check();
    }
  }
}
