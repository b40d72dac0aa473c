// A list of mappings that the collector has given back, on any thread. recycler.ts defines the constants, and the functions' addresses.
#define CALL(name) ((long (*)())name)

typedef struct Block {
  struct Block* next;
  long bytes;
} Block;

static long mutex[8], room;
static Block* first;

static void give_back(Block* block, long bytes) {
  CALL(pthread_mutex_lock)(mutex);
  const int fits = bytes <= room;
  if (fits) block->next = first, block->bytes = bytes, first = block, room -= bytes;
  CALL(pthread_mutex_unlock)(mutex);
  if (!fits) CALL(munmap)(block, bytes);
}

long deallocator(void) { return (long)give_back; }

// Unmaps all that is kept, and from now on keeps up to `bytes`.
void reset(long bytes) {
  CALL(pthread_mutex_lock)(mutex);
  Block* block = first;
  first = 0, room = bytes;
  CALL(pthread_mutex_unlock)(mutex);
  for (Block* next; block; block = next) next = block->next, CALL(munmap)(block, block->bytes);
}

// Returns a block of that size, or 0. Other sizes are then dropped if they leave no room for it.
Block* take(long bytes) {
  CALL(pthread_mutex_lock)(mutex);
  Block** link = &first;
  while (*link && (*link)->bytes != bytes) link = &(*link)->next;
  Block* block = *link;
  if (block) *link = block->next, room += bytes;
  const int is_full = bytes > room;
  CALL(pthread_mutex_unlock)(mutex);
  if (is_full) reset(KEPT_BYTES);
  return block;
}
