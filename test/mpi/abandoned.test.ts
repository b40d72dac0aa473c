// MPI cannot take a call back. Once one has failed, its buffers are the script's again all the same.
import { describe, setDefaultTimeout, test } from "bun:test";
import { cudaAwareMpi } from "../support/cuda-aware";
import { MPIS, OPEN_MPI } from "../support/mpi";
import { needs, onGpus } from "../support/needs";
import { AS_OWN_MACHINE } from "../support/network";
import { passMpi } from "../support/processes";

setDefaultTimeout(120_000);

/** For each case, rank 1 stops at its first MPI call, and resumes when rank 0 has given up and refilled its arrays. */
async function resumesLate({ rank, cases, transport, memory }) {
  const { MpiHandle } = await import("../../src/mpi/handle");
  const { libmpi } = await import("../../ffi/mpi");
  const { bind } = await import("../../ffi/bind");
  const value = bind(libmpi.addressOf("MPI_Ibcast"), libmpi.definition.functions.MPI_Ibcast);
  Object.defineProperty(libmpi.raw, "MPI_Ibcast", { value, writable: true });
  let stopsAt = "";
  for (const [owner, method] of [
    [MpiHandle.prototype, "send"],
    [MpiHandle.prototype, "receive"],
    [libmpi.raw, "MPI_Ibcast"],
  ]) {
    const original = owner[method];
    owner[method] = function (...args) {
      const moment = stopsAt;
      stopsAt = "";
      if (moment === "before") process.kill(process.pid, "SIGSTOP");
      const result = original.apply(this, args);
      if (moment === "after") process.kill(process.pid, "SIGSTOP");
      return result;
    };
  }
  using patient = await init({ transport: "mpi" });
  const pid = patient.allGatherValues(process.pid)[1];
  const keepMpiMoving = () => {
    for (let i = 0; i < 4; i++) patient.allReduce(new Int32Array(100_000));
  };

  for (const [name, ending, moment] of cases) {
    using comm = await init({ transport });
    const length = name === "short allReduce" ? 4000 : 1_000_000;
    const fill = (array, value) =>
      memory === "gpu" ? array.write(new Int32Array(length).fill(value)) : array.fill(value);
    const allocate = () =>
      memory === "gpu"
        ? comm.gpu.alloc("int32", length)
        : new Int32Array(new ArrayBuffer(4 * length, ending === "resize" ? { maxByteLength: 4 * length } : undefined));
    let [x, out] = [allocate(), allocate()];
    const step = name === "composed" && comm.compose();
    if (step) step.multicast(x, out, { from: 1, to: 0 });
    using program = step ? await step.compile() : undefined;
    // Each call, and what it gives rank 1.
    const [start, expected] = {
      allReduce: [() => comm.async.allReduce(x, { out }), 3],
      "short allReduce": [() => comm.async.allReduce(x, { out }), 3],
      broadcast: [() => comm.async.broadcast(x, { root: 1, out }), 2],
      allGather: [() => comm.async.allGather(x.subarray(length / 2), out), 1],
      allToAll: [() => comm.async.allToAll(x, out), 1],
      recv: [() => (rank === 0 ? comm.async.recv(out, 1) : comm.async.send(x, 0)), -1],
      send: [() => (rank === 0 ? comm.async.send(x, 1) : comm.async.recv(out, 0)), 1],
      composed: [() => program.async.run(), -1],
    }[name];
    await start();
    fill(x, rank + 1);
    fill(out, -1);
    keepMpiMoving();

    if (rank === 1) stopsAt = moment;
    const ended = start().catch((error) => error);
    if (rank === 0) {
      await untilStopped(pid);
      await Bun.sleep(10);
      if (ending === "timeout") comm.context.control.watchdog.timeout = 50;
      if (ending === "close") comm.close();
      if (ending === "transfer") [x, out] = [x, out].map(({ buffer }) => new Int32Array(buffer.transfer()));
      if (ending === "resize") for (const { buffer } of [x, out]) buffer.resize(0);
      const error = await ended;
      if (ending === "resize") [x, out] = [allocate(), allocate()];
      fill(x, 100);
      fill(out, 100);
      process.kill(pid, "SIGCONT");
      assert.equal(error?.code, ending === "timeout" ? ending : "usage", `${name}, ${ending}: ${error?.stack}`);
    }
    const error = await ended;
    keepMpiMoving();
    const read = (array) => (memory === "gpu" ? array.read() : array);
    if (rank === 1 && !error) assert.equal(read(out)[length / 2 - 1], expected, `${name}, ${ending}: rank 1's result`);
    // A blocking call says that the GPU's results are undefined, after which they can be read.
    if (rank === 0 && memory === "gpu") assert.throws(() => comm.barrier());
    for (const array of rank === 0 ? [x, out] : []) assertAll(read(array), 100, `${name}, ${ending}: written to`);
  }
}

const CASES = [
  ["broadcast", "timeout", "before"],
  ["short allReduce", "close", "before"],
  ["allGather", "transfer", "before"],
  ["allToAll", "close", "before"],
  ["allReduce", "timeout", "before"],
  ["send", "transfer", "before"],
  ["send", "resize", "after"],
  ["composed", "close", "before"],
];
/** Within a machine, a receiver fetches a whole message by itself, so these need a network. */
const MID_MESSAGE = [
  ["recv", "timeout", "after"],
  ["recv", "transfer", "after"],
  ["recv", "resize", "after"],
  ["composed", "transfer", "after"],
];
const OVER_TCP = {
  OMPI_MCA_btl: "tcp,self",
  OMPI_MCA_btl_tcp_if_include: "lo",
};

const pass = (mpi, data, env) => passMpi(mpi, 2, resumesLate, { data, env });

needs("full", "a peer that resumes after a call has failed", () =>
  needs("mpi", "over MPI", () => {
    describe.each(MPIS)("under $name", (mpi) => {
      test("leaves the call's arrays alone", () => pass(mpi, { transport: "mpi", cases: CASES }));

      test("leaves them alone between machines", () => {
        const apart = { ...mpi, command: (size) => [...mpi.command(size), ...AS_OWN_MACHINE] };
        return pass(apart, { cases: [CASES[0], CASES[4], CASES[5]] });
      });
    });

    needs("openmpi", "in the middle of a message", () => {
      test("leaves them alone", () => pass(OPEN_MPI, { transport: "mpi", cases: MID_MESSAGE }, OVER_TCP));
    });

    onGpus("with GPU arrays", (gpus, isReal) => {
      const cases = ["broadcast", "allReduce", "allToAll", "send", "recv"].map((name) => [name, "timeout", "before"]);

      test("leaves staged ones alone", () => pass(MPIS[0], { transport: "staged", memory: "gpu", cases }, gpus(2)));

      needs(isReal ? "cuda-mpi" : "double", "that is CUDA-aware", () => {
        test("leaves them alone", async () => {
          const [mpi, env] = await cudaAwareMpi(isReal);
          await pass(mpi, { transport: "mpi", memory: "gpu", cases }, { ...gpus(2), ...env });
        });
      });
    });
  }),
);
