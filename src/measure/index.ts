// bunccl/measure: what `bunccl bench` does, for scripts.
export { composedSubject, groupSubject, hostSubject } from "./subjects";
export { type Case, type Effort, measure, type Pattern, type Row, type Subject, type Timing, warmUp } from "./sweep";
export { tableFooter, tableHeader, tableRow } from "./table";
