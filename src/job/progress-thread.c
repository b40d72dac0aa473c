// Moves operations while the script computes. progress-thread.ts defines the constants, and the functions' addresses.
#define CALL(name) ((long (*)())name)

// One queue's operations lie side by side, and each `follows` the one before it.
typedef struct {
  double code, state, follows;
} Entry;

static Entry* entries;
static int count;
// The number of the loan that is on, or 0. It only asks the thread to stop: the mutex orders all that the two threads share.
static volatile long loan;
static long loans, mutex[MUTEX_BYTES / 8], lent[CONDITION_BYTES / 8], thread;

// Returns the best that any queue did, or DONE if all have finished.
static int step_all(void) {
  int outcome = DONE, last = DONE;
  for (Entry* entry = entries; entry < entries + count; entry++) {
    if (entry->follows && last != DONE) continue;
    last = CALL((long)entry->code)((long)entry->state);
    if (last != DONE && outcome != MOVED) outcome = last;
  }
  return outcome;
}

static void rest(int microseconds) {
  CALL(pthread_mutex_unlock)(mutex);
  CALL(usleep)(microseconds);
  CALL(pthread_mutex_lock)(mutex);
}

static void* run(void* unused) {
  CALL(prctl)(PR_SET_NAME, "bunccl progress");
  CALL(pthread_mutex_lock)(mutex);
  for (int grace = SHORTEST_GRACE_US;;) {
    // A recall takes no lock to end a loan, so it is read once.
    long own;
    while (!(own = loan)) CALL(pthread_cond_wait)(lent, mutex);
    // A script that only awaits the call is back at once, and then had better seldom be disturbed.
    rest(grace);
    grace = loan == own ? SHORTEST_GRACE_US : grace < LONG_NAP_US ? 2 * grace : grace;
    for (int stalls = 0; loan == own;) {
      const int outcome = step_all();
      if (outcome == DONE) loan = 0;
      else if (outcome == MOVED) stalls = 0;
      // A yield would give a computing script the CPU for milliseconds, in which the peers' threads stall too.
      else if (++stalls > POLLS) rest(stalls < POLLS + SHORT_NAPS ? SHORT_NAP_US : LONG_NAP_US);
    }
  }
}

int start(Entry* table) {
  entries = table;
  return CALL(pthread_create)(&thread, 0L, run, 0L);
}

void lend(int entry_count) {
  CALL(pthread_mutex_lock)(mutex);
  count = entry_count;
  loan = ++loans;
  CALL(pthread_mutex_unlock)(mutex);
  CALL(pthread_cond_signal)(lent);
}

// The thread holds the mutex while it steps.
void recall(void) {
  loan = 0;
  CALL(pthread_mutex_lock)(mutex);
  CALL(pthread_mutex_unlock)(mutex);
}
