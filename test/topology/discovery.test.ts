import { expect, setDefaultTimeout, test } from "bun:test";
import { mkdirSync, symlinkSync } from "node:fs";
import { basename, dirname, join } from "node:path";
import { Device } from "bunccl";
import { loadTopology } from "bunccl/plan";
import { nvmlStub } from "../support/double";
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
