// bunccl/measure: what `bunccl bench`, `doctor` and `report` do, for scripts.
export type { ComposedOptions, MemoryKind } from "./backends/own";
export type { Finding, Level } from "./doctor/finding";
export { type Matrix, type MatrixOptions, measureGpuMatrix, measureRankMatrix } from "./doctor/matrix";
export { examineSystem } from "./doctor/system";
export * from "./report";
export type * from "./results/format";
export { recordOf, statisticsOf } from "./results/records";
export { saveResults } from "./results/save";
export { Table, type TableOptions } from "./table";
export type { CaseOp, CaseType } from "./timing/elements";
export { type Effort, measure, objectionTo, type Row, type Timing, warmUp } from "./timing/measure";
export { type Case, countFor, type Pattern } from "./timing/patterns";
export {
  aggregatedSubject,
  communicatorSubject,
  groupSubject,
  mpiSubject,
  type NcclSubjectOptions,
  ncclSubject,
  type Subject,
} from "./timing/subjects";
export * from "./trace";
