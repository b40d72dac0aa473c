#!/usr/bin/env bun
import { Command } from "commander";
import { version } from "../../package.json";
import "../measure/trace/on-import";

const COMMANDS: Record<string, () => Promise<(program: Command, names: string[]) => void>> = {
  run: async () => (await import("./run")).addRun,
  doctor: async () => (await import("./doctor")).addDoctor,
  check: async () => (await import("./check")).addCheck,
  bench: async () => (await import("./bench")).addBench,
  sweep: async () => (await import("./sweep")).addSweep,
  tune: async () => (await import("./tune")).addTune,
  topo: async () => (await import("./topo")).addTopo,
  plan: async () => (await import("./plan")).addPlan,
  report: async () => (await import("./report")).addReport,
};

const program = new Command("bunccl")
  .description("Collective communication for Bun")
  .version(version)
  .enablePositionalOptions()
  .showHelpAfterError("(add --help for usage)");
// Only the help, or a misspelt name, needs all of them loaded.
const names = Object.hasOwn(COMMANDS, process.argv[2] ?? "") ? [process.argv[2]!] : Object.keys(COMMANDS);
for (const add of await Promise.all(names.map((name) => COMMANDS[name]!()))) add(program, Object.keys(COMMANDS));
await program.parseAsync();
