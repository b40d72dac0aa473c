// Who may start MPI, and how it ends.
import { describe, expect, setDefaultTimeout, test } from "bun:test";
import { MPIS } from "../support/mpi";
import { needs } from "../support/needs";
import { expectSuccess, newFolder, ROOT, run, writeFile } from "../support/processes";

setDefaultTimeout(120_000);

const IMPORTS = `
  import { init } from "${ROOT}/src/index.ts";
  import { MpiCommunicator } from "${ROOT}/src/mpi/index.ts";`;

/** Runs `bun` with these arguments on two ranks, in a folder that has only these files. */
function launch(mpi, args, files, env) {
  const cwd = newFolder();
  for (const [name, text] of Object.entries(files)) writeFile(name, IMPORTS + text, cwd);
  return run([...mpi.command(2), process.execPath, ...args], { cwd, env: { NO_COLOR: "1", ...mpi.env, ...env } });
}

needs("full", "MPI's life", () =>
  needs("mpi", "under", () =>
    describe.each(MPIS)("$name", (mpi) => {
      const testOf = (open, expected) => `
        import { expect, test } from "bun:test";
        test("a sum", async () => {
          const comm = ${open};
          const x = Int32Array.of(comm.rank + 3);
          comm.allReduce(x);
          expect(x[0]).toBe(${expected});
        }, 60_000);`;

      test.each(["await init()", "MpiCommunicator.world()"])("bun test of %s ends as its tests did", async (open) => {
        expectSuccess(await launch(mpi, ["test"], { "x.test.ts": testOf(open, "7") }));
        const failed = await launch(mpi, ["test"], { "x.test.ts": testOf(open, "7 + comm.rank") });
        expect(failed.stdout + failed.stderr).toContain("Expected: 8");
        expect(failed.status).toBe(1);
      });

      test.each(["process.exit(3)", "comm.abort(3)"])(
        "%s ends the job only once the output is read",
        async (ending) => {
          const text = `${IMPORTS}
          const comm = MpiCommunicator.world();
          if (comm.rank === 0) await Bun.sleep(60_000);
          console.error("first\\nlast");
          ${ending};`;
          const cwd = newFolder();
          writeFile("rank.ts", text, cwd);
          const slowly =
            '"$0" rank.ts 2>&1 | { while read line && [ "$line" != first ]; do :; done; sleep 0.2; touch read; cat; }';
          const { status } = await run([...mpi.command(2), "sh", "-c", slowly, process.execPath], {
            cwd,
            env: mpi.env,
          });
          expect([status, await Bun.file(`${cwd}/read`).exists()]).toEqual([3, true]);
        },
      );

      const inWorker = (afterwards, ending) => ({
        "rank.ts": `
          if (Bun.isMainThread) {
            const worker = new Worker(import.meta.url);
            const { data: rank } = await new Promise((resolve) => (worker.onmessage = resolve));
            ${ending};
          } else {
            const comm = await init({ transport: "mpi" });
            const x = Int32Array.of(comm.rank + 3);
            comm.allReduce(x);
            console.log(x[0]);
            postMessage(comm.rank);
            ${afterwards};
          }`,
      });
      const stays = "setInterval(() => {}, 1000)";

      test.each([
        ["ends", "", ""],
        ["is terminated", stays, "await worker.terminate()"],
        ["is terminated on one rank, and ends on the other", `if (comm.rank) ${stays}`, "if (rank) worker.terminate()"],
        ["is ending as the process exits", "", "process.exit(0)"],
        ["idles as the process ends", stays, "worker.unref()"],
      ])("a job whose communicator is in a Worker that %s ends cleanly", async (_, afterwards, ending) => {
        expect(expectSuccess(await launch(mpi, ["rank.ts"], inWorker(afterwards, ending)))).toBe("7\n7\n");
      });

      test("a process that fails while its Worker has MPI ends the job with its status", async () => {
        expect((await launch(mpi, ["rank.ts"], inWorker(stays, "if (rank) process.exit(5)"))).status).toBe(5);
      });

      const TRY = `
        const attempt = async (id) => {
          const codes = [];
          for (const open of [init, MpiCommunicator.world]) {
            try {
              const [comm, x] = [await open(), new Int32Array(1000).fill(id)];
              comm.allReduce(x);
              codes.push(x[999] > id ? "joined" : "alone");
            } catch (error) {
              codes.push(/already joined/.test(error.message) ? error.code : error.message);
            }
          }
          return codes.join();
        };`;

      test.each([
        ["the main thread", "await init()", "usage,usage usage,usage"],
        ["one of them", "", "joined,joined usage,usage"],
      ])("Workers are refused once %s has MPI", async (_, first, expected) => {
        const text = `${TRY}
          if (Bun.isMainThread) {
            ${first};
            const workers = [1, 100].map((id) => new Worker(import.meta.url, { argv: [id] }));
            const all = workers.map((worker) => new Promise((resolve) => (worker.onmessage = ({ data }) => resolve(data))));
            console.log((await Promise.all(all)).sort().join(" "));
          } else {
            postMessage(await attempt(Number(process.argv[2])));
          }`;
        expect(expectSuccess(await launch(mpi, ["rank.ts"], { "rank.ts": text }))).toBe(`${expected}\n`.repeat(2));
      });

      test("a rank's child is refused, runs alone without the launcher's variables, and the job goes on", async () => {
        const files = {
          "child.ts": `${TRY} console.log(await attempt(1));`,
          "rank.ts": `
            using comm = await init();
            const bare = Object.fromEntries(Object.entries(process.env).filter(([name]) => !/^(OMPI|PMI|PMIX)_/.test(name)));
            // The machine's own settings stay. Without ssh, Open MPI 4 needs one to start alone.
            Object.assign(bare, ${JSON.stringify(Object.fromEntries(Object.entries(process.env).filter(([name]) => /^(OMPI|PMIX)_/.test(name))))});
            for (const env of comm.rank === 0 ? [process.env, bare] : [])
              Bun.spawnSync(["sh", "-c", '"$0" child.ts; true', process.execPath], { env, stdout: "inherit", stderr: "inherit" });
            const x = Int32Array.of(comm.rank + 3);
            comm.allReduce(x);
            if (comm.rank === 0) console.log(x[0]);`,
        };
        expect(expectSuccess(await launch(mpi, ["rank.ts"], files))).toBe("usage,usage\nalone,alone\n7\n");
      });

      test.each([[[]], [["--isolate"]]])("bun test %j runs several files", async (flags) => {
        const text = testOf("await init()", "7");
        expectSuccess(await launch(mpi, ["test", ...flags], { "x.test.ts": text, "y.test.ts": text }));
      });
    }),
  ),
);
