// Host arrays between the processes of one machine, through shared memory.
import type { TransportModule } from "../transport";
import { Pipe } from "./pipe";

const fast = (): typeof import("./fast") => require("./fast");

export const host: TransportModule["host"] = {
  open: ({ shm }) => shm,

  connect({ shm }, connection) {
    const pipe = new Pipe(shm.context, connection.ring!, connection.sends, (code, count) =>
      connection.mismatch({ code, count }),
    );
    return {
      window: 1,
      usesRing: true,
      move: (address, bytes) => pipe.start(connection.call.code, connection.call.count, address, bytes),
      openFastPath: (control, number) => fast().fastTransfer(pipe, control, number),
      lend: (...args) => fast().lentTransfer(...args),
    };
  },
};
