// Open MPI spreads its TCP traffic over every interface that is up, even a bridge that leads to no other machine.
import { existsSync, readFileSync } from "node:fs";
import { hostname } from "node:os";
import { libmpi, mpiAbi } from "../../ffi/mpi";
import { note } from "../core/error";
import { WaitClock } from "../core/wait-clock";
import { isContainerBridge } from "../host/machine";
import { nap } from "../host/wait";
import type { MpiHandle } from "./handle";
import { Requests } from "./requests";

const ROUTES = "/proc/self/net/route";

/** Ranks leave MPI's start together, so their first messages should take far less. */
const FIRST_MESSAGE_MS = 5000;

/** Those that the environment does not rule out. The routes list a bridge that has no container, unlike node:os. */
function usableBridges(): string[] {
  const { OMPI_MCA_btl_tcp_if_include: include, OMPI_MCA_btl_tcp_if_exclude: exclude } = process.env;
  const [included, excluded = []] = [include?.split(","), exclude?.split(",")];
  if (mpiAbi() !== "openmpi" || excluded.some((entry) => /^(?!127\.).*\//.test(entry))) return [];
  const routed = new Set(existsSync(ROUTES) ? readFileSync(ROUTES, "utf8").match(/^\S+/gm) : []);
  return [...routed].filter(
    (name) => isContainerBridge(name) && (included?.includes(name) ?? !excluded.includes(name)),
  );
}

/** Why messages between machines may never arrive, and the cure, as sentences and a space. It is empty if nothing is suspect. */
export function bridgeHint(): string {
  const bridges = usableBridges();
  if (bridges.length === 0) return "";
  return (
    `Open MPI may be sending through ${bridges.join(" and ")} on ${hostname()}, which no other machine can reach. ` +
    "Give mpirun the interface that joins the machines, as in `--mca btl_tcp_if_include eth0`. "
  );
}

/** Every rank calls it. It blocks until messages have passed among them, and gives the hint if they are slow to. */
export function awaitFirstMessages({ comm }: MpiHandle): void {
  const barrier = new Requests();
  barrier.add("MPI_Ibarrier", libmpi.raw.MPI_Ibarrier(comm, barrier.next));
  for (const clock = new WaitClock(); !barrier.test() && clock.read() < FIRST_MESSAGE_MS; ) nap();
  const hint = !barrier.test() && bridgeHint();
  if (hint) note(`MPI has started, but no message has passed in ${FIRST_MESSAGE_MS / 1000} s. ${hint.trim()}`);
  while (!barrier.test()) nap();
}
