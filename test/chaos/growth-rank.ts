// One rank of the growth trial: it sums seeded data step after step, while ranks are killed and replaced.
import assert from "node:assert/strict";
import { init } from "../../src/index";
import { newAlarm } from "./alarm";
import { diceOf } from "./dice";

const [STEPS, LENGTH] = [12, 100_000];

const { seed, size, victims } = JSON.parse(process.env.GROWTH_TRIAL);
const dice = diceOf(1000 * seed + Number(process.env.BUNCCL_RANK));
const kill = newAlarm("SIGKILL");
const isVictim = victims.includes(Number(process.env.BUNCCL_RANK)) && process.env.BUNCCL_ROLE === "founder";
const deathStep = 2 + dice.below(STEPS - 4);

let comm = await init({ timeout: 60_000 });
let state = { step: 0, total: 0 };
const x = new Int32Array(LENGTH);
for (let isInStep = !comm.isNewcomer; state.step < STEPS; ) {
  try {
    if (comm.size < size) {
      // One that is doomed may die in the middle of this.
      if (isVictim) kill(1 + dice.below(200_000));
      const smaller = comm;
      comm = await smaller.grow({ ranks: 1 });
      smaller.close();
      continue;
    }
    if (!isInStep) state = comm.broadcastValue(state);
    isInStep = true;
    if (isVictim && state.step === deathStep) kill(1 + dice.below(2000));
    while (isVictim && state.step > deathStep) Bun.sleepSync(1);

    for (let i = 0; i < LENGTH; i++) x[i] = (comm.rank + 1) * (i + state.step + seed);
    await (state.step % 2 ? comm : comm.async).allReduce(x);
    assert.equal(
      x.findIndex((sum, i) => sum !== ((size * (size + 1)) / 2) * (i + state.step + seed)),
      -1,
    );
    state = { step: state.step + 1, total: state.total + x[0] };
  } catch (error) {
    if (error.code !== "peer-lost") throw error;
    using failed = comm;
    comm = failed.shrink();
    isInStep = false;
  }
}
console.log(`${comm.size} ${state.total}`);
comm.close();
