// Copies between ordinary memory and a GPU, in pieces, on several threads. Each has two pinned slots: it fills or
// empties one while the GPU copies the other. pipeline.ts defines the constants, and the functions' addresses.
#define CALL(name, ...) ((int (*)(__VA_ARGS__))name)
#define set_device CALL(cudaSetDevice, int)
#define enqueue_copy CALL(cudaMemcpyAsync, void*, void*, long, int, void*)
#define record CALL(cudaEventRecord, void*, void*)
#define wait_for CALL(cudaEventSynchronize, void*)
#define copy_bytes CALL(MEMCPY, void*, void*, long)
#define lock CALL(pthread_mutex_lock, void*)
#define unlock CALL(pthread_mutex_unlock, void*)
#define start_thread CALL(pthread_create, long*, void*, void* (*)(void*), void*)
#define join_thread CALL(pthread_join, long, void*)

typedef struct {
  char *gpu, *host;
  void* stream;
  long bytes, piece, next;
  int ordinal, writes;
  long mutex[MUTEX_BYTES / 8];
} Job;

typedef struct {
  Job* job;
  char* slots;
  void** events;
  long thread;
  int status;
} Lane;

// Pieces go to whoever is free, so a thread that gets no core holds up little. Returns the size, or 0 at the end.
static long take_piece(Job* job, long* offset) {
  lock(job->mutex);
  long left = job->bytes - job->next, size = left < job->piece ? left : job->piece;
  *offset = job->next;
  job->next += size;
  unlock(job->mutex);
  return size;
}

static int copy_pieces(Lane* lane) {
  Job* job = lane->job;
  long offsets[2], sizes[2];
  sizes[0] = sizes[1] = 0;
  int status = set_device(job->ordinal);
  if (status) return status;
  for (int i = 0;; i ^= 1) {
    char* slot = lane->slots + i * job->piece;
    if (sizes[i]) {
      if ((status = wait_for(lane->events[i]))) return status;
      if (!job->writes) copy_bytes(job->host + offsets[i], slot, sizes[i]);
    }
    sizes[i] = take_piece(job, &offsets[i]);
    if (!sizes[0] && !sizes[1]) return 0;
    if (!sizes[i]) continue;
    char* gpu = job->gpu + offsets[i];
    if (job->writes) copy_bytes(slot, job->host + offsets[i], sizes[i]);
    status = enqueue_copy(job->writes ? gpu : slot, job->writes ? slot : gpu, sizes[i], cudaMemcpyDefault, job->stream);
    if (status || (status = record(lane->events[i], job->stream))) return status;
  }
}

static void* run_lane(void* lane) {
  ((Lane*)lane)->status = copy_pieces(lane);
  return 0;
}

// The caller is the first lane. Every thread has ended on return. Returns CUDA's status.
int copy(char* gpu, char* host, long bytes, _Bool writes, long ordinal, void* stream, char* slots, void** events,
         long piece, long count) {
  Job job;
  Lane lanes[MOST_LANES];
  job.gpu = gpu, job.host = host, job.stream = stream, job.ordinal = ordinal, job.writes = writes;
  job.bytes = bytes, job.piece = piece, job.next = 0;
  for (int i = 0; i < MUTEX_BYTES / 8; i++) job.mutex[i] = 0;
  for (int i = 0; i < count; i++) {
    lanes[i].job = &job, lanes[i].slots = slots + 2 * i * piece, lanes[i].events = events + 2 * i;
    // Without more threads, those that have started do it all.
    if (i > 0 && start_thread(&lanes[i].thread, 0, run_lane, &lanes[i])) count = i;
  }
  int status = copy_pieces(&lanes[0]);
  for (int i = 1; i < count; i++) {
    join_thread(lanes[i].thread, 0);
    if (!status) status = lanes[i].status;
  }
  return status;
}
