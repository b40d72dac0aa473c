// Made-up machines, in the forms that users bring.

/** Four GPUs and two NICs on two sockets. */
export const MATRIX = `\tGPU0\tGPU1\tGPU2\tGPU3\tNIC0\tNIC1\tCPU Affinity\tNUMA Affinity\tGPU NUMA ID
GPU0\t X \tNV2\tNV1\tSYS\tPIX\tSYS\t0-7,16-23\t0\t\tN/A
GPU1\tNV2\t X \tSYS\tNV12\tPXB\tSYS\t0-7,16-23\t0\t\tN/A
GPU2\tNV1\tSYS\t X \tNODE\tSYS\tPHB\t8-15,24-31\t1\t\tN/A
GPU3\tSYS\tNV12\tNODE\t X \tSYS\tNODE\t8-15,24-31\t1\t\tN/A
NIC0\tPIX\tPXB\tSYS\tSYS\t X \tSYS
NIC1\tSYS\tSYS\tPHB\tNODE\tSYS\t X

Legend:

  X    = Self
  NV#  = Some NVLinks

NIC Legend:

  NIC0: mlx5_4
  NIC1: mlx5_7
`;

export function matrixOf(count, cell) {
  const gpus = [...Array(count).keys()];
  const rows = gpus.map((a) => [`GPU${a}`, ...gpus.map((b) => (a === b ? "X" : cell(a, b)))]);
  return [["", ...gpus.map((gpu) => `GPU${gpu}`)], ...rows].map((row) => row.join("\t")).join("\n");
}

/** GPUs 0 and 1 share a PCIe switch with a NIC. GPU 5 is on the other socket, with no speed given. */
export const XML = `<system version="1">
  <cpu numaid="0">
    <pci busid="0000:10:00.0" class="0x060400" link_speed="8 GT/s" link_width="16">
      <pci busid="0000:1A:00.0" class="0x030200" link_speed="16.0 GT/s PCIe" link_width="16">
        <gpu dev="1" sm="80">
          <nvlink target="0000:1b:00.0" count="4" tclass="0x030200"/>
          <nvlink target="0000:e1:00.0" count="2" tclass="0x068000"/>
          <nvlink target="0000:e2:00.0" count="3" tclass="0x068000"/>
        </gpu>
      </pci>
      <pci busid="0000:1b:00.0" class="0x030200" link_speed="16.0 GT/s PCIe" link_width="8">
        <gpu dev="0" sm="80"><nvlink target="0000:1a:00.0" count="4" tclass="0x030200"/></gpu>
      </pci>
      <pci busid="0000:1c:00.0" class="0x020700" link_speed="16.0 GT/s PCIe" link_width="16">
        <nic><net name="mlx5_0" port="1" speed="200000"/></nic>
      </pci>
    </pci>
  </cpu>
  <cpu numaid="1">
    <pci busid="0000:90:00.0" class="0x030200" link_speed="" link_width="0">
      <gpu dev="5" sm="100"><nvlink target="fffffff:ffff:ff" count="6" tclass="0x068000"/></gpu>
    </pci>
  </cpu>
</system>
`;

/** A dump. Each machine is a list of GPUs, and each of those is the attributes and the content of its <gpu>. */
export function dumpOf(...machines) {
  const pci = ([attributes, links = ""], i) => `<pci busid="0000:0${i}:00.0"><gpu ${attributes}>${links}</gpu></pci>`;
  const cpus = machines.map((gpus, host) => `<cpu host_hash="0x${host}" numaid="0">${gpus.map(pci).join("\n")}</cpu>`);
  return `<system version="1">${cpus.join("\n")}</system>`;
}

const rocmTable = (title, ...rows) =>
  `==== ${title} ====\n     GPU0 GPU1 GPU2 GPU3\n${rows.map((row, gpu) => `GPU${gpu}  ${row}\n`).join("")}`;

/** GPUs 0, 1 and 2 are a chain of xGMI links, and GPU 3 is on the other socket. */
export const ROCM = [
  rocmTable("Weight between two GPUs", "0 15 30 72", "15 0 15 72", "30 15 0 72", "72 72 72 0"),
  rocmTable("Hops between two GPUs", "0 1 1 3", "1 0 1 3", "1 1 0 3", "3 3 3 0"),
  rocmTable(
    "Link Type between two GPUs",
    "0 XGMI XGMI PCIE",
    "XGMI 0 XGMI PCIE",
    "XGMI XGMI 0 PCIE",
    "PCIE PCIE PCIE 0",
  ),
  "==== Numa Nodes ====",
  ...[0, 0, 0, 1].map((node, gpu) => `GPU[${gpu}]\t\t: (Topology) Numa Node: ${node}`),
  "",
].join("\n");

export const ROCM_SPEEDS = rocmTable(
  "Bandwidth",
  "N/A 50000-200000 0-0 0-0",
  "50000-200000 N/A 50000-50000 0-0",
  "0-0 50000-50000 N/A 0-0",
  "0-0 0-0 0-0 N/A",
);

/** Links as sorted text, such as `gpu0 gpu1 nvlink 2 50`. */
export const linksOf = ({ links }, kind) =>
  links
    .filter((link) => !kind || link.kind === kind)
    .map(({ a, b, kind, lanes, bandwidth }) => [...[a, b].sort(), kind, lanes, bandwidth].join(" "))
    .sort();
