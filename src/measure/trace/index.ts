// Timelines of calls, schedule steps and GPU work, for Perfetto.
export type { TraceOptions } from "./options";
export type { SavedTrace } from "./timeline";
export { type SpanDetails, startTrace, Trace } from "./trace";
