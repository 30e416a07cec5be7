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

// Tensors are aligned. glibc would get each large one afresh from the kernel, page by page.
void* operator new(std::size_t size, std::align_val_t alignment) {
  void* const block = mi_malloc_aligned(size, static_cast<std::size_t>(alignment));
  if (!block) throw std::bad_alloc();
  return block;
}

void operator delete(void* block, std::align_val_t /*alignment*/) noexcept { mi_free(block); }

void operator delete(void* block, std::size_t /*size*/, std::align_val_t /*alignment*/) noexcept { mi_free(block); }
