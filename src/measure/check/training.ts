// The paths of `bunccl check` that `bunccl bench` has no pattern for. It prints FAIL and the cause, or nothing.
//
//   bunccl run -n N check training group/fused|ranks/fused|ranks/sparse DEVICES

import { DeviceGroup } from "../../comm/group/device-group";
import type { Communicator } from "../../comm/rank/communicator";
import { init } from "../../comm/rank/init";
import type { Device, DeviceArray } from "../../cuda/internal";
import { readPlacement } from "../../job/bootstrap/placement";

/** More arrays than one launch packs, with odd lengths and an empty one, and one that is too long to be packed. */
const LENGTHS = [...Array.from({ length: 300 }, (_, i) => (37 * i) % 1025), 2 ** 22 + 3, 5];
const ARRAYS = { int8: Int8Array, float32: Float32Array } as const;
const TYPES = Object.keys(ARRAYS) as (keyof typeof ARRAYS)[];
const [SPARSE_LENGTH, SPARSE_STEPS] = [2 ** 20 + 3, 3];

/** From -1023 to 1023, so that sums are exact, and magnitudes tie. */
const element = (rank: number, array: number, at: number): number =>
  (Math.imul(at + 1, Math.imul(2 * (1009 * rank + array) + 1, 0x9e3779b1)) >> 8) % 1024;

function filled<T extends Int8Array | Float32Array>(x: T, value: (at: number) => number): T {
  for (let at = 0; at < x.length; at++) x[at] = value(at);
  return x;
}

function expectSame(what: string, got: ArrayLike<unknown>, wanted: ArrayLike<unknown>): void {
  for (let at = 0; at < wanted.length; at++)
    if (got[at] !== wanted[at])
      throw new Error(`Wrong data from ${what}: element ${at} is ${got[at]}, not ${wanted[at]}.`);
}

/** `devices` are those of this process, and the first has rank `first` of `size`. */
function checkFused(
  devices: readonly Device[],
  first: number,
  size: number,
  allReduce: (lists: DeviceArray[][]) => void,
): void {
  for (const type of TYPES) {
    const lists = devices.map((device, i) =>
      LENGTHS.map((length, array) =>
        device.alloc(type, length).write(filled(new ARRAYS[type](length), (at) => element(first + i, array, at))),
      ),
    );
    allReduce(lists);
    for (const [array, length] of LENGTHS.entries()) {
      const sums = filled(new ARRAYS[type](length), (at) => {
        let sum = 0;
        for (let rank = 0; rank < size; rank++) sum += element(rank, array, at);
        return sum;
      });
      for (const list of lists) expectSame(`a fused all-reduce, in ${type} array ${array}`, list[array]!.read(), sums);
    }
  }
}

/** The host's code shares nothing with the kernels, and promises the same bits. */
function checkSparse(comm: Communicator): void {
  using onHost = comm.sparse({ momentum: 0.5 });
  using onGpu = comm.sparse({ momentum: 0.5 });
  using gradient = comm.gpu.alloc("float32", SPARSE_LENGTH);
  for (let step = 0; step < SPARSE_STEPS; step++) {
    const x = filled(new Float32Array(SPARSE_LENGTH), (at) => element(comm.rank, step, at));
    onGpu.allReduce(gradient.write(x));
    onHost.allReduce(x);
    expectSame(`a sparse all-reduce, in step ${step}`, gradient.read(), x);
  }
}

async function main(what: string, devices: readonly number[]): Promise<void> {
  if (what === "group/fused") {
    using gpus = await DeviceGroup.open(devices);
    checkFused(gpus.devices, 0, gpus.size, (lists) => gpus.allReduce(lists));
    return;
  }
  using comm = await init({ device: devices[readPlacement().rank]! });
  if (what === "ranks/fused") checkFused([comm.gpu], comm.rank, comm.size, ([list]) => comm.allReduce(list!));
  else checkSparse(comm);
}

export async function checkTraining(what: string, devices: readonly number[]): Promise<number> {
  try {
    await main(what, devices);
    return 0;
  } catch (error) {
    console.error(`FAIL ${(error as Error).message}`);
    return 1;
  }
}
