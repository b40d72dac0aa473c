// CUPTI's two buffer callbacks. It calls them from its own threads, where JavaScript cannot run, so Bun's built-in
// compiler makes them. A user's machine may have no headers and nothing to link with, so libc's functions are handed in.
typedef unsigned long size_t;

typedef struct Buffer {
  struct Buffer* next;
  size_t valid;
  unsigned char records[];
} Buffer;

static void* (*allocate)(size_t);
static int (*lock)(void*);
static int (*unlock)(void*);
// Zeros are an unlocked pthread_mutex_t. It guards all that follows.
static size_t mutex[8];
static size_t buffer_bytes, buffers_left;
static Buffer* filled;

static void on_request(unsigned char** records, size_t* size, size_t* most_records) {
  lock(mutex);
  Buffer* buffer = buffers_left > 0 ? allocate(sizeof(Buffer) + buffer_bytes) : 0;
  if (buffer) buffers_left--;
  // Without a buffer, CUPTI drops the record and counts it.
  *records = buffer ? buffer->records : 0;
  *size = buffer ? buffer_bytes : 0;
  *most_records = 0;
  unlock(mutex);
}

static void on_complete(void* context, unsigned stream, unsigned char* records, size_t size, size_t valid) {
  if (!records) return;
  Buffer* buffer = (Buffer*)records - 1;
  lock(mutex);
  buffer->valid = valid;
  buffer->next = filled;
  filled = buffer;
  unlock(mutex);
}

void link_libc(void* malloc, void* mutex_lock, void* mutex_unlock) {
  allocate = malloc;
  lock = mutex_lock;
  unlock = mutex_unlock;
}

void* request_callback(void) { return on_request; }

void* complete_callback(void) { return on_complete; }

// From now on CUPTI gets up to `count` more buffers. Returns those that it has given back, which the caller frees.
Buffer* renew(size_t count, size_t bytes) {
  lock(mutex);
  Buffer* taken = filled;
  filled = 0;
  buffers_left = count;
  buffer_bytes = bytes;
  unlock(mutex);
  return taken;
}
