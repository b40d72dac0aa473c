// Scripts that hold for every transport and launcher. `memory` is "host" or "gpu".
import assert from "node:assert/strict";
import { init } from "../../src/index";
import { assertFails, assertRejects, assertSameBits, inputOf, inputsOf, randomSource, reduced } from "./reference";

/** Arrays in either kind of memory, and how to read them back. */
export function arraysOf(comm, memory) {
  const place = (array) => (memory === "gpu" ? comm.gpu.alloc("int32", array.length).write(array) : array);
  return {
    from: (rank, length, seed = 0) => place(inputOf("int32", length, rank, { seed })),
    poisoned: (length) => place(new Int32Array(length).fill(-0x5a5a5a5b)),
    read: (array) => (memory === "gpu" ? array.read() : array),
  };
}

export async function transfers({ transport, memory, long = 16e6 }) {
  using comm = await init({ transport, timeout: 60_000 });
  const { rank, size } = comm;
  const { from, poisoned, read } = arraysOf(comm, memory);
  const [next, previous] = [(rank + 1) % size, (rank + size - 1) % size];
  const expectFrom = (array, peer, seed) => assertSameBits(read(array), inputOf("int32", array.length, peer, { seed }));

  // Two ranks need no others, and their messages keep their order.
  for (const [seed, length] of [0, 1, 28, 29, 5000, 700_001].entries()) {
    if (rank === 0) comm.send(from(0, length, seed), size - 1);
    const x = poisoned(length);
    if (rank === size - 1) comm.recv(x, 0);
    if (rank === size - 1) expectFrom(x, 0, seed);
  }

  // A long swap, which would deadlock as a send and then a recv.
  const [x, out] = [from(rank, long), poisoned(long)];
  comm.sendRecv(x, next, out, previous);
  expectFrom(out, previous, 0);
  comm.sendRecv(x, rank, out, rank);
  expectFrom(out, rank, 0);

  // A group with two messages for everyone, in which all sends come first.
  const inboxes = Array.from({ length: 2 * size }, () => poisoned(200_000));
  comm.group(() => {
    for (let i = 0; i < 2 * size; i++) comm.send(from(rank, 200_000, i), i >> 1);
    comm.group(() => inboxes.forEach((inbox, i) => void comm.recv(inbox, i >> 1)));
  });
  for (const [i, inbox] of inboxes.entries()) expectFrom(inbox, i >> 1, 2 * rank + (i % 2));

  // A throw inside a group closes it, and starts nothing.
  const broken = () => {
    comm.send(x, next);
    throw new Error("on purpose");
  };
  assert.throws(() => comm.group(broken), /on purpose/);

  // A recv may stand while other calls are made, and is met by a send from a later turn of the event loop.
  const standing = comm.async.recv(inboxes[0], previous);
  const sum = from(rank, 1000);
  comm.allReduce(sum);
  await Bun.sleep(20 * rank);
  await Promise.all([comm.async.send(from(rank, 200_000, 99), next), standing]);
  expectFrom(inboxes[0], previous, 99);
  assertSameBits(read(sum), reduced("int32", "sum", inputsOf("int32", 1000, size)));

  // A peer's blocking send is taken while this rank is blocked in a collective.
  const during = rank === 0 && comm.async.recv(inboxes[1], 1);
  if (rank === 1) comm.send(from(1, 200_000, 98), 0);
  comm.allReduce(sum);
  await during;
  if (rank === 0) expectFrom(inboxes[1], 1, 98);

  // A recv that expects something else names both ranks, and every rank hears of it.
  const disagree = () => {
    // A slow rank may hear of it while it is still in this barrier.
    comm.barrier();
    if (rank === 0) comm.send(poisoned(8), 1);
    if (rank === 1) comm.recv(poisoned(9), 0);
    comm.barrier();
  };
  assert.deepEqual(
    assertFails(disagree, "mismatch", /Rank 0 sent 8 × int32.*, but rank 1 expected 9 × int32/).ranks,
    [0, 1],
  );
}

export async function asynchrony({ transport, memory }) {
  using comm = await init({ transport, timeout: 60_000 });
  const { rank, size } = comm;
  const { from, read } = arraysOf(comm, memory);
  const sumOf = (length, seed) => reduced("int32", "sum", inputsOf("int32", length, size, { seed }));

  // Timers and a server run while a call waits for a late rank.
  comm.allReduce(from(rank, 1));
  using server = Bun.serve({ hostname: "127.0.0.1", port: 0, fetch: () => new Response("served") });
  const x = from(rank, 100_000);
  if (rank === 0) {
    const pending = comm.async.allReduce(x);
    await Bun.sleep(5);
    assert.equal(await (await fetch(server.url)).text(), "served");
    comm.send(new Int8Array(1), 1);
    await pending;
  } else {
    if (rank === 1) comm.recv(new Int8Array(1), 0);
    comm.allReduce(x);
  }
  assertSameBits(read(x), sumOf(100_000, 0));

  // Collectives keep the order in which they were made, blocking or not, and keep their buffers alive.
  const outs = [3, 50_000, 400_000].map((length) => from(rank, length));
  const pending = outs.map((out, seed) => comm.async.allReduce(from(rank, out.length, seed), { out }));
  pending.push(comm.async.broadcast(outs[0]));
  Bun.gc(true);
  for (let i = 0; i < 50; i++) new Int32Array(50_000).fill(i);
  comm.allReduce(outs[2], { op: "max" });
  for (const [seed, out] of outs.entries()) assertSameBits(read(out), sumOf(out.length, seed));
  await Promise.all(pending);

  // Calls on two communicators at once, with ranks that come at different times.
  using reversed = comm.split(0, -rank);
  for (let round = 0; round < 10; round++) {
    const [a, b] = [from(rank, 30_000, round), from(rank, 7, round)];
    if (round % size === rank) await Bun.sleep(3);
    await Promise.all([comm.async.allReduce(a), reversed.async.broadcast(b), comm.async.barrier()]);
    assertSameBits(read(a), sumOf(30_000, round));
    assertSameBits(read(b), inputOf("int32", 7, size - 1, { seed: round }));
  }

  await assertRejects(comm.async.allReduce(x, { op: "mean" }), "usage", /Unknown operator/);
  const failing = [comm.async.allReduce(from(rank, rank === 0 ? 5 : 6)), comm.async.barrier()];
  await Promise.all(failing.map((call) => assertRejects(call, "mismatch", /rank 0 called allReduce\(5 × int32/)));
}

/** What needs only the control plane. */
export async function control({ transport }) {
  const comm = await init({ transport, timeout: 60_000 });
  const { rank, size } = comm;
  const ranks = [...Array(size).keys()];
  const valueFor = (r) => ({
    r,
    map: new Map([[r, BigInt(r)]]),
    when: new Date(r),
    data: inputOf("float64", r * 150_000, r, { exact: true }),
  });
  assert.deepEqual(comm.allGatherValues(valueFor(rank)), ranks.map(valueFor));
  assert.deepEqual(comm.broadcastValue(rank === 1 ? valueFor(1) : () => "ignored", { root: 1 }), valueFor(1));
  assert.deepEqual([comm.broadcastValue(undefined), comm.broadcastValue(rank === 0 ? null : 1)], [undefined, null]);

  // Keys of any size order the new ranks, and ties keep the old order.
  using parity = comm.split(-(rank % 2), -rank * 2 ** 40);
  using tied = comm.split(rank === 0 ? null : 2 ** 50);
  const sameParity = ranks.filter((r) => r % 2 === rank % 2).reverse();
  assert.deepEqual([parity.rank, parity.size], [sameParity.indexOf(rank), sameParity.length]);
  comm.close();
  assert.deepEqual(parity.allGatherValues(rank), sameParity);
  assert.deepEqual(tied?.allGatherValues(rank), rank === 0 ? undefined : ranks.slice(1));

  using alone = parity.split(rank);
  assert.deepEqual([alone.rank, alone.size, alone.localRank], [0, 1, 0]);
  for (let i = 0; i < 20; i++) parity.split(0).close();
  console.log(`rank ${rank} of ${size}`);
}

/** Sums whose value depends on the order of addition. */
export async function sameBits({ transport }) {
  using comm = await init({ transport });
  const { rank, size } = comm;
  const random = randomSource(rank);
  const seen = new Set();
  for (let run = 0; run < 100; run++) {
    const x = Float32Array.from(
      { length: run % 2 ? size : 10_000 * size },
      (_, i) => [1e8, 1, -1e8, 1][(rank + i) % 4],
    );
    const block = new Float32Array(x.length / size);
    if (random() < 0.3) Bun.sleepSync(1);
    comm.reduceScatter(x, block);
    comm.allReduce(x);
    assert.equal(new Set(comm.allGatherValues(Bun.hash(x))).size, 1);
    seen.add(`${x.length} ${Bun.hash(x)} ${Bun.hash(block)}`);
  }
  assert.equal(seen.size, 2);
}
