// Preloaded into every rank, so that none outlives its launcher, even one that is killed outright.
import { LIBC, libc } from "../../ffi/libc";
import { isAlive } from "../host/process";

const launcher = Number.parseInt(process.env.BUNCCL_JOB ?? "", 10);

if (process.ppid === launcher) libc.raw.prctl(LIBC.PR_SET_PDEATHSIG, LIBC.SIGKILL);
// The launcher may have died before that took hold. A rank's own children inherit this preload, and pass both tests.
if (process.ppid !== launcher && !Number.isNaN(launcher) && !isAlive(launcher)) process.kill(process.pid, "SIGKILL");
