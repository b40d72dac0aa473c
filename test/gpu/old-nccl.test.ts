// Before NCCL 2.27, a thread has one slot for the job of a non-blocking call. Each release here empties it differently.
import { describe, expect, setDefaultTimeout, test } from "bun:test";
import { doubleEnvironment } from "../support/double";
import { apart, needs, ON_LOOPBACK } from "../support/needs";
import { keepGoing, passJob } from "../support/processes";

setDefaultTimeout(120_000);

const everyCall = async ({ rank }) => {
  using comm = await init({ transport: "nccl", timeout: 60_000 });
  const [peer, inputs] = [1 - rank, inputsOf("int32", 600, 2)];
  const sum = reduced("int32", "sum", inputs);
  const x = upload(comm.gpu, inputs[rank]);
  const check = async (expected, call) => {
    using out = comm.gpu.alloc("int32", 600).fillBytes(0xa5);
    await call(out);
    assertSameBits(out.read(), expected);
  };
  await check(sum, (out) => comm.allReduce(x, { out }));
  for (let again = 0; again < 2; again++) await check(inputs[peer], (out) => comm.sendRecv(x, peer, out, peer));
  using part = comm.split(0, peer);
  await check(inputs[1], (out) => part.broadcast(x, { out }));

  const id = comm.broadcastValue(rank === 0 ? NcclCommunicator.uniqueId() : null);
  using plain = await NcclCommunicator.open(comm.gpu, { id, rank, size: 2 });
  await check(inputs[peer], (out) => group(() => void [plain.send(x, peer), plain.recv(out, peer)]));
  const [alone] = await NcclCommunicator.openAll([comm.gpu]);
  await check(inputs[rank], (out) => alone.allReduce(x, { out }));
  await check(sum, (out) => plain.allReduce(x, { out }));
  await check(sum, (out) => comm.allReduce(x, { out }));
};

const connectingAtOnce = async ({ rank }) => {
  using comm = await init({ transport: "nccl", timeout: 60_000 });
  const [peer, inputs] = [1 - rank, inputsOf("int32", 600, 2)];
  const x = upload(comm.gpu, inputs[rank]);
  const [total, theirs, own] = [0, 1, 2].map(() => comm.gpu.alloc("int32", 600).fillBytes(0xa5));
  using gpus = await DeviceGroup.open([comm.gpu.ordinal], { transport: "nccl" });
  const mine = upload(gpus.devices[0], inputs[rank]);
  const calls = [() => comm.async.allReduce(x, { out: total }), () => comm.async.sendRecv(x, peer, theirs, peer)];
  let isDone = false;
  const pending = Promise.all((rank === 0 ? calls : calls.reverse()).map((call) => call())).finally(() => {
    isDone = true;
  });
  for (; !isDone; await new Promise(setImmediate)) gpus.allReduce([mine]);
  await pending;
  comm.sendRecv(x, rank, own, rank);
  assertSameBits(total.read(), reduced("int32", "sum", inputs));
  assertSameBits(theirs.read(), inputs[peer]);
  for (const array of [own, mine]) assertSameBits(array.read(), inputs[rank]);
};

const abandoned = async ({ rank }) => {
  using host = await init();
  using comm = await init({ transport: "nccl", timeout: 60_000 });
  const x = upload(comm.gpu, Int32Array.of(1, 2, 3, 4 + rank));
  if (rank === 0) {
    assertFails(() => comm.allReduce(x), "peer-lost", /[Rr]ank 1/);
    const options = { id: NcclCommunicator.uniqueId(), rank: 0, size: 2, timeout: 300 };
    await assertRejects(NcclCommunicator.open(host.gpu, options), "timeout", /waited 300 ms/);
    using gpus = await DeviceGroup.open([host.gpu.ordinal], { transport: "nccl" });
    const [y, out] = [7, 0].map((value) => upload(gpus.devices[0], Int32Array.of(value)));
    gpus.allReduce([y], { out: [out] });
    console.log(String(out.read()));
    return;
  }
  // It dies when it should join NCCL's communicator, which rank 0 is then making.
  const { GpuRank } = await import("../../src/transport/gpu-rank");
  GpuRank.prototype.openNccl = killSelf;
  comm.allReduce(x);
};

function tests(env) {
  const pass = (body) => passJob(2, apart(body), { env: env() });
  test("runs collectives, transfers, a split and bunccl/nccl on one thread", () => pass(everyCall));
  test("connects for a collective and for transfers at once, beside a DeviceGroup's calls", () =>
    pass(connectingAtOnce));
  test("gives up on a communicator that is being made, and makes another", async () => {
    const { stdout, stderr } = await keepGoing(2, apart(abandoned), { env: env() });
    expect(stdout, stderr).toBe("7\n");
  });
}

needs("full", "NCCL", () => {
  needs("double", "on the double", () =>
    describe.each(["21801", "21806", "22203", "22602", "22703"])("as version %s", (version) =>
      tests(() => doubleEnvironment({ DOUBLE_GPUS: "2", DOUBLE_NCCL: version })),
    ),
  );
  needs("nccl", "as installed, on a real GPU", () => tests(() => ON_LOOPBACK));
});
