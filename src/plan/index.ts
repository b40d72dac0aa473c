// bunccl/plan: topologies, schedules, and the planner, verifier and simulator. None of it needs a GPU, and
// importing it loads no solver.
export { cluster } from "../topology/cluster";
export { describeTopology } from "../topology/describe";
export { loadTopology, parseTopology } from "../topology/load";
export { drawTopology } from "../topology/picture";
export { PRESETS } from "../topology/presets";
export { gpusOf, type Link, type Topology, type TopologyNode } from "../topology/topology";
export { Draft, Span } from "./compose/draft";
export { type ComposedPlan, type ComposedPlanOptions, planComposed } from "./compose/plan";
export { describeComposed, describePlan } from "./describe";
export { type Group, type PlanTree, scheduleTrees } from "./lower";
export { drawPlan } from "./picture";
export { type Plan, Planner, type PlanOptions, type RingRate } from "./planner";
export { formatSchedule, loadSchedule, parseSchedule } from "./schedule/file";
export type {
  BufferPlace,
  Collective,
  Copy,
  Goal,
  Phase,
  Place,
  Reduce,
  Schedule,
  ScheduleBuffer,
  Slot,
  SlotPlace,
  Step,
  Transfer,
} from "./schedule/format";
export { type CallSize, Pieces, scratchBytes } from "./schedule/pieces";
export { verify } from "./schedule/verify";
export { type LinkLoad, type SimulateOptions, type Simulation, simulate } from "./time/simulate";
export { type CostModel, DEFAULT_MODEL } from "./time/traffic";
