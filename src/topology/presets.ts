// Well-known machines, at their nominal link speeds.
import { type Bundle, type Gpu, type Nic, type Plugged, pcieLink, topologyFrom } from "./inventory";
import type { Topology } from "./topology";

interface Design {
  readonly gpu: string;
  readonly gpus: number;
  /** NVLink by default. */
  readonly kind?: "xgmi";
  /** GB/s of one such link, and the links from a GPU to each far end. */
  readonly rate: number;
  readonly lanes: (gpu: number) => Readonly<Record<string, number>>;
  /** GT/s of every PCIe link. */
  readonly pcie: number;
  readonly numaNodes: number;
  /** 0 where devices sit on the CPU itself. */
  readonly pcieSwitches: number;
  readonly nics: number;
  readonly nicBandwidth: number;
}

/** Row a, column b: the NVLinks between GPUs a and b, in nvidia-smi's numbering. */
const CUBE_MESH = ["01122000", "10210200", "12020010", "21200001", "20000112", "02001021", "00101202", "00012120"];

/** The same for four MI250X, each of which is two GPUs, as in Frontier and LUMI. */
const MI250_MESH = ["04100020", "40010100", "10042000", "01400001", "00200410", "01004001", "20001004", "00010140"];

const rowOf = (mesh: readonly string[]) => (gpu: number) =>
  Object.fromEntries(Array.from(mesh[gpu]!, (lanes, to) => [to, Number(lanes)]));

const EIGHT = { gpus: 8, rate: 25, numaNodes: 2, pcieSwitches: 4, nics: 8 };

const DESIGNS = {
  "dgx1-v100": {
    ...EIGHT,
    gpu: "V100",
    lanes: rowOf(CUBE_MESH),
    pcie: 8,
    nics: 4,
    nicBandwidth: 12.5,
  },
  "dgx-a100": { ...EIGHT, gpu: "A100", lanes: () => ({ switch: 12 }), pcie: 16, nicBandwidth: 25 },
  "hgx-h100": { ...EIGHT, gpu: "H100", lanes: () => ({ switch: 18 }), pcie: 32, pcieSwitches: 8, nicBandwidth: 50 },
  "hgx-b200": {
    ...EIGHT,
    gpu: "B200",
    rate: 50,
    lanes: () => ({ switch: 18 }),
    pcie: 32,
    pcieSwitches: 8,
    nicBandwidth: 50,
  },
  "a100-mesh": {
    gpu: "A100",
    gpus: 4,
    rate: 25,
    lanes: (gpu) => ({ 0: 4, 1: 4, 2: 4, 3: 4, [gpu]: 0 }),
    pcie: 16,
    numaNodes: 1,
    pcieSwitches: 0,
    nics: 4,
    nicBandwidth: 25,
  },
  mi250x: {
    gpu: "MI250X",
    gpus: 8,
    kind: "xgmi",
    rate: 50,
    lanes: rowOf(MI250_MESH),
    pcie: 16,
    numaNodes: 1,
    pcieSwitches: 0,
    nics: 4,
    nicBandwidth: 25,
  },
} satisfies Record<string, Design>;

export type Preset = keyof typeof DESIGNS;
/** The names of the machines that `loadTopology` knows without a file. Their link speeds are nominal. */
export const PRESETS = Object.keys(DESIGNS) as readonly Preset[];

export function preset(name: Preset): Topology {
  const design: Design = DESIGNS[name];
  const link = pcieLink(design.pcie, 16);
  const spread = (i: number, count: number): Plugged => {
    const place = (places: number): string => String(Math.floor((i * places) / count));
    const switches = design.pcieSwitches > 0 ? [{ key: place(design.pcieSwitches), link }] : [];
    return { key: String(i), link, numa: place(design.numaNodes), switches };
  };
  const gpus = Array.from({ length: design.gpus }, (_, number): Gpu => {
    const bundles = Object.entries(design.lanes(number))
      .filter(([, lanes]) => lanes > 0)
      .map(([to, lanes]): Bundle => ({ kind: design.kind ?? "nvlink", to, lanes, bandwidth: lanes * design.rate }));
    return { ...spread(number, design.gpus), number, details: { name: design.gpu }, bundles };
  });
  const nics = Array.from(
    { length: design.nics },
    (_, i): Nic => ({ ...spread(i, design.nics), details: { bandwidth: design.nicBandwidth } }),
  );
  // Every speed of a preset is nominal, so none is worth a note.
  return { ...topologyFrom({ gpus, nics, notes: [] }), notes: [] };
}
