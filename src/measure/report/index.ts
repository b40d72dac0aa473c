// What `bunccl report` does, for scripts. Importing it loads no package.
export { type LoadOptions, loadResults } from "../results/load";
export type { LoadedRank, LoadedRow, LoadedRun, LoadedTiming } from "../results/loaded";
export { type Change, type CompareOptions, type Comparison, compareResults } from "./compare";
export { describeComparison } from "./describe";
export { drawCharts, type Picture } from "./files";
export { type ReportOptions, renderReport } from "./page";
