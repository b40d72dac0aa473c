// Heat spreads through a square plate from its hot top edge, by Jacobi's method. Each rank owns a band of rows, and
// before each sweep it swaps its outermost rows with its neighbours. Any number of ranks up to 32 prints the same.
//
//   bunx bunccl run -n 4 examples/halo.ts
import { init } from "bunccl";

const SIDE = 32;
const WIDTH = SIDE + 2;

using comm = await init();
if (comm.size > SIDE) throw new Error(`The plate has ${SIDE} rows, too few for ${comm.size} ranks.`);
const [above, below] = [comm.rank - 1, comm.rank + 1];
const rows = Math.floor((SIDE * below) / comm.size) - Math.floor((SIDE * comm.rank) / comm.size);

// The band has a border of one cell, which holds either the plate's fixed edge or a neighbour's row.
let band = new Float64Array((rows + 2) * WIDTH);
const row = (i: number) => band.subarray(i * WIDTH, (i + 1) * WIDTH);
if (comm.rank === 0) row(0).fill(100);
let next = band.slice();

let sweeps = 0;
for (const change = Float64Array.of(Infinity); change[0]! > 0.01; sweeps++) {
  comm.group(() => {
    if (above >= 0) comm.sendRecv(row(1), above, row(0), above);
    if (below < comm.size) comm.sendRecv(row(rows), below, row(rows + 1), below);
  });
  change[0] = 0;
  for (let i = 1; i <= rows; i++) {
    for (let at = i * WIDTH + 1; at <= i * WIDTH + SIDE; at++) {
      next[at] = (band[at - WIDTH]! + band[at + WIDTH]! + band[at - 1]! + band[at + 1]!) / 4;
      change[0] = Math.max(change[0], Math.abs(next[at]! - band[at]!));
    }
  }
  [band, next] = [next, band];
  comm.allReduce(change, { op: "max" }); // so all ranks stop after the same sweep
}

const mine = band.subarray(WIDTH, -WIDTH);
const plate = new Float64Array(SIDE * WIDTH);
comm.gather(mine, plate, { root: 0, counts: comm.allGatherValues(mine.length) });
if (comm.rank === 0) console.log(`${sweeps} sweeps, mean temperature ${plate.reduce((a, b) => a + b) / SIDE ** 2}`);
