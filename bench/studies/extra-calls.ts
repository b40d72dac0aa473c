// Preloaded by regressions.ts. It makes every fifth collective twice, which is 20% more work.
import { Communicator } from "../../src/comm/rank/communicator";

type Call = (this: Communicator, a: unknown, b: unknown, c: unknown) => unknown;
const methods = Communicator.prototype as unknown as Record<string, Call>;

for (const name of ["allReduce", "broadcast", "allGather", "allToAll"]) {
  const call = methods[name]!;
  let calls = 0;
  methods[name] = function (a, b, c) {
    if (++calls % 5 === 0) call.call(this, a, b, c);
    return call.call(this, a, b, c);
  };
}
