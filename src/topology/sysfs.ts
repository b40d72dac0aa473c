// Where Linux says that devices are plugged in. Virtual machines and sandboxes leave out any part of it.
import { readdirSync, readFileSync, realpathSync } from "node:fs";
import { dirname, join } from "node:path";
import { attempt } from "../core/error";
import { type Nic, type Plugged, type Port, pcieLink } from "./inventory";

const PCI_FUNCTION = /\/([0-9a-f]{4,}:[0-9a-f]{2}:[0-9a-f]{2}\.[0-7])$/;

export const textAt = (...path: string[]): string => attempt(() => readFileSync(join(...path), "utf8").trim()) ?? "";
export const namesIn = (...path: string[]): string[] => attempt(() => readdirSync(join(...path)).sort()) ?? [];

/** Undefined if sysfs does not list the device. */
export function locate(sysfs: string, busId: string): Plugged | undefined {
  return pluggedAt(join(sysfs, "bus/pci/devices", busId));
}

function pluggedAt(link: string): Plugged | undefined {
  const folders: string[] = [];
  for (let at = attempt(() => realpathSync(link)) ?? "/"; at !== "/"; at = dirname(at)) {
    if (PCI_FUNCTION.test(at)) folders.unshift(at);
  }
  const device = folders.at(-1);
  if (!device) return undefined;
  // Below the root port, each switch shows as two bridges: its upstream port, then a downstream one.
  const switches = folders.slice(0, -1).filter((_, i) => i % 2 === 1);
  const numa = String(Math.max(0, Number(textAt(device, "numa_node")) || 0));
  return { ...portAt(device), numa, switches: switches.map(portAt) };
}

/** A link slows down while idle, so its speed is taken as the most that both of its ends can do. */
function portAt(folder: string): Port {
  const lesser = (file: string): number => {
    const [own = 0, above = 0] = [folder, dirname(folder)].map((at) => Number.parseFloat(textAt(at, file)));
    return above > 0 ? Math.min(own, above) : own;
  };
  return { key: PCI_FUNCTION.exec(folder)![1]!, link: pcieLink(lesser("max_link_speed"), lesser("max_link_width")) };
}

/** The PCI functions that have a network port up. One that has an RDMA name goes by that. */
export function findNics(sysfs: string): Nic[] {
  const nics = new Map<string, Nic>();
  const add = (folder: string, name: string, gigabits: number): void => {
    const plugged = pluggedAt(join(folder, name, "device"));
    if (plugged)
      nics.getOrInsert(plugged.key, {
        ...plugged,
        details: { name, ...(gigabits > 0 && { bandwidth: gigabits / 8 }) },
      });
  };
  const rdma = join(sysfs, "class/infiniband");
  for (const name of namesIn(rdma)) {
    const ports = namesIn(rdma, name, "ports").map((port) => join(rdma, name, "ports", port));
    const rates = ports
      .filter((port) => textAt(port, "state").includes("ACTIVE"))
      .map((port) => Number.parseFloat(textAt(port, "rate")));
    if (rates.length > 0)
      add(
        rdma,
        name,
        rates.reduce((a, b) => a + b),
      );
  }
  const net = join(sysfs, "class/net");
  for (const name of namesIn(net)) {
    if (textAt(net, name, "operstate") !== "down") add(net, name, Number(textAt(net, name, "speed")) / 1000);
  }
  return [...nics.values()];
}
