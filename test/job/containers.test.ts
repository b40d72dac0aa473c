// Ranks in containers. A machine is those that can share memory, whatever their names, PIDs and users look like.
import { describe, expect, setDefaultTimeout, test } from "bun:test";
import { SharedFile } from "../../src/host/shared-file";
import { doubleEnvironment } from "../support/double";
import { MPIS } from "../support/mpi";
import { needs } from "../support/needs";
import { AS_OWN_MACHINE, LAUNCHERS, onMachines } from "../support/network";
import { CLI, expectSuccess, newFolder, passAlone, run, scriptOf, sortedLines, start } from "../support/processes";
import { readLines } from "../support/running";

setDefaultTimeout(120_000);

const named = (name) => ["unshare", "--uts", "sh", "-c", `hostname ${name}; exec "$@"`, "sh"];
/** The shell stays, so that the rank is not the namespace's first process, which no signal of its own can kill. */
const OWN_PIDS = ["unshare", "--pid", "--fork", "--kill-child", "--mount-proc", "sh", "-c", '"$@"; exit', "sh"];
const OWN_USERS = ["unshare", "--user", "--map-root-user"];
const NO_USERS = ["unshare", "--user"];
const CONTAINERS = [
  ["PID namespaces", OWN_PIDS],
  ["user namespaces", OWN_USERS],
  ["user namespaces that map nobody", NO_USERS],
  ["all of those and names of their own", [...named("box$$"), ...OWN_USERS, ...OWN_PIDS]],
];
const env = { BUNCCL_SECRET: "containers", BUNCCL_TIMEOUT: "30000", CUDA_VISIBLE_DEVICES: "" };

/** Each place is a machine's number, and then the words that start a container there. */
function runIn(places, body, { data, ...options } = {}) {
  const commands = LAUNCHERS.torchrun([places.length], scriptOf(body, data)).map(([, ...words], rank) => [
    ...places[rank],
    ...words.filter((word) => !word.startsWith("LOCAL_")),
  ]);
  return onMachines(Math.max(...places.map(([host]) => host)) + 1, commands, { env, ...options });
}

/** In the second communicator it is the last rank that makes the memory. */
async function sumsInSharedMemory() {
  using comm = await init();
  using reversed = comm.split(0, -comm.rank);
  const sums = [comm, reversed].map((each) => {
    const x = each.alloc("int32", 100_000).fill(10 ** comm.rank);
    each.allReduce(x);
    // This is long enough for four ranks to try reading the root's memory, which a container forbids.
    const block = new Int32Array(x.length);
    each.scatter(
      Int32Array.from({ length: each.size * x.length }, (_, i) => i + each.rank),
      block,
    );
    assert(block.every((value, i) => value === each.rank * x.length + i));
    return `${x.at(-1)} over ${each.transports.host}`;
  });
  console.log(`${comm.localRank}: ${sums}`);
}
const sumsOf = (size) =>
  Array.from({ length: size }, (_, rank) => `${rank}: ${Array(2).fill(`${"1".repeat(size)} over shm`)}`);

async function saysItsPlace() {
  const { rankRecord } = await import("../../src/measure/results/records");
  using comm = await init();
  const places = comm.allGatherValues(`${rankRecord(comm.rank, 0).hostname}/${comm.localRank}`);
  if (comm.rank === 0) console.log(places.join(" "));
}
const placesOf = async (places) => expectSuccess(await runIn(places, saysItsPlace)).trim();

needs("containers", "ranks in containers", () => {
  test("of `bunccl run` are one machine", async () => {
    const container = [...OWN_USERS, ...OWN_PIDS];
    const result = await run([...CLI, "run", "-n", "2", ...container, process.execPath, scriptOf(sumsInSharedMemory)]);
    expect(sortedLines(expectSuccess(result))).toEqual(sumsOf(2));
  });

  needs("full", "in the full tier", () => {
    describe.each(CONTAINERS)("with %s", (_, container) => {
      test("are one machine at a rendezvous", async () => {
        const result = await runIn(Array(4).fill([0, ...container]), sumsInSharedMemory);
        expect(sortedLines(expectSuccess(result))).toEqual(sumsOf(4));
      });

      test("are one machine under `bunccl run`, which traces them", async () => {
        const trace = `${newFolder()}/trace.json`;
        const rank = [...container, process.execPath, scriptOf(sumsInSharedMemory)];
        const result = await run([...CLI, "run", "-n", "2", "--trace", trace, ...rank], { env });
        expect(sortedLines(expectSuccess(result))).toEqual(sumsOf(2));
        const { traceEvents } = await Bun.file(trace).json();
        expect(traceEvents.filter(({ name }) => name === "allReduce")).toHaveLength(4);
      });
    });

    test("of `bunccl run` say at once that they cannot share memory, if they have nothing in common", async () => {
      const rank = [...OWN_USERS, "--net", ...OWN_PIDS, process.execPath, scriptOf(sumsInSharedMemory)];
      const { stderr } = await run([...CLI, "run", "-n", "2", ...rank], { env });
      expect(stderr).toMatch(/Rank 1: Cannot open the job's shared memory.*must share a network namespace/);
    });

    test("do not outlive `bunccl run`, even if it is killed and their container is not", async () => {
      const script = scriptOf(async () => {
        await init();
        console.log("joined");
        await Bun.sleep(60_000);
      });
      const status = `${newFolder()}/status`;
      const container = [
        ...OWN_USERS,
        "--pid",
        "--fork",
        "--mount-proc",
        "sh",
        "-c",
        'exec 2>/dev/null; "$@"; echo $? >"$0"',
        status,
      ];
      const launcher = start([...CLI, "run", "-n", "1", ...container, process.execPath, script]);
      await readLines(launcher, 1);
      launcher.kill("SIGKILL");
      const read = () =>
        Bun.file(status)
          .text()
          .catch(() => "");
      while (!(await read())) await Bun.sleep(20);
      expect(await read()).toBe("137\n");
    });

    test("are one machine if only some can see the others", async () => {
      const result = await runIn([[0, ...OWN_USERS], [0]], sumsInSharedMemory);
      expect(sortedLines(expectSuccess(result))).toEqual(sumsOf(2));
    });

    test("hear of the death of one with the same PID as theirs", async () => {
      const { stdout, stderr } = await runIn(Array(3).fill([0, ...OWN_PIDS]), async ({ rank }) => {
        using comm = await init();
        const meetForEver = () => {
          assert.equal(new Set(comm.allGatherValues(process.pid)).size, 1);
          if (rank === 1) killSelf();
          for (;;) comm.barrier();
        };
        assertFails(meetForEver, "peer-lost", /Lost rank 1/);
        using rest = comm.shrink();
        const x = Int32Array.of(10 ** rank);
        rest.allReduce(x);
        console.log(String(x));
      });
      expect(stdout, stderr).toBe("101\n101\n");
    });

    test("with one name and the same PIDs are two machines if they cannot share memory, and reports tell them apart", async () => {
      const places = [0, 1, 0, 1].map((host) => [host, ...named("box"), ...OWN_PIDS]);
      expect(await placesOf(places)).toBe("box/0 box#2/0 box/1 box#2/1");
    });

    test("on different networks are one machine only under one name", async () => {
      expect(await placesOf([[0], [1], [2, ...named("host1")]])).toBe("host0/0 host1/0 host1/1");
    });

    test("are kept apart by BUNCCL_HOSTID", async () => {
      const places = ["a", "b", "a"].map((id) => [0, "env", `BUNCCL_HOSTID=${id}`]);
      expect(await placesOf(places)).toBe("host0/0 host0#2/0 host0/1");
    });

    needs("mpi", "under mpirun", () => {
      describe.each(MPIS)("of $name", (mpi) => {
        // MPI's own shared memory trusts PIDs and /proc.
        const sockets = { OMPI_MCA_btl: "tcp,self", OMPI_MCA_btl_tcp_if_include: "lo", UCX_TLS: "tcp,self" };
        const pass = async (container, body) => {
          const command = [...mpi.command(2), ...container, process.execPath, scriptOf(body)];
          return sortedLines(expectSuccess(await run(command, { env: { NO_COLOR: "1", ...mpi.env, ...sockets } })));
        };

        test("are one machine, with names and user namespaces of their own", async () => {
          expect(await pass([...named("box$$"), ...OWN_USERS], sumsInSharedMemory)).toEqual(sumsOf(2));
        });

        test("are kept apart by BUNCCL_HOSTID", async () => {
          expect(await pass([...named("box"), ...AS_OWN_MACHINE], saysItsPlace)).toEqual(["box/0 box#2/0"]);
        });
      });
    });

    needs("double", "on the double", () => {
      const sumsOnGpus = async () => {
        using comm = await init();
        const x = upload(comm.gpu, Int32Array.of(10 ** comm.rank));
        comm.allReduce(x);
        console.log(`${x.read()} over ${comm.transports.gpu}`);
      };

      test.each([
        ["that are one machine do without CUDA IPC between PID namespaces", [0, 0], /^11 over (nccl|staged)$/],
        ["that are two machines of one name are two to NCCL", [0, 1], /^11 over nccl$/],
      ])("%s", async (_, hosts, line) => {
        const places = hosts.map((host) => [host, ...named("box"), ...OWN_PIDS]);
        const result = await runIn(places, sumsOnGpus, { env: { ...env, ...doubleEnvironment({ DOUBLE_GPUS: "1" }) } });
        expect(sortedLines(expectSuccess(result))).toEqual(Array(2).fill(expect.stringMatching(line)));
      });
    });

    test("keep an export alive while they have it open, and no longer", async () => {
      const importer = async ({ place }) => {
        const { ExportTable } = await import("../../src/cuda/ipc/table");
        globalThis.signOut = ExportTable.open(place).signIn(1, 7);
        Bun.gc(true);
        console.log("open");
        await Bun.stdin.text();
      };
      const exporter = async ({ container, importer }) => {
        const { ExportTable } = await import("../../src/cuda/ipc/table");
        const { scriptOf } = await import("../../test/support/processes");
        const table = ExportTable.own();
        table.publish(1, 7, new Uint8Array(64), 1, { value: 0, ordinal: 0 });
        const cmd = [...container, process.execPath, scriptOf(importer, { place: table.place })];
        const child = Bun.spawn({ cmd, stdin: "pipe" });
        await child.stdout.getReader().read();
        assert.equal(table.hasImporters(1), true);
        child.stdin.end();
        assert.equal(await child.exited, 0);
        assert.equal(table.hasImporters(1), false);
      };
      await passAlone(exporter, {
        data: { container: [...OWN_USERS, ...OWN_PIDS], importer: `${importer}` },
      });
    });

    needs("other-user", "memory that is served over a socket", () => {
      test("goes only to its user's processes, and to those that know its name", async () => {
        const server = async () => {
          const { SharedFile } = await import("../../src/host/shared-file");
          SharedFile.serve();
          console.log(JSON.stringify(SharedFile.create(4096).place));
          await Bun.stdin.text();
        };
        const client = async ({ place, user }) => {
          const { SharedFile } = await import("../../src/host/shared-file");
          const { geteuid } = process;
          if (user) process.setuid(user);
          // Only the server's check is to stand in the way.
          if (user) process.geteuid = () => 0;
          try {
            console.log(SharedFile.open({ ...place, pid: 0 }).bytes, geteuid());
          } catch ({ code }) {
            console.log(code, geteuid());
          }
        };
        await using child = start([process.execPath, scriptOf(server)], { stdin: "pipe" });
        const place = JSON.parse((await readLines(child, 1))[0]);
        const ask = (data) => passAlone(client, { data: { place, ...data } });
        expect(await ask()).toBe("4096 0\n");
        expect(await ask({ user: 65534 })).toBe("unavailable 65534\n");
        expect(await ask({ place: { ...place, id: place.id.slice(0, 12).padEnd(32, "0") } })).toBe("unavailable 0\n");
      });
    });
  });
});

test("a shared file is not mistaken for another that has its PID and descriptor", () => {
  using one = SharedFile.create(4096);
  using other = SharedFile.create(8192);
  using opened = SharedFile.open({ ...other.place, fd: one.fd });
  expect(opened.bytes).toBe(8192);
  expect(() => SharedFile.open({ ...one.place, id: "0".repeat(32) })).toThrow(/another file/);
});
