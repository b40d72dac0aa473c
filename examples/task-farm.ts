// Finishes every task, even if you kill a worker. Run it with: bunx bunccl run -n 4 --keep-going task-farm.ts
import { BuncclError, init } from "bunccl";

using comm = await init({ timeout: Number.POSITIVE_INFINITY });
while (comm.rank > 0) {
  const { value: task } = await comm.async.recvValue<{ ms: number }>({ from: 0 }).catch(() => process.exit());
  await Bun.sleep(task.ms);
  comm.sendValue({ ...task, pid: process.pid }, 0);
}
const todo = Array.from({ length: 60 }, (_, id) => ({ id, ms: (id * id) % 97 }));
// Each worker is either idle or holds a task, which is done again if that worker is lost.
const [idle, held] = [[...Array(comm.size).keys()].slice(1), new Map()];
while (todo.length + held.size > 0) {
  try {
    while (todo.length > 0 && idle[0]) comm.sendValue(held.getOrInsert(idle[0], todo.pop()), idle.shift()!);
    const { value, from } = comm.recvValue();
    console.log(JSON.stringify(value));
    if (held.delete(from)) idle.push(from);
  } catch (error) {
    if (!(error instanceof BuncclError && error.ranks[0])) throw error;
    if (held.has(error.ranks[0])) todo.push(held.get(error.ranks[0]));
    held.delete(error.ranks[0]);
  }
}
