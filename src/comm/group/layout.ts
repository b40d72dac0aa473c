// Which GPUs a DeviceGroup opens, and what it may plan on them. Nothing here makes a context on a GPU.
import { BuncclError, note, usageError } from "../../core/error";
import { canAccess, checkOrdinal, Device, onDemand, uuidOf, vendor } from "../../cuda/internal";
import { MAX_RANKS } from "../../cuda/kernels/peers";
import { Network } from "../../plan/network";
import { Planner } from "../../plan/planner";
import { evenTopology } from "../../topology/even";
import { checkDescribed, gpuNumber, gpusOf, isFast, showGpus, type Topology } from "../../topology/topology";
import { PlanCatalog } from "../select/plan-catalog";
import { assignRoles, type PathOptions } from "../select/roles";

export interface GroupPathOptions extends PathOptions {
  /** GPUs that relay for the members. `"idle"` is those on which NVML shows no other process, and `"rest"` is all others. */
  readonly helpers?: readonly number[] | "idle" | "rest";
  /** A preset, a file or an object, as for `bunccl plan`. With helpers, the default is this machine's. */
  readonly topology?: string | Topology;
  /** The numbers are GPUs of `topology`, and all of them live on GPU 0. It implies `planned`. */
  readonly rehearse?: boolean;
}

export interface GroupLayout {
  /** The GPUs' ordinals. */
  readonly members: readonly number[];
  readonly helpers: readonly number[];
  /** Undefined if nothing is to be planned. */
  readonly catalog: PlanCatalog | undefined;
  /** Whether plans run without being timed. */
  readonly insists: boolean;
}

export async function layOutGroup(members: readonly number[], options: GroupPathOptions): Promise<GroupLayout> {
  const layout = await (options.rehearse ? rehearsal : onRealGpus)(members, options);
  const ranks = layout.members.length + layout.helpers.length;
  if (options.algorithm === "direct" || members.length < 2) return { ...layout, helpers: [], catalog: undefined };
  if (ranks > MAX_RANKS)
    throw usageError(`One process runs plans on up to ${MAX_RANKS} members and helpers, not ${ranks}.`);
  const { lack } = layout.catalog!.plansFor("broadcast", 0);
  if (lack && (layout.insists || (layout.helpers.length > 0 && typeof options.helpers !== "string"))) throw lack;
  if (lack && layout.helpers.length > 0) note(`The helpers are left idle. ${lack.message}`);
  return layout;
}

/** What the groups that are split from one plan with: its `algorithm` and `topology`, but no helper or path. */
export async function layOutParts(
  members: readonly number[],
  { algorithm, topology, rehearse, paths }: GroupPathOptions,
  whole: GroupLayout,
): Promise<((ranks: readonly number[]) => GroupLayout) | undefined> {
  if (!whole.catalog || !(algorithm === "planned" || topology !== undefined)) return undefined;
  const { catalog, insists } =
    paths === undefined || rehearse ? whole : await onRealGpus(members, { algorithm, topology });
  const { members: numbers, planner, reaches } = catalog!.options;
  return (ranks) => ({
    members: ranks.map((rank) => whole.members[rank]!),
    helpers: [],
    catalog: new PlanCatalog({ members: ranks.map((rank) => numbers[rank]!), helpers: [], planner, reaches }),
    insists,
  });
}

async function rehearsal(members: readonly number[], options: GroupPathOptions): Promise<GroupLayout> {
  if (options.topology === undefined) throw usageError('rehearse needs a topology, such as "dgx1-v100".');
  if (options.algorithm === "direct")
    throw usageError('rehearse runs plans, so it cannot go with algorithm: "direct".');
  const planner = await Planner.open(options.topology);
  const gpus = gpusOf(planner.topology);
  const named = typeof options.helpers === "string" ? gpus.filter((gpu) => !members.includes(gpu)) : options.helpers;
  const { helpers, picked } = assignRoles(members, named, options, "GPU");
  checkDescribed(gpus, [...members, ...helpers]);
  const catalog = new PlanCatalog({ members, helpers, planner, picked });
  return { members: members.map(() => 0), helpers: helpers.map(() => 0), catalog, insists: true };
}

async function onRealGpus(members: readonly number[], options: GroupPathOptions): Promise<GroupLayout> {
  const { helpers: wanted, paths, topology: source } = options;
  const insists = options.algorithm === "planned" || paths !== undefined;
  for (const ordinal of members) checkOrdinal(ordinal);
  if (new Set(members).size < members.length) {
    if (wanted?.length || paths || options.shares || source)
      throw usageError(
        "A GPU that repeats cannot go with helpers, paths or a topology. To run a plan on one GPU, use rehearse.",
      );
    const ranks = [...members.keys()];
    const catalog = new PlanCatalog({
      members: ranks,
      helpers: [],
      planner: await Planner.open(evenTopology([ranks])),
    });
    return { members, helpers: [], catalog, insists };
  }

  const others = (ordinals: number[]): number[] => ordinals.filter((ordinal) => !members.includes(ordinal));
  const named =
    typeof wanted !== "string"
      ? wanted
      : others(wanted === "idle" ? onDemand.discovery().idleOrdinals() : [...Array(Device.count()).keys()]);
  const roles = assignRoles(members, named, options, "GPU");
  for (const ordinal of roles.helpers) checkOrdinal(ordinal, " to be a helper");
  const connects = (a: number, b: number): boolean => canAccess(a, b) && canAccess(b, a);
  if (roles.picked)
    return {
      members,
      helpers: roles.helpers,
      insists,
      catalog: new PlanCatalog({ members, ...roles, reaches: connects }),
    };

  const planner = await Planner.open(source ?? onDemand.discovery().discoverTopology());
  const { topology } = planner;
  const numberOf = (ordinal: number): number => {
    const node = topology.nodes.find(({ uuid, device }) => (source ? uuid === uuidOf(ordinal) : device === ordinal));
    return node ? gpuNumber(node.id) : ordinal;
  };
  const isChosen = typeof wanted === "string";
  const described = roles.helpers.filter((ordinal) => !isChosen || gpusOf(topology).includes(numberOf(ordinal)));
  const involved = [...members, ...described];
  checkDescribed(gpusOf(topology), involved.map(numberOf));

  const network = new Network(topology, involved.map(numberOf), [], isFast);
  const helpers = described.filter((helper) => {
    const cut = involved.filter((other) => !connects(helper, other));
    const linked = cut.filter((other) => network.directRoute(involved.indexOf(helper), involved.indexOf(other)));
    if (linked.length === 0 && cut.length < involved.length - 1) return true;
    if (isChosen) return false;
    throw new BuncclError(
      "unavailable",
      `The helper GPU ${helper} has no peer access to ${showGpus(linked.length > 0 ? linked : cut)}. ` +
        `${vendor.advice.peerAccess}, and name another helper.`,
    );
  });
  if (isChosen && helpers.length === 0)
    note(`No other GPU is ${wanted === "idle" ? "idle and " : ""}in reach, so the group has no helpers.`);
  const ordinals = new Map(involved.map((ordinal) => [numberOf(ordinal), ordinal]));
  const catalog = new PlanCatalog({
    members: members.map(numberOf),
    helpers: helpers.map(numberOf),
    planner,
    reaches: (a, b) => connects(ordinals.get(a)!, ordinals.get(b)!),
  });
  return { members, helpers, catalog, insists };
}
