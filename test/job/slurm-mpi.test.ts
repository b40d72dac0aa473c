import { expect, setDefaultTimeout, test } from "bun:test";
import { join } from "node:path";
import { doubleEnvironment } from "../support/double";
import { upload } from "../support/gpu";
import { MPIS } from "../support/mpi";
import { full, needs } from "../support/needs";
import { expectSuccess, newFolder } from "../support/processes";
import { runStep } from "../support/slurm";

setDefaultTimeout(120_000);

const srun =
  (pmi, size, ...wrapper) =>
  (rank) => ["srun", `--mpi=${pmi}`, "-N2", `-n${size}`, "-m", "cyclic", ...wrapper, ...rank];
const NO_GPU = { CUDA_VISIBLE_DEVICES: "", BUNCCL_TIMEOUT: "30000" };

async function pass(...args) {
  const result = await runStep(...args);
  expectSuccess(result);
  return result.outputs.map((output) => output.trim().split("\n").at(-1));
}

const sum = async ({ rank }) => {
  using comm = await init();
  const x = Int32Array.of(10 ** rank);
  comm.allReduce(x);
  console.log(`${x} ${comm.transports.host}`);
};

full.needs("slurm", "MPI under srun", () => {
  // Those that Slurm's own packages are built for.
  for (const mpi of MPIS.filter(({ launcher }) => launcher.startsWith("/usr/bin/"))) {
    const pmi = mpi.abi === "openmpi" ? "pmix" : "pmi2";
    const env = { ...mpi.env, ...NO_GPU, OMPI_MCA_mpi_yield_when_idle: "1" };

    test(`${mpi.name} carries host arrays with --mpi=${pmi}`, async () => {
      const outputs = await pass(srun(pmi, 2), sum, { env });
      expect(outputs).toEqual(["11 shm+mpi", "11 shm+mpi"]);
    });

    test(`${mpi.name} starts for a split and a transfer, in which ranks have other numbers`, async () => {
      const body = async ({ rank }) => {
        using comm = await init();
        using reversed = comm.split(0, -rank);
        const x = Int32Array.of(-1);
        reversed.sendRecv(Int32Array.of(7 + rank), rank, x, rank);
        const [y, z] = [Int32Array.of(-1, -1), Int32Array.of(-1, -1)];
        reversed.allGather(Int32Array.of(rank), y);
        comm.allGather(Int32Array.of(rank), z);
        console.log(`${x} ${y} ${z}`);
      };
      expect(await pass(srun(pmi, 2), body, { env })).toEqual(["8 1,0 0,1", "7 1,0 0,1"]);
    });

    test(`a rank that is killed after ${mpi.name} has started ends the wait for it`, async () => {
      const { outputs, status, stderr } = await runStep(
        srun(pmi, 2),
        async ({ rank }) => {
          using comm = await init();
          const work = () => {
            for (let step = 0; ; step++) {
              comm.allReduce(new Int32Array(1));
              if (rank === 1 && step === 1) killSelf();
            }
          };
          assert.throws(work, { code: "peer-lost", ranks: [1] });
          console.log("heard");
        },
        { env },
      );
      expect(outputs[0] + stderr).toMatch(/heard\n.*MPI cannot be finalized without rank 1/s);
      expect(status).not.toBe(0);
    });

    if (mpi.abi !== "openmpi") continue;

    test("ranks that wait, idle or have finished all help to start it for two others", async () => {
      const body = async ({ rank, done }) => {
        using comm = await init();
        using waiting = comm.split(rank === 0 || rank === 2 ? 0 : null);
        using pair = comm.split(rank < 2 ? 0 : null);
        if (pair) {
          const x = Int32Array.of(3 + rank);
          pair.allReduce(x);
          console.log(`${x}`);
          await Bun.write(done, "");
        }
        waiting?.barrier();
        while (rank === 3 && !(await Bun.file(done).exists())) await Bun.sleep(10);
      };
      const data = { done: join(newFolder(), "done") };
      expect(await pass(srun(pmi, 5), body, { env, data })).toEqual(["7", "7", "", "", ""]);
    });

    test("two communicators that first need it at once keep apart", async () => {
      const body = async ({ rank }) => {
        using first = await init();
        using second = await init();
        const [a, b] = [Int32Array.of(rank ? -1 : 1), Int32Array.of(rank ? -1 : 2)];
        for (let i = 0; i < 2; i++) {
          if (rank === 0) await Promise.all([first.async.send(a, 1), second.async.send(b, 1)]);
          else await Promise.all([second.async.recv(b.fill(-1), 0), first.async.recv(a.fill(-1), 0)]);
        }
        b[0] += rank;
        await Promise.all([first.async.allReduce(a), second.async.allReduce(b)]);
        console.log(`${a} ${b}`);
      };
      expect(await pass(srun(pmi, 2), body, { env })).toEqual(["2 5", "2 5"]);
    });

    test("it starts for plans, for programs, when it is named, and for bunccl/mpi", async () => {
      const body = async ({ rank, way }) => {
        using comm = await init({ planned: { algorithm: "planned" }, named: { transport: "mpi" } }[way]);
        const x = Int32Array.of(10 ** rank);
        if (way === "program") await checkStandard(comm, {});
        if (way === "planned") assert.ok(comm.explain("allReduce", { bytes: 4 }).schedule);
        (way === "library" ? MpiCommunicator.world() : comm).allReduce(x);
        console.log(`${x}`);
      };
      for (const way of ["planned", "program", "named", "library"])
        expect(await pass(srun(pmi, 2), body, { env, data: { way } })).toEqual(["11", "11"]);
    });

    test.each([
      ["have home folders of their own", 'export HOME="$PWD/$SLURMD_NODENAME"'],
      ["cannot write to their home folder", "export HOME=/proc"],
      ["know only their own names", "export SLURM_STEP_NODELIST=$(echo n1,n2 | sed s/n$((2 - SLURM_NODEID))/unknown/)"],
    ])("it lets nodes meet that %s", async (_, setting) => {
      const launch = srun(pmi, 3, "sh", "-c", `unset BUNCCL_SECRET; ${setting}; exec "$@"`, "sh");
      expect(await pass(launch, sum, { env })).toEqual(Array(3).fill("111 shm+mpi"));
    });

    // Without this component, Open MPI 4 is as it would be if built without PMIx.
    const broken = { ...env, OMPI_MCA_pmix: "isolated,flux" };

    test("one that cannot start is left alone by a job that does not need it", async () => {
      const body = async ({ rank }) => {
        using comm = await init();
        using local = comm.split(Number(process.env.SLURM_NODEID));
        using across = comm.split(local.rank);
        const x = Int32Array.of(10 ** rank);
        local.allReduce(x);
        console.log(across.allGatherValues(x[0]).join());
      };
      expect(await pass(srun(pmi, 3), body, { env: broken })).toEqual(["101,10", "101,10", "101"]);
    });

    needs("double", "with NCCL and a GPU for each rank, host arrays", () => {
      test.each([
        ["take MPI in a script that has no use for a GPU", "host", env, "shm+mpi"],
        ["leave MPI alone if the script has used its GPU", "gpu", broken, "nccl"],
        ["leave MPI alone if the script names NCCL", "named", broken, "nccl"],
        ["take NCCL where there is no MPI", "no MPI", env, "nccl"],
      ])("%s", async (_, way, env, name) => {
        const body = async ({ rank, way }) => {
          if (way === "no MPI") process.env.MPI_HOME = process.cwd();
          using comm = await init({ transport: way === "named" ? "nccl" : "auto" });
          if (way === "gpu") comm.gpu.synchronize();
          const [x, y] = [Int32Array.of(10 ** rank), Int32Array.of(-1)];
          comm.sendRecv(x, 1 - rank, y, 1 - rank);
          comm.allReduce(x);
          console.log(`${y} ${x} ${comm.transports.host}`);
        };
        const options = { env: { ...env, ...doubleEnvironment({ DOUBLE_GPUS: "1" }) }, data: { way } };
        expect(await pass(srun(pmi, 2), body, options)).toEqual([`10 11 ${name}`, `1 11 ${name}`]);
      });
    });

    test("one that cannot start, and is needed, ends the job with the way forward", async () => {
      const { stdout, status } = await runStep(srun(pmi, 2), sum, { env: broken });
      expect(stdout).toMatch(/a rank ended while it started Open MPI.*srun --mpi=list.*MPI_HOME/);
      expect(status).not.toBe(0);
    });

    test("one that cannot start on one node does not leave the other waiting", async () => {
      const breaks = `[ $SLURM_NODEID = 0 ] || export OMPI_MCA_pmix=${broken.OMPI_MCA_pmix}; exec "$@"`;
      const { outputs } = await runStep(srun(pmi, 2, "sh", "-c", breaks, "sh"), sum, { env });
      expect(outputs[0]).toContain("a rank was lost in the start of MPI");
    });

    needs("double", "with GPUs and no NCCL", () => {
      test.each(["collective", "transfer", "plan"])("it starts for a %s of GPU buffers", async (first) => {
        const body = async ({ rank, first }) => {
          using comm = await init({ algorithm: first === "plan" ? "planned" : "auto" });
          using x = upload(comm.gpu, Int32Array.of(10 ** rank));
          using y = upload(comm.gpu, Int32Array.of(-1));
          if (first !== "transfer") comm.allReduce(x);
          comm.sendRecv(x, 1 - rank, y, 1 - rank);
          console.log(`${y.read()}`);
        };
        const gpus = doubleEnvironment({ DOUBLE_GPUS: "1", BUNCCL_LIBNCCL: undefined, NCCL_HOME: undefined });
        const outputs = await pass(srun(pmi, 2), body, { env: { ...env, ...gpus }, data: { first } });
        expect(outputs).toEqual(first === "transfer" ? ["10", "1"] : ["11", "11"]);
      });
    });

    test("if one node lacks it, every rank that needs it is told, and can go on", async () => {
      const body = async ({ rank }) => {
        if (rank === 1) process.env.MPI_HOME = process.cwd();
        using comm = await init();
        const message = /none that suits this srun is installed for rank 1.*--mpi=pmix/;
        assert.throws(() => comm.allReduce(new Int32Array(1)), { code: "unavailable", message });
        console.log(comm.allGatherValues(rank).join());
      };
      expect(await pass(srun(pmi, 2), body, { env })).toEqual(["0,1", "0,1"]);
    });
  }
});
