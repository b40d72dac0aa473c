// A call that finishes at once settles its promise in a microtask, so a loop of them would starve timers and sockets.

/** How long awaited calls may follow each other before the event loop gets a turn. */
const STARVED_MS = 2;

let turnedAt = 0;
let nextTurn: Promise<void> | undefined;

/** Call from a callback of the event loop. */
export function noteTurn(): void {
  turnedAt = performance.now();
}

export function isTurnDue(): boolean {
  return nextTurn !== undefined || performance.now() - turnedAt >= STARVED_MS;
}

/** What a finished call awaits before it settles. Calls share one promise, so that they settle in order. */
export function turnIfDue(): Promise<void> | undefined {
  if (nextTurn || !isTurnDue()) return nextTurn;
  nextTurn = new Promise((resolve) =>
    setImmediate(() => {
      noteTurn();
      nextTurn = undefined;
      resolve();
    }),
  );
  return nextTurn;
}
