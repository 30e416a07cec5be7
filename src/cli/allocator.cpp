// A graph is millions of small blocks. Once they no longer fit the cache, glibc's allocator takes as long as the work
// on them, so the program's `new` goes to mimalloc. The forms for arrays and without exceptions call these.

#include <mimalloc.h>

#include <new>

void* operator new(std::size_t size) {
  void* const block = mi_malloc(size);
  if (!block) throw std::bad_alloc();
  return block;
}

void operator delete(void* block) noexcept { mi_free(block); }

void operator delete(void* block, std::size_t /*size*/) noexcept { mi_free(block); }
