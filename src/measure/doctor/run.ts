// The body of `bunccl doctor`.

import { closeSync, writeFileSync } from "node:fs";
import type { Communicator } from "../../comm/rank/communicator";
import { init } from "../../comm/rank/init";
import { BuncclError, note, usageError } from "../../core/error";
import { checkCreatable, createNew } from "../../core/new-file";
import { cannotCarry, type TransportChoice } from "../../core/transports";
import { Device, vendor } from "../../cuda/internal";
import { machineName } from "../../host/machine";
import { readPlacement } from "../../job/bootstrap/placement";
import { loadTopology } from "../../topology/load";
import type { Topology } from "../../topology/topology";
import { checkRanksFlag, checkTopologyForJob, impliedMemory } from "../flags";
import type { RankRecord } from "../results/format";
import { headOf, modelScale, rankRecord, timestamp } from "../results/records";
import { Tally } from "../results/tally";
import { ResultsWriter } from "../results/writer";
import { ALONE, allGatherResults } from "../timing/subjects";
import { abridged, describeFindings, describeMatrix } from "./describe";
import { examineExpected, seenTopology } from "./expected";
import { type Finding, finding } from "./finding";
import { type Matrix, measureGpuMatrix, measureRankMatrix } from "./matrix";
import { examineSystem } from "./system";

export interface DoctorOptions {
  readonly on?: "host" | "gpu";
  readonly devices?: readonly number[];
  readonly ranks?: number;
  readonly transport: TransportChoice;
  readonly topology?: string;
  /** In seconds. */
  readonly timeout: number;
  readonly matrix: boolean;
  readonly save?: string;
  readonly output_file?: string;
  readonly json?: boolean;
  readonly strict?: boolean;
  readonly verbose?: boolean;
}

/** Refuses flags that would have no effect. */
export function checkDoctorFlags(options: DoctorOptions): void {
  const { ranks, devices, transport, topology } = options;
  const { launcher, size } = readPlacement();
  memoryInFlags(options);
  if (ranks) checkTopologyForJob(topology);
  if (devices && size > 1)
    throw usageError(
      `Under ${launcher}, ranks take their GPUs in turn. Use ${vendor.visibleDevicesVariable} in place of --devices.`,
    );
  if (transport !== "auto" && !ranks && size < 2)
    throw usageError("--transport is for messages between ranks. Add --ranks N, or use a launcher.");
}

function memoryInFlags({ on, devices, transport }: DoctorOptions): "host" | "gpu" | undefined {
  const named = `--transport ${transport}`;
  return impliedMemory(
    [on === "gpu" && "--on gpu", devices && "--devices", cannotCarry(transport, "host") && named],
    [on === "host" && "--on host", cannotCarry(transport, "gpu") && named],
  );
}

/** Runs alone, or as one rank of a job. Returns the exit status. `format` lays out JSON. */
export async function runDoctor(options: DoctorOptions, format: (data: object) => string): Promise<number> {
  const topology = options.topology === undefined ? undefined : await loadTopology(options.topology);
  using comm = readPlacement().launcher ? await init({ transport: options.transport }) : undefined;
  const speaks = (comm?.rank ?? 0) === 0;
  const say = (text: string): unknown => speaks && !options.json && console.log(text);
  if (comm) checkRanksFlag(options.ranks, comm.size);
  allGatherResults(comm ?? ALONE, () => {
    for (const path of [options.save, options.output_file]) if (speaks && path !== undefined) checkCreatable(path);
  });

  const system = comm && comm.size > 1 ? await examineJob(comm) : await examineSystem(options.devices);
  const hasGpu = system.some(({ topic, level }) => /^GPU \d/.test(topic) && level !== "failure");
  const on = memoryInFlags(options) ?? (hasGpu ? "gpu" : "host");
  const lacksGpus = on === "gpu" && !hasGpu;
  if (lacksGpus)
    system.push(finding("failure", "GPUs", "none of those asked for could be checked", "See what is missing below."));
  // On the host, as on a scale model, a topology only says which links the ranks' messages cross.
  const expects = topology && memoryInFlags(options) !== "host" && !modelScale();
  if (expects) system.push(...examineMachines(comm, topology, options.devices));
  const measures = options.matrix && !lacksGpus && !(expects && !hasGpu);
  if (measures && speaks && process.stderr.isTTY && (hasGpu || comm)) note("Measuring each pair.");
  const settings = { topology, deadline: 1000 * options.timeout };
  let matrix: Matrix | undefined;
  if (measures && comm && comm.size > 1) matrix = await measureRankMatrix(comm, on, settings);
  else if (measures && on === "gpu") matrix = await measureGpuMatrix(options.devices, settings);
  const nothing = finding(
    "note",
    "Pairs",
    "none was measured",
    "To measure between processes, use --ranks N or a launcher.",
  );
  const links = matrix ? [...matrix.findings, ...examineBridges(comm, matrix)] : measures ? [nothing] : [];
  const findings = [...system, ...links];

  const records = matrix ? recordsOf(comm, on, options.devices) : [];
  const gpus = records.flatMap(({ uuid }) => uuid ?? []);
  say(describeFindings(options.verbose ? findings : findings.map(abridged), hasGpu));
  if (matrix) say(`\n${describeMatrix(matrix)}`);
  if (new Set(gpus).size < Math.max(2, gpus.length) && on === "gpu" && matrix)
    say("Ranks share a GPU: these figures do not measure an interconnect.");
  if (matrix && modelScale()) say(`A scale model: every link is ${modelScale()} times slower than the topology's.`);
  if (speaks && options.json)
    console.log(format({ version: 1, findings, labels: matrix?.labels, pairs: matrix?.pairs }));

  // A rank that ends with a failure takes the job with it, so none does until all has been written.
  allGatherResults(comm ?? ALONE, () => speaks && writeFiles(options, matrix, records, on, format));
  return Number(findings.some(({ level }) => level === "failure" || (options.strict && level === "warning")));
}

/** Rank 0's findings, with whatever is wrong on another rank, or differs there. */
async function examineJob(comm: Communicator): Promise<Finding[]> {
  const ordinals = Device.count() > 0 ? [comm.localRank % Device.count()] : [];
  const all = comm.allGatherValues({ host: machineName(), findings: await examineSystem(ordinals) });
  const own = all[0]!.findings;
  const others = all.flatMap(({ host, findings }, rank) =>
    findings.flatMap((each) => {
      const first = own.find(({ topic }) => topic === each.topic);
      const text = `rank ${rank} on ${host}: ${each.text}`;
      if (/warning|failure/.test(each.level) && first?.level !== each.level)
        return { key: `${host} ${each.topic}`, found: { ...each, text } };
      const differs =
        ["bunccl", "Driver", `${vendor.name} runtime`, vendor.collectives, "MPI"].includes(each.topic) &&
        first?.text.split(" at ")[0] !== each.text.split(" at ")[0];
      const advice = "It differs from rank 0's. Give every machine the same version.";
      return differs ? { key: `${host} ${each.topic}`, found: finding("warning", each.topic, text, advice) } : [];
    }),
  );
  return [...own, ...Array.from(Map.groupBy(others, ({ key }) => key).values(), ([first]) => first!.found)];
}

/** Each machine of the job against its counterpart in the topology. */
function examineMachines(comm: Communicator | undefined, topology: Topology, ordinals?: readonly number[]): Finding[] {
  const own = { machine: comm?.machine ?? 0, host: machineName(), seen: seenTopology() };
  const machines = Map.groupBy(comm?.allGatherValues(own) ?? [own], ({ machine }) => machine);
  return [...machines].flatMap(([machine, ranks]) => {
    const views = ranks.flatMap(({ seen }) => seen ?? []);
    const where = machines.size > 1 ? `on ${ranks[0]!.host}: ` : "";
    return examineExpected(topology, views, machine, ordinals).map((each) => ({ ...each, text: where + each.text }));
  });
}

/** Only once a pair has failed, since Open MPI's own files may have ruled a bridge out. */
function examineBridges(comm: Communicator | undefined, { findings }: Matrix): Finding[] {
  if (!comm || !findings.some(({ level }) => level === "failure")) return [];
  const [cause, cure] =
    comm
      .allGatherValues(comm.context.job.networkHint())
      .find(Boolean)
      ?.trim()
      .split(/(?<=\.) /) ?? [];
  return cause ? [finding("failure", "MPI network", cause, cure!)] : [];
}

function recordsOf(comm: Communicator | undefined, on: string, ordinals: readonly number[] | undefined): RankRecord[] {
  if (comm && comm.size > 1) return comm.allGatherValues(rankRecord(comm.rank, 0, on === "gpu" ? comm.gpu : undefined));
  return Array.from(ordinals ?? Array(Device.count()).keys(), (ordinal, rank) => {
    try {
      using device = new Device(ordinal);
      return rankRecord(rank, 0, device);
    } catch {
      // The findings say why.
      return { ...rankRecord(rank, 0, undefined), device: ordinal, device_info: "cannot be opened" };
    }
  });
}

function writeFiles(
  { save, output_file }: DoctorOptions,
  matrix: Matrix | undefined,
  devices: readonly RankRecord[],
  memory: "host" | "gpu",
  format: (data: object) => string,
): void {
  if (save === undefined && output_file === undefined) return;
  if (!matrix) throw new BuncclError("unavailable", "There is nothing to save, since no pair was measured.");
  const { labels, pairs, topology } = matrix;
  if (save !== undefined) {
    const { fd, path } = createNew(save);
    writeFileSync(fd, `${format(topology)}\n`);
    closeSync(fd);
    note(`The measured topology is in ${path}.`);
  }
  if (output_file === undefined) return;
  const circumstances = { memory, ranks: labels.length, topology, matrix: { labels, pairs } };
  const head = headOf({ args: ["bunccl", ...process.argv.slice(2)], config: { devices }, circumstances });
  using writer = new ResultsWriter(output_file, "json", head, new Tally().foot(timestamp()));
  note(`The matrix is in ${writer.path}.`);
}
