#!/usr/bin/env bun
import { Command } from "commander";
import { version } from "../../package.json";
import { addBench } from "./bench";
import { addRun } from "./run";

const program = new Command("bunccl")
  .description("Collective communication for Bun")
  .version(version)
  .enablePositionalOptions()
  .showHelpAfterError("(add --help for usage)");
addRun(program);
addBench(program);
await program.parseAsync();
