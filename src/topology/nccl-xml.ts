// The XML that NCCL and RCCL read from NCCL_TOPO_FILE and write to NCCL_TOPO_DUMP_FILE.
import { reasonOf, show, usageError } from "../core/error";
import {
  type Bundle,
  type Gpu,
  type Nic,
  normalBusId,
  nvlinkRate,
  type Plugged,
  type Port,
  pcieLink,
  topologyFrom,
  xgmiRate,
} from "./inventory";
import { checkGraphSize, type Topology } from "./topology";

type Element = Bun.XML.Node;

const MAX_PCIE_DEPTH = 16;
const CLASS = { gpu: /^0x(03|12)/, nic: /^0x02/, nvswitch: /^0x068000/, cpu: /^0x068001/ };

export function readNcclXml(text: string): Topology {
  const system = parseSystem(text);
  const found: { element: Element; at: Plugged }[] = [];
  const walk = (parent: Element, numa: string, switches: readonly Port[]): void => {
    if (switches.length > MAX_PCIE_DEPTH)
      throw usageError(`<pci> elements may be nested ${MAX_PCIE_DEPTH} deep at most.`);
    for (const element of childrenOf(parent, "pci")) {
      const { busid, link_speed = "", link_width } = element.attributes;
      if (!busid) throw usageError("A <pci> element has no busid. Dump the file again with NCCL_TOPO_DUMP_FILE.");
      const port = { key: normalBusId(busid), link: pcieLink(Number.parseFloat(link_speed), Number(link_width)) };
      checkGraphSize(found.push({ element, at: { ...port, numa, switches } }), 0);
      walk(element, numa, [...switches, port]);
    }
  };
  const nics = new Map<string, Nic>();
  for (const [i, cpu] of childrenOf(system, "cpu").entries()) {
    const numa = cpu.attributes.numaid ?? `#${i}`;
    walk(cpu, numa, []);
    // An interface with no PCI device stands under every CPU that is near a GPU.
    for (const nic of childrenOf(cpu, "nic")) {
      const details = nicDetails(nic);
      const key = details.name ?? numa;
      nics.getOrInsert(key, { key, numa, switches: [], details });
    }
  }

  const notes = new Set<string>();
  const gpus: Gpu[] = [];
  const isTemplate = !found.some(({ element }) => childrenOf(element, "gpu").length > 0);
  for (const { element, at } of found) {
    const [gpu] = childrenOf(element, "gpu");
    const [nic] = childrenOf(element, "nic");
    const kind = element.attributes.class ?? "";
    if (gpu) gpus.push({ ...at, number: wholeAttribute(gpu, "dev"), bundles: bundlesOf(gpu, notes) });
    else if (isTemplate && CLASS.gpu.test(kind)) gpus.push({ ...at, number: gpus.length, bundles: [] });
    else if (CLASS.gpu.test(kind)) notes.add("PCI functions of GPU class that have no <gpu> element are left out.");
    if (nic || CLASS.nic.test(kind)) nics.set(at.key, { ...at, details: nic && nicDetails(nic) });
  }
  const advice = "Run a job with NCCL_TOPO_DUMP_FILE set and read that file, or run `bunccl topo` on the machine.";
  if (gpus.length === 0) {
    throw usageError(`There are no GPUs in this file. It may be a template that NCCL fills in as it starts. ${advice}`);
  }
  if (isTemplate) {
    notes.add(
      "This is a template with no <gpu> elements, so its NVLinks are unknown, not absent, and its GPUs are numbered " +
        `in the file's order. ${advice}`,
    );
  }
  return topologyFrom({ gpus, nics: [...nics.values()], notes: [...notes] });
}

function parseSystem(text: string): Element {
  // A pasted file comes with a prompt or a code fence around it.
  const bare = text.replace(/<!--.*?(-->|$)/gs, (comment) => comment.replace(/[^\n]/g, ""));
  const [start, end] = [bare.search(/<system\b/), bare.lastIndexOf("</system>")];
  if (start < 0)
    throw usageError("This XML has no <system> element. NCCL_TOPO_DUMP_FILE writes one; a graph file has none.");
  if (end < 0) throw usageError("This XML is cut off: </system> is missing. Copy the whole file.");
  try {
    const blankLines = bare.slice(0, start).replace(/[^\n]/g, "");
    return Bun.XML.parse(`${blankLines}${bare.slice(start, end)}</system>`, { compact: false });
  } catch (error) {
    throw usageError(`This XML is malformed (${reasonOf(error)}). Copy the file again, unchanged.`);
  }
}

function childrenOf({ children }: Element, ...names: string[]): Element[] {
  return children.filter(
    (child): child is Element => typeof child === "object" && "name" in child && names.includes(child.name),
  );
}

function wholeAttribute({ name, attributes }: Element, attribute: string): number {
  const text = attributes[attribute];
  if (/^\s*\d{1,9}\s*$/.test(text ?? "")) return Number(text);
  throw usageError(`The ${attribute} of a <${name}> element must be a whole number, but got ${show(text)}.`);
}

function bundlesOf(gpu: Element, notes: Set<string>): Bundle[] {
  return childrenOf(gpu, "nvlink", "xgmi", "c2c").flatMap((element): Bundle[] => {
    const kind = element.name as Bundle["kind"];
    const { target = "", tclass = "" } = element.attributes;
    const lanes = wholeAttribute(element, "count");
    const rate = kind === "c2c" ? wholeAttribute(element, "bw") / 1000 : laneRate(kind, gpu, notes);
    const toCpu = kind === "c2c" || CLASS.cpu.test(tclass);
    const to = toCpu ? "cpu" : CLASS.nvswitch.test(tclass) ? "switch" : normalBusId(target);
    return lanes * rate > 0 ? [{ kind, to, lanes, bandwidth: lanes * rate }] : [];
  });
}

function laneRate(kind: "nvlink" | "xgmi", gpu: Element, notes: Set<string>): number {
  const { sm = "", gcn = "" } = gpu.attributes;
  const rate = kind === "xgmi" ? xgmiRate(gcn) : nvlinkRate(Number(sm) || 80);
  notes.add(
    `The file gives no ${kind === "xgmi" ? "xGMI" : "NVLink"} speed: ${rate} GB/s a link is assumed from the GPU's generation.`,
  );
  return rate;
}

/** A card's ports add up, but the virtual interfaces that NCCL gathers under one <nic> share whatever is below. */
function nicDetails(nic: Element): NonNullable<Nic["details"]> {
  const nets = childrenOf(nic, "net").map(({ attributes }) => attributes);
  const speeds = nets.map(({ speed }) => Math.max(0, Number(speed) || 0) / 8000);
  const physical = nets.every(({ port }) => Number(port) > 0);
  const bandwidth = speeds.reduce((total, speed) => (physical ? total + speed : Math.max(total, speed)), 0);
  return { ...(nets[0]?.name && { name: nets[0].name }), ...(bandwidth > 0 && { bandwidth }) };
}
