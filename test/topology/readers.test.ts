import { describe, expect, test } from "bun:test";
import { readFileSync } from "node:fs";
import { join } from "node:path";
import { cluster, gpusOf, loadTopology, PRESETS, parseTopology } from "bunccl/plan";
import { needs } from "../support/needs";
import { newFolder, writeFile } from "../support/processes";
import { dumpOf, linksOf, MATRIX, matrixOf, ROCM, ROCM_SPEEDS, XML } from "./fixtures";

const refuses = (text, message) => expect(parseTopology(text)).rejects.toThrow(message);
const eachLine = (change) => (text) => text.split("\n").map(change).join("\n");

const SAVED = {
  CRLF: (text) => text.replaceAll("\n", "\r\n"),
  "a byte-order mark": (text) => `\ufeff${text}`,
  "a launcher's labels": eachLine((line, i) => `[pod/a-0] 03:04:${10 + i} [1,0]<stdout>:${line}`),
  "a second copy": (text) => `${text}\n${text}`,
  "no last newline": (text) => text.trimEnd(),
  "blank lines": (text) => `\n${text.replaceAll("\n", "\n\n")}`,
  "text around it": (text) =>
    `GPU0 to GPU3 is slow <here>:\n$ run it\n\`\`\`\n${text}\`\`\`\nIs GPU0 NV2 wrong? Thanks\n`,
};

const STATUSES = matrixOf(4, (a, b) => (a + b === 3 ? "CNS" : "OK"));

const PASTED = {
  ...SAVED,
  CR: (text) => text.replaceAll("\n", "\r"),
  "ANSI codes": eachLine((line, i) =>
    i === 0 ? `\t\x1b[4m${line.slice(1)}\x1b[0m` : line.replaceAll("SYS", "\x1b[1;31mSYS\x1b[m"),
  ),
  "ANSI codes without their escape": eachLine((line, i) => (i === 0 ? `\t[4m${line.slice(1)}[0m` : line)),
  "spaces for tabs": (text) => text.replaceAll("\t", "    "),
  "no-break spaces": (text) => text.replace(/[\t ]/g, "\u00a0"),
  "empty cells": (text) => text.replaceAll("\t", "\t\t"),
  "a quoted mail": eachLine((line) => `> ${line}`),
  "a log's prefix": eachLine((line) => `2031-01-02T10:00:00Z [node-7] ${line}`),
  "a Markdown table": eachLine((line, i) => `| ${line.replaceAll("\t", " | ")} |${i === 0 ? "\n|---|---|" : ""}`),
  "colours without their escape": (text) => text.replaceAll("SYS", "[1;32mSYS[m"),
  "a tracker's braces": (text) => `{code}\n${text}{code}`,
  "a log's JSON above it": (text) => `{"job": 7, "nodes": 2}\n${text}`,
  "tags in the text": (text) => `<system info>\nThe dump has no <pci> for it.\n${text}`,
  "talk about its cells": (text) => `X is self, but GPU0 NV2 is odd\n${text}Why GPU0 SYS?\nOr GPU9 PIX PHB\nNIC0: slow`,
  "peer statuses around it": (text) => `${STATUSES}\n${text}\n${STATUSES}`,
  "lost tabs": (text) => text.replace("NIC0\tNIC1\t", "NIC0NIC1").replace("NV12\tPXB", "NV12PXB"),
};

describe("a matrix", () => {
  test("gives its NVLinks, and the PCIe tree behind its distances", async () => {
    const topology = await parseTopology(MATRIX);
    expect(linksOf(topology, "nvlink")).toEqual([
      "gpu0 gpu1 nvlink 2 50",
      "gpu0 gpu2 nvlink 1 25",
      "gpu1 gpu3 nvlink 12 300",
    ]);
    expect(linksOf(topology, "pcie").map((link) => link.replace(" pcie 16 32", ""))).toEqual([
      "cpu0 pcie0",
      "cpu1 gpu2",
      "cpu1 gpu3",
      "cpu1 nic1",
      "gpu0 pcie1",
      "gpu1 pcie0",
      "nic0 pcie1",
      "pcie0 pcie1",
    ]);
    expect(topology.nodes.filter(({ kind }) => kind === "nic").map(({ name }) => name)).toEqual(["mlx5_4", "mlx5_7"]);
    expect(topology.notes.join()).toMatch(/25 GB\/s a link is assumed.*32 GB\/s \(4.0 x16\) is assumed/);
  });

  test.each(Object.entries(PASTED))("is the same with %s", async (_, change) => {
    expect(await parseTopology(change(MATRIX))).toEqual(await parseTopology(MATRIX));
  });

  test("shows a switch only when direct links are impossible", async () => {
    const fast = async (count, cell) => linksOf(await parseTopology(matrixOf(count, cell)), "nvlink");
    expect(await fast(4, () => "NV4")).toHaveLength(6);
    expect(await fast(2, () => "NV18")).toEqual(["gpu0 gpu1 nvlink 18 450"]);
    expect(await fast(3, () => "NV12")).toEqual([0, 1, 2].map((gpu) => `gpu${gpu} switch0 nvlink 12 300`));
    expect(await fast(4, (a, b) => (a === 2 || b === 2 ? "NV16" : "NV18"))).toContain("gpu2 switch0 nvlink 16 400");
    expect(await fast(6, (a, b) => (a < 3 === b < 3 ? "NV18" : "SYS"))).toContain("gpu3 switch1 nvlink 18 450");
  });

  test("cut off anywhere in its GPUs' rows is refused", async () => {
    for (let end = MATRIX.indexOf("\n"); end < MATRIX.lastIndexOf("NODE\t8-15") + 4; end++)
      await refuses(MATRIX.slice(0, end), "cut off");
  });

  test("without its NICs' rows is read, with a note", async () => {
    const topology = await parseTopology(MATRIX.slice(0, MATRIX.indexOf("\nNIC0")));
    expect(topology.links).toEqual((await parseTopology(MATRIX)).links);
    expect(topology.notes[0]).toContain("NIC0, NIC1 have no rows");
  });

  test("cut off in its last affinity is read, with a note", async () => {
    const text = "GPU0 GPU1 CPU Affinity\nGPU0 X NV2 0-15,32-47\nGPU1 NV2 X 0-15,32-47";
    for (let lost = 0; lost <= "0-15,32-47".length; lost++) {
      const { notes } = await parseTopology(text.slice(0, text.length - lost));
      expect(notes.join().includes("cut off in GPU1's CPU affinity")).toBe(lost > 0);
    }
  });

  test.each([
    [STATUSES, "or is another table"],
    [MATRIX.slice(MATRIX.indexOf("\n")), "the line of column names above line 2 is missing"],
    [MATRIX.replace("NV2", "NV3"), "asymmetric: GPU0 to GPU1 is NV3 on line 2, but the way back is NV2 on line 3"],
    [MATRIX.replace("NV1\tSYS\tPIX", "NV1\tFOO\tPIX"), 'Line 2 has "FOO"'],
    [MATRIX.replace("\tGPU3\t", "\tGPU1\t"), "names a column twice"],
    [MATRIX + MATRIX.replaceAll("NV2", "NV4"), "two matrices here: lines 2 and 19 give different rows for GPU0"],
    [`${matrixOf(2, () => "PHB")}\n${MATRIX}`, "There are two matrices here"],
    [matrixOf(2, () => "NV54"), "GPU 0 is listed with 54 links, but such a GPU has 18 at most"],
    [matrixOf(3, (a, b) => (a * b ? "SYS" : "NV12")), "GPU 0 is listed with 24 links"],
    [matrixOf(2, () => "X"), "X belongs under GPU0 alone"],
    [matrixOf(513, () => "SYS"), "may have 512 columns"],
    ["Dear all,\nit hangs.", "This is not a topology"],
    [" \n", "It is empty"],
  ])("that is damaged says how: %#", refuses);
});

describe("rocm-smi's tables", () => {
  test("give the direct xGMI links, and the NUMA nodes", async () => {
    const topology = await parseTopology(ROCM);
    expect(linksOf(topology, "xgmi")).toEqual(["gpu0 gpu1 xgmi 1 50", "gpu1 gpu2 xgmi 1 50"]);
    expect(linksOf(topology, "pcie").map((link) => link.slice(0, 9))).toEqual([
      "cpu0 gpu0",
      "cpu0 gpu1",
      "cpu0 gpu2",
      "cpu1 gpu3",
    ]);
    expect(topology.notes.join()).toContain("one link of 50 GB/s is assumed");
  });

  test("give the links' speeds where they have them, also from amd-smi", async () => {
    const amd = (ROCM + ROCM_SPEEDS).replace(/GPU(\d)/g, "0000:C$1:00.0").replaceAll("between two GPUs", "TABLE:");
    for (const text of [ROCM + ROCM_SPEEDS, ROCM.slice(ROCM.indexOf("Link")) + ROCM_SPEEDS, amd])
      expect(linksOf(await parseTopology(text), "xgmi")).toEqual(["gpu0 gpu1 xgmi 4 200", "gpu1 gpu2 xgmi 1 50"]);
  });

  test.each(Object.entries(SAVED))("are the same with %s", async (_, change) => {
    expect(await parseTopology(change(ROCM))).toEqual(await parseTopology(ROCM));
  });

  test("that are cut off before the last link type are refused", async () => {
    for (let end = ROCM.indexOf("Hops"); end <= ROCM.lastIndexOf("PCIE 0") + 5; end++)
      await refuses(ROCM.slice(0, end), "Paste the whole output");
  });

  test.each([
    [ROCM.replace("0 XGMI XGMI", "0 PCIE XGMI"), "asymmetric between GPU0"],
    [ROCM + ROCM.replaceAll("XGMI", "PCIE"), "There are two matrices here"],
    [
      matrixOf(16, () => "XGMI")
        .replaceAll("X\t", "0\t")
        .replace(/X$/, "0"),
      "15 links, but such a GPU has 8 at most",
    ],
  ])("that are damaged say how: %#", refuses);
});

describe("NCCL's XML", () => {
  const nvlinks = (count, targets, tclass = "0x068000") =>
    targets.map((bus) => `<nvlink target="0000:0${bus}:00.0" count="${count}" tclass="${tclass}"/>`).join("");

  test.each([
    ["once for each peer", nvlinks(18, [1, 2, 3]), 18],
    ["once for each peer, with most of them down", nvlinks(4, [1, 2]), 4],
    ["for peers that the job does not use", nvlinks(18, [7, 8]), 18],
    ["as if they led to each peer", nvlinks(18, [1, 2], "0x030200"), 18],
    ["by switch and by peer", nvlinks(6, [7, 8, 9]) + nvlinks(18, [1]), 18],
    ["twice for each switch", nvlinks(4, [7, 8, 7, 8]), 8],
  ])("counts the links to a switch once, if they are listed %s", async (_, links, lanes) => {
    const topology = await parseTopology(dumpOf([['dev="0" sm="100"', links], ['dev="1"'], ['dev="2"']]));
    expect(linksOf(topology, "nvlink")).toEqual([`gpu0 switch0 nvlink ${lanes} ${50 * lanes}`]);
    expect(topology.notes.join()).toContain("They count once");
  });

  test("counts a repeated link, port or GPU once", async () => {
    for (const element of [/<nvlink target="0[^>]*>/g, /<net [^>]*>/g, /<cpu.*<\/cpu>/gs])
      expect(await parseTopology(XML.replace(element, "$&$&"))).toMatchObject({
        ...(await parseTopology(XML)),
        notes: expect.anything(),
      });
  });

  test("may span machines, which share the switch and the network but no bus", async () => {
    const tray = [0, 1].map((dev) => [`dev="${dev}" sm="100"`, nvlinks(16, [9]) + nvlinks(2, [1 - dev], "0x030200")]);
    const topology = await parseTopology(dumpOf(tray, tray).replaceAll("</cpu>", '<nic><net name="eth0"/></nic>$&'));
    expect(topology.nodes.map(({ id, machine = "" }) => `${id}@${machine}`).join(" ")).toBe(
      "gpu0@0 gpu1@0 gpu2@1 gpu3@1 switch0@ cpu0@0 cpu1@1 nic0@0 nic1@1 network@",
    );
    expect(linksOf(topology, "nvlink").filter((link) => !link.includes("switch0 nvlink 16 800"))).toEqual([
      "gpu0 gpu1 nvlink 2 100",
      "gpu2 gpu3 nvlink 2 100",
    ]);
    expect([linksOf(topology, "smp"), linksOf(topology, "net").length]).toEqual([[], 2]);
  });

  test("numbers GPUs by rank if they share a dev, and in order in a template", async () => {
    expect(gpusOf(await parseTopology(dumpOf([['dev="0" rank="5"'], ['dev="0" rank="2"']])))).toEqual([2, 5]);
    const template = await parseTopology(dumpOf(Array(2).fill(["", '<c2c bw="40000" count="5"/>'])));
    expect(linksOf(template)).toEqual(["cpu0 gpu0 c2c 5 200", "cpu0 gpu1 c2c 5 200"]);
    expect(template.notes.join()).toContain("This is a template");
  });

  test("gives each link, with all NVSwitches as one", async () => {
    const topology = await parseTopology(XML);
    expect(linksOf(topology)).toEqual([
      "cpu0 cpu1 smp 1 20",
      "cpu0 pcie0 pcie 16 16",
      "cpu1 gpu5 pcie 16 32",
      "gpu0 gpu1 nvlink 4 100",
      "gpu0 pcie0 pcie 8 16",
      "gpu1 pcie0 pcie 16 32",
      "gpu1 switch0 nvlink 5 125",
      "gpu5 switch0 nvlink 6 300",
      "nic0 pcie0 pcie 16 32",
    ]);
    expect(topology.nodes).toContainEqual({
      id: "nic0",
      kind: "nic",
      name: "mlx5_0",
      bandwidth: 25,
      busId: "0000:1c:00.0",
    });
    expect(topology.notes.join()).toContain("No PCIe speed is given for gpu5");
  });

  test.each([
    ...Object.entries(SAVED),
    ["a matrix in a comment", (text) => `<!--\n${MATRIX}-->\n${text}`],
    ["a comment", (text) => `<?xml version="1.0"?>\n<!-- not <system> -->\n${text}`],
  ])("is the same with %s", async (_, change) => {
    expect(await parseTopology(change(XML))).toEqual(await parseTopology(XML));
  });

  test.each([
    [XML.replace(/<gpu.*?<\/gpu>/gs, ""), "NVLinks are unknown, not absent", []],
    [
      XML.replace('"0000:1b:00.0" count', '"0000:1a:00.0" count').replace(
        '"0000:1a:00.0" count="4" tclass="0x030200"/></gpu>',
        '"0000:77:00.0" count="4"/></gpu>',
      ),
      /Self-links on GPU 1.*from GPU 0 to GPUs that are not listed/,
      [],
    ],
    [
      XML.replace('count="4"', 'count="3"'),
      "GPU 0 reports 4 links to GPU 1, which reports 3",
      ["gpu0 gpu1 nvlink 3 75"],
    ],
  ])("says what it cannot know: %#", async (text, note, direct) => {
    const topology = await parseTopology(text);
    expect(topology.notes.join()).toMatch(note);
    expect([gpusOf(topology).length, linksOf(topology, "nvlink").filter((link) => !link.includes("switch"))]).toEqual([
      3,
      direct,
    ]);
  });

  test.each([
    [XML.slice(0, 700), "cut off"],
    [XML.replace("</gpu>", ""), "malformed"],
    [XML + XML.replace('dev="5"', 'dev="6"'), "There are 2 <system> elements here, and they differ"],
    [XML.replace('count="3"', 'count="7"'), "GPU 1 is listed with 13 links, but such a GPU has 12 at most"],
    [XML.replace('dev="5"', 'dev="1"'), "Two GPUs have the number 1"],
    [XML.replace('count="6"', 'count="six"'), 'count of a <nvlink> element must be a whole number, but got "six"'],
    ['<system version="1"><cpu><pci busid="0000:01:00.0"/></cpu></system>', "no GPUs in this file"],
    ['<graphs version="1"></graphs>', "no <system> element"],
    [`<system><cpu>${'<pci busid="a">'.repeat(99)}${"</pci>".repeat(99)}</cpu></system>`, "nested 16 deep at most"],
  ])("that is damaged says how: %#", refuses);
});

describe("our JSON", () => {
  const nodes = [0, 1].map((gpu) => ({ id: `gpu${gpu}`, kind: "gpu" }));
  const link = { a: "gpu0", b: "gpu1", kind: "nvlink", lanes: 2, bandwidth: 45.5 };

  test.each([...PRESETS, "3xa100-mesh"])("holds all of %s", async (name) => {
    const topology = await loadTopology(name);
    expect(await loadTopology(writeFile("t.json", `\ufeff${JSON.stringify(topology, null, 1)}\r\n`))).toEqual(topology);
  });

  test("with more NVLinks than a GPU has is read, with a note", async () => {
    const { notes } = await loadTopology({ version: 1, nodes, links: [{ ...link, lanes: 54 }] });
    expect(notes.join()).toContain("More than a GPU's 18 NVLinks are listed for GPUs 0, 1");
  });

  test("may be edited by hand, and a strange kind of link is pointed out", async () => {
    const text = (kind) =>
      `\`\`\`json\n// mine\n{ "version": 1, "nodes": ${JSON.stringify(nodes)}, "links": [${JSON.stringify({ ...link, kind })},] }\n\`\`\``;
    expect(await parseTopology(text(" NVLink"))).toEqual({ version: 1, nodes, links: [link] });
    expect((await parseTopology(text("nvlnik"))).notes).toEqual([
      'Links of kind "nvlnik" count as neither NVLink nor xGMI.',
    ]);
  });

  test.each([
    [{ version: 2, nodes: 0 }, "has version 2, and this bunccl reads version 1. Upgrade"],
    [{ version: undefined }, 'must have "version": 1'],
    [{ links: [{ ...link, b: "gpu2" }] }, 'names "gpu2", which is not a node'],
    [{ links: [{ ...link, b: "gpu0" }] }, "to itself"],
    [{ links: [link, { ...link, a: "gpu1", b: "gpu0" }] }, "two links between"],
    [{ links: [{ ...link, bandwidth: 0 }] }, "links[0].bandwidth must be a number of GB/s"],
    [{ nodes: [...nodes, nodes[0]] }, 'Two nodes are called "gpu0"'],
    [{ nodes: [{ id: "left", kind: "gpu" }] }, '"left" cannot be the id of a gpu'],
    [{ nodes: [], links: [] }, "no GPUs"],
  ])("is checked: %j", (change, message) =>
    refuses(JSON.stringify({ version: 1, nodes, links: [link], ...change }), message),
  );
});

describe("a source", () => {
  test("may be several machines, joined by their NICs", async () => {
    const topology = await loadTopology(`2x${writeFile("node.xml", XML)}`);
    expect(gpusOf(topology)).toEqual([0, 1, 5, 6, 7, 11]);
    expect(linksOf(topology, "net")).toEqual(["m0.nic0 network net 1 25", "m1.nic0 network net 1 25"]);
    expect(() => cluster(topology, 2)).toThrow("a cluster already");
    await expect(
      loadTopology(
        `2x${writeFile(
          "m.txt",
          matrixOf(2, () => "NV1"),
        )}`,
      ),
    ).rejects.toThrow("no NIC");
  });

  test.each([
    ["dgx2", "neither a file nor a preset. The presets are dgx1-v100"],
    ["0xdgx-a100", "1 machine or more"],
    ["99999999xdgx-a100", "may have 16384 nodes"],
    ["/dev/zero", "over the limit of 16 MiB"],
  ])("%s is refused", (source, message) => expect(loadTopology(source)).rejects.toThrow(message));

  test("that is a folder is refused", () => expect(loadTopology(newFolder())).rejects.toThrow("cannot be read"));
});

needs("samples", "the files in BUNCCL_SAMPLES", () => {
  test("read as expected.json says", async () => {
    const folder = process.env.BUNCCL_SAMPLES;
    const samples = Object.entries(JSON.parse(readFileSync(join(folder, "expected.json"), "utf8")));
    expect(samples.length).toBeGreaterThan(0);
    for (const [file, { gpus, nvlinks, switch: switched, switchLinksPerGpu }] of samples) {
      const reading = loadTopology(join(folder, file));
      if (gpus === 0) {
        await expect(reading).rejects.toThrow("no GPUs");
        continue;
      }
      const topology = await reading;
      const fast = topology.links.filter(({ kind }) => kind === "nvlink" || kind === "xgmi");
      const { direct = [], toSwitch = [] } = Object.groupBy(fast, ({ b }) =>
        b.startsWith("gpu") ? "direct" : "toSwitch",
      );
      const pairs = direct
        .map(({ a, b, lanes }) => [Number(a.slice(3)), Number(b.slice(3)), lanes])
        .sort((p, q) => p[0] - q[0] || p[1] - q[1]);
      expect([file, gpusOf(topology).length, pairs, toSwitch.map(({ lanes }) => lanes)]).toEqual([
        file,
        gpus,
        nvlinks,
        switched ? Array(gpus).fill(switchLinksPerGpu) : [],
      ]);
    }
  });
});
