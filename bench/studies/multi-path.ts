// Multi-path collectives on the scale model of a DGX-1, beside the direct path and Open MPI on the same links.
//
//   bun bench/studies/multi-path.ts [helpers] [pairs] [everyone] [sizes]
import { type Communicator, init } from "../../src";
import { formatBytes, KiB, MiB } from "../../src/core/size";
import { type Collective, Planner } from "../../src/plan";
import { median, printRow } from "../support";
import { caseOf, enterModel, mpiCall, ourCall } from "./on-model";

const [TOPOLOGY, SCALE, BYTES] = ["dgx1-v100", 2500, 32 * MiB];
const PATTERNS = ["broadcast", "all_reduce"] as const;
const WIDTHS = [10, 8, 10, 9];
type Helpers = number[] | "rest";

const positionals = process.argv.slice(2);
enterModel(TOPOLOGY, SCALE);
using job = await init({ topology: TOPOLOGY });
const planner = await Planner.open(TOPOLOGY);

/** In MB/s on the model. */
const boundOf = (pattern: Collective, members: number[], helpers: Helpers): number =>
  (1000 * planner.plan(pattern, { members, helpers }).bound) / SCALE;
const percent = (part: number): string => `${Math.round(100 * part)}%`;

/** The median of three calls, after one that opens connections and plans. */
function settledRate(call: () => number): number {
  call();
  return BYTES / median([call(), call(), call()]);
}

/** Runs `body` on the members, with and without their helpers. All ranks get what it returns on the first. */
function withHelpers<T>(
  members: number[],
  helpers: Helpers,
  body: (helped: Communicator, direct: Communicator) => T,
): T {
  let result: T | undefined;
  {
    using direct = job.subset(members, { algorithm: "direct" });
    using helped = job.subset(members, { helpers });
    if (helped.isMember && direct.isMember) result = body(helped, direct);
    else helped.serve();
  }
  return job.broadcastValue(result, { root: members[0]! });
}

const say = (...cells: (string | number)[]): unknown => job.rank === 0 && printRow(WIDTHS, ...cells);

const SECTIONS: Record<string, () => unknown> = {
  helpers() {
    say("32 MiB", "members", "helpers", "MB/s", "direct", "gain", "of bound");
    for (const [members, helpers] of [
      [
        [0, 1],
        [2, 3],
      ],
      [
        [0, 3],
        [1, 2],
      ],
      [[0, 1], "rest"],
    ] as [number[], Helpers][]) {
      // A direct all-reduce may not fill its link, so the gain is over the most that any direct call got from it.
      let link = 0;
      for (const pattern of PATTERNS) {
        const [rate, direct] = withHelpers(members, helpers, (helped, plain): [number, number] => {
          const [ours, theirs] = [ourCall(helped, caseOf(pattern, BYTES)), ourCall(plain, caseOf(pattern, BYTES))];
          return [settledRate(ours), BYTES / Math.min(theirs(), theirs())];
        });
        link = Math.max(link, direct);
        const gain = `${(rate / link).toFixed(2)}×`;
        say(
          pattern,
          `${members}`,
          `${helpers}`,
          rate.toFixed(1),
          direct.toFixed(1),
          gain,
          percent(rate / boundOf(pattern, members, helpers)),
        );
      }
    }
  },

  pairs() {
    say("32 MiB", "members", "helpers", "MB/s", "of bound");
    for (let a = 0; a < 8; a++) {
      for (let b = a + 1; b < 8; b++) {
        const quad = [0, 1, 2, 3].filter((gpu) => gpu !== a && gpu !== b);
        for (const helpers of (b < 4 ? [quad, "rest"] : ["rest"]) as Helpers[]) {
          for (const pattern of PATTERNS) {
            const rate = withHelpers([a, b], helpers, (helped) => settledRate(ourCall(helped, caseOf(pattern, BYTES))));
            say(pattern, `${a},${b}`, `${helpers}`, rate.toFixed(1), percent(rate / boundOf(pattern, [a, b], helpers)));
          }
        }
      }
    }
  },

  everyone() {
    say("32 MiB", "members", "MB/s", "of bound", "Open MPI", "gain");
    for (const pattern of PATTERNS) {
      const rate = settledRate(ourCall(job, caseOf(pattern, BYTES)));
      const theirs = BYTES / mpiCall(job, caseOf(pattern, BYTES))();
      const bound = boundOf(pattern, [0, 1, 2, 3, 4, 5, 6, 7], []);
      say(pattern, "0-7", rate.toFixed(1), percent(rate / bound), theirs.toFixed(1), `${(rate / theirs).toFixed(1)}×`);
    }
  },

  /** The two paths take turns. A call follows a pause, so that both find the links' small bursts restored. */
  async sizes() {
    say("pair 0,1", "size", "helpers", "µs", "direct", "gain");
    for (const pattern of PATTERNS) {
      for (const helpers of [[2, 3], "rest"] as Helpers[]) {
        for (let bytes = KiB; bytes <= 16 * MiB; bytes *= bytes < 64 * KiB || bytes >= MiB ? 4 : 2) {
          const [ours, theirs] = withHelpers([0, 1], helpers, (...both) => {
            const calls = both.map((comm) => ourCall(comm, caseOf(pattern, bytes)));
            // The JIT compiles both paths, and the helpers settle down, before anything is timed.
            for (let i = 0; bytes === KiB && i < 2000; i++) for (const call of calls) call();
            const rounds = bytes <= 16 * KiB ? 201 : bytes <= MiB ? 9 : 2;
            const times = Array.from({ length: rounds }, (_, round) => {
              const order = round % 2 ? [1, 0] : [0, 1];
              const taken = order.map((which) => {
                Bun.sleepSync(4);
                return calls[which]!();
              });
              return order.map((which) => taken[which]!);
            }).slice(1);
            return [0, 1].map((which) => median(times.map((pair) => pair[which]!))) as [number, number];
          });
          say(
            pattern,
            formatBytes(bytes),
            `${helpers}`,
            Math.round(ours),
            Math.round(theirs),
            `${(theirs / ours).toFixed(2)}×`,
          );
        }
      }
    }
  },
};

for (const name of positionals.length > 0 ? positionals : Object.keys(SECTIONS)) {
  if (!Object.hasOwn(SECTIONS, name))
    throw new Error(`There is no section ${name}. Use ${Object.keys(SECTIONS).join(", ")}.`);
  await SECTIONS[name]!();
}
