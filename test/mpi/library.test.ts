// bunccl/mpi, and how the library is found.
import { describe, expect, setDefaultTimeout, test } from "bun:test";
import { mkdirSync, realpathSync, symlinkSync } from "node:fs";
import { dirname, join } from "node:path";
import { libmpi, MPI_ROOM } from "../../ffi/mpi";
import { MPIS } from "../support/mpi";
import { full, needs } from "../support/needs";
import { expectSuccess, newFolder, passAlone, passMpi, run, runMpi, writeFile } from "../support/processes";
import { BUILT_IN } from "../support/reference";
import { FULL, SHAPES } from "../support/sweep";

setDefaultTimeout(120_000);

async function describeLibrary() {
  const { mpiConstants } = await import("../../ffi/mpi");
  console.log(JSON.stringify({ ...mpiLibrary(), constants: mpiConstants() }));
}

const libraryUnder = async (mpi, env) => JSON.parse(await passMpi(mpi, 1, describeLibrary, { env }));

test("a bad override, or an MPI_HOME without MPI, never falls back", async () => {
  const script = async ({ message }) => void assertFails(mpiLibrary, "unavailable", new RegExp(message, "s"));
  await passAlone(script, {
    env: { BUNCCL_LIBMPI: "/nowhere/libmpi.so" },
    data: { message: "BUNCCL_LIBMPI is set.*no such file" },
  });
  await passAlone(script, {
    env: { MPI_HOME: "/nowhere" },
    data: { message: "Cannot load MPI.*/nowhere/lib/libmpi.so.40: no such file" },
  });
});

needs("mpi", "MPI", () => {
  test.each([
    [{ OMPI_COMM_WORLD_SIZE: "2" }, "Open MPI's launcher started 2 ranks"],
    [{ PMI_SIZE: "2" }, "MPICH's launcher or srun started 2 ranks"],
  ])("that sees one rank where the launcher says %j is refused", async (env, message) => {
    const script = async ({ message }) =>
      void (await assertRejects(init(), "unavailable", new RegExp(`${message}.*libmpi.* sees 1`)));
    // A library of the other family knows nothing of these variables, and starts alone.
    const other = MPIS.find(({ abi }) => (abi === "openmpi") !== "OMPI_COMM_WORLD_SIZE" in env) ?? MPIS[0];
    await passAlone(script, { env: { ...env, BUNCCL_LIBMPI: (await libraryUnder(other)).path }, data: { message } });
  });

  describe.each(MPIS)("$name", (mpi) => {
    test("is the one loaded under its launcher, whatever else is installed", async () => {
      const { abi, path, version } = await libraryUnder(mpi);
      expect(abi).toBe(mpi.abi);
      expect(path).toStartWith(dirname(dirname(realpathSync(mpi.launcher))));
      expect(version).toContain(/[\d.]+/.exec(mpi.name)[0]);
    });

    test("is found in MPI_HOME by its versioned name alone", async () => {
      const { path, abi } = await libraryUnder(mpi);
      const home = newFolder();
      mkdirSync(join(home, "lib"));
      symlinkSync(path, join(home, "lib", /[^/]+\.so\.\d+/.exec(path)[0]));
      const found = await passAlone(describeLibrary, { env: { MPI_HOME: home, LD_LIBRARY_PATH: dirname(path) } });
      expect(JSON.parse(found)).toMatchObject({ path, abi });
    });

    needs("cc", "its header", () => {
      test("agrees with our declarations", async () => {
        const { constants } = await libraryUnder(mpi);
        // MPI 5's call and the vendors' extensions are bound only where a library has them.
        const functions = Object.entries(libmpi.definition.functions).filter(([name]) => !/^MPI(X|_Abi)_/.test(name));
        // Open MPI's handles are addresses, which differ from process to process. Binding has found their symbols.
        const values = Object.entries(constants).filter(([, value]) => value < 2 ** 32);
        const source = `#include <mpi.h>\n#include <stddef.h>\n#include <stdio.h>
          ${functions
            .map(([name, { returns, args }]) => `${returns} (*check_${name})(${args.join() || "void"}) = ${name};`)
            .join("\n")}
          _Static_assert(sizeof(MPI_Status) <= ${MPI_ROOM.MPI_Status} && sizeof(MPI_Request) <= 8 && sizeof(MPI_Comm) <= 8, "");
          _Static_assert(MPI_MAX_ERROR_STRING <= ${MPI_ROOM.MPI_MAX_ERROR_STRING}, "");
          _Static_assert(MPI_MAX_LIBRARY_VERSION_STRING <= ${MPI_ROOM.MPI_MAX_LIBRARY_VERSION_STRING}, "");
          int main(void) {
            ${values.map(([name]) => `printf("${name} %ld\\n", (long)${/^MPI_(SOURCE|TAG)$/.test(name) ? `offsetof(MPI_Status, ${name})` : name});`).join("\n")}
          }`;
        const file = writeFile("check.c", source);
        const runPath = `-Wl,-rpath,${join(dirname(mpi.launcher), "../lib")}`;
        expectSuccess(
          await run([mpi.compiler, "-Werror", file, runPath, "-o", `${file}.out`], {
            env: { OMPI_CC: "cc", MPICH_CC: "cc" },
          }),
        );
        expect(expectSuccess(await run([`${file}.out`]))).toBe(
          values.map(([name, value]) => `${name} ${value}\n`).join(""),
        );
      });
    });

    full.test("runs every collective, type, operator and length through MpiCommunicator", async () => {
      const script = async ({ settings }) => {
        using world = MpiCommunicator.world();
        using reversed = world.split(0, -world.rank);
        assert.equal(reversed.rank, world.size - 1 - world.rank);
        assert.equal(world.split(null), null);
        const unsigned = DTYPES.filter((dtype) => dtype.startsWith("uint"));
        const others = { ...settings, dtypes: DTYPES.filter((dtype) => !unsigned.includes(dtype)) };
        assert((await sweepCommunicator(reversed, "host", others)) > 500);
        await sweepCommunicator(reversed, "host", { ...settings, dtypes: unsigned, ops: ["sum", "prod", "avg"] });
      };
      const names = Object.keys(SHAPES).filter((name) => name !== "scan");
      await passMpi(mpi, mpi.ranks, script, { data: { settings: { ...FULL, names, ops: BUILT_IN, exact: true } } });
    });

    test("orders unsigned integers rightly, or says that the library cannot", async () => {
      const script = async ({ rank }) => {
        const world = MpiCommunicator.world();
        const x = Uint32Array.of(rank === 0 ? 2 ** 31 + 5 : 7);
        try {
          world.allReduce(x, { op: "max" });
          if (rank === 0) console.log(x[0]);
        } catch (error) {
          console.log(error.code, error.message);
        }
      };
      expect(await passMpi(mpi, 2, script)).toMatch(/^(2147483653|unavailable MPICH.* compares uint32 as signed.*)\n$/);
    });

    full.test("moves more elements than MPI can count", async () => {
      await passMpi(mpi, 2, async ({ rank }) => {
        const world = MpiCommunicator.world();
        const x = new Uint8Array(2 ** 31 + 5);
        const marks = [0, 2 ** 31 - 2, 2 ** 31 - 1, 2 ** 31 + 4];
        const after = (call, expected) => {
          for (const [i, at] of marks.entries()) x[at] = 10 * rank + i;
          call();
          assert.deepEqual(
            marks.map((at) => x[at]),
            expected,
          );
        };
        after(() => world.broadcast(x, { root: 1 }), [10, 11, 12, 13]);
        after(() => (rank === 0 ? world.send(x, 1, { tag: 4 }) : world.recv(x, "any", { tag: "any" })), [0, 1, 2, 3]);
      });
    });

    test("turns its errors into exceptions, and goes on", async () => {
      await passMpi(mpi, 2, async ({ rank }) => {
        const world = MpiCommunicator.world();
        if (rank === 0) for (const length of [8, 2]) world.send(new Int8Array(length), 1);
        if (rank === 1) {
          assert.equal(
            assertFails(() => world.recv(new Int8Array(4), 0), "native", /truncated/i).native.function,
            "MPI_Recv",
          );
          assertFails(() => world.recv(new Int8Array(4), 0), "mismatch", /Rank 0 sent 2 bytes, but rank 1 expected 4/);
          assertFails(() => world.allReduce([1]), "usage", /typed array/);
          assertFails(
            () => world.allReduce(new Int32Array(2), { out: new Int32Array(1) }),
            "usage",
            /out has length 1/,
          );
          assertFails(() => world.send(new Int8Array(1), 0, { tag: -1 }), "usage", /tag must be a whole number/);
          assertFails(() => world.recv(new Int8Array(1), 0, { tags: 1 }), "usage", /Unknown option "tags"/);
          assertFails(() => world.split(-1), "usage", /colour of 0 or more/);
        }
        world.barrier();
        world.close();
        assertFails(() => world.allReduce(new Int32Array(1)), "usage", /closed/);
      });
    });

    test("ends the job with the status of a rank that fails while another is inside MPI", async () => {
      const { status } = await runMpi(mpi, 2, async ({ rank }) => {
        const world = MpiCommunicator.world();
        if (rank === 1) process.exit(7);
        world.barrier();
      });
      expect(status).toBe(7);
    });
  });
});
