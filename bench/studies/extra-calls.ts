// Preloaded by regressions.ts. It makes every fifth collective twice, which is 20% more work.
import { Communicator } from "../../src/comm/rank/communicator";

type Call = (this: Communicator, a: unknown, b: unknown, c: unknown) => unknown;
const methods = Communicator.prototype as unknown as Record<string, Call>;

// A result is verified after one call that follows a barrier. In place, a second would change it.
let calls = 0;
const { barrier } = Communicator.prototype;
Communicator.prototype.barrier = function () {
  calls = 0;
  barrier.call(this);
};

for (const name of ["allReduce", "broadcast", "allGather", "allToAll"]) {
  const call = methods[name]!;
  methods[name] = function (a, b, c) {
    if (++calls % 5 === 0) call.call(this, a, b, c);
    return call.call(this, a, b, c);
  };
}
