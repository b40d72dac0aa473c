import { expect, setDefaultTimeout, test } from "bun:test";
import { mkdirSync, symlinkSync } from "node:fs";
import { basename, dirname, join } from "node:path";
import { Device } from "bunccl";
import { gpusOf, loadTopology } from "bunccl/plan";
import { idleInKfd } from "../../src/cuda/kfd";
import { hipEnvironment, nvmlStub } from "../support/double";
import { needs } from "../support/needs";
import { CLI, expectSuccess, newFolder, ROOT, run, writeFile } from "../support/processes";
import { linksOf } from "./fixtures";

setDefaultTimeout(120_000);

/** It looks twice, which shows that NVML is shut down again. */
async function discover(env, options) {
  const script = `import { discoverTopology } from "${ROOT}/src/cuda/discovery.ts";
    const look = () => discoverTopology(${JSON.stringify(options)});
    console.log(JSON.stringify(look() && look()));`;
  return JSON.parse(expectSuccess(await run([process.execPath, "-e", script], { env })));
}

/** GPUs 0 and 1 and an RDMA card share a switch in a narrow slot. The third GPU is on the other socket. */
function fakeSysfs() {
  const root = newFolder();
  const put = (folder, files) => {
    mkdirSync(join(root, folder), { recursive: true });
    for (const [name, text] of Object.entries(files)) writeFile(name, `${text}\n`, join(root, folder));
  };
  const link = (path, target) => {
    mkdirSync(join(root, dirname(path)), { recursive: true });
    symlinkSync(join(root, target), join(root, path));
  };
  const pci = (parent, bus, numa_node, max_link_width = 16) => {
    const folder = join(parent, `0000:${bus}.0`);
    put(folder, { numa_node, max_link_width, max_link_speed: "8.0 GT/s PCIe" });
    link(join("bus/pci/devices", basename(folder)), folder);
    return folder;
  };
  const upstream = pci(pci("devices/pci0000:00", "00:01", 0, 8), "10:00", 0);
  const [, , card] = ["1a", "1b", "1c"].map((bus, port) => pci(pci(upstream, `11:0${port}`, 0), `${bus}:00`, 0));
  pci(pci("devices/pci0000:80", "80:01", 1), "8c:00", 1);
  put("class/infiniband/mlx5_0/ports/1", { state: "4: ACTIVE", rate: "100 Gb/sec (4X EDR)" });
  link("class/infiniband/mlx5_0/device", card);
  put("class/net/ib0", { operstate: "up", speed: 100000 });
  link("class/net/ib0/device", card);
  put("class/net/eth1", { operstate: "down" });
  link("class/net/eth1/device", pci("devices/pci0000:80", "80:02", 1));
  put("class/net/lo", { operstate: "unknown" });
  return root;
}

needs("cc", "discovery, with a stand-in for NVML", () => {
  test.each([[[]], [["-DOLD_DRIVER"]]])("joins NVML, sysfs and CUDA's own order %j", async (flags) => {
    const devices = [
      { uuid: "GPU-8c", busId: "" },
      { uuid: "GPU-of-a-MIG-instance", busId: "0000:1a:00.0" },
    ];
    const topology = await discover(nvmlStub("mesh", ...flags), { sysfs: fakeSysfs(), devices });
    expect(linksOf(topology)).toEqual([
      "cpu0 cpu1 smp 1 20",
      "cpu0 pcie0 pcie 8 8",
      "cpu1 gpu2 pcie 16 16",
      "gpu0 gpu1 nvlink 2 50",
      "gpu0 pcie0 pcie 16 16",
      "gpu1 gpu2 nvlink 1 25",
      "gpu1 pcie0 pcie 16 16",
      "nic0 pcie0 pcie 16 16",
    ]);
    expect(topology.nodes.slice(0, 3).map(({ device }) => device)).toEqual([1, undefined, 0]);
    expect(topology.nodes.at(-1)).toEqual({
      id: "nic0",
      kind: "nic",
      name: "mlx5_0",
      bandwidth: 12.5,
      busId: "0000:1c:00.0",
    });
    expect(topology.notes.join()).toMatch(/GPU 3 is left out.*Insufficient Permissions.*cannot use GPU 1\./);
  });

  test.each([
    [[], false],
    [["-DOLD_DRIVER"], true],
  ])("describes a guest with no sysfs and hidden far ends %j", async (flags, guesses) => {
    const topology = await discover(nvmlStub("guest", ...flags), {
      sysfs: newFolder(),
      devices: [{ uuid: "GPU-1a", busId: "" }],
    });
    expect(linksOf(topology)).toEqual(["cpu0 gpu0 pcie 16 64", "gpu0 switch0 nvlink 18 450"]);
    expect(topology.nodes[0]).toEqual({
      id: "gpu0",
      kind: "gpu",
      name: "H100",
      uuid: "GPU-1a",
      device: 0,
      busId: "0000:1a:00.0",
    });
    expect(topology.notes.join()).toContain("sysfs does not list GPU 0");
    expect(topology.notes.join().includes("An NVSwitch is assumed")).toBe(guesses);
  });

  test("makes do with CUDA when NVML fails", async () => {
    const { BUNCCL_LIBNVML, ...env } = nvmlStub("broken");
    const options = { sysfs: fakeSysfs(), devices: [{ uuid: "GPU-8c", busId: "0000:8c:00.0" }] };
    const topology = await discover({ ...env, BUNCCL_LIBNVML: "", LD_LIBRARY_PATH: dirname(BUNCCL_LIBNVML) }, options);
    expect(linksOf(topology)).toContain("cpu0 gpu0 pcie 16 16");
    expect(topology.notes[0]).toMatch(/NVLinks are unknown.*Driver Not Loaded/);
  });

  test("serves `bunccl topo` and `bunccl plan`", async () => {
    expect(expectSuccess(await run([...CLI, "topo"], { env: nvmlStub("guest") }))).toContain("450 GB/s  switch0 ×18");
    expect(
      JSON.parse(expectSuccess(await run([...CLI, "plan", "broadcast", "--json"], { env: nvmlStub("mesh") }))).rate,
    ).toBe(25);
    const { status, stderr } = await run([...CLI, "topo"], { env: nvmlStub("broken") });
    expect([status, stderr]).toEqual([
      1,
      expect.stringMatching(/Driver Not Loaded.*name a topology file or a preset/s),
    ]);
  });
});

/** A CPU and the GPUs of a preset, as AMD's driver lists them. Every GPU has an entry for every other. */
function fakeKfd({ links }, { hidden, hasSpeeds = true, parts = 1 } = {}) {
  const root = newFolder();
  const put = (folder, name, fields) => {
    const at = join(root, "class/kfd/kfd", folder);
    const text = typeof fields === "object" ? Object.entries(fields).map((pair) => pair.join(" ")) : [fields];
    mkdirSync(at, { recursive: true });
    writeFile(name, `${text.join("\n")}\n`, at);
  };
  put("topology/nodes/0", "properties", { cpu_cores_count: 64, simd_count: 0 });
  for (let gpu = 0; gpu < 8; gpu++) {
    const [node, card] = [`topology/nodes/${gpu + 4}`, Math.floor(gpu / parts)];
    const identity = { location_id: ((16 + card) << 8) + (gpu % parts), domain: 0, unique_id: card + 1 };
    put(node, "properties", gpu === hidden ? {} : { simd_count: 440, gfx_target_version: 90010, ...identity });
    put(node, "gpu_id", 1000 + gpu);
    put(`${node}/io_links/8`, "properties", { type: 11, node_to: 0, weight: 15, max_bandwidth: 50000 });
    for (const peer of [...Array(8).keys()].filter((other) => other !== gpu)) {
      const link = links.find(({ a, b }) => [a, b].includes(`gpu${gpu}`) && [a, b].includes(`gpu${peer}`));
      const max_bandwidth = hasSpeeds && link ? 1000 * link.bandwidth : 0;
      put(`${node}/io_links/${peer}`, "properties", {
        type: 11,
        node_to: peer + 4,
        weight: link ? 15 : 30,
        max_bandwidth,
      });
    }
  }
  put("proc/1", "vram_1002", 4096);
  put("proc/1", "vram_1003", 0);
  return root;
}

needs("double", "discovery of AMD's GPUs", () => {
  const xgmi = (topology) => linksOf(topology).filter((link) => link.includes("xgmi"));
  const env = (settings) => hipEnvironment({ DOUBLE_GPUS: "8", ...settings });

  test("finds an MI250X machine's links, and HIP's number for each GPU", async () => {
    const machine = await loadTopology("mi250x");
    const topology = await discover(env({ HIP_VISIBLE_DEVICES: "6,1" }), { sysfs: fakeKfd(machine) });
    expect(xgmi(topology)).toEqual(xgmi(machine));
    expect(xgmi(topology).slice(0, 3)).toEqual(["gpu0 gpu1 xgmi 4 200", "gpu0 gpu2 xgmi 1 50", "gpu0 gpu6 xgmi 2 100"]);
    expect(topology.nodes[6]).toMatchObject({ name: "gfx90a", uuid: "GPU-0000000000000007", device: 0 });
    expect(topology.notes.join()).toMatch(/cannot use GPUs 0, 2-5, 7\. Check HIP_VISIBLE_DEVICES/);
  });

  test("leaves out a GPU that a container hides, and assumes speeds that the driver does not give", async () => {
    const sysfs = fakeKfd(await loadTopology("mi250x"), { hidden: 7, hasSpeeds: false });
    const topology = await discover(env(), { sysfs });
    expect(xgmi(topology).map((link) => link.split(" xgmi ")[1])).toEqual(Array(9).fill("1 50"));
    expect(topology.notes[0]).toMatch(/no xGMI speed/);
    expect(idleInKfd(sysfs).map(({ busId }) => busId.slice(5, 7))).toEqual(["10", "11", "13", "14", "15", "16"]);
  });

  test("tells apart the partitions of one GPU", () => {
    const uuids = idleInKfd(fakeKfd({ links: [] }, { parts: 8 })).map(({ uuid }) => uuid.slice(19));
    expect(uuids).toEqual(["1", "1.1", "1.3", "1.4", "1.5", "1.6", "1.7"]);
  });

  test("makes do with HIP where sysfs lists nothing", async () => {
    const sysfs = newFolder();
    const topology = await discover(env(), { sysfs });
    expect([gpusOf(topology).length, topology.notes[0]]).toEqual([8, expect.stringMatching(/xGMI links are unknown/)]);
    expect(idleInKfd(sysfs)).toEqual([]);
  });
});

needs("cuda", "discovery on this machine", () => {
  test("finds each CUDA device once, in JSON that reads back", async () => {
    const { nodes, links } = await loadTopology(
      writeFile("here.json", expectSuccess(await run([...CLI, "topo", "--json"]))),
    );
    for (let ordinal = 0; ordinal < Device.count(); ordinal++) {
      using gpu = new Device(ordinal);
      const matches = nodes.filter(({ device }) => device === ordinal);
      expect(matches).toHaveLength(1);
      expect(matches[0].uuid === gpu.uuid || matches[0].busId === gpu.pciBusId.toLowerCase()).toBe(true);
      expect(links.some(({ a }) => a === matches[0].id)).toBe(true);
    }
  });
});
