// Patterns over bunccl's own calls: a Communicator, a DeviceGroup, or a composed program.

import type { CompileOptions } from "../../comm/composed/composition";
import type { DeviceGroup } from "../../comm/group/device-group";
import type { Communicator } from "../../comm/rank/communicator";
import type { Explanation } from "../../comm/select/explain";
import type { AnyBuffer } from "../../comm/types";
import type { OpName } from "../../core/operator";
import { infoOf } from "../../core/transports";
import type { DeviceArray } from "../../cuda/internal";
import { STANDARD_SHAPES, type StandardCollective, type StandardOptions } from "../../plan/compose/standard";
import { showCount } from "../../topology/describe";
import { showGpus } from "../../topology/topology";
import { storageOf } from "../timing/elements";
import { type Case, PATTERNS, sizeOf } from "../timing/patterns";
import { type BenchBackend, inTurn, type Message, type RankData } from "./backend";

/** Where a rank's buffers live. `"shared"` is host memory from `comm.alloc`. */
export type MemoryKind = "host" | "shared" | "gpu";

/** What a Communicator and a DeviceGroup have in common. `B` is a buffer, or one for each member. */
type Collectives<B> = Record<"allReduce" | "reduce" | "broadcast", (x: B, options: never) => void> &
  Record<"allGather" | "gather" | "reduceScatter" | "scatter" | "allToAll", (x: B, out: B, options: never) => void>;

const isCollective = ({ pattern }: Case): boolean => pattern in STANDARD_SHAPES || pattern === "alltoallv";

function collectiveCall<B>(on: Collectives<B>, testCase: Case, x: B, out: B, more: object): () => void {
  const { pattern, op, root } = testCase as Case & { pattern: StandardCollective | "alltoallv" };
  const { reduces, rooted, inBlocks } = PATTERNS[pattern];
  const options = { ...more, ...(reduces && { op }), ...(rooted && { root }), ...(!inBlocks && { out }) } as never;
  if (pattern === "all_reduce") return () => on.allReduce(x, options);
  if (pattern === "reduce") return () => on.reduce(x, options);
  if (pattern === "broadcast") return () => on.broadcast(x, options);
  if (pattern === "all_gather") return () => on.allGather(x, out, options);
  if (pattern === "gather") return () => on.gather(x, out, options);
  if (pattern === "reduce_scatter") return () => on.reduceScatter(x, out, options);
  if (pattern === "scatter") return () => on.scatter(x, out, options);
  pattern satisfies "alltoall" | "alltoallv";
  return () => on.allToAll(x, out, options);
}

const countsOf = ({ rounds }: RankData, sending: boolean): number[] =>
  rounds[0]!.flatMap(({ sends, buffer }) => (sends === sending ? buffer.length : []));

export const NOT_AGGREGATED = "Only multi_pingpong has an aggregated form.";

export function commonObjection(testCase: Case, transport: string, inGraph: boolean): string | undefined {
  const { pattern, op } = testCase;
  if (PATTERNS[pattern].reduces && op === "mulsum") return "Only NCCL has mulsum. Use --transport nccl.";
  const canCapture = (transport === "auto" || infoOf(transport)?.onStream) && pattern in STANDARD_SHAPES;
  return inGraph && !canCapture ? "A graph holds only even collectives over ipc, and anything over nccl." : undefined;
}

type Chooser = Pick<DeviceGroup, "explain" | "size">;

function choiceFor(on: Chooser, testCase: Case, more: object): Explanation | undefined {
  const { pattern, root = 0 } = testCase;
  const bytes = sizeOf(testCase, on.size);
  return pattern in STANDARD_SHAPES && bytes > 0
    ? on.explain(pattern as StandardCollective, { bytes, root, ...more })
    : undefined;
}

function describeChoice(on: Chooser, testCase: Case, more: object, name: string): string {
  if (!isCollective(testCase)) return `messages over ${name}`;
  const { trees = [], helpers = [], transport = name } = choiceFor(on, testCase, more) ?? {};
  const through = helpers.length > 0 ? ` through ${showGpus(helpers)}` : "";
  return `${trees.length > 0 ? showCount(trees.length, "tree") : "direct"}${through} over ${transport}`;
}

/** With `near`, a communicator of this rank's machine, it is the leader-aggregated form. */
export function communicatorBackend(comm: Communicator, memory: MemoryKind, near?: Communicator): BenchBackend {
  const { control, settings } = comm.context;
  const on = memory === "gpu" ? "gpu" : "host";
  const roundCall = (messages: readonly Message[], options: object): (() => void) => {
    const via = messages[0]!.isNear ? near! : comm;
    const calls = messages.map(({ peer, sends, buffer, isNear }) => {
      const other = isNear ? control.members.localRankOf(peer) : peer;
      return sends ? (): void => via.send(buffer, other, options) : (): void => via.recv(buffer, other, options);
    });
    const all = inTurn(calls);
    return calls.length === 1 ? all : () => via.group(all);
  };
  return {
    transport: near ? "aggregated" : settings.transport,
    size: comm.size,
    machines: control.members.machines,
    aggregates: near !== undefined,
    ranks: [comm.rank],
    devices: memory === "gpu" ? [comm.gpu] : [],
    objection(testCase, inGraph) {
      if (near && testCase.pattern !== "multi_pingpong") return NOT_AGGREGATED;
      return commonObjection(testCase, on === "gpu" ? (comm.transports.gpu ?? "auto") : "host", inGraph);
    },
    algorithm(testCase) {
      const name = comm.transports[on] ?? settings.transport;
      return near
        ? `leaders over ${name}, the rest over ${near.transports[on]}`
        : describeChoice(comm, testCase, { on }, name);
    },
    reason: (testCase) => choiceFor(comm, testCase, { on })?.reason ?? "",
    bind(testCase, [data]) {
      const options = { dtype: storageOf(testCase.dtype) };
      if (!isCollective(testCase))
        return inTurn(data!.rounds.flatMap((messages) => (messages.length > 0 ? roundCall(messages, options) : [])));
      const counts = testCase.pattern === "alltoallv" && {
        sendCounts: countsOf(data!, true),
        recvCounts: countsOf(data!, false),
      };
      return collectiveCall<AnyBuffer>(comm, testCase, data!.input, data!.output, { ...options, ...counts });
    },
    ...(memory === "shared" && { allocate: (_, dtype, length) => comm.alloc(dtype, length) }),
    capture: (work) => comm.gpu.capture(work),
  };
}

/** How `communicatorSubject` composes and compiles each case. With `{}`, everything is chosen for it. */
export interface ComposedOptions extends CompileOptions, Pick<StandardOptions, "form"> {}

/** The standard compositions, compiled for each case. */
export function composedBackend(
  comm: Communicator,
  memory: MemoryKind,
  { form, ...shape }: ComposedOptions,
): BenchBackend {
  const plain = communicatorBackend(comm, memory);
  const chosen = new Map<number, string>();
  return {
    ...plain,
    objection(testCase, inGraph) {
      if (inGraph) return "A composed program cannot be part of a graph.";
      if (testCase.pattern in STANDARD_SHAPES) return plain.objection(testCase, false);
      return `These can be composed: ${Object.keys(STANDARD_SHAPES).join(", ")}.`;
    },
    algorithm: ({ count }) => chosen.get(count) ?? "composed",
    reason: () =>
      Object.entries({ ...shape, form })
        .map(([name, value]) => `${name}: ${value ?? "auto"}`)
        .join(" "),
    needsSeparateBuffers: ({ pattern }) => PATTERNS[pattern].inBlocks === true,
    bind({ pattern, dtype, count, op, root }, [data], owned) {
      const draft = comm
        .compose()
        .add(pattern as StandardCollective, data!.input, data!.output, { op: op as OpName, root, form });
      const program = owned.use(draft.compileNow({ ...shape, dtype: storageOf(dtype) }));
      const { hierarchy, transports, stripes, ring, pipeline } = program.shape;
      chosen.set(
        count,
        `composed ${hierarchy.join("x")} over ${transports.join()}, stripes ${stripes}, ring ${ring}, pipeline ${pipeline}`,
      );
      return () => program.run();
    },
  };
}

/** `name` is what the caller asked for. */
export function groupBackend(gpus: DeviceGroup, name: string): BenchBackend {
  const ranks = [...gpus.devices.keys()];
  return {
    transport: name,
    size: gpus.size,
    machines: [ranks],
    ranks,
    devices: gpus.devices,
    objection: (testCase, inGraph) => commonObjection(testCase, gpus.transport, inGraph),
    algorithm: (testCase) =>
      isCollective(testCase) ? describeChoice(gpus, testCase, {}, gpus.transport) : "peer copies",
    reason: (testCase) => choiceFor(gpus, testCase, {})?.reason ?? "",
    bind(testCase, rankData) {
      const [xs, outs] = (["input", "output"] as const).map((which) =>
        rankData.map((data) => data[which] as DeviceArray),
      );
      const counts =
        testCase.pattern === "alltoallv" ? { sendCounts: rankData.map((data) => countsOf(data, true)) } : {};
      if (isCollective(testCase)) return collectiveCall<readonly DeviceArray[]>(gpus, testCase, xs!, outs!, counts);
      return inTurn(
        rankData[0]!.rounds.map((_, round) => {
          const messages = rankData.flatMap(({ rounds }) => rounds[round]!);
          const all = (): void => {
            for (const { peer, sends, buffer } of messages) gpus[sends ? "send" : "recv"](buffer as DeviceArray, peer);
          };
          return () => gpus.group(all);
        }),
      );
    },
    capture: (work) => gpus.capture(work),
  };
}
