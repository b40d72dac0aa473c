// @ts-nocheck: TypeScript takes these for modules, whatever their attribute says.
// The text of all that the fast paths run. It is imported, and not read, so that a bundled program has it too.
import argumentsText from "../../../core/arguments" with { type: "text" };
import callText from "../../../core/call" with { type: "text" };
import operationText from "../../../core/operation" with { type: "text" };
import sizeText from "../../../core/size" with { type: "text" };
import type { Texts } from "../../../host/x86/sources";
import sharedStateText from "../../../job/control/shared-state" with { type: "text" };
import { SharedState } from "../../../job/control/shared-state";
import stepRingText from "../../../job/control/step-ring" with { type: "text" };
import { StepRing } from "../../../job/control/step-ring";
import failureText from "../../../job/health/failure" with { type: "text" };
import flightRecorderText from "../../../job/health/flight-recorder" with { type: "text" };
import { FlightRecorder } from "../../../job/health/flight-recorder";
import transportText from "../../transport" with { type: "text" };
import algorithmsText from "../algorithms" with { type: "text" };
import { Algorithms } from "../algorithms";
import broadcastText from "../broadcast" with { type: "text" };
import { PipelinedBroadcast } from "../broadcast";
import channelText from "../channel" with { type: "text" };
import { Channel } from "../channel";
import commonText from "../common" with { type: "text" };
import { ShmContext } from "../common";
import exchangeText from "../exchange" with { type: "text" };
import { Exchange } from "../exchange";
import oneShotText from "../one-shot" with { type: "text" };
import { OneShot } from "../one-shot";
import oneWayText from "../one-way" with { type: "text" };
import { OneWayWriter } from "../one-way";
import pipeText from "../pipe" with { type: "text" };
import { Pipe } from "../pipe";
import rankCallText from "../rank-call" with { type: "text" };
import { RankCall } from "../rank-call";
import scanText from "../scan" with { type: "text" };
import { Scan } from "../scan";
import singleCopyText from "../single-copy" with { type: "text" };
import { SingleCopyScatter } from "../single-copy";
import slicesText from "../slices" with { type: "text" };
import { Slices } from "../slices";
import swapText from "../swap" with { type: "text" };
import { Swap } from "../swap";
import twoShotText from "../two-shot" with { type: "text" };
import { TwoShotAllReduce } from "../two-shot";
import windowsText from "../windows" with { type: "text" };
import { Windows } from "../windows";
import collectiveText from "./collective" with { type: "text" };
import { WholeCollective } from "./collective";
import compileText from "./compile" with { type: "text" };
import lentCollectiveText from "./lent-collective" with { type: "text" };
import { LentCollective } from "./lent-collective";
import lentTransferText from "./lent-transfer" with { type: "text" };
import { LentTransfer } from "./lent-transfer";
import transferText from "./transfer" with { type: "text" };
import { WholeTransfer } from "./transfer";

export const TEXTS: Texts = {
  classes: new Map([
    [SharedState, sharedStateText],
    [StepRing, stepRingText],
    [FlightRecorder, flightRecorderText],
    [Channel, channelText],
    [ShmContext, commonText],
    [OneShot, oneShotText],
    [Algorithms, algorithmsText],
    [PipelinedBroadcast, broadcastText],
    [Exchange, exchangeText],
    [OneWayWriter, oneWayText],
    [RankCall, rankCallText],
    [Scan, scanText],
    [SingleCopyScatter, singleCopyText],
    [Slices, slicesText],
    [Swap, swapText],
    [TwoShotAllReduce, twoShotText],
    [Windows, windowsText],
    [Pipe, pipeText],
    [WholeCollective, collectiveText],
    [WholeTransfer, transferText],
    [LentCollective, lentCollectiveText],
    [LentTransfer, lentTransferText],
  ]),
  others: [argumentsText, callText, compileText, operationText, sizeText, failureText, transportText],
};
