import { hostname } from "node:os";

/** This process's machine, as its job has found it to be. A host name can stand for several, or for part of one. */
export const machine: {
  /** The same for all of its ranks, and for no other rank of the job. */
  name?: string;
  /** Whether a rank on another machine has this process's host name. */
  hasNamesake?: boolean;
} = {};

/** By the names that Docker, Podman, libvirt, LXC and Kubernetes give them. No other machine can reach one. */
export const isContainerBridge = (name: string): boolean =>
  /^(docker|br-[\da-f]{12}$|virbr|podman|lx[cd]br|cni)/.test(name);

/** What reports call this machine. */
export const machineName = (): string => machine.name ?? hostname();
