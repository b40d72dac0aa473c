#!/usr/bin/env bun
import { Command } from "commander";
import { version } from "../../package.json";
import { addBench } from "./bench";
import { addCheck } from "./check";
import { addDoctor } from "./doctor";
import { addPlan } from "./plan";
import { addReport } from "./report";
import { addRun } from "./run";
import { addSweep } from "./sweep";
import { addTopo } from "./topo";

const program = new Command("bunccl")
  .description("Collective communication for Bun")
  .version(version)
  .enablePositionalOptions()
  .showHelpAfterError("(add --help for usage)");
addRun(program);
addDoctor(program);
addCheck(program);
addBench(program);
addSweep(program);
addTopo(program);
addPlan(program);
addReport(program);
await program.parseAsync();
