#!/usr/bin/env bun
import { Command } from "commander";
import { version } from "../../package.json";
import { addBench } from "./bench";
import { addPlan } from "./plan";
import { addReport } from "./report";
import { addRun } from "./run";
import { addTopo } from "./topo";

const program = new Command("bunccl")
  .description("Collective communication for Bun")
  .version(version)
  .enablePositionalOptions()
  .showHelpAfterError("(add --help for usage)");
addRun(program);
addBench(program);
addTopo(program);
addPlan(program);
addReport(program);
await program.parseAsync();
