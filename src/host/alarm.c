// A thread that waits for a word or a socket, and then closes a pipe. alarm.ts defines the constants, and the functions' addresses.
#define CALL(name) ((long (*)())name)

typedef struct {
  long word;
  int value, socket, ends[2];
} Alarm;

typedef struct {
  int fd;
  short events, returned;
} Polled;

static void* run(Alarm* alarm) {
  long longest[2] = {LONGEST_SECONDS, 0};
  // A pipe's writing end is in error once the other end has been closed.
  Polled polled[2] = {{alarm->socket, POLLIN, 0}, {alarm->ends[1], 0, 0}};
  if (alarm->word) CALL(syscall)(SYS_futex, alarm->word, FUTEX_WAIT, (long)alarm->value, longest);
  else CALL(poll)(polled, 2L, 1000 * LONGEST_SECONDS);
  CALL(close)(alarm->ends[1]);
  CALL(free)(alarm);
  return 0;
}

// Returns the pipe's reading end, or -1.
int set(long word, int value, int socket) {
  long thread;
  Alarm* alarm = (Alarm*)CALL(malloc)(sizeof(Alarm));
  if (alarm && (int)CALL(pipe2)(alarm->ends, PIPE_FLAGS) == 0) {
    const int fd = alarm->ends[0];
    alarm->word = word;
    alarm->value = value;
    alarm->socket = socket;
    if ((int)CALL(pthread_create)(&thread, 0L, run, alarm) == 0) {
      CALL(pthread_detach)(thread);
      return fd;
    }
    CALL(close)(fd);
    CALL(close)(alarm->ends[1]);
  }
  CALL(free)(alarm);
  return -1;
}
