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

      test.each([[[]]])("bun test %j runs several files", async (flags) => {
        const text = testOf("await init()", "7");
        expectSuccess(await launch(mpi, ["test", ...flags], { "x.test.ts": text, "y.test.ts": text }));
      });
    }),
  ),
);
