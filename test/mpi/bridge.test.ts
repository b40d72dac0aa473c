// Open MPI between machines that each have a container bridge, when nobody tells it which interface to use.
import { expect, setDefaultTimeout, test } from "bun:test";
import { OPEN_MPI } from "../support/mpi";
import { full, needs } from "../support/needs";
import { mpirun, onMachines } from "../support/network";
import { CLI, scriptOf } from "../support/processes";

setDefaultTimeout(120_000);

/** Runs `bun` with these arguments on two machines. Open MPI may use the interfaces named, or all. */
async function launch(args, interfaces) {
  const [words] = mpirun(OPEN_MPI)([1, 1], args[0]);
  const at = words.indexOf("btl_tcp_if_include");
  words.splice(at - 1, 3, ...(interfaces ? ["--mca", "btl_tcp_if_include", interfaces] : []));
  const { stdout, stderr, status } = await onMachines(2, [[...words, ...args.slice(1)]]);
  return { output: stdout + stderr, status };
}

const HINT = /Open MPI may be sending through docker0 on host\d.*\s*.*--mca btl_tcp_if_include/;

full.needs("netns", "a container bridge", () =>
  needs("openmpi", "that Open MPI picks", () => {
    test("is named by doctor, which advises no longer timeout", async () => {
      const { output, status } = await launch([CLI[1], "doctor", "--on", "host", "--timeout", "2"]);
      expect(output).toMatch(new RegExp(`FAIL +MPI network +${HINT.source}`));
      expect(output).not.toMatch(/raise the timeout/);
      expect(status).toBe(1);
    });

    test("is named within seconds if not even the first message passes", async () => {
      const { output, status } = await launch([scriptOf(() => init({ timeout: 12_000 }))], "docker0");
      expect(output).toMatch(new RegExp(`no message has passed in 5 s. ${HINT.source}`));
      expect(status).not.toBe(0);
    });

    needs("ucx", "if it is told not to,", () => {
      test("is not used by UCX either", async () => {
        const script = scriptOf(async () => {
          using comm = await init({ transport: "ucx" });
          const x = Int32Array.of(comm.rank + 1);
          comm.allReduce(x);
          console.log(x[0]);
        });
        for (const interfaces of ["eth0", "10.77.0.0/24"])
          expect(await launch([script], interfaces)).toEqual({ output: "3\n3\n", status: 0 });
      });
    });

    test("is named by a call that times out, unless it has been ruled out", async () => {
      const script = scriptOf(async () => {
        await init();
        const comm = await init({ timeout: 3000 });
        comm.broadcast(new Int8Array(1 << 24));
        comm.recv(new Int8Array(1), 1 - comm.rank);
      });
      expect((await launch([script])).output).toMatch(new RegExp(`Waited 3000 ms .* broadcast.*${HINT.source}`));
      const { output } = await launch([script], "eth0");
      expect(output).toMatch(/Waited 3000 ms .* recv/);
      expect(output).not.toContain("docker0");
    });
  }),
);
