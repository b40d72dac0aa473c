// bunccl/measure: what `bunccl bench`, `doctor` and `report` do, for scripts.
export type { ComposedOptions, MemoryKind } from "./carriers/own";
export type { Finding, Level } from "./doctor/finding";
export { type Matrix, type MatrixOptions, measureGpuMatrix, measureRankMatrix } from "./doctor/matrix";
export { examineSystem } from "./doctor/system";
export type { CaseOp, CaseType } from "./elements";
export { type Effort, measure, objectionTo, type Row, type Timing, warmUp } from "./measure";
export { type Case, countFor, type Pattern } from "./patterns";
export * from "./report";
export type * from "./results/format";
export { recordOf, statisticsOf } from "./results/records";
export { saveResults } from "./results/save";
export {
  aggregatedSubject,
  communicatorSubject,
  groupSubject,
  mpiSubject,
  type NcclSubjectOptions,
  ncclSubject,
  type Subject,
} from "./subjects";
export { Table, type TableOptions } from "./table";
export * from "./trace";
