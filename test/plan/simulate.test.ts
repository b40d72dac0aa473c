import { expect, setDefaultTimeout, test } from "bun:test";
import { join } from "node:path";
import { loadSchedule, Planner, scheduleTrees, simulate } from "bunccl/plan";
import { topologyOf } from "./meshes";

setDefaultTimeout(120_000);

const FREE = { startup: 0, message: 0, latency: 0 };
/** At 1 GB/s, this takes 1,024 µs. */
const count = 1_024_000;
const broadcast = (members, helpers, ...edges) =>
  scheduleTrees("broadcast", { members, helpers }, [
    { share: 1, root: "gpu0", edges: edges.map((edge) => edge.split(" ")) },
  ]);
const relayed = () => [
  broadcast([0, 1], [2], "gpu0 gpu2", "gpu2 gpu1"),
  topologyOf(3, [
    [0, 2, 1],
    [2, 1, 1],
  ]),
];
const timeOf = (schedule, topology, chunks, model) =>
  simulate(schedule, topology, { count, chunks, model: { ...FREE, ...model } }).microseconds;

test("one link charges its latency once, and its overhead for each chunk", () => {
  const [schedule, topology] = [broadcast([0, 1], [], "gpu0 gpu1"), topologyOf(2, [[0, 1, 2]])];
  expect(timeOf(schedule, topology, 4, { startup: 7, message: 3, latency: 5, efficiency: 0.5 })).toBeCloseTo(
    7 + 4 * 3 + 1024 + 5,
    3,
  );
  topology.links[0].latency = 100;
  expect(timeOf(schedule, topology, 1, { latency: 5 })).toBeCloseTo(512 + 100, 3);
});

test("a relay costs one chunk more, and its ring cannot hide a long latency", () => {
  const [schedule, topology] = relayed();
  expect(timeOf(schedule, topology, 1)).toBeCloseTo(2048, 3);
  expect(timeOf(schedule, topology, 8)).toBeCloseTo(1024 + 128, 3);
  // Three chunks make the trip at a time, so the eighth is the second of the third trip.
  expect(timeOf(schedule, topology, 8, { latency: 1000 })).toBeCloseTo(3 * 2 * (128 + 1000) + 128, 3);
});

test("a switch passes a message on at once, but its ports are shared", () => {
  const topology = topologyOf(
    3,
    [
      [0, 3, 1],
      [1, 3, 1],
      [2, 3, 4],
    ],
    1,
  );
  expect(timeOf(broadcast([0, 2], [], "gpu0 gpu2"), topology, 1, { latency: 5 })).toBeCloseTo(1024 + 10, 3);
  expect(timeOf(broadcast([0, 1, 2], [], "gpu0 gpu1", "gpu0 gpu2"), topology, 1)).toBeCloseTo(2048, 3);
});

test.each(["dgx1-v100", "dgx-a100", "2xa100-mesh"])(
  "on %s, fine chunks approach the plan's rate and never pass it",
  async (source) => {
    const planner = await Planner.open(source);
    for (const collective of ["broadcast", "reduce", "all_gather", "reduce_scatter", "all_reduce"]) {
      const { schedule, blockBytes, bytes, rate, trees } = planner.plan(collective, {
        members: [0, 1, 4, 6],
        helpers: "rest",
      });
      const { microseconds, links } = simulate(schedule, planner.topology, {
        count: blockBytes,
        chunks: 256,
        model: FREE,
      });
      expect(bytes / microseconds / 1000 / rate).toBeWithin(0.95, 1.0001);
      const crossings =
        trees.reduce((sum, { share, edges }) => sum + share * edges.length, 0) * (collective === "all_reduce" ? 2 : 1);
      expect(links.reduce((sum, link) => sum + link.bytes, 0) / bytes).toBeCloseTo(crossings, 4);
      expect(links[0].utilization).toBeWithin(0.95, 1);
    }
  },
);

test("more chunks than can be played follow at the settled pace", () => {
  const [schedule, topology] = relayed();
  const { microseconds } = simulate(schedule, topology, { count: 2 ** 40, chunks: 2 ** 22, model: FREE });
  expect(microseconds / (2 ** 40 / 1000)).toBeCloseTo(1, 5);
});

test("phases follow each other, and a schedule must fit the topology", async () => {
  const schedule = await loadSchedule(join(import.meta.dir, "composed-v1.json"));
  const links = [
    [0, 1, 1],
    [0, 2, 1],
    [0, 3, 1],
    [1, 3, 1],
  ];
  // Three blocks from rank 2, then three through the helper.
  expect(timeOf(schedule, topologyOf(4, links), 1)).toBeCloseTo(9 * 1024, 3);
  expect(() => timeOf(schedule, topologyOf(4, links.slice(1)), 1)).toThrow(
    "sends from gpu1 to gpu0, but no link or switch joins them",
  );
  expect(() => timeOf(schedule, topologyOf(3, []), 1)).toThrow("uses GPU 3");
});
