// One rank of the recovery trial: the loop of docs/troubleshooting.md, with a gradient that it puts back after an error.
import assert from "node:assert/strict";
import { init } from "../../src/index";
import { bytesOf, inputOf, inputsOf, reduced } from "../support/reference";
import { newAlarm } from "./alarm";
import { diceOf, upTo } from "./dice";

const LENGTH = 2 ** 19;

const { seed, rounds, transport, onGpu, isApart } = JSON.parse(process.argv[2]);
// Any NCCL lets two "machines" use one GPU.
if (isApart) process.env.NCCL_HOSTID = `host${process.env.BUNCCL_RANK}`;
// Every rank throws the same dice.
const dice = diceOf(seed);
const [kill, stop] = ["SIGKILL", "SIGSTOP"].map(newAlarm);

let comm = await init({ transport, timeout: 60_000 });
const onDevice = onGpu && comm.gpu.alloc("int32", LENGTH);
// The first call compiles and connects, and the first death should not fall there.
if (onGpu) {
  comm.allReduce(onDevice);
  onDevice.read();
}

for (let round = 0; round < rounds; round++) {
  const [victim, straggler] = dice.shuffled(upTo(comm.size));
  const [after, straggles, isAsync] = [500 + dice.below(onGpu ? 50_000 : 10_000), dice.chance(0.5), dice.chance(0.3)];
  const x = onDevice || (dice.chance(0.8) ? comm.alloc("int32", LENGTH) : new Int32Array(LENGTH));
  const data = { seed: 100 * seed + round };
  const inputs = inputsOf("int32", LENGTH, comm.size, data).toSpliced(victim, 1);
  const own = inputOf("int32", LENGTH, comm.rank, data);
  const refill = () => (onGpu ? x.write(own) : x.set(own));

  refill();
  try {
    comm.barrier();
    if (comm.rank === victim) kill(after);
    // On a machine with cores to spare, only this leaves a survivor in the call after the others have given up.
    if (comm.rank === straggler && straggles) stop(after - 200);
    for (;;) {
      if (isAsync) await comm.async.allReduce(x);
      else comm.allReduce(x);
      if (onGpu) x.subarray(0, 1).read();
    }
  } catch (error) {
    if (error.code !== "peer-lost") throw error;
    refill();
    assert.deepEqual(error.ranks, [victim]);
    using failed = comm;
    comm = failed.shrink();
  }
  comm.allReduce(x);
  const [sum, expected] = [onGpu ? x.read() : x, reduced("int32", "sum", inputs)];
  const wrong = bytesOf(sum).equals(bytesOf(expected)) ? 0 : sum.filter((value, i) => value !== expected[i]).length;
  console.log(JSON.stringify({ round, wrong }));
}
comm.close();
