// torch's CPU allocator, with the last few freed blocks kept for the next tensor of their size.
//
// glibc 2.36 cannot serve an aligned request from a hole of exactly its size. So each temporary of a forward pass
// leaves a hole between activations that nothing fills, and they take twice the memory that they need.
#include <c10/core/CPUAllocator.h>
#include <c10/core/impl/alloc_cpu.h>
#include <malloc.h>
#include <sys/mman.h>

#include <deque>
#include <mutex>
#include <utility>

namespace {
constexpr size_t SMALLEST = 64 << 10, LARGEST = 32 << 20, KEPT_BYTES = 48 << 20, SLACK = 128, PAGE = 4096;
constexpr size_t LARGEST_SPARE = 129 << 20;  // a chunk of logits

std::mutex lock;
auto &kept = *new std::deque<void *>;  // oldest first; never destroyed, since tensors are freed during exit
size_t kept_bytes = 0;
void *spare = nullptr;  // the last block over LARGEST, whose pages the system would otherwise clear again

void release(void *block) {
  c10::profiledCPUMemoryReporter().Delete(block);
  size_t bytes = malloc_usable_size(block);
  if (bytes < SMALLEST || bytes > LARGEST_SPARE) return c10::free_cpu(block);
  std::lock_guard held(lock);
  if (bytes > LARGEST) return c10::free_cpu(std::exchange(spare, block));
  kept.push_back(block);
  for (kept_bytes += bytes; kept_bytes > KEPT_BYTES; kept.pop_front()) {
    kept_bytes -= malloc_usable_size(kept.front());
    c10::free_cpu(kept.front());
  }
}

void *obtain(size_t bytes) {
  if (bytes >= SMALLEST) {
    std::lock_guard held(lock);
    if (void *block = bytes + PAGE > LARGEST ? std::exchange(spare, nullptr) : nullptr) {
      if (size_t size = malloc_usable_size(block); bytes <= size && size <= bytes + bytes / 4) return block;
      c10::free_cpu(block);
    }
    for (size_t at = kept.size(); at--;) {
      void *block = kept[at];
      if (size_t size = malloc_usable_size(block); bytes <= size && size <= bytes + SLACK) {
        kept_bytes -= size;
        kept.erase(kept.begin() + at);
        return block;
      }
    }
  }
  void *block = c10::alloc_cpu(bytes);
  if (bytes > LARGEST) madvise((void *)((uintptr_t)block & ~(PAGE - 1)), bytes, MADV_HUGEPAGE);  // far fewer faults
  return block;
}

struct Reusing final : c10::Allocator {
  c10::DataPtr allocate(size_t bytes) override {
    void *block = obtain(bytes);
    c10::profiledCPUMemoryReporter().New(block, bytes);
    return {block, block, release, c10::DeviceType::CPU};
  }
  c10::DeleterFnPtr raw_deleter() const override { return release; }
  void copy_data(void *to, const void *from, size_t bytes) const override { default_copy_data(to, from, bytes); }
};
}  // namespace

extern "C" void trim() {
  std::lock_guard held(lock);
  c10::free_cpu(std::exchange(spare, nullptr));
  for (kept_bytes = 0; !kept.empty(); kept.pop_front()) c10::free_cpu(kept.front());
  malloc_trim(0);
}

extern "C" void install() {
  // Or glibc hands each micro-batch's memory back to the system, and the next one faults it in again.
  mallopt(M_MMAP_THRESHOLD, LARGEST);
  mallopt(M_TRIM_THRESHOLD, 2000 << 20);
  c10::SetCPUAllocator(new Reusing);
}
