// Finalizes MPI, or aborts the job. ending.ts defines MPI's constants, the ledger's words, and the rest that is not here.

// How long a rank that has seen a failure waits at exit for the others, one of which may be stuck for good.
#define PARTING_SECONDS 10
// How long an exiting process lets its Worker end MPI by itself.
#define WORKER_MS 1000
// Long enough for a thread or a rank to leave the MPI call that it is in.
#define QUIET_MS 50
// How long the launcher gets to read a failing rank's last words.
#define OUTPUT_MS 1000
#define SIGALRM 14
#define F_GETPIPE_SZ 1032
#define FIONREAD 0x541b

// A user's machine may have no headers and nothing to link with, so functions are looked up in the loaded library.
#define FIND(name) ((void* (*)(long, const char*))DLSYM)(LIBRARY, #name)
#define CALL(name) ((int (*)())FIND(name))
#define THREAD CALL(syscall)(SYS_gettid)

static int rank, size, owner;
static volatile int is_ending, *ledger;
static long oob, mutex[8];

static void give_up(int signal) {
  static const char text[] = "bunccl: ending the job, because some ranks did not reach their exit after a failure.\n";
  CALL(write)(2, text, sizeof text - 1);
  CALL(_exit)(1);
}

// MPI must not be finalized with messages under way, so ranks add up what was sent to each, and take it all.
static void drain(void) {
  long request, status[STATUS_BYTES / 8];
  int is_added = 0, has_message, bytes;
  CALL(MPI_Iallreduce)(MPI_IN_PLACE, ledger + sentTo, size, MPI_INT32_T, MPI_SUM, oob, &request);
  while (!is_added || ledger[sentTo + rank] != ledger[received]) {
    if (!is_added) CALL(MPI_Test)(&request, &is_added, status);
    CALL(MPI_Iprobe)(MPI_ANY_SOURCE, 0, oob, &has_message, status);
    if (!has_message) {
      CALL(usleep)(50);
      continue;
    }
    CALL(MPI_Get_count)(status, MPI_BYTE, &bytes);
    void* message = ((void* (*)(long))FIND(malloc))(bytes);
    CALL(MPI_Recv)(message, bytes, MPI_BYTE, *(int*)((char*)status + MPI_SOURCE), 0, oob, status);
    CALL(free)(message);
    ledger[received]++;
  }
  CALL(MPI_Barrier)(oob);
}

static int has_unread_output(int fd) {
  int bytes;
  return CALL(fcntl)(fd, F_GETPIPE_SZ) > 0 && CALL(ioctl)(fd, FIONREAD, &bytes) == 0 && bytes > 0;
}

// MPICH's launcher passes on output in the order that it read it, and drops what it had not read when the abort came.
void abort_job(long comm, int status) {
  for (int ms = 0; ms < OUTPUT_MS && (has_unread_output(1) || has_unread_output(2)); ms++) CALL(usleep)(1000);
  CALL(MPI_Abort)(comm, status);
}

void end(int status) {
  int is_finalized;
  CALL(MPI_Finalized)(&is_finalized);
  // Finalizing waits for every rank, so a rank that is failing would hang those that wait for it in a collective.
  if (status != 0 && size > 1) {
    if (!is_finalized && !is_ending) abort_job(MPI_COMM_WORLD, status);
    return;
  }
  CALL(pthread_mutex_lock)(mutex);
  if (!is_finalized && !is_ending) {
    is_ending = 1;
    if (ledger && ledger[hasSeenFailure]) {
      CALL(signal)(SIGALRM, give_up);
      CALL(alarm)(PARTING_SECONDS);
    }
    if (ledger) drain();
    // Over UCX's sockets, MPICH 4 hangs if one rank starts to finalize while another is still in any other MPI call.
    if (IS_MPICH && size > 1) CALL(usleep)(1000 * QUIET_MS);
    CALL(MPI_Finalize)();
    CALL(alarm)(0);
  }
  CALL(pthread_mutex_unlock)(mutex);
}

static int runs_elsewhere(void) { return !is_ending && owner != THREAD && CALL(kill)(owner, 0) == 0; }

static void on_exit(void* unused, int status) {
  for (int ms = 0; status == 0 && ms < WORKER_MS && runs_elsewhere(); ms++) CALL(usleep)(1000);
  if (ledger && runs_elsewhere()) {
    ledger[isClosed] = 1;
    CALL(usleep)(1000 * QUIET_MS);
  }
  end(status);
}

void arm(void) {
  owner = THREAD;
  CALL(MPI_Comm_rank)(MPI_COMM_WORLD, &rank);
  CALL(MPI_Comm_size)(MPI_COMM_WORLD, &size);
  // Bun ends through quick_exit, and glibc gives its handlers the status.
  CALL(__cxa_at_quick_exit)(on_exit, 0L);
}

void set_oob(long comm, int* words) {
  oob = comm;
  ledger = words;
}
