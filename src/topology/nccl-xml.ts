// The XML that NCCL and RCCL read from NCCL_TOPO_FILE and write to NCCL_TOPO_DUMP_FILE.
import { reasonOf, show, usageError } from "../core/error";
import { withNetwork } from "./cluster";
import {
  type Bundle,
  checkLanes,
  type Gpu,
  lanesIn,
  MAX_XGMI_LINKS,
  maxNvlinks,
  type Nic,
  normalBusId,
  nvlinkRate,
  type Plugged,
  pcieLink,
  topologyFrom,
  xgmiRate,
} from "./inventory";
import { checkGraphSize, type Topology } from "./topology";

type Element = Bun.XML.Node;

const MAX_PCIE_DEPTH = 16;
const CLASS = { gpu: /^0x(03|12)/, nic: /^0x02/, nvswitch: /^0x068000/, cpu: /^0x068001/ };

const REPEATED = "The file lists some links several times, such as once for each GPU behind a switch. They count once.";
const ADVICE = "Run a job with NCCL_TOPO_DUMP_FILE set and read that file, or run `bunccl topo` on the machine.";

/** An element, and the place of the PCI function that it is or is in. */
interface Found {
  readonly element: Element;
  readonly at: Plugged;
}

export function readNcclXml(text: string): Topology {
  const cpus = childrenOf(parseSystem(text), "cpu");
  // Where NVLink joins several machines, as on GB200, one dump has them all.
  const hosts = [...new Set(cpus.flatMap(({ attributes }) => attributes.host_hash?.toLowerCase() ?? []))];
  const machines = new Map(hosts.map((host, machine) => [host, machine]));
  const found: Found[] = [];
  const walk = (parent: Element, above: Omit<Plugged, "key">): void => {
    if (above.switches.length > MAX_PCIE_DEPTH)
      throw usageError(`<pci> elements may be nested ${MAX_PCIE_DEPTH} deep at most.`);
    for (const element of childrenOf(parent, "pci")) {
      const { busid, link_speed = "", link_width } = element.attributes;
      if (!busid) throw usageError("A <pci> element has no busid. Dump the file again with NCCL_TOPO_DUMP_FILE.");
      const port = { key: normalBusId(busid), link: pcieLink(Number.parseFloat(link_speed), Number(link_width)) };
      checkGraphSize(found.push({ element, at: { ...above, ...port } }), 0);
      walk(element, { ...above, switches: [...above.switches, port] });
    }
  };
  const nics = new Map<string, Nic>();
  for (const [i, cpu] of cpus.entries()) {
    const { numaid: numa = `#${i}`, host_hash = "" } = cpu.attributes;
    const machine = hosts.length > 1 ? (machines.get(host_hash.toLowerCase()) ?? 0) : undefined;
    walk(cpu, { numa, machine, switches: [] });
    // An interface with no PCI device stands under every CPU that is near a GPU.
    for (const nic of childrenOf(cpu, "nic")) {
      const details = nicDetails(nic);
      const at = { key: details.name ?? numa, numa, machine, switches: [] };
      nics.getOrInsert(addressOf(at), { ...at, details });
    }
  }
  for (const { element, at } of found) {
    const [nic] = childrenOf(element, "nic");
    if (nic) nics.set(addressOf(at), { ...at, details: nicDetails(nic) });
    else if (CLASS.nic.test(element.attributes.class ?? "")) nics.getOrInsert(addressOf(at), at);
  }

  const notes = new Set<string>();
  const listed = findGpus(found, notes);
  const addresses = new Set(listed.map(({ at }) => addressOf(at)));
  const gpus = numbersOf(listed, notes).map((number, i): Gpu => {
    const { element, at } = listed[i]!;
    const isGpu = (key: string): boolean => addresses.has(addressOf({ ...at, key }));
    return { ...at, number, bundles: bundlesOf(element, number, isGpu, notes) };
  });
  const topology = topologyFrom({ gpus, nics: [...nics.values()], notes: [...notes] });
  return hosts.length > 1 ? withNetwork(topology) : topology;
}

const addressOf = ({ machine, key }: Plugged): string => `${machine} ${key}`;

/** Each once. In a template, which NCCL fills in as it starts, <gpu> is bare or missing. */
function findGpus(found: readonly Found[], notes: Set<string>): Found[] {
  const isTemplate = !found.some(({ element }) => childrenOf(element, "gpu").some((gpu) => "dev" in gpu.attributes));
  const gpus = new Map<string, Found>();
  for (const { element, at } of found) {
    const [gpu] = childrenOf(element, "gpu");
    const hasClass = CLASS.gpu.test(element.attributes.class ?? "");
    if (gpu || (isTemplate && hasClass))
      gpus.getOrInsert(`${addressOf(at)} ${gpu?.attributes.dev}`, { element: gpu ?? element, at });
    else if (hasClass) notes.add("PCI functions of GPU class that have no <gpu> element are left out.");
  }
  if (gpus.size === 0)
    throw usageError(`There are no GPUs in this file. It may be a template that NCCL fills in as it starts. ${ADVICE}`);
  if (isTemplate) {
    const hasLinks = gpus.values().some(({ element }) => childrenOf(element, "nvlink", "xgmi").length > 0);
    const unknown = hasLinks ? "" : "its NVLinks are unknown, not absent, and ";
    notes.add(`This is a template, so ${unknown}its GPUs are numbered in the file's order. ${ADVICE}`);
  }
  return [...gpus.values()];
}

/** `dev` starts again on each machine, and in each container that sees some of a machine's GPUs. */
function numbersOf(gpus: readonly Found[], notes: Set<string>): number[] {
  const all = (name: string): number[] => gpus.map(({ element }) => wholeAttribute(element, name));
  const areDistinct = (numbers: readonly number[]): boolean => new Set(numbers).size === numbers.length;
  const have = (name: string): boolean => gpus.every(({ element }) => name in element.attributes);
  const given = gpus.flatMap(({ element }) => ("dev" in element.attributes ? wholeAttribute(element, "dev") : []));
  let next = Math.max(-1, ...given) + 1;
  if (given.length > 0 && !have("dev")) notes.add("GPUs that have no dev are numbered after the others.");
  const devs = gpus.map(({ element }) => ("dev" in element.attributes ? wholeAttribute(element, "dev") : next++));
  if (areDistinct(devs)) return devs;
  if (have("rank") && areDistinct(all("rank"))) {
    notes.add("GPUs are numbered by their ranks, because several have the same dev.");
    return all("rank");
  }
  notes.add("GPU numbers run on from one machine to the next.");
  return devs.map((dev, i) => (gpus[i]!.at.machine ?? 0) * next + dev);
}

function parseSystem(text: string): Element {
  // A pasted file comes with a prompt or a code fence around it, and a launcher's label is text unless it has a tag.
  const bare = text.replace(/<!--.*?(-->|$)|<std(out|err)>/gs, (comment) => comment.replace(/[^\n]/g, ""));
  const start = bare.search(/<system\b/);
  if (start < 0)
    throw usageError("This XML has no <system> element. NCCL_TOPO_DUMP_FILE writes one; a graph file has none.");
  const [first, ...others] = bare.slice(start).split("</system>").slice(0, -1);
  if (!first) throw usageError("This XML is cut off: </system> is missing. Copy the whole file.");
  const tagsOf = (dump: string): string => String(dump.slice(dump.search(/<system\b/)).match(/<[^<>]*>/g));
  const tags = tagsOf(first);
  if (others.some((other) => /<system\b/.test(other) && tagsOf(other) !== tags))
    throw usageError(`There are ${others.length + 1} <system> elements here, and they differ. Keep one.`);
  try {
    const blankLines = bare.slice(0, start).replace(/[^\n]/g, "");
    return Bun.XML.parse(`${blankLines}${first}</system>`, { compact: false });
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

function bundlesOf(gpu: Element, number: number, isGpu: (key: string) => boolean, notes: Set<string>): Bundle[] {
  const listed = new Map<string, Bundle>();
  for (const [i, element] of childrenOf(gpu, "nvlink", "xgmi", "c2c").entries()) {
    const kind = element.name as Bundle["kind"];
    const { target = "", tclass = "" } = element.attributes;
    const lanes = wholeAttribute(element, "count");
    const rate = kind === "c2c" ? wholeAttribute(element, "bw") / 1000 : laneRate(kind, gpu, notes);
    const toCpu = kind === "c2c" || CLASS.cpu.test(tclass);
    const far = normalBusId(target);
    const to = toCpu ? "cpu" : CLASS.nvswitch.test(tclass) ? "switch" : far;
    // An entry has all the links to its target, so another repeats it. So do those that name a GPU behind the switch.
    // But switches whose addresses are hidden cannot be told apart.
    const end = to !== "switch" ? far : isGpu(far) ? "peers" : /^(f{5}|$)/.test(far) ? i : far;
    const known = listed.get(`${kind} ${end}`);
    if (known) notes.add(REPEATED);
    if (lanes * rate > (known?.bandwidth ?? 0))
      listed.set(`${kind} ${end}`, { kind, to, lanes, bandwidth: lanes * rate });
  }
  // Links that are listed both by switch and by peer count by switch.
  const byPeer = listed.get("nvlink peers");
  if (byPeer && lanesIn([...listed.values()].filter(({ to }) => to === "switch")) >= 2 * byPeer.lanes) {
    listed.delete("nvlink peers");
    notes.add(REPEATED);
  }
  let { nvlink = [], xgmi = [], c2c = [] } = Object.groupBy(listed.values(), ({ kind }) => kind);
  const most = maxNvlinks(Number(gpu.attributes.sm) || Number.POSITIVE_INFINITY);
  // No two of these fit on one GPU, so all are the same links, through a switch.
  if (nvlink.length > 1 && nvlink.every(({ to, lanes }) => to !== "cpu" && lanes > most / 2)) {
    nvlink = [{ ...nvlink.reduce((a, b) => (b.lanes > a.lanes ? b : a)), to: "switch" }];
    notes.add(REPEATED);
  }
  checkLanes(number, nvlink, most, ADVICE);
  checkLanes(number, xgmi, MAX_XGMI_LINKS, "Partitions of a GPU share its links, so describe the whole GPUs.");
  return [...nvlink, ...xgmi, ...c2c];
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
  const listed = childrenOf(nic, "net").map(({ attributes }) => attributes);
  const nets = [...new Map(listed.map((net, i) => [`${net.name ?? i} ${net.port}`, net])).values()];
  const speeds = nets.map(({ speed }) => Math.max(0, Number(speed) || 0) / 8000);
  const physical = nets.every(({ port }) => Number(port) > 0);
  const bandwidth = speeds.reduce((total, speed) => (physical ? total + speed : Math.max(total, speed)), 0);
  return { ...(nets[0]?.name && { name: nets[0].name }), ...(bandwidth > 0 && { bandwidth }) };
}
