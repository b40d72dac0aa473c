import "./measure/trace/on-import";

export type { CompileOptions, Composition } from "./comm/composed/composition";
export type { Measurement, MeasureOptions, Statistics } from "./comm/composed/measure";
export type { Program, ProgramShape, RankMemory } from "./comm/composed/program";
export {
  type AsyncGroupCalls,
  DeviceGroup,
  type DeviceGroupOptions,
  type GroupAllToAllOptions,
  type GroupBufferOptions,
  type GroupStreamOption,
} from "./comm/group/device-group";
export type { GroupGraph } from "./comm/group/graph";
export type { Tag } from "./comm/messages/codec";
export type { Message } from "./comm/messages/unclaimed";
export type { AsyncCalls } from "./comm/rank/async";
export { Communicator } from "./comm/rank/communicator";
export type { Helper } from "./comm/rank/helper";
export { type InitOptions, init, type SpawnOptions, spawn } from "./comm/rank/init";
export type { SubsetOptions } from "./comm/rank/subset";
export type { ExplainedCall, ExplainOptions, Explanation } from "./comm/select/explain";
export type { Algorithm } from "./comm/select/policy";
export type { LinkTraffic } from "./comm/select/traffic";
export type { SparseAllReduce, SparseCallOptions, SparseOptions } from "./comm/sparse/sparse";
export type {
  AllGatherOptions,
  AllReduceOptions,
  AllToAllOptions,
  AnyBuffer,
  AsyncRecvValueOptions,
  BroadcastOptions,
  CallOptions,
  GatherOptions,
  RecvValueOptions,
  ReduceOptions,
  ReduceScatterOptions,
  SendValueOptions,
  TimeoutOption,
  Tree,
} from "./comm/types";
export type { Counts } from "./core/bind";
export { defineOperator } from "./core/define-operator";
export {
  type ArrayOf,
  type DType,
  fromBfloat16,
  fromFloat8e4m3,
  fromFloat8e5m2,
  type TypedArray,
  toBfloat16,
  toFloat8e4m3,
  toFloat8e5m2,
} from "./core/element";
export { BuncclError, type ErrorCode, type NativeFailure } from "./core/error";
export type { Op, Operator, OperatorDefinition, OpName } from "./core/operator";
export { DeviceArray } from "./cuda/array";
export { Device } from "./cuda/device";
export type { Stream } from "./cuda/stream";
export type { RankSet } from "./plan/compose/draft";
