import { expect, setDefaultTimeout, test } from "bun:test";
import { readFileSync } from "node:fs";
import { join } from "node:path";
import { loadSchedule, loadTopology } from "bunccl/plan";
import { full } from "../support/needs";
import { CLI, expectSuccess, newFolder, run, writeFile } from "../support/processes";
import { MATRIX } from "../topology/fixtures";

setDefaultTimeout(120_000);

const plan = (words, ...more) => run([...CLI, "plan", "--topology", "dgx1-v100", ...words.split(" "), ...more]);

test("prints the plan beside its bound and the rings", async () => {
  const text = expectSuccess(await plan("broadcast --members 0,1 --helpers 2,3"));
  expect(text).toMatch(
    /plan +100 GB\/s +4 trees.*\n +bound +100 GB\/s +the plan is optimal\n +rings +25 GB\/s.*\n +simulated +9\d/,
  );
  expect(text).toContain("25%  0 → 3 → 2 → 1");
});

test("explains its rates, and how they become bus bandwidth", async () => {
  const text = expectSuccess(await plan("all_reduce --members 0-3"));
  expect(text).toMatch(
    /algbw.*not measured.\n +plan: .+\n +bound: .+\n +rings: .+\n +simulated: .+\n.*busbw, multiply it by 1.5\.\n$/,
  );
});

full.test("promises larger messages only a plan that one of them gets", async () => {
  const { stderr } = await plan("broadcast --members 0,1 --helpers rest --bytes 1K");
  const [, size, trees, rate] = /A message of (.*) gets (\d+) trees and (\S+) GB\/s/.exec(stderr);
  const larger = JSON.parse(expectSuccess(await plan("broadcast --members 0,1 --helpers rest --json --bytes", size)));
  expect([larger.trees.length, larger.rate]).toEqual([Number(trees), Number(rate)]);
  const never = await run([...CLI, "plan", "all_reduce", "--topology", "2xhgx-h100"]);
  expect(never.stderr).toMatch(/trees and \S+ GB\/s exists, but .* at every size up to 64 GiB/);
});

test("--json has the rate, the bound and the trees, by the topology's numbers", async () => {
  const json = JSON.parse(expectSuccess(await plan("broadcast --members 4,7 --helpers 5-6 --root 7 --json")));
  expect(json).toMatchObject({ version: 1, rate: 100, bound: 100, root: 7, rings: { rate: 50 } });
  expect(json.trees[0]).toEqual({ share: 0.5, root: "gpu7", edges: [["gpu7", "gpu4"]] });
  expect(json.loads).toContainEqual(expect.objectContaining({ from: "gpu7", to: "gpu4", bytes: 2 ** 29 }));
});

test("--save and --svg write the schedule and one panel for each tree", async () => {
  const [file, svg] = ["s.json", "p.svg"].map((name) => join(newFolder(), name));
  for (const helpers of ["none", "rest"])
    expectSuccess(await plan(`all_reduce --members 0,1 --helpers ${helpers}`, "--save", file, "--svg", svg));
  expect(await loadSchedule(file)).toMatchObject({ goal: { collective: "all_reduce" }, members: 2, units: 6 });
  expect(JSON.stringify(Bun.XML.parse(readFileSync(svg, "utf8"))).match(/Tree \d: 16.67%/g)).toHaveLength(6);
});

test("--svg draws the largest trees when there are too many", async () => {
  const svg = join(newFolder(), "p.svg");
  const { trees } = JSON.parse(expectSuccess(await plan("all_gather --topology 2xdgx-a100 --json --svg", svg)));
  const drawn = Array.from(readFileSync(svg, "utf8").matchAll(/Tree (\d+):/g), ([, number]) => number - 1);
  const left = trees.filter((_, i) => !drawn.includes(i)).map(({ share }) => share);
  expect(drawn.length).toBeWithin(1, trees.length);
  expect(Math.min(...drawn.map((i) => trees[i].share))).toBeGreaterThanOrEqual(Math.max(...left));
});

test("says when a lower rate is estimated to be much quicker", async () => {
  const dgx1 = await loadTopology("dgx1-v100");
  const links = dgx1.links.map((link) => ({ ...link, bandwidth: link.bandwidth * 10_000, latency: 1000 }));
  const file = writeFile("far.json", JSON.stringify({ ...dgx1, links }));
  expect(await plan("broadcast --members 0,1 --helpers rest --topology", file)).toMatchObject({
    stdout: expect.stringContaining("the plan is optimal"),
    stderr: expect.stringContaining("under half the time"),
  });
});

test.each([
  ["broadcast --members 0,5", "NVLink and xGMI alone do not connect these members"],
  ["broadcast --members 0,1 --helpers rest --bytes 1K", "gets 6 trees and 150 GB/s"],
  ["broadcast --members 0,1 --helpers rest --topology hgx-h100", "The helpers add nothing here"],
])("%s adds a note", async (words, note) => {
  expect(await plan(words)).toMatchObject({ status: 0, stderr: expect.stringContaining(note) });
});

test.each([
  ["broadcast --members 0,9", "There is no GPU 9"],
  ["broadcast --members 0,1 --helpers 1", "both a member and a helper"],
  ["broadcast --members 0,x", "must list GPU numbers"],
  ["broadcast --members 0-99999999999", "must list GPU numbers"],
  ["broadcast --bytes lots", "is not a size"],
  ["all_sum", "Allowed choices"],
  ["all_gather --topology 100xdgx-a100", "512 GPUs at most"],
])("%s is refused", async (words, message) => {
  expect(await plan(words)).toEqual({ status: 1, stdout: "", stderr: expect.stringContaining(message) });
});

test("--save never replaces the topology", async () => {
  const file = writeFile("m.txt", MATRIX);
  expect((await plan("broadcast", "--topology", file, "--save", file)).stderr).toContain("would overwrite");
  expect(readFileSync(file, "utf8")).toBe(MATRIX);
});
