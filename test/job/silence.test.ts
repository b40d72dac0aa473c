// A machine that stops answering, and one that only seems to. The kernel takes 20 s to tell, so the cases run side by side.
import { expect, setDefaultTimeout, test } from "bun:test";
import { needs } from "../support/needs";
import { LAUNCHERS, onMachines } from "../support/network";
import { expectSuccess, scriptOf, sortedLines } from "../support/processes";

setDefaultTimeout(120_000);

/** Once all have met, the first rank of machine `silent` takes its port off the switch. No packet tells of that. */
async function outlast({ rank, silent, bytes }) {
  const { statSync } = await import("node:fs");
  const mark = `${import.meta.path}.silent`;
  let comm = await init({ timeout: 40_000 });
  comm.barrier();
  comm.barrier();
  if (rank === 2 * silent) {
    // It waits until every rank has had its messages.
    while (![0, 1, 2, 3, 4, 5].every((other) => other === rank || existsSync(`${mark}${other}`))) await Bun.sleep(10);
    assert(
      Bun.spawnSync(["nsenter", "--net=/proc/1/ns/net", "ip", "link", "set", `port${silent}`, "nomaster"]).success,
    );
    writeFileSync(mark, "");
  }
  writeFileSync(`${mark}${rank}`, "");
  while (!existsSync(mark)) await Bun.sleep(10);
  const say = (text) => console.log(`${rank} ${text}${Date.now() - statSync(mark).mtimeMs > 30_000 ? ", late" : ""}`);
  try {
    // With no bytes, the connections stay idle until the kernel has given them up.
    if (bytes === 0) await Bun.sleep(22_000);
    comm.allGatherValues(new Uint8Array(bytes));
  } catch (error) {
    assert.equal(error.code, "peer-lost", error.message);
  }
  try {
    using failed = comm;
    comm = failed.shrink();
  } catch ({ code, message }) {
    return say(`${code}: ${/cannot find each other.*cut off with the rendezvous at host0/.test(message) || message}`);
  }
  say(`with ${comm.allGatherValues(rank)}`);
  comm.close();
}

needs("full", "in the full tier", () =>
  needs("netns", "a machine", () => {
    const CUT_OFF = "unavailable: true";
    const launchers = {
      "bunccl run": (script) => LAUNCHERS["bunccl run"]([2, 2, 2], script).map((words) => words.toSpliced(-1, 0, "-k")),
      torchrun: (script) => LAUNCHERS.torchrun([2, 2, 2], script),
    };

    test.concurrent.each([
      ["nothing", 1, "torchrun", 0, [0, 1, 4, 5]],
      ["a little", 1, "bunccl run", 8, [0, 1, 4, 5]],
      ["more than the buffers hold", 2, "torchrun", 4e6, [0, 1, 2, 3]],
      ["a little", 0, "bunccl run", 8, [0, 1]],
    ])(
      "that falls silent with %s in flight (machine %d, %s) is lost, and those that reach the rendezvous go on",
      async (_, silent, launcher, bytes, left) => {
        const { stdout, stderr } = await onMachines(3, launchers[launcher](scriptOf(outlast, { silent, bytes })));
        const exitReasons = [0, 1, 2, 3, 4, 5].map(
          (rank) => `${rank} ${left.includes(rank) ? `with ${left}` : CUT_OFF}`,
        );
        expect(sortedLines(stdout), stderr).toEqual(exitReasons);
      },
    );

    test.concurrent.each([0, 1])(
      "%d is not lost while it is suspended, with messages for it backed up",
      async (stopped) => {
        const body = async ({ rank, stopped }) => {
          using comm = await init();
          if (rank === stopped) {
            Bun.spawn(["sh", "-c", `sleep 26; kill -CONT ${process.pid}`]);
            process.kill(process.pid, "SIGSTOP");
          }
          const values = comm.allGatherValues(new Uint8Array(16e6).fill(rank + 1));
          console.log(values.map((value) => value.at(-1)).join());
        };
        const result = await onMachines(2, LAUNCHERS.torchrun([1, 1], scriptOf(body, { stopped })));
        expect(expectSuccess(result)).toBe("1,2\n1,2\n");
      },
    );
  }),
);
