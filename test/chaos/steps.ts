// How one rank takes each kind of step, and checks what it gets.
import assert from "node:assert/strict";
import { compose, randomProgram } from "../support/composed";
import { ARRAYS, assertSameBits, inputOf, reduced } from "../support/reference";
import { planOf, prepare } from "../support/sweep";
import { MARGIN_BYTES } from "./buffers";
import { upTo } from "./dice";

/**
 * Each gets the step, its communicator, and a context. There, `call` wraps the call that a fault may interrupt, `odd`
 * is what this rank passes by mistake, `buffers` makes the step's buffers, and `keep` takes a new communicator. A rank
 * that `detaches` one has no result to check.
 */
export const STEPS = {
  barrier: (_, comm, { call, isAsync }) => call(() => (isAsync ? comm.async : comm).barrier()),

  async values({ seed }, comm, { call }) {
    const valueFor = (rank) => ({ rank, data: inputOf("int16", (seed * rank) % 9000, rank, { seed }) });
    const root = seed % comm.size;
    assert.deepEqual(await call(() => comm.allGatherValues(valueFor(comm.rank))), upTo(comm.size).map(valueFor));
    assert.deepEqual(comm.broadcastValue(valueFor(comm.rank), { root }), valueFor(root));
  },

  async collectives({ calls, memory, rounds = 1 }, comm, { call, isAsync, odd, buffers, detaches }) {
    const { rank, size } = comm;
    const [{ name, dtype, length }] = calls;
    // There is room for any mismatch, since all ranks must allocate alike.
    const bytes = roomFor(dtype, (length + 1) * (rounds > 1 && name === "allReduce" ? 1 : size));
    const allocate = buffers.allocator(comm, memory, [bytes, bytes]);
    const sides = (odd ? [odd] : calls).map((each) => {
      const { name, dtype } = each;
      const plan = planOf(each, size);
      const { x, out, check } = prepare(each, plan, rank, allocate, JSON.stringify(each));
      const options = { ...plan.optionsOf(rank), dtype };
      const start = (target) => {
        if (name === "sendRecv")
          return target.sendRecv(x, (rank + plan.root) % size, out, (rank + size - plan.root) % size, options);
        return plan.isWhole ? target[name](x, { ...options, out }) : target[name](x, out, options);
      };
      return { start, check };
    });
    // A fault in the rounds should find the ranks at work, and not still filling their buffers.
    if (rounds > 1) comm.barrier();
    await call(async () => {
      for (const _ of upTo(rounds)) await all(sides.map(({ start }) => start(isAsync ? comm.async : comm)));
    });
    if (!detaches) for (const { check } of sides) check();
  },

  async transfers({ messages, memory, seed }, comm, { call, isAsync, odd, buffers, detaches }) {
    const bytes = Array(comm.size).fill(MARGIN_BYTES);
    for (const { from, to, dtype, length } of messages) {
      for (const rank of [from, to]) bytes[rank] += roomFor(dtype, length + 1);
    }
    const allocate = buffers.allocator(comm, memory, [Math.max(...bytes)]);
    const ends = (odd ? messages.with(0, odd) : messages).flatMap((message) => {
      const { from, to, dtype, length } = message;
      const end = (verb, peer) => {
        const data = inputOf(dtype, length, from, message);
        const { view, collect } = allocate(dtype, length, message.seed % 4);
        if (verb === "send") fill(view, data);
        return {
          start: (target) => target[verb](view, peer, { dtype }),
          check: () => assertSameBits(collect(), data, `${verb} of ${JSON.stringify(message)}`),
        };
      };
      return [from === comm.rank && end("send", to), to === comm.rank && end("recv", from)].filter(Boolean);
    });
    const startAll = (target) => ends.map(({ start }) => start(target));
    // Plain blocking calls are safe, as all ranks make them in the list's order, unless one is to the rank itself.
    const isGrouped = seed % 2 === 1 || messages.some(({ from, to }) => from === to);
    const together = () => (isAsync ? comm.async : comm).group(() => void startAll(comm));
    await call(isGrouped ? together : () => all(startAll(isAsync ? comm.async : comm)));
    if (!detaches) for (const { check } of ends) check();
  },

  async program({ seed, dtype, ops, scale, memory }, comm, { call, isAsync, buffers }) {
    const program = randomProgram(seed, comm.size, ops);
    const columns = upTo(3).map((column) => simulate(program, dtype, comm, 3 * seed + column));
    // Each of the program's elements stands for `scale` of a buffer's, which take the columns in turn.
    const widened = (when, buffer) =>
      new ARRAYS[dtype](program.length * scale).map(
        (_, i) => columns[(i % scale) % 3][when][buffer][Math.floor(i / scale)],
      );
    const allocate = buffers.allocator(comm, memory, Array(3).fill(roomFor(dtype, program.length * scale)));
    const own = upTo(3).map((buffer) => allocate(dtype, program.length * scale, comm.rank % 3, buffer));
    const views = own.map(({ view }, buffer) => fill(view, widened("before", buffer)));
    const [compiling, running] = seed % 3 === 0 ? [call, (go) => go()] : [(go) => go(), call];
    using compiled = await compiling(() => compose(comm.compose(), program, views, scale).compile(program.shape));
    await running(() => (isAsync ? compiled.async : compiled).run());
    for (const [buffer, { collect }] of own.entries())
      assertSameBits(collect(), widened("after", buffer), `buffer ${buffer} of program ${seed}`);
  },

  split: ({ splitKeys }, comm, { call, keep }) => call(() => keep(comm.split(...splitKeys[comm.rank]))),
  subset: ({ members, options }, comm, { call, keep }) => call(() => keep(comm.subset(members, options))),
  serve: (_, helper, { call }) => call(() => helper.serve()),
  close: (_, comm, { call }) => call(() => comm.close()),
};

function fill(view, data) {
  view[view.write ? "write" : "set"](data);
  return view;
}

const roomFor = (dtype, length) => length * ARRAYS[dtype].BYTES_PER_ELEMENT + MARGIN_BYTES;

/** As `Promise.all`, but it waits for every call, since only then are all the buffers the script's again. */
async function all(calls) {
  await Promise.allSettled(calls);
  await Promise.all(calls);
}

/** This rank's three buffers before and after a composed program, at one element for each of the program's. */
function simulate({ epochs, length }, dtype, { rank, size }, seed) {
  const memory = upTo(size).map((r) => upTo(3).map((buffer) => inputOf(dtype, length, r, { seed: 3 * seed + buffer })));
  const before = structuredClone(memory[rank]);
  const range = (r, [buffer, at], count) => memory[r][buffer].subarray(at, at + count);
  for (const moves of epochs) {
    const sourcesOf = ({ from, source, length }) => from.map((r) => range(r, source, length));
    const results = moves.map((move) => reduced(dtype, move.options.op, sourcesOf(move)));
    for (const [i, { to, target, length }] of moves.entries())
      for (const r of to) range(r, target, length).set(results[i]);
  }
  return { before, after: memory[rank] };
}
