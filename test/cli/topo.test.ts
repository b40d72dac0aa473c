import { expect, setDefaultTimeout, test } from "bun:test";
import { readFileSync } from "node:fs";
import { join } from "node:path";
import { parseTopology } from "bunccl/plan";
import { CLI, expectFailure, expectSuccess, newFolder, run, writeFile } from "../support/processes";
import { MATRIX, XML } from "../topology/fixtures";

setDefaultTimeout(120_000);

const topo = (args, options) => run([...CLI, "topo", ...args], options);

test("describes a file, with its assumptions on standard error", async () => {
  const result = await topo([writeFile("node.xml", XML)]);
  expect(expectSuccess(result)).toContain("GPU 1    225 GB/s  gpu0 ×4  switch0 ×5");
  expect(result.stdout).toContain("└─ nic0  PCIe ×16, 32 GB/s  (mlx5_0, 0000:1c:00.0, 25 GB/s to the network)");
  expect(result.stderr).toContain("note: No PCIe speed is given for gpu5");
});

test("reads standard input, and reads its own JSON back", async () => {
  const json = expectSuccess(await topo(["-", "--json"], { stdin: Buffer.from(MATRIX) }));
  expect(JSON.parse(json)).toEqual(await parseTopology(MATRIX));
  expect(expectSuccess(await topo(["-", "--json"], { stdin: Buffer.from(json) }))).toBe(json);
});

test("names the file and the cause, with no stack trace", async () => {
  const file = writeFile("m.txt", MATRIX.replace("NV2", "NV3"));
  expect(await topo([file])).toEqual({
    status: 1,
    stdout: "",
    stderr: expect.stringMatching(/^bunccl topo: \S+m.txt: This matrix is asymmetric.*\n$/),
  });
});

test("a name stays text, in a picture and on a terminal", async () => {
  const id = '<b>"&\x1b[2J\0';
  const nodes = [
    { id: "gpu0", kind: "gpu", name: "</svg><script>" },
    { id, kind: "cpu" },
  ];
  const file = writeFile(
    "t.json",
    JSON.stringify({ version: 1, nodes, links: [{ a: "gpu0", b: id, kind: "<i>", bandwidth: 1 }] }),
  );
  const svg = join(newFolder(), "t.svg");
  expect(expectSuccess(await topo([file, "--svg", svg]))).not.toContain("\x1b");
  const picture = JSON.stringify(Bun.XML.parse(readFileSync(svg, "utf8")));
  expect(picture).toContain("1 GPU (</svg><script>)");
  expect(picture).not.toMatch(/"(script|b|i)":/);
});

test("--svg replaces a picture, but never a topology", async () => {
  const svg = join(newFolder(), "t.svg");
  for (const source of ["dgx1-v100", "2xhgx-h100"]) expectSuccess(await topo([source, "--svg", svg]));
  // Each GPU stands in both panels.
  expect(readFileSync(svg, "utf8").match(/<circle/g)).toHaveLength(32);
  const file = writeFile("node.xml", XML);
  expectFailure(await topo(["--svg", file]), 1, "would overwrite");
  expect(readFileSync(file, "utf8")).toBe(XML);
  expect((await topo(["dgx1-v100", "--svg", join(newFolder(), "no/t.svg")])).stderr).toContain("Cannot write");
});
