// bunccl/mpi in one job with a C program.
import { describe, expect, setDefaultTimeout, test } from "bun:test";
import { dirname, join } from "node:path";
import { MPIS } from "../support/mpi";
import { needs } from "../support/needs";
import { expectSuccess, newFolder, run, scriptOf, sortedLines } from "../support/processes";

setDefaultTimeout(120_000);

/** The calls of peer.c, in its order. */
function besideC() {
  const world = MpiCommunicator.world();
  using reversed = world.split(0, -world.rank);
  const { size } = world;
  const ranks = [...Array(size).keys()];
  const input = (from, first, count) => Array.from({ length: count }, (_, i) => ((from * 2 + first + i) % 5) + 1);
  const combine = { sum: (a, b) => a + b, prod: (a, b) => a * b, min: Math.min, max: Math.max };
  const dtypes = [8, 16, 32, 64].flatMap((bits) => [`int${bits}`, `uint${bits}`]).concat("float32", "float64");

  for (const [kind, dtype] of dtypes.entries()) {
    const comm = kind % 2 ? reversed : world;
    const n = { int16: 20_000, float32: 20_000, uint32: 0 }[dtype] ?? 7;
    const [{ rank }, root] = [comm, size - 1];
    const counts = ranks.map((r) => n + r);
    const starts = [0, ...ranks.map((r) => counts.slice(0, r + 1).reduce((a, b) => a + b))];
    const array = (values) => ARRAYS[dtype].from(values, /int64/.test(dtype) ? BigInt : Number);
    const own = (count) => array(input(rank, 0, count));
    const check = (name, expected, call, gets = true) => {
      const out = array(expected.map(() => 99));
      call(out);
      if (gets) assertSameBits(out, array(expected), `${name} of ${dtype}`);
    };

    for (const op in combine) {
      const all = (first, count) =>
        ranks.map((r) => input(r, first, count)).reduce((a, b) => a.map((value, i) => combine[op](value, b[i])));
      check("allReduce", all(0, n), (out) => comm.allReduce(own(n), { op, out }));
      check("reduce", all(0, n), (out) => comm.reduce(own(n), { op, root, out }), rank === root);
      check("reduceScatter", all(rank * n, n), (out) => comm.reduceScatter(own(size * n), out, { op }));
      check("counts", all(starts[rank], n + rank), (out) => comm.reduceScatter(own(starts[size]), out, { op, counts }));
    }
    const [even, uneven] = [ranks.flatMap((r) => input(r, 0, n)), ranks.flatMap((r) => input(r, 0, n + r))];
    const [block, longer] = [(r) => input(r, rank * n, n), (r) => input(r, starts[rank], n + rank)];
    check("broadcast", input(root, 0, n), (out) => comm.broadcast(own(n), { root, out }));
    check("scatter", block(root), (out) => comm.scatter(own(size * n), out, { root }));
    check("scatter with counts", longer(root), (out) => comm.scatter(own(starts[size]), out, { root, counts }));
    check("allGather", even, (out) => comm.allGather(own(n), out));
    check("allGather with counts", uneven, (out) => comm.allGather(own(n + rank), out, { counts }));
    check("gather", even, (out) => comm.gather(own(n), out, { root }), rank === root);
    check("gather with counts", uneven, (out) => comm.gather(own(n + rank), out, { root, counts }), rank === root);
    check("allToAll", ranks.flatMap(block), (out) => comm.allToAll(own(size * n), out));
    check("allToAll with counts", ranks.flatMap(longer), (out) =>
      comm.allToAll(own(starts[size]), out, { sendCounts: counts, recvCounts: ranks.map(() => n + rank) }),
    );
    comm.barrier();

    const [next, from] = [(rank + 1) % size, (rank + size - 1) % size];
    check("sendRecv", input(from, 0, n), (out) =>
      comm.sendRecv(own(n), next, out, from, { tag: 20 + rank, recvTag: 20 + from }),
    );
    for (const tag of [undefined, 7]) {
      if (rank === 0) comm.send(own(n), next, { tag });
      check("recv", input(from, 0, n), (out) => {
        const received = kind < 5 ? comm.recv(out, from, { tag }) : comm.recv(out, "any", { tag: "any" });
        assert.deepEqual(received, { from, tag: tag ?? 0 });
      });
      if (rank !== 0) comm.send(own(n), next, { tag });
    }
  }
  console.log("Bun agrees");
}

needs("full", "a job that mixes languages", () =>
  needs("mpi", "with MPI", () =>
    needs("cc", "and a compiler", () =>
      describe.each(MPIS)("under $name", (mpi) => {
        test("gets every call right on both sides, and ends cleanly", async () => {
          const program = join(newFolder(), "peer");
          const runPath = `-Wl,-rpath,${join(dirname(mpi.launcher), "../lib")}`;
          const compile = [mpi.compiler, "-O1", join(import.meta.dir, "peer.c"), runPath, "-o", program];
          expectSuccess(await run(compile, { env: { OMPI_CC: "cc", MPICH_CC: "cc" } }));
          const others = [":", "-n", String(mpi.ranks - 1), program];
          const job = [...mpi.command(1), process.execPath, scriptOf(besideC), ...others];
          expect(sortedLines(expectSuccess(await run(job, { env: mpi.env })))).toEqual([
            "Bun agrees",
            ...Array(mpi.ranks - 1).fill("C agrees"),
          ]);
        });
      }),
    ),
  ),
);
