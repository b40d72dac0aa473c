import { Alarm } from "../host/alarm";
import type { Expected } from "./control/shared-state";

/** Has the event loop call `wake` once any of the words is written. There is no result if one has been already. */
export function wakeOnAny(all: readonly Expected[], wake: () => void): Disposable | undefined {
  using alarms = new DisposableStack();
  for (const { shared, word, value } of all) {
    shared.countSleepers(1);
    alarms.defer(() => shared.countSleepers(-1));
    const seen = Atomics.load(shared.words, word);
    if (((seen - value) | 0) >= 0) return undefined;
    alarms.use(Alarm.onWord(shared.address + 4 * word, seen).listen(wake));
  }
  return alarms.move();
}
